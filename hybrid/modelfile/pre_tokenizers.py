"""Lists the pre-tokenizers that a file may name, with the patterns by which each splits text into words."""

from collections.abc import Mapping
from typing import Any

from hybrid.errors import ModelError

CONTRACTIONS = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def words(letters: str, number: str) -> str:
    """Builds the split pattern of GPT-4 and its descendants, which differ in their letters and numbers."""
    return (
        rf"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# These take a word that is in the vocabulary whole, and start with BOS unless the file says otherwise.
LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3")
# Qwen's tokenizers compose text to NFC first. GGUF has no key for that.
COMPOSING = ("qwen35", "qwen2", "deepseek-r1-qwen")
SPLITS = {
    name: patterns
    for names, patterns in [
        (("qwen35",), [words(r"\p{L}\p{M}", r"\p{N}")]),
        (("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"), [words(r"\p{L}", r"\p{N}")]),
        ((*LLAMA3, "dbrx", "smaug-bpe"), [words(r"\p{L}", r"\p{N}{1,3}")]),
        (("smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"), [r"\p{N}", GPT2]),
        (("gpt-2", "phi-2", "mpt", "olmo"), [GPT2]),
    ]
    for name in names
}


def pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    model, pre = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if not isinstance(model, str) or not isinstance(pre, str | None):
        raise ModelError("the file names no tokenizer in tokenizer.ggml.model and tokenizer.ggml.pre")
    if model != "gpt2":
        raise ModelError(f"the tokenizer {model[:80]!r} is not supported, only byte-level BPE ('gpt2')")
    if pre is None or pre not in SPLITS:
        raise ModelError(
            f"the pre-tokenizer {pre!r:.80} (tokenizer.ggml.pre) is not supported, only {', '.join(SPLITS)}"
        )
    return pre
