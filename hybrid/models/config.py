"""Holds a model's sizes and switches. Each family and each layer reads its own from the file's metadata."""

from dataclasses import dataclass
from typing import Any

from hybrid.errors import ModelError
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.strings import Strings
from hybrid.modelfile.yarn import Yarn

POOLINGS = {0: None, 1: "mean", 3: "last"}  # by `pooling_type`; 2 is the first token, and 4 a reranker
# Far above any published model. The kernels rely on these bounds.
MAX_HEAD_SIZE, MAX_CONV_TAPS, MAX_EXPERTS, MAX_TOP_K = 1024, 16, 4096, 64


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab: int
    context_length: int
    hidden: int
    eps: float
    recurrent: tuple[bool, ...]  # for each layer: DeltaNet, or attention
    mtp: bool  # a draft head follows the layers
    ffn: int  # the dense FFN's width, or the shared expert's
    # attention
    heads: int
    kv_heads: int
    head_size: int
    rope_size: int
    rope_theta: float
    gated: bool
    qk_norm: bool
    rope_sections: tuple[int, ...] = ()  # the pairs that rotate by a position's time, row and column
    # DeltaNet
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    conv_taps: int = 0
    grouped: bool = False
    # mixture of experts
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    # other uses
    pooling: str | None = None  # "mean" or "last" in an embedding model, which writes no text
    yarn: Yarn | None = None

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def delta_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.delta_width


def common_sizes(keys: Keys, file: ModelFile) -> dict[str, Any]:
    """Reads the fields that every family has, besides those of its layers."""
    draft_names = (f"blk.{layer_count(keys, file)}.nextn.", "mtp.")
    return {
        "architecture": keys.architecture,
        "vocab": vocabulary_size(file),
        "context_length": keys.size("context_length", most=(1 << 31) - 1),
        "hidden": keys.size("embedding_length"),
        "eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "mtp": draft_layers(keys) > 0 or any(name.startswith(draft_names) for name in file.tensors),
        "pooling": read_pooling(keys),
    }


def draft_layers(keys: Keys) -> int:
    return keys.size("nextn_predict_layers", 0, least=0)


def layer_count(keys: Keys, file: ModelFile) -> int:
    layers = keys.size("block_count", least=0) - draft_layers(keys)
    if not 1 <= layers <= len(file.tensors):
        raise ModelError(
            f"{keys.architecture}.block_count gives {layers} layers for {len(file.tensors)} tensors"
        )
    return layers


def read_pooling(keys: Keys) -> str | None:
    if (kind := keys.size("pooling_type", 0, least=0)) not in POOLINGS:
        raise ModelError(
            f"{keys.architecture}.pooling_type is {kind}; only mean (1) and last-token (3) pooling are "
            "implemented, and no reranker (4)"
        )
    return POOLINGS[kind]


def vocabulary_size(file: ModelFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    rows, tokens = file.tensors["token_embd.weight"].shape[0], file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Strings) and len(tokens) != rows:
        raise ModelError(
            f"the tensor token_embd.weight has {rows} rows, but tokenizer.ggml.tokens has {len(tokens)}"
        )
    return rows
