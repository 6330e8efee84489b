"""Runs Gated DeltaNet one row after another in a single kernel: for decoding and short verification."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels import ops
from hybrid.kernels.gpu.convolution import advance_history, convolve
from hybrid.kernels.gpu.device import power_of_two

L2_EPS = constexpr(ops.L2_EPS)


@dataclass(frozen=True)
class DeltaSizes:
    """What a kernel is compiled for. Head counts are left out, so all Qwen3.5 sizes share the kernels."""

    key_size: int
    value_size: int
    taps: int
    grouped: bool
    sigmoid_gate: bool

    @property
    def key_tile(self) -> int:
        return power_of_two(self.key_size, 32)

    @property
    def value_tile(self) -> int:
        return power_of_two(self.value_size, 32)


@triton.jit
def key_head_of(head: tensor, key_heads: tensor, heads: tensor, S: constexpr) -> tensor:
    return head // (heads // key_heads) if S.grouped else head % key_heads


@triton.jit
def gates(x: tensor, a: tensor, dt_bias: tensor, head: tensor, heads: tensor) -> tuple[tensor, tensor]:
    """Computes beta and log(decay). `x` points at the first beta of each row."""
    alpha = tl.load(x + heads + head) + tl.load(dt_bias + head)
    small = tl.exp(-tl.abs(alpha))
    softplus = tl.maximum(alpha, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return 1 / (1 + tl.exp(-tl.load(x + head))), tl.load(a + head) * softplus


@triton.jit
def gated(o: tensor, gate: tensor, inside: tensor, norm: tensor, eps: tensor, S: constexpr) -> tensor:
    """Computes rms(o) * silu(gate), or with a sigmoid in its place, for [rows, value tile]."""
    j, z = tl.arange(0, S.value_tile)[None, :], tl.load(gate, inside, 0.0)
    o *= tl.rsqrt(tl.sum(o * o, 1, keep_dims=True) / S.value_size + eps)
    return o * tl.load(norm + j, j < S.value_size, 0.0) * ((1 if S.sigmoid_gate else z) / (1 + tl.exp(-z)))


@triton.jit(do_not_specialize=["count", "update"])
def recur(
    out: tensor,
    state: tensor,
    arrivals: tensor,
    norm: tensor,
    out_stride: tensor,
    eps: tensor,
    x: tensor,
    history: tensor,
    taps: tensor,
    a: tensor,
    dt_bias: tensor,
    x_stride: tensor,
    key_heads: tensor,
    heads: tensor,
    count: tensor,
    update: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    """Runs the whole layer for one value head, whose state stays in registers from first row to last.

    `x` is [count, q | k | v | gate | beta | alpha] and `out` is [count, heads * value size]. The recurrent
    state is [heads, key size, value size], the conv's history [taps - 1, channels] and its weights
    [taps, channels]. `a` and `dt_bias` are [heads]. `arrivals`, [key heads], counts the programs that have
    finished with a key head's history, so that the last one may advance it.
    """
    head = tl.program_id(0)
    key_head = key_head_of(head, key_heads, heads, S)
    keys, values = key_heads * S.key_size, heads * S.value_size
    channels = 2 * keys + values
    source = (x, x_stride, history, taps, channels)
    i, j = tl.arange(0, S.key_tile), tl.arange(0, S.value_tile)
    in_key, in_value = i < S.key_size, j < S.value_size
    q_at, v_at = key_head * S.key_size + i, head * S.value_size + j

    state += (head * S.key_size + i[:, None]) * S.value_size + j[None, :]
    s = tl.load(state, in_key[:, None] & in_value[None, :], 0.0)
    rows = tl.arange(0, ROWS)[:, None]
    live = rows < count
    ks = convolve(source, rows, keys + q_at[None, :], live & in_key[None, :], S.taps)
    ks *= tl.rsqrt(tl.sum(ks * ks, 1, keep_dims=True) + L2_EPS)
    vs = convolve(source, rows, 2 * keys + v_at[None, :], live & in_value[None, :], S.taps)
    qs = convolve(source, rows, q_at[None, :], live & in_key[None, :], S.taps)
    qs *= tl.rsqrt((tl.sum(qs * qs, 1, keep_dims=True) + L2_EPS) * S.key_size)
    os = tl.full((ROWS, S.value_tile), 0, tl.float32)

    for row in range(count):
        k, v = tl.sum(tl.where(rows == row, ks, 0.0), 0)[:, None], tl.sum(tl.where(rows == row, vs, 0.0), 0)
        beta, log_decay = gates(x + row * x_stride + channels + values, a, dt_bias, head, heads)
        s *= tl.exp(log_decay)
        s += k * (beta * (v - tl.sum(s * k, 0)))[None, :]
        q = tl.sum(tl.where(rows == row, qs, 0.0), 0)[:, None]
        os = tl.where(rows == row, tl.sum(s * q, 0, keep_dims=True), os)

    inside = live & in_value[None, :]
    y = gated(os, x + rows * x_stride + channels + v_at[None, :], inside, norm, eps, S)
    tl.store(out + rows * out_stride + v_at[None, :], y, inside)
    if update != 0:
        tl.debug_barrier()
        tl.store(state, s, in_key[:, None] & in_value[None, :])
        # Value heads share a key head's conv state, so the last of them to get here advances it.
        last = tl.atomic_add(arrivals + key_head, 1) == heads // key_heads - 1
        advance_history(source, count, 2 * keys + v_at, in_value, S.taps - 1)
        if last:
            advance_history(source, count, q_at, in_key, S.taps - 1)
            advance_history(source, count, keys + q_at, in_key, S.taps - 1)
            tl.store(arrivals + key_head, 0)
