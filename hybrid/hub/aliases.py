"""Maps short names, such as `qwen3.5:4b-q8_0`, to repositories on the Hugging Face hub."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

# Bits a weight in Unsloth's files, roughly. They keep some tensors in larger types than the name says.
UNSLOTH_BITS = {"Q4_K_M": 5.0, "Q3_K_M": 4.0, "Q2_K_XL": 3.1}
# The repositories that LM Studio and llama.cpp suggest for the same models.
OTHER_PUBLISHERS = ("lmstudio-community/", "ggml-org/", "Qwen/", "bartowski/Qwen_")


@dataclass(frozen=True)
class Alias:
    repos: tuple[str, ...]  # the best to download first
    gigabytes: Mapping[str, float]  # a download's rough size for each suggested type, the default first
    active: float = 1.0  # the share of the weights that one token reads
    table: float = 0.0  # gigabytes of the download that stay on disk
    elsewhere: tuple[str, ...] = ()  # repositories that count if they are on this machine
    chosen: str | None = None  # a type that the name gave

    @property
    def quant(self) -> str:
        return self.chosen or next(iter(self.gigabytes))


def unsloth(family: str, *sizes: str, repos: tuple[str, ...] = ("-MTP-GGUF", "-GGUF")) -> dict[str, Alias]:
    """Describes Unsloth's models. Most are published twice: with the MTP head in their files, and without."""
    found = {}
    for size in sizes:
        model, billions = f"{family}-{size}", [*map(float, re.findall(r"[\d.]+", size))]
        found[f"{family}:{size}".lower()] = Alias(
            tuple(f"unsloth/{model}{suffix}" for suffix in repos),
            {quant: billions[0] * bits / 8 for quant, bits in UNSLOTH_BITS.items()},
            active=billions[-1] / billions[0],
            elsewhere=tuple(f"{publisher}{model}-GGUF" for publisher in OTHER_PUBLISHERS),
        )
    return found


ALIASES = {
    **unsloth("Qwen3.5", "0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"),
    **unsloth("Qwen3.6", "27B", "35B-A3B"),
    **unsloth("Qwen3.8", "27B", repos=("-GGUF",)),
    "qwen3.8-flash-next:125b-a6b": Alias(
        ("unsloth/Qwen3.8-Flash-Next-GGUF", "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF"),
        {"IQ4_XS": 93.7, "Q2_K_XL": 78.9, "Q2_0": 66.4},
        active=0.09,
        table=28.8,
        elsewhere=tuple(f"{publisher}Qwen3.8-Flash-Next-GGUF" for publisher in OTHER_PUBLISHERS),
    ),
    "bonsai:27b": Alias(("prism-ml/Bonsai-27B-gguf",), {"Q1_0": 3.8}),
    "ternary-bonsai:27b": Alias(("prism-ml/Ternary-Bonsai-27B-gguf",), {"Q2_G64": 7.6}),
    "ternary-bonsai-2:27b": Alias(("prism-ml/Ternary-Bonsai-2-27B-gguf",), {"PQ2_0": 7.2, "PTQ1_0": 5.9}),
    "ternary-bonsai-2.5:27b": Alias(("prism-ml/Ternary-Bonsai-2.5-27B-GGUF",), {"PQ2_0": 7.2, "PTQ1_0": 5.9}),
    **{
        f"qwen3-embedding:{size}b": Alias((f"Qwen/Qwen3-Embedding-{size}B-GGUF",), {"Q8_0": size * 8.5 / 8})
        for size in (0.6, 4, 8)
    },
    "qwen3-reranker:0.6b": Alias(("ggml-org/Qwen3-Reranker-0.6B-Q8_0-GGUF",), {"Q8_0": 0.64}),
}
# Each family's smallest size, but for these.
DEFAULT_SIZES = dict(name.split(":") for name in reversed(ALIASES)) | {"qwen3.5": "9b", "qwen3.6": "35b-a3b"}
QUANT = r"(?:ud-)?(?:p?[it]?q\d\w*|b?f16|f32|(?:mx|nv)fp4\w*)"
TAG = re.compile(rf"(?:latest|(?P<size>[\d.]+b(?:-a\d+b)?))?(?:(?:^|-)(?P<quant>{QUANT}|fp16))?")


def look_up(model: str) -> Alias | None:
    """Reads FAMILY[:SIZE][-QUANT]. A mixture of experts also answers to its total size alone."""
    family, _, tag = model.lower().partition(":")
    if family not in DEFAULT_SIZES or not (parts := TAG.fullmatch(tag)):
        return None
    wanted = f"{family}:{parts['size'] or DEFAULT_SIZES[family]}"
    for name, alias in ALIASES.items():
        if wanted in (name, re.sub(r"-a\d+b$", "", name)):
            return replace(alias, chosen=parts["quant"] and parts["quant"].upper().replace("FP16", "F16"))
    return None


def spellings(repo: str, quant: str) -> list[str]:
    """Lists the aliases that may mean this quantisation of a repository, the shortest first."""
    known = (name for name, alias in ALIASES.items() if repo in alias.repos + alias.elsewhere)
    return [spelling for name in known for spelling in (name, f"{name}-{quant.lower()}")]
