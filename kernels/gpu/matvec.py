"""Runs decoding's matmuls: each weight is read once, and everything else stays in registers."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.unpack import half


@triton.jit
def half_dot(row: tensor, inputs: tensor, UNITS: constexpr, H: constexpr, F: constexpr) -> tensor:
    """Sums half of each unit. The scale multiplies 16 products at once, and the offset the inputs' total."""
    unit, xs, total, one = inputs
    values, scale, offset = half(row, unit, UNITS, one, H, F)
    products = values[0] * xs[0] + values[1] * xs[1] + values[2] * xs[2] + values[3] * xs[3]
    sums = tl.sum(products, 2, keep_dims=True)
    if not F.floats:
        sums = sums * scale - total * offset
    return sums


@triton.jit(do_not_specialize=["slots", "outputs"])
def matvec(
    out: tensor,
    x: tensor,
    w: tensor,
    up: tensor,
    norm: tensor,
    experts: tensor,
    slots: tensor,
    outputs: tensor,
    out_stride: tensor,
    x_stride: tensor,
    eps: tensor,
    one: tensor,
    COLUMNS: constexpr,
    F: constexpr,
    STRIDE: constexpr,
    UP: constexpr,
    UP_STRIDE: constexpr,
    SHARE: constexpr,
    ADD: constexpr,
    ROWS: constexpr,
    LANES: constexpr,
) -> None:
    """Computes `ROWS` outputs of one slot, a row of `out`. `SHARE` slots in turn read one row of `x`.

    A thread takes one unit of every row. Slots vary fastest, so all but one find the weights in cache.
    """
    UNITS: constexpr = (COLUMNS + 31) // 32
    slot = tl.program_id(0) % slots
    start = tl.program_id(0) // slots * ROWS
    first = start.to(tl.int64)
    if experts is not None:
        first += tl.load(experts + slot).to(tl.int64) * outputs
    x += slot // SHARE * x_stride
    # Rows and lanes share one axis. Given two, Triton's versions disagree on which to spread over a warp.
    pair = tl.arange(0, ROWS * LANES)[None, :, None]
    row = pair // LANES

    sums = tl.full((1, ROWS * LANES, 1), 0, tl.float32)
    up_sums = sums
    squares = tl.full((1, LANES, 4), 0, tl.float32)
    for at in range(0, UNITS, LANES):
        unit = tl.minimum(at + pair % LANES, UNITS - 1)  # spare lanes multiply the last unit by zero
        columns = (at + tl.arange(0, LANES)[None, :, None]) * 32 + tl.arange(0, 4)[None, None, :]
        for H in tl.static_range(2):
            xs = ()  # type: tuple[tensor, ...]
            for b in tl.static_range(4):
                column = columns + (16 * H + 4 * b)
                values = tl.load(x + column, column < COLUMNS, 0.0)
                if norm is not None:
                    squares += values * values
                    values *= tl.load(norm + column, column < COLUMNS, 0.0)
                xs += (tl.reshape(tl.broadcast_to(values, (ROWS, LANES, 4)), (1, ROWS * LANES, 4)),)
            inputs = (unit, xs, tl.sum(xs[0] + xs[1] + xs[2] + xs[3], 2, keep_dims=True), one)
            sums += half_dot(w + first * STRIDE + row * STRIDE, inputs, UNITS, H, F)
            if up is not None:
                up_sums += half_dot(up + first * UP_STRIDE + row * UP_STRIDE, inputs, UNITS, H, UP)

    factor = 1.0
    if norm is not None:
        factor = tl.rsqrt(tl.sum(squares) / COLUMNS + eps)
    y = tl.sum(tl.reshape(sums, (ROWS, LANES)), 1) * factor
    if up is not None:
        y = y / (1 + tl.exp(-y)) * (tl.sum(tl.reshape(up_sums, (ROWS, LANES)), 1) * factor)
    rows = tl.arange(0, ROWS)
    out += slot * out_stride + start + rows
    if ADD:
        y += tl.load(out, start + rows < outputs)
    tl.store(out, y, start + rows < outputs)
