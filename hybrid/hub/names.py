"""Parses a model's name on the Hugging Face hub, and picks the repository's files that it means."""

import ntpath
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from hybrid.errors import NotFoundError, UsageError
from hybrid.hub import aliases
from hybrid.modelfile.header import split_names

PREFERRED: tuple[str, ...] = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
PREFERRED += ("Q2_G64", "PQ2_0", "Q2_0", "Q1_0", "BF16", "F16")  # ternary weights gain nothing from 16 bits
VISION_TYPES = ("F32", "Q8_0", "BF16", "F16")  # the best last
HEAD_TYPES = ("F32", "BF16", "F16", "Q8_0", "Q4_K_M", "Q4_0")  # the best last: a head must be quick
ADAPTER_CONFIG = "adapter_config.json"
SIDE_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
    "modules.json",
    "1_Pooling/config.json",
)

SHARD = r"(?:-\d{5}-of-\d{5})?"
PART = r"\w[\w.-]{0,95}"
REPO = f"{PART}/{PART}"
SPELLING = re.compile(rf"(?P<repo>{REPO})(?::(?P<quant>[\w.-]+)|/(?P<file>[^\0]+))?/?", re.ASCII)
PREFIX = re.compile(r"hf://|(https://)?(hf|huggingface)\.co/")
QUANT = re.compile(rf"(?:^|[-._/])({aliases.QUANT})(?=[-./])", re.IGNORECASE)
COMPANION = re.compile(r"(?i)mmproj|(^|/)(mtp-|dflash-|eagle3-|dspark-|imatrix)[^/]*$|imatrix\.gguf$")


@dataclass(frozen=True)
class HubName:
    repo: str
    file: str | None = None  # of another revision than main: resolve/REVISION/FILE
    quant: str | None = None
    alias: str | None = None  # as it was given

    def choices(self) -> list["HubName"]:
        """Lists the name once for each repository that has the model, the best to download first."""
        known = aliases.look_up(self.alias or "")
        return [replace(self, repo=repo) for repo in known.repos] if known else [self]

    def local_choices(self) -> list["HubName"]:
        """Lists the names to look for on this machine. What an alias meant earlier comes first."""
        known = aliases.look_up(self.alias or "")
        return (
            [*self.choices()[::-1], *(replace(self, repo=repo) for repo in known.elsewhere)]
            if known
            else [self]
        )

    def __str__(self) -> str:
        if self.quant:
            return f"{self.repo}:{self.quant}"
        return f"hf://{self.repo}/{self.file}" if self.file else f"hf://{self.repo}"


def parse(model: str) -> HubName | None:
    """Parses an alias or a name on the hub. Returns None if `model` can only be a path."""
    if known := aliases.look_up(model):
        return HubName(known.repos[0], quant=known.quant, alias=model)
    prefix = PREFIX.match(model)
    match = SPELLING.fullmatch(model[prefix.end() :] if prefix else model)
    if not prefix:
        return HubName(**match.groupdict()) if match and match["quant"] else None
    if not match or not is_plain(match["file"] or "file"):
        raise UsageError(f"{model!r} is not of the form hf://org/repo, hf://org/repo/file or org/repo:QUANT")
    file = match["file"] and re.sub(
        r"^(blob|resolve)/main/|^tree/main/?$|\?download=true$", "", match["file"]
    )
    file = file and re.sub(r"^blob/(?=[^/]+/)", "resolve/", file)
    if file and file.endswith(".safetensors"):
        if pinned(file)[0]:
            raise UsageError(f"{model} names a revision, which only a GGUF file's address can")
        return HubName(match["repo"])
    if file and not file.lower().endswith(".gguf"):
        raise UsageError(f"{model} names no .gguf file; for a quantisation write {match['repo']}:QUANT")
    return HubName(match["repo"], file or None, match["quant"])


def pinned(file: str) -> tuple[str | None, str]:
    """Splits a `HubName`'s file into its revision, if it has one, and its path in the repository."""
    parts = re.fullmatch(r"resolve/([^/]+)/(.+)", file)
    return (unquote(parts[1]), parts[2]) if parts else (None, file)


def on_hub(model: str) -> str:
    """Reads a bare `org/repo` that is no path as a repository. Anything else stays as it is."""
    bare = re.fullmatch(REPO, model, re.ASCII) and not model.lower().endswith(".gguf")
    return f"hf://{model}" if bare and not os.path.exists(model) else model


def not_found(model: str) -> NotFoundError:
    if on_hub(model) != model:
        return NotFoundError(f"no such file: {model}; for the hub's repository write {on_hub(model)}")
    if model.lower().startswith(("qwen", "bonsai", "ternary")) and not model.lower().endswith(".gguf"):
        return NotFoundError(f"no such file: {model}; the aliases are {', '.join(aliases.ALIASES)}")
    return NotFoundError(f"no such file: {model}")


