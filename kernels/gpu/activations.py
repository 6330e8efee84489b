"""Norms a matmul's input, and converts it to the forms that tensor cores take.

Each row is divided by a factor of its own, so that no value overflows float16. Then it becomes:

    halves   two float16 rows, high + low, in the order of `unpack.column`: for decoding, and float weights
    bytes    int8, in the order of `unpack.byte_column`, with a scale for each unit: for prefill otherwise
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.unpack import byte_column, column
from hybrid.kernels.ops import Norm

MATVEC_ROWS = 16  # up to here `matmul`'s tiles would be mostly empty, and too few to fill a GPU
STEP = constexpr(128)  # columns: four units
PEAK = constexpr(16384.0)  # what a row's largest input is scaled to


class Activations(NamedTuple):
    factors: torch.Tensor  # [rows]
    halves: torch.Tensor | None  # [rows, high | low, padded width]
    totals: torch.Tensor | None  # [rows, padded width / 16]: the sum of each 16 halves
    bytes: torch.Tensor | None  # [rows, padded width]
    scales: torch.Tensor | None  # [rows, units, 4]: the scale, the sum of the unit, and of each half


@triton.jit
def weighted(x: tensor, norm: tensor, at: tensor, live: tensor, width: tensor) -> tensor:
    values = tl.load(x + at, live & (at < width), 0.0)
    if norm is not None:
        values *= tl.load(norm + at, at < width, 0.0)
    return values


@triton.jit
def store_halves(out: tensor, totals: tensor, x: tensor, start: tensor, live: tensor, padded: tensor) -> None:
    """Stores `x`, [rows, block], from column `start` on."""
    BLOCK: constexpr = x.shape[1]
    at, half = start + tl.arange(0, BLOCK)[None, :], start // 16 + tl.arange(0, BLOCK // 16)[None, :]
    high = x.to(tl.float16)
    tl.store(out + at, high, live & (at < padded))
    tl.store(out + padded + at, (x - high.to(tl.float32)).to(tl.float16), live & (at < padded))
    total = tl.sum(tl.reshape(x, (x.shape[0], BLOCK // 16, 16)), 2)
    tl.store(totals + half, total, live & (half < padded // 16))


@triton.jit
def store_bytes(out: tensor, scales: tensor, x: tensor, start: tensor, live: tensor, padded: tensor) -> None:
    """Stores `x`, [rows, block], from column `start` on. A unit's scale is NaN if any of its values is."""
    UNITS: constexpr = x.shape[1] // 32
    at, unit = start + tl.arange(0, 32 * UNITS)[None, :], start // 32 + tl.arange(0, UNITS)[None, :]
    units = tl.reshape(x, (x.shape[0], UNITS, 32))
    scale = tl.max(tl.abs(units), 2) / 127 + 0 * tl.sum(units, 2)
    rounded = tl.floor(units / tl.maximum(scale, 1e-30)[:, :, None] + 0.5)
    tl.store(out + at, tl.reshape(rounded, x.shape).to(tl.int8), live & (at < padded))
    first, second = tl.split(tl.sum(tl.reshape(rounded, (x.shape[0], UNITS, 2, 16)), 3))
    fields = (scale, (first + second) * scale, first * scale, second * scale)
    for index in tl.static_range(4):
        tl.store(scales + 4 * unit + index, fields[index], live & (unit < padded // 32))


@triton.jit(do_not_specialize=["count"])
def convert(
    factors: tensor,
    halves: tensor,
    totals: tensor,
    codes: tensor,
    scales: tensor,
    x: tensor,
    norm: tensor,
    count: tensor,
    width: tensor,
    x_stride: tensor,
    eps: tensor,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Fills the first arguments, which are the fields of `Activations`, for `ROWS` rows of `x`."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x, live, padded = x + row * x_stride, row < count, (width + STEP - 1) // STEP * STEP
    squares = tl.full((ROWS, BLOCK), 0, tl.float32)
    peaks = squares + 1e-30
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        if norm is not None:
            values = tl.load(x + at, live & (at < width), 0.0)
            squares += values * values
        peaks = tl.maximum(peaks, tl.abs(weighted(x, norm, at, live, width)))
    divisor = tl.max(peaks, 1, keep_dims=True) / PEAK
    factor = divisor
    if norm is not None:
        factor *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    tl.store(factors + row, factor, live)

    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        if halves is not None:
            source = at // STEP * STEP + column(at & 63, at >> 6 & 1)
            values = weighted(x, norm, source, live, width) * (1 / divisor)
            store_halves(
                halves + 2 * row * padded, totals + row * (padded // 16), values, start, live, padded
            )
        if codes is not None:
            values = weighted(x, norm, byte_column(at), live, width) * (1 / divisor)
            store_bytes(codes + row * padded, scales + row * (padded // 8), values, start, live, padded)


def activations(
    device: Device, rows: int, x: torch.Tensor, norm: Norm | None, halves: bool, codes: bool, per_row: int
) -> Activations:
    """Converts to the forms that are asked for. `x` has `per_row` rows for each of the step's `rows`."""
    width, count, tile = x.shape[1], rows * per_row, device.tile(1, rows)
    padded = blocks(width, STEP.value) * STEP.value
    most = (MAX_ROWS if rows > MATVEC_ROWS else MATVEC_ROWS) * per_row
    out = Activations(
        device.scratch("factors", most),
        device.scratch("halves", most, 2, padded, dtype=torch.float16) if halves else None,
        device.scratch("totals", most, padded // 16) if halves else None,
        device.scratch("bytes", most, padded, dtype=torch.int8) if codes else None,
        device.scratch("scales", most, padded // 32, 4) if codes else None,
    )
    args = (*out, x, norm and norm.weight, count, width, x.stride(0), norm.eps if norm else 0.0)
    block = min(2048, power_of_two(padded))
    device.launch(convert, (blocks(count, tile),), *args, ROWS=tile, BLOCK=block, num_warps=8)
    return out
