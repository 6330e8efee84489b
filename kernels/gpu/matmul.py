"""Runs prefill's matmuls on tensor cores: in int8 for quantised weights, and in float16 for float ones."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.activations import STEP
from hybrid.kernels.gpu.unpack import code_bytes, rescaled, scales, signed_codes, weights


@triton.jit
def add_floats(sums: tensor, row: tensor, step: tensor, inputs: tensor, F: constexpr) -> tensor:
    """Adds the products of four units, with the parts that float16 rounds off."""
    units, padded, source, halves, _, _, _ = inputs
    unit = tl.minimum(4 * step + tl.arange(0, 4)[None, :, None], units - 1)
    for H in tl.static_range(2):
        x = halves + source * 2 * padded + step * STEP + 64 * H + tl.arange(0, 64)[:, None]
        exact = weights(row, unit, units, H, F)
        w, high = exact.to(tl.float16), tl.load(x)
        sums = tl.dot(w, tl.load(x + padded), tl.dot(w, high, sums))
        if F.scales == "f32":
            sums = tl.dot((exact - w.to(tl.float32)).to(tl.float16), high, sums)
    return sums


@triton.jit
def by_unit(values: tensor) -> tensor:
    """Turns [rows, 4 units, n] into a tuple of [rows, n]."""
    pairs = tl.reshape(tl.permute(values, (0, 2, 1)), (values.shape[0], values.shape[2], 2, 2))
    even, odd = tl.split(pairs)
    (first, third), (second, fourth) = tl.split(even), tl.split(odd)
    return first, second, third, fourth


@triton.jit
def integer_dot(low: tensor, high: tensor, x: tensor) -> tensor:
    """Multiplies a unit's codes, given as the words of its halves, by `x`, [32, tokens]."""
    return tl.dot(code_bytes(low, high), x, out_dtype=tl.int32).to(tl.float32)


@triton.jit
def add_codes(sums: tensor, row: tensor, step: tensor, inputs: tensor, F: constexpr) -> tensor:
    """Adds the products of four units. Each unit's are exact in integers, and are then scaled.

    An int8 dot spans at least a unit. Where its halves have scales of their own, each is taken beside zeros.
    """
    units, padded, source, _, codes, x_scales, which = inputs
    at = 4 * step + tl.arange(0, 4)[None, :, None]
    unit = tl.minimum(at, units - 1)
    x_scales += tl.reshape(source, (source.numel, 1, 1)) * (padded // 8) + 4 * at
    codes += source * padded + step * STEP + tl.arange(0, 32)[:, None]
    low = by_unit(signed_codes(row, unit, units, which, 0, F))
    high = by_unit(signed_codes(row, unit, units, which, 1, F))
    low_scale = by_unit(scales(row, unit, units, 0, F)[0])
    high_scale = by_unit(scales(row, unit, units, 1, F)[0])
    x_scale = by_unit(tl.load(x_scales))
    for n in tl.static_range(4):
        x = tl.load(codes + 32 * n)
        if F.scaled_by_half:
            y = integer_dot(low[n], 0 * high[n], x) * low_scale[n]
            y += integer_dot(0 * low[n], high[n], x) * high_scale[n]
        else:
            y = integer_dot(low[n], high[n], x) * low_scale[n]
        sums += y * tl.trans(x_scale[n])
    if F.has_minimum:
        for H in tl.static_range(2 if F.scaled_by_half else 1):
            minimum = by_unit(scales(row, unit, units, H, F)[1])
            total = by_unit(tl.load(x_scales + (2 + H if F.scaled_by_half else 1)))
            for n in tl.static_range(4):
                sums -= minimum[n] * tl.trans(total[n])
    return sums


@triton.jit
def add_units(sums: tensor, row: tensor, step: tensor, inputs: tensor, F: constexpr) -> tensor:
    return add_floats(sums, row, step, inputs, F) if F.floats else add_codes(sums, row, step, inputs, F)


@triton.jit(do_not_specialize=["count", "outputs", "units", "sectors", "up_sectors"])
def matmul(
    out: tensor,
    factors: tensor,
    halves: tensor,
    codes: tensor,
    x_scales: tensor,
    w: tensor,
    w_scale: tensor,
    up: tensor,
    up_scale: tensor,
    groups: tensor,
    counting: tensor,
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

    With `groups`, the third axis is the expert, whose row there holds a count and then its tokens. `SHARE`
    and `counting` are as in `matvec`.
    """
    start = tl.program_id(1) * ROWS
    first = start + tl.program_id(2).to(tl.int64) * outputs
    rows = tl.arange(0, ROWS)[:, None, None]
    output = start + tl.arange(0, ROWS)[:, None]
    padded = (units + 3) // 4 * STEP
    which = tl.load(counting + tl.arange(0, 4)[None, None, :])
    if groups is not None:
        groups += tl.program_id(2) * GROUP
        count = tl.load(groups)

    for base in range(tl.program_id(0) * TOKENS, count, tl.num_programs(0) * TOKENS):
        index = base + tl.arange(0, TOKENS)[None, :]
        token = tl.minimum(index, count - 1)
        if groups is not None:
            token = tl.load(groups + 1 + token)
        inputs = (units, padded, token // SHARE, halves, codes, x_scales, which)
        sums = tl.full((ROWS, TOKENS), 0, tl.float32)
        up_sums = sums
        for step in range((units + 3) // 4):
            sums = add_units(sums, w + (first + rows) * sectors * 8, step, inputs, F)
            if up is not None:
                up_sums = add_units(up_sums, up + (first + rows) * up_sectors * 8, step, inputs, UP)

        factor = tl.load(factors + token // SHARE)
        y = rescaled(sums * factor, w_scale, first - start + output)
        if up is not None:
            y = y / (1 + tl.exp(-y)) * rescaled(up_sums * factor, up_scale, first - start + output)
        inside = (index < count) & (output < outputs)
        target = out + token * out_stride + output
        if ADD:
            y += tl.load(target, inside)
        tl.store(target, y, inside)
