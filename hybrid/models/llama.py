"""Llama and Qwen3: attention in every layer, and a dense SwiGLU."""

from typing import ClassVar

from hybrid.kernels.ops import Buffer
from hybrid.kernels.tensor import Tensor
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.tensor_layouts import rotary_rows
from hybrid.models.builder import Builder
from hybrid.models.config import Config, common_sizes, layer_count
from hybrid.models.layers.attention import SelfAttention, attention_sizes
from hybrid.models.layers.block import Block, PreNorm
from hybrid.models.layers.ffn import SwiGlu
from hybrid.models.network import Model


class Llama(Model):
    architectures: ClassVar = {"qwen3": "qwen3", "llama": "llama"}

    @classmethod
    def read_config(cls, keys: Keys, file: ModelFile) -> Config:
        return Config(
            **common_sizes(keys, file),
            **attention_sizes(keys),
            recurrent=(False,) * layer_count(keys),
            ffn=keys.size("feed_forward_length"),
            gated=False,
            qk_norm=keys.architecture == "qwen3",
        )

    def block(self, build: Builder, x: Buffer, recurrent: bool) -> Block:
        return Block(
            PreNorm(build, x, "attn_norm"),
            SelfAttention(self.config, build, self.frequencies),
            PreNorm(build, x, "ffn_norm"),
            SwiGlu(self.config, build),
        )

    @classmethod
    def adapt(cls, c: Config, name: str, tensor: Tensor) -> Tensor:
        """Reorders a `llama` file's queries and keys, so that one form of RoPE serves every model."""
        if c.architecture == "llama" and (heads := {"attn_q": c.heads, "attn_k": c.kv_heads}.get(name)):
            tensor = tensor.rows(rotary_rows(heads, c.head_size, c.rope_size))
        return super().adapt(c, name, tensor)
