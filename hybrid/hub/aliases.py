"""Maps short names, such as `qwen3.5:4b-q8_0`, to repositories on the Hugging Face hub."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Alias:
    repos: tuple[str, ...]  # the best to download first
    quant: str = "Q4_K_M"


def unsloth(family: str, *sizes: str) -> dict[str, Alias]:
    """Unsloth publishes each of these twice: with the MTP head inside its files, and without."""
    return {
        f"{family}:{size}".lower(): Alias(
            (f"unsloth/{family}-{size}-MTP-GGUF", f"unsloth/{family}-{size}-GGUF")
        )
        for size in sizes
    }


ALIASES = {
    **unsloth("Qwen3.5", "0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"),
    **unsloth("Qwen3.6", "27B", "35B-A3B"),
    "qwen3.8:27b": Alias(("unsloth/Qwen3.8-27B-GGUF",)),
    **{
        f"qwen3-embedding:{size.lower()}": Alias((f"Qwen/Qwen3-Embedding-{size}-GGUF",), "Q8_0")
        for size in ("0.6B", "4B", "8B")
    },
}
DEFAULT_SIZES = {"qwen3.5": "9b", "qwen3.6": "35b-a3b", "qwen3.8": "27b", "qwen3-embedding": "0.6b"}
TAG = re.compile(
    r"(?:latest|(?P<size>[\d.]+b(?:-a\d+b)?))?(?:(?:^|-)(?P<quant>(?:ud-)?(?:[it]?q\d|b?f\d|fp16|mxfp4)\w*))?"
)


def look_up(model: str) -> Alias | None:
    """Reads FAMILY[:SIZE][-QUANT]. A mixture of experts also answers to its total size alone."""
    family, _, tag = model.lower().partition(":")
    if family not in DEFAULT_SIZES or not (parts := TAG.fullmatch(tag)):
        return None
    wanted = f"{family}:{parts['size'] or DEFAULT_SIZES[family]}"
    for name, alias in ALIASES.items():
        if wanted in (name, re.sub(r"-a\d+b$", "", name)):
            return Alias(alias.repos, (parts["quant"] or alias.quant).upper().replace("FP16", "F16"))
    return None


def spellings(repo: str, quant: str) -> list[str]:
    """Lists the aliases that may mean this quantisation of a repository, the shortest first."""
    known = (name for name, alias in ALIASES.items() if repo in alias.repos)
    return [spelling for name in known for spelling in (name, f"{name}-{quant.lower()}")]
