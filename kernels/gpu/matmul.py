"""Runs prefill's matmuls on tensor cores. Weights become float16 a tile at a time, in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.unpack import column, weights

STEP = constexpr(128)  # columns: four units
PEAK = constexpr(16384.0)  # what a row's largest input is scaled to


@triton.jit(do_not_specialize=["count"])
def to_halves(
    out: tensor,
    factors: tensor,
    totals: tensor,
    x: tensor,
    norm: tensor,
    count: tensor,
    width: tensor,
    x_stride: tensor,
    eps: tensor,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """norm(x) = factor * (high + low): two float16 rows, [rows, 2, padded width], in the weights' order.

    Each row has its own factor, so no input overflows float16. `totals` gets the sum of each 16 inputs.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x += row * x_stride
    padded = (width + STEP - 1) // STEP * STEP
    squares = tl.full((ROWS, BLOCK), 0, tl.float32)
    peaks = squares + 1e-30
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + at, (row < count) & (at < width), 0.0)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + at, at < width, 0.0)
        peaks = tl.maximum(peaks, tl.abs(values))
    scale = tl.max(peaks, 1, keep_dims=True) / PEAK
    factor = scale
    if norm is not None:
        factor *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    tl.store(factors + row, factor, row < count)

    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        source = at // STEP * STEP + column(at & 63, at >> 6 & 1)
        values = tl.load(x + source, (row < count) & (source < width), 0.0)
        if norm is not None:
            values *= tl.load(norm + source, source < width, 0.0)
        values *= 1 / scale
        high = values.to(tl.float16)
        inside = (row < count) & (at < padded)
        tl.store(out + 2 * row * padded + at, high, inside)
        tl.store(out + (2 * row + 1) * padded + at, (values - high.to(tl.float32)).to(tl.float16), inside)
        half = start // 16 + tl.arange(0, BLOCK // 16)[None, :]
        total = tl.sum(tl.reshape(values, (ROWS, BLOCK // 16, 16)), 2)
        tl.store(totals + row * (padded // 16) + half, total, (row < count) & (half < padded // 16))


@triton.jit
def tile_matmul(
    sums: tensor, row: tensor, unit: tensor, units: tensor, x: tensor, low: tensor, H: constexpr, F: constexpr
) -> tensor:
    """Adds one tile's matmul to the sums. Float weights also add the parts that float16 rounds off."""
    exact = weights(row, unit, units, H, F)
    w, high = exact.to(tl.float16), tl.load(x)
    sums = tl.dot(w, high, sums)
    if F.floats:
        sums = tl.dot(w, tl.load(x + low), sums)
    if F.scales == "f32":
        sums = tl.dot((exact - w.to(tl.float32)).to(tl.float16), high, sums)
    return sums


@triton.jit(do_not_specialize=["count", "units", "sectors", "up_sectors"])
def matmul(
    out: tensor,
    x: tensor,
    factors: tensor,
    w: tensor,
    up: tensor,
    groups: tensor,
    count: tensor,
    outputs: tensor,
    units: tensor,
    out_stride: tensor,
    sectors: tensor,
    up_sectors: tensor,
    F: constexpr,
    UP: constexpr,
    GROUP: constexpr,
    SHARE: constexpr,
    ADD: constexpr,
    ROWS: constexpr,
    TOKENS: constexpr,
) -> None:
    """Computes `ROWS` outputs of `TOKENS` tokens at a time. Strides of weights are in sectors of 8 elements.

    With `groups`, the third axis is the expert, whose row there holds a count and then its tokens.
    """
    start = tl.program_id(1) * ROWS
    first = start + tl.program_id(2).to(tl.int64) * outputs
    rows = tl.arange(0, ROWS)[:, None, None]
    output = start + tl.arange(0, ROWS)[:, None]
    padded = (units + 3) // 4 * STEP
    if groups is not None:
        groups += tl.program_id(2) * GROUP
        count = tl.load(groups)

    for base in range(tl.program_id(0) * TOKENS, count, tl.num_programs(0) * TOKENS):
        index = base + tl.arange(0, TOKENS)[None, :]
        token = tl.minimum(index, count - 1)
        if groups is not None:
            token = tl.load(groups + 1 + token)
        inputs = x + token // SHARE * 2 * padded + tl.arange(0, 64)[:, None]
        sums = tl.full((ROWS, TOKENS), 0, tl.float32)
        up_sums = sums
        for step in range((units + 3) // 4):
            unit = tl.minimum(4 * step + tl.arange(0, 4)[None, :, None], units - 1)
            for H in tl.static_range(2):
                tile = inputs + (step * STEP + 64 * H)
                sums = tile_matmul(sums, w + (first + rows) * sectors * 8, unit, units, tile, padded, H, F)
                if up is not None:
                    up_row = up + (first + rows) * up_sectors * 8
                    up_sums = tile_matmul(up_sums, up_row, unit, units, tile, padded, H, UP)

        factor = tl.load(factors + token // SHARE)
        y = sums * factor
        if up is not None:
            y = y / (1 + tl.exp(-y)) * (up_sums * factor)
        inside = (index < count) & (output < outputs)
        target = out + token * out_stride + output
        if ADD:
            y += tl.load(target, inside)
        tl.store(target, y, inside)
