"""Norms and rotates the heads of attention and of its indexer."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import POSITIONS, Device, blocks, power_of_two
from hybrid.kernels.ops import AXES, Norm

HALF_MAX = constexpr(65504.0)
ROW_POSITIONS, ROTARY_AXES = constexpr(POSITIONS), constexpr(AXES)


@dataclass(frozen=True)
class HeadSizes:
    head: int
    pairs: int  # how many pairs of elements rotate
    gated: bool = False
    quantised: bool = False  # the cache

    @property
    def tile(self) -> int:
        return power_of_two(self.head, 32)

    @property
    def q_stride(self) -> int:
        return self.head * (2 if self.gated else 1)


@triton.jit
def within_half(x: tensor) -> tensor:
    """Clamps to float16's range, and leaves NaN as it is."""
    return tl.where(tl.abs(x) > HALF_MAX, tl.where(x < 0, -HALF_MAX, HALF_MAX), x)


@triton.jit
def rotated(
    x: tensor, live: tensor, position: tensor, norm: tensor, eps: tensor, frequencies: tensor, S: constexpr
) -> tensor:
    """Norms the heads at `x`, [rows, 1], and rotates them by the axes at `position`: [rows, tile]."""
    at = tl.arange(0, S.tile)[None, :]
    first, turns = at < S.pairs, at < 2 * S.pairs
    partner = tl.where(first, at + S.pairs, at - S.pairs)
    own, other = tl.load(x + at, live & (at < S.head), 0.0), tl.load(x + partner, live & turns, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / S.head + eps)
        own *= factor * tl.load(norm + at, at < S.head, 0.0)
        other *= factor * tl.load(norm + partner, turns, 0.0)
    angle = tl.zeros(own.shape, tl.float32)
    for axis in tl.static_range(ROTARY_AXES):
        along = tl.load(position + axis, live, 0).to(tl.float32)
        angle += along * tl.load(frequencies + axis * S.pairs + at % S.pairs, turns, 0.0)
    return own * tl.cos(angle) + tl.where(first, -other, other) * tl.sin(angle)


@triton.jit(do_not_specialize=["count"])
def queries(
    out: tensor,
    x: tensor,
    positions: tensor,
    norm: tensor,
    eps: tensor,
    frequencies: tensor,
    x_stride: tensor,
    count: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    x += row * x_stride + head * S.q_stride
    q = rotated(x, row < count, positions + row * ROW_POSITIONS + 1, norm, eps, frequencies, S)
    out += (row * tl.num_programs(1) + head) * S.tile + tl.arange(0, S.tile)[None, :]
    tl.store(out, within_half(q), row < count)


def rotation(norm: Norm | None, frequencies: torch.Tensor) -> tuple[object, ...]:
    """Gives the arguments that a kernel passes on to `rotated`."""
    return norm and norm.weight, norm.eps if norm else 0.0, frequencies


def rotate_queries(
    device: Device,
    out: torch.Tensor,
    x: torch.Tensor,
    positions: torch.Tensor,
    by: tuple[object, ...],
    s: HeadSizes,
) -> None:
    """Fills `out`, [rows, heads, tile], from the first columns of `x`. `by` is what `rotation` gave."""
    rows, tile = len(x), device.tile(1, len(x))
    args = (out, x, positions, *by, x.stride(0), rows)
    device.launch(queries, (blocks(rows, tile), out.shape[1]), *args, S=s, ROWS=tile)
