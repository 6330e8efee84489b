"""Grouped-query attention with rotary positions. An indexer makes it block-sparse."""

from typing import Any

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.ops import AXES, Attention, Indexer, Program
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.yarn import read_yarn
from hybrid.models.builder import Builder
from hybrid.models.config import MAX_HEAD_SIZE, Config
from hybrid.models.layers.block import Branch


class SelfAttention:
    def __init__(
        self, c: Config, build: Builder, frequencies: Floats, indexer: Indexer | None = None
    ) -> None:
        self.op = Attention(
            c.heads,
            c.kv_heads,
            c.head_size,
            c.gated,
            q_norm=build.norm("attn_q_norm", c.head_size) if c.qk_norm else None,
            k_norm=build.norm("attn_k_norm", c.head_size) if c.qk_norm else None,
            frequencies=build.constant(frequencies),
            kv=build.kv(2, c.kv_heads, c.head_size),
            indexer=indexer,
        )
        kv = c.kv_heads * c.head_size
        rows = {"attn_q": self.op.q_width, "attn_k": kv, "attn_v": kv}
        if indexer:
            rows |= {"indexer.q_proj": indexer.heads * indexer.size, "indexer.k_proj": indexer.size}
        self.project = build.linear(c.hidden, rows)
        self.out = build.linear(c.heads * c.head_size, {"attn_output": c.hidden})
        self.qkv = build.buffer("qkv", self.op.width)
        self.attended = build.buffer("attended", c.heads * c.head_size)

    def record_kv(self, p: Program, branch: Branch) -> None:
        self.project.record(p, self.qkv, branch.x, branch.norm)
        p.append_kv(self.qkv, self.op)

    def record(self, p: Program, branch: Branch, update: bool, last_row: bool) -> None:
        """out · attend(project · u)"""
        self.record_kv(p, branch)
        if last_row:
            p.last_row(*branch.live, self.qkv)
        p.attend(self.attended, self.qkv, self.op)
        self.out.record(p, branch.out, self.attended, add=branch.add)

    def record_commit(self, p: Program) -> None:
        """Records nothing: every pass stores its keys and values, and later rows overwrite rejected ones."""


def rope_frequencies(c: Config, build: Builder) -> Floats:
    """Gives each rotating pair to one axis: time, row and column take turns while their sections last."""
    pairs, sections = np.arange(c.rope_size // 2), np.array(c.rope_sections or (0,) * AXES)
    divisors = c.yarn.divisors(c.rope_size, c.rope_theta) if c.yarn else np.ones(len(pairs), np.float32)
    if build.has("rope_freqs"):
        divisors *= build.floats("rope_freqs", len(pairs))
    by_axis = np.zeros((AXES, len(pairs)), np.float32)
    axes = np.where(pairs // AXES < sections[pairs % AXES], pairs % AXES, 0)
    by_axis[axes, pairs] = c.rope_theta ** -(2 * pairs / c.rope_size) / divisors
    return by_axis


def attention_sizes(keys: Keys) -> dict[str, Any]:
    heads = keys.size("attention.head_count")
    kv_heads = keys.size("attention.head_count_kv", heads)
    size = keys.size("attention.key_length", keys.size("embedding_length") // heads, most=MAX_HEAD_SIZE)
    keys.only("attention.value_length", size)
    rope_size, theta = keys.size("rope.dimension_count", size), keys.positive("rope.freq_base", 10_000.0)
    if heads % kv_heads:
        raise ModelError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if rope_size % 2 or rope_size > size:
        raise ModelError(f"rope.dimension_count is {rope_size}; it must be even and at most {size}")
    if (yarn := read_yarn(keys)) and theta <= 1:
        raise ModelError(f"rope.freq_base is {theta}; YaRN needs it to be above 1")
    rope = {"rope_size": rope_size, "rope_theta": theta, "yarn": yarn}
    return {"heads": heads, "kv_heads": kv_heads, "head_size": size, **rope}
