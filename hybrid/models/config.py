"""Holds a model's sizes and switches. Each family and each layer reads its own from the file's metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybrid.errors import ModelError
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.pooling import ANSWERS, read_pooling
from hybrid.modelfile.strings import Strings
from hybrid.modelfile.yarn import Yarn

# Far above any published model. The kernels rely on these bounds.
MAX_LAYERS, MAX_HEAD_SIZE, MAX_CONV_TAPS, MAX_EXPERTS, MAX_TOP_K = 1024, 1024, 16, 4096, 64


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
    pooling: str | None = None  # "mean" or "last" in an embedding model, "rank" in a reranker
    yarn: Yarn | None = None
    streams: int = 1  # of the residual, each as wide as `hidden`

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def delta_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.delta_width

    @property
    def outputs(self) -> int:
        """The logits in a row: one for each token, or a reranker's for "yes" and "no"."""
        return len(ANSWERS) if self.pooling == "rank" else self.vocab

    @property
    def lookback(self) -> int:
        """How many ids before each token `Model.look_up` reads."""
        return 0

    def with_layers(self, layers: Sequence[int]) -> "Config":
        """Describes the model that has only these layers."""
        return replace(self, recurrent=tuple(self.recurrent[layer] for layer in layers))

    def summary(self) -> dict[str, str]:
        """Gives the rows that `hybrid inspect` shows."""
        delta, head = sum(self.recurrent), ", and an MTP draft head" if self.mtp else ""
        experts = f"{self.top_k} of {self.experts} experts of {self.expert_ffn}, a shared one of "
        rows = {
            "layers": f"{self.layers}: {delta} DeltaNet, {self.layers - delta} attention{head}",
            "hidden": str(self.hidden),
            "attention": f"{self.heads} heads and {self.kv_heads} KV heads of {self.head_size}",
            "DeltaNet": f"{self.value_heads} value heads of {self.value_size}, {self.key_heads} key heads",
            "FFN": f"{experts if self.experts else ''}{self.ffn}",
            "context": f"{self.context_length} tokens",
            "vocabulary": str(self.vocab),
        }
        if self.yarn:
            rows["context"] += f", by YaRN with a factor of {self.yarn.factor:g}"
        if self.pooling == "rank":
            rows["reranker"] = "scores a document by its logits for yes and no"
        elif self.pooling:
            rows["embeddings"] = f"of {self.hidden} values, by {self.pooling} pooling"
        return {name: row for name, row in rows.items() if delta or name != "DeltaNet"}


def common_sizes(keys: Keys, file: ModelFile) -> dict[str, Any]:
    """Reads the fields that every family has, besides those of its layers."""
    draft_names = (f"blk.{layer_count(keys)}.nextn.", "mtp.")
    return {
        "architecture": keys.architecture,
        "vocab": vocabulary_size(file),
        "context_length": keys.size("context_length", most=(1 << 31) - 1),
        "hidden": keys.size("embedding_length"),
        "eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "mtp": draft_layers(keys) > 0 or any(name.startswith(draft_names) for name in file.tensors),
        "pooling": read_pooling(keys, file),
    }


def draft_layers(keys: Keys) -> int:
    return keys.size("nextn_predict_layers", 0, least=0)


def layer_count(keys: Keys) -> int:
    layers = keys.size("block_count", least=0, most=MAX_LAYERS) - draft_layers(keys)
    if layers < 1:
        raise ModelError(f"the model has no layers: see {keys.architecture}.block_count")
    return layers


def vocabulary_size(file: ModelFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    rows, tokens = file.tensors["token_embd.weight"].shape[0], file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Strings) and len(tokens) != rows:
        raise ModelError(
            f"the tensor token_embd.weight has {rows} rows, but tokenizer.ggml.tokens has {len(tokens)}"
        )
    return rows
