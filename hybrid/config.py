"""A model's sizes and switches, from its file's metadata."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.errors import ModelError
from hybrid.header import ModelFile

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
ARCHITECTURES = (*HYBRIDS, "qwen3", "llama")
MAX_SIZE = 1 << 24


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

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size * (2 if self.gated else 1)

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def delta_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.delta_width


@dataclass(frozen=True)
class Keys:
    """The metadata under the architecture's prefix, with each value's kind checked."""

    file: ModelFile
    architecture: str

    def get(self, key: str, default: Any = None) -> Any:
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise ModelError(f"the key {self.architecture}.{key} is missing")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or not least <= value <= MAX_SIZE:
            raise ModelError(f"{self.architecture}.{key} is {value!r:.40}; it must be {least} to {MAX_SIZE}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ModelError(f"{self.architecture}.{key} is {value!r:.40}; it must be a positive number")
        return float(value)


def read_config(file: ModelFile) -> Config:
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ModelError(f"the architecture {architecture!r:.40} is not one of {', '.join(ARCHITECTURES)}")
    keys, hybrid = Keys(file, architecture), architecture in HYBRIDS
    layers = keys.size("block_count", least=0) - keys.size("nextn_predict_layers", 0, least=0)
    if layers < 1:
        raise ModelError(f"the model has no layers: see {architecture}.block_count")
    if "token_embd.weight" not in file.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    if layers > len(file.tensors):
        raise ModelError(f"{architecture}.block_count gives {layers} layers for {len(file.tensors)} tensors")

    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", hidden // heads)
    experts = keys.size("expert_count", 0, least=0)
    config = Config(
        architecture=architecture,
        vocab=file.tensors["token_embd.weight"].shape[0],
        context_length=keys.size("context_length"),
        hidden=hidden,
        eps=keys.positive("attention.layer_norm_rms_epsilon"),
        recurrent=recurrent_layers(keys, layers) if hybrid else (False,) * layers,
        mtp=f"blk.{layers}.nextn.eh_proj.weight" in file.tensors,
        ffn=keys.size("expert_shared_feed_forward_length" if experts else "feed_forward_length"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        rope_size=keys.size("rope.dimension_count", head_size),
        rope_theta=keys.positive("rope.freq_base", 10_000.0),
        gated=hybrid,
        qk_norm=architecture != "llama",
        **(delta_sizes(keys) if hybrid else {}),
        experts=experts,
        top_k=keys.size("expert_used_count") if experts else 0,
        expert_ffn=keys.size("expert_feed_forward_length") if experts else 0,
    )
    check(config)
    return config


def recurrent_layers(keys: Keys, layers: int) -> tuple[bool, ...]:
    listed = keys.get("attention.recurrent_layers", False)
    if listed is False:
        interval = keys.size("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    if not isinstance(listed, np.ndarray) or len(listed) < layers:
        raise ModelError(f"{keys.architecture}.attention.recurrent_layers does not list all {layers} layers")
    return tuple(bool(kind) for kind in listed[:layers])


def delta_sizes(keys: Keys) -> dict[str, Any]:
    value_heads = keys.size("ssm.time_step_rank")
    return {
        "key_heads": keys.size("ssm.group_count"),
        "value_heads": value_heads,
        "key_size": keys.size("ssm.state_size"),
        "value_size": keys.size("ssm.inner_size", least=value_heads) // value_heads,
        "conv_taps": keys.size("ssm.conv_kernel", least=2),
        "grouped": keys.architecture == "qwen3next",
    }


def check(c: Config) -> None:
    if c.heads % c.kv_heads:
        raise ModelError(f"{c.heads} attention heads cannot share {c.kv_heads} KV heads evenly")
    if c.key_heads and c.value_heads % c.key_heads:
        raise ModelError(f"{c.value_heads} DeltaNet value heads cannot share {c.key_heads} key heads evenly")
    if c.rope_size % 2 or c.rope_size > c.head_size:
        raise ModelError(f"rope.dimension_count is {c.rope_size}; it must be even and at most {c.head_size}")
    if c.top_k > c.experts:
        raise ModelError(f"expert_used_count is {c.top_k}, but there are only {c.experts} experts")
