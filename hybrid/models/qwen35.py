"""Qwen3.5, its successors and Qwen3-Next: Gated DeltaNet and gated attention, with a dense FFN or experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.ops import Buffer
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.models.builder import Builder
from hybrid.models.config import Config, common_sizes, layer_count
from hybrid.models.layers.attention import SelfAttention, attention_sizes
from hybrid.models.layers.block import Block, PreNorm
from hybrid.models.layers.delta_net import DeltaNet, delta_sizes
from hybrid.models.layers.ffn import feed_forward, ffn_sizes
from hybrid.models.network import Model


class Qwen35(Model):
    architectures: ClassVar[Mapping[str, str]] = {
        "qwen3_5": "qwen35",
        "qwen3_5_moe": "qwen35moe",
        "qwen3_next": "qwen3next",
    }
    hybrid = True
    multimodal: ClassVar[tuple[str, ...]] = ("qwen35", "qwen35moe")
    checkpoint_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "layer_types": ("linear_attention", "full_attention")
    }

    @classmethod
    def read_config(cls, keys: Keys, file: ModelFile) -> Config:
        # Ollama files Qwen3-Next under `qwen35moe` too, where only its tensors tell.
        is_next = keys.architecture == "qwen3next" or any(n.endswith(".ssm_ba.weight") for n in file.tensors)
        return Config(
            **common_sizes(keys, file),
            **attention_sizes(keys),
            **delta_sizes(keys, grouped=is_next),
            **ffn_sizes(keys),
            recurrent=recurrent_layers(keys, layer_count(keys)),
            rope_sections=rope_sections(keys) if keys.architecture in cls.multimodal else (),
            gated=True,
            qk_norm=True,
        )

    def block(self, build: Builder, x: Buffer, recurrent: bool) -> Block:
        c = self.config
        return Block(
            PreNorm(build, x, "attn_norm"),
            DeltaNet(c, build) if recurrent else SelfAttention(c, build, self.frequencies),
            PreNorm(build, x, "post_attention_norm"),
            feed_forward(c, build),
        )


def recurrent_layers(keys: Keys, layers: int) -> tuple[bool, ...]:
    """Says for each layer whether it is DeltaNet. Ollama's files mark those by having no KV heads."""
    kv_heads = keys.get("attention.head_count_kv", 1)
    marked = kv_heads == 0 if isinstance(kv_heads, np.ndarray) and not kv_heads.all() else False
    listed = keys.get("attention.recurrent_layers", marked)
    if listed is False:
        interval = keys.size("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    if not isinstance(listed, np.ndarray) or len(listed) < layers:
        key = "head_count_kv" if listed is marked else "recurrent_layers"
        raise ModelError(f"{keys.architecture}.attention.{key} does not list all {layers} layers")
    return tuple(bool(kind) for kind in listed[:layers])


def rope_sections(keys: Keys) -> tuple[int, ...]:
    """Reads the sections under llama.cpp's name or one of Ollama's. Every published model has the default."""
    for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections"):
        sections = keys.get(key, False)
        if isinstance(sections, np.ndarray) and sections.dtype.kind in "iu" and len(sections) >= 3:
            return tuple(sections[:3].tolist())
        if sections is not False:
            raise ModelError(f"{keys.architecture}.{key} must list three or four whole numbers")
    return (11, 11, 10)
