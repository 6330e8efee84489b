"""Translates a safetensors model's byte-level BPE tokenizer and chat template to GGUF keys."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from hybrid.convert.source import read_json
from hybrid.errors import ModelError

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACE = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# GGUF names a pre-tokenizer; tokenizer.json spells out its steps.
PRE_TOKENIZERS = {
    (CONTRACTION + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACE, "bytes"): "qwen35",
    (CONTRACTION + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACE, "bytes"): "qwen2",
    (CONTRACTION + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACE, "bytes"): "llama-bpe",
    ("digits", "words"): "smollm",
    ("words",): "gpt-2",
}
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Lists the steps of a tokenizer's stage, which may be absent, one step, or a sequence."""
    return stage.get(key, [stage]) if stage else []


def step_name(step: dict[str, Any]) -> str:
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex"))
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    return "digits" if step["type"] == "Digits" and step.get("individual_digits") else str(step)


def pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    if tokenizer["model"].get("type", "BPE") != "BPE" or tokenizer["model"].get("byte_fallback"):
        raise ModelError("tokenizer.json is not byte-level BPE, the only kind implemented")
    for step in steps(tokenizer.get("normalizer"), "normalizers"):
        if step["type"] != "NFC":  # Qwen's; GGUF has no key for it, and it leaves ordinary text alone
            raise ModelError(f"tokenizer.json has the normalizer {step['type']!r}, which is not implemented")
    found = tuple(step_name(step) for step in steps(tokenizer.get("pre_tokenizer"), "pretokenizers"))
    if found not in PRE_TOKENIZERS:
        raise ModelError(f"tokenizer.json has the pre_tokenizer {found!r:.200}, which is not implemented")
    return PRE_TOKENIZERS[found]


def token_list(tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> list[tuple[str, int]]:
    """Lists each id's token text and type, padded to the embedding table's rows."""
    tokens = {index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    added = [token | {"id": int(index)} for index, token in settings.get("added_tokens_decoder", {}).items()]
    for token in added + tokenizer.get("added_tokens", []):
        text = token["content"]
        control = token.get("special") or (text.startswith("<|") and text.endswith("|>"))
        tokens[token["id"]] = text, TokenType.CONTROL if control else TokenType.USER_DEFINED
    if max(tokens) >= size:
        raise ModelError(
            f"the tokenizer has ids up to {max(tokens)}, but the embedding table has {size} rows"
        )
    return [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]


def chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8-sig")
    settings = read_json(folder / "tokenizer_config.json")
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def tokenizer_keys(folders: list[Path], size: int, configs: list[dict[str, Any]]) -> dict[str, Any]:
    """Builds the `tokenizer.*` keys. `configs` supply ids of special tokens that its files do not name.

    Each file comes from the first of the folders that has it, as an adapter may bring its own tokenizer.
    """

    def first(name: str) -> Path:
        return next((folder for folder in folders if (folder / name).exists()), folders[0]) / name

    tokenizer = read_json(first("tokenizer.json"), required=True)
    settings = read_json(first("tokenizer_config.json"))
    keys: dict[str, Any] = {"model": "gpt2", "pre": pre_tokenizer(tokenizer)}
    keys |= {"add_bos_token": False, "add_eos_token": False}
    tokens = token_list(tokenizer, settings, size)
    keys["tokens"], keys["token_type"] = [text for text, _ in tokens], [int(kind) for _, kind in tokens]
    keys["merges"] = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]

    ids: dict[str | None, int] = {text: index for index, (text, _) in enumerate(tokens)}
    for role, name in ROLES.items():
        text = settings.get(f"{role}_token")
        found = [ids.get(text["content"] if isinstance(text, dict) else text)]
        for listed in (config.get(f"{role}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        if found := [index for index in dict.fromkeys(found) if index is not None and 0 <= index < size]:
            keys[f"{name}_token_id"] = found[0]
        if role == "eos" and len(found) > 1:
            keys["eos_token_ids"] = found

    for step in steps(tokenizer.get("post_processor"), "processors"):
        opening, last = step.get("single", [{}])[0], step.get("single", [{}])[-1]
        keys["add_bos_token"] |= "bos_token_id" in keys and "SpecialToken" in opening
        if "SpecialToken" in last:  # an embedding model pools at this token, which may not be its chat's end
            end = ids[last["SpecialToken"]["id"]]
            if keys.get("eos_token_id", end) != end:
                keys["eot_token_id"] = keys["eos_token_id"]
            keys |= {"eos_token_id": end, "add_eos_token": True}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": next(filter(None, map(chat_template, folders)), None)}