def is_plain(file: str) -> bool:
    """Says whether the path stays inside the folder that it is joined to, on Windows too."""
    return all(part.strip(". ") and not ntpath.splitdrive(part)[0] for part in re.split(r"[/\\]", file))


def quant_of(file: str) -> str:
    return str(found[-1]).upper() if (found := QUANT.findall(file)) else ""


def models_among(files: Collection[str]) -> list[str]:
    """Lists the first GGUF file of each model, leaving out vision encoders, drafters and the like."""
    ggufs = (file for file in files if file.lower().endswith(".gguf") and not COMPANION.search(file))
    return sorted({split_names(file)[0] for file in ggufs}, key=lambda file: (len(file), file))


def mmprojs_among(files: Collection[str]) -> list[str]:
    """Lists the mmproj files. Names that begin with a dot are other programs' leftovers."""
    return sorted(file for file in files if re.search(r"(?i)(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", file))


def words(file: str) -> set[str]:
    """Lists the words by which a file's name tells its model."""
    plain = re.sub(SHARD, "", QUANT.sub("", os.path.basename(file))).lower()
    return set(re.split(r"[-_ ]|\.(?!\d)", plain)) - {"", "mmproj", "mtp", "model", "gguf"}


def choose_head(model: str, files: Collection[str]) -> str | None:
    """Picks the MTP head for a model's file: one whose name has no word that the model's lacks."""

    def rank(head: str) -> tuple[int, int]:
        return len(words(head)), HEAD_TYPES.index(quant_of(head)) if quant_of(head) in HEAD_TYPES else -1

    heads = sorted(file for file in files if re.search(r"(^|/)mtp-[^/]*\.gguf$", file, re.IGNORECASE))
    named = (head for head in heads if words(head) - {"shared"} <= words(model))
    return max(named, key=rank, default=None)


def vision_rank(vision: str, model: str) -> tuple[int, int]:
    """Ranks an mmproj by the words that its name shares with the model's, less its others; then by type."""
    kind = VISION_TYPES.index(quant_of(vision)) if quant_of(vision) in VISION_TYPES else -1
    return len(words(vision) & words(model)) - len(words(vision) - words(model)), kind


def choose_mmproj(model: str, files: Collection[str]) -> str | None:
    """Picks the mmproj for a model's file, from its own folder or from the top of the repository."""
    near = [file for file in mmprojs_among(files) if os.path.dirname(file) in ("", os.path.dirname(model))]
    return max(near, key=lambda file: vision_rank(file, model), default=None)


def mmproj_beside(model: Path) -> Path:
    """Names the mmproj that is written beside a converted model."""
    return model.with_name(f"mmproj-{model.name.removesuffix('.gguf')}.gguf")


def choose(name: HubName, files: Collection[str]) -> list[str]:
    """Lists the GGUF files that `name` picks, in order; none if there is no match."""
    if name.file:
        return split_names(name.file)
    models = [file for file in models_among(files) if not pinned(file)[0]]
    for quant in [name.quant.upper()] if name.quant else PREFERRED:
        for spelling in (quant, f"UD-{quant}"):
            if found := [file for file in models if quant_of(file) == spelling]:
                return split_names(found[0])
    if name.quant:  # any other tag is the end of a file's name. The shortest name has no longer tag
        ending = re.compile(rf"(?<![^\W_]){re.escape(name.quant)}{SHARD}\.gguf$", re.IGNORECASE)
        models = [file for file in models if ending.search(file)][:1]
    return split_names(models[0]) if len(models) == 1 else []


def safetensors_files(files: Collection[str]) -> list[str]:
    """Lists the files that the converter reads, or none if there is no safetensors model among them.

    A LoRA adapter counts, with or without its model. The config comes last, so that a folder which has it
    holds a finished download.
    """
    shards = sorted(file for file in files if re.fullmatch(r"model[^/]*\.safetensors", file))
    adapter = [file for file in ("adapter_model.safetensors", ADAPTER_CONFIG) if file in files]
    model = [*shards, "config.json"] if shards and "config.json" in files else []
    if not model and (shards or ADAPTER_CONFIG not in files):
        return []
    return [*(file for file in SIDE_FILES if file in files), *model[:-1], *adapter, *model[-1:]]


def is_safetensors(files: Collection[str]) -> bool:
    return ADAPTER_CONFIG in files or any(file.endswith(".safetensors") for file in files)


def no_match(name: HubName, files: Collection[str]) -> NotFoundError:
    models = models_among(files)
    if not models:
        hint = f"; its safetensors model runs as hf://{name.repo}" if safetensors_files(files) else ""
        return NotFoundError(f"{name.repo} has no GGUF model{hint or ' and no safetensors model'}")
    choices = ", ".join(sorted({quant_of(file) or file for file in models}))
    return NotFoundError(f"{name} matches no one file; the repository has {choices}")
