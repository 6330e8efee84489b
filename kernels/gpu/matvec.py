"""Runs decoding's matmuls on tensor cores. Up to `TOKENS` rows share the work of unpacking each weight.

No weight is rounded: the codes enter the dot as they are, and the scales multiply its float32 results.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.activations import STEP
from hybrid.kernels.gpu.unpack import code_halves, floats, mantissa_scales, rescaled

TOKENS = constexpr(8)  # the columns of the smallest tensor instruction


@triton.jit
def by_lane(values: tensor, LANES: constexpr) -> tensor:
    """Turns [rows * LANES * n] values into [LANES, rows, n], with n = 16 for weights and 1 for scales."""
    N: constexpr = 16 if len(values.shape) == 2 else 1
    return tl.permute(tl.reshape(values, (values.numel // (LANES * N), LANES, N)), (1, 0, 2))


@triton.jit
def add_floats(sums: tensor, w: tensor, stride: tensor, inputs: tensor, F: constexpr) -> tensor:
    at, units, _, highs, lows, _ = inputs
    row = w + tl.arange(0, sums.shape[1])[None, :, None] * stride
    unit = tl.minimum(at + tl.arange(0, sums.shape[0])[:, None, None], units - 1)
    for H in tl.static_range(2):
        exact = floats(row, unit, H, F)
        rounded = exact.to(tl.float16)
        sums = tl.dot(rounded, highs[H], tl.dot(rounded, lows[H], sums))
        if F.scales == "f32":
            sums = tl.dot((exact - rounded.to(tl.float32)).to(tl.float16), highs[H], sums)
    return sums


@triton.jit
def add_codes(sums: tensor, w: tensor, stride: tensor, inputs: tensor, F: constexpr) -> tensor:
    LANES: constexpr = sums.shape[0]
    at, units, which, highs, lows, totals = inputs
    # Rows and lanes share one axis. Given two, Triton's versions disagree on which to spread over a warp.
    pair = tl.arange(0, sums.shape[1] * LANES)[None, :, None]
    row, unit = w + pair // LANES * stride, tl.minimum(at + pair % LANES, units - 1)
    for H in tl.static_range(2):
        if H == 0 or F.scaled_by_half:
            total = totals[H] if F.scaled_by_half else totals[0] + totals[1]
            dots = tl.zeros(sums.shape, tl.float32)
            if not F.has_minimum:  # the offset is then a fixed multiple of the scale
                dots = tl.broadcast_to(total * -(1 + F.zero / (F.step << F.bits)), sums.shape)
        halves = by_lane(code_halves(row, unit, units, which, H, F), LANES)
        dots = tl.dot(halves, highs[H], tl.dot(halves, lows[H], dots))
        if H == 1 or F.scaled_by_half:
            scale, offset = mantissa_scales(row, unit, units, H, F)
            if F.has_minimum:
                sums = tl.fma(total, by_lane(-offset, LANES), sums)
            sums = tl.fma(dots, by_lane(scale, LANES), sums)
    return sums


@triton.jit
def add_units(sums: tensor, w: tensor, stride: tensor, inputs: tensor, F: constexpr) -> tensor:
    """Adds one unit's products for each lane to `sums`, [lanes, rows, tokens]. Spare lanes add zero."""
    return add_floats(sums, w, stride, inputs, F) if F.floats else add_codes(sums, w, stride, inputs, F)


@triton.jit
def join_splits(partials: tensor, sums: tensor) -> tensor:
    """Adds up the sums, [1, rows, tokens], that each split has stored, always in the same order."""
    total = tl.zeros(sums.shape, tl.float32)
    for split in range(tl.num_programs(2)):
        total += tl.load(partials + split * 2 * sums.numel, volatile=True)
    return total


@triton.jit(do_not_specialize=["count", "outputs", "units", "sectors", "up_sectors", "share"])
def matvec(
    out: tensor,
    factors: tensor,
    x: tensor,
    totals: tensor,
    w: tensor,
    w_scale: tensor,
    up: tensor,
    up_scale: tensor,
    experts: tensor,
    counting: tensor,
    partials: tensor,
    arrivals: tensor,
    count: tensor,
    outputs: tensor,
    units: tensor,
    out_stride: tensor,
    sectors: tensor,
    up_sectors: tensor,
    share: tensor,
    F: constexpr,
    UP: constexpr,
    ADD: constexpr,
    ROWS: constexpr,
    LANES: constexpr,
) -> None:
    """Computes `ROWS` outputs of `TOKENS` tokens, or with `experts`, of one token from its own expert.

    A token is a row of `out`, and `share` tokens in turn read one row of the activations. `LANES` units are
    read at a time, each by a dot of its own, so that the warps share out the columns. The grid's third axis
    shares them out further, so that even a matrix of few rows fills the GPU. Those splits leave their sums in
    `partials` and count themselves in `arrivals`, and the last one writes the result. A token's result does
    not depend on the other tokens. `counting` holds 0 to 3.
    """
    start = tl.program_id(0) * ROWS
    first, token = start.to(tl.int64), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[None, None, :]
    if experts is not None:
        first += tl.load(experts + tl.program_id(1)).to(tl.int64) * outputs
        token, count = tl.program_id(1) + tl.arange(0, TOKENS)[None, None, :], tl.program_id(1) + 1
    padded = (units + 3) // 4 * STEP
    x += token // share * 2 * padded + tl.arange(0, 16)[None, :, None]
    totals += token // share * (padded // 16)
    # Triton hands the packed words to the threads that unpack them only if their shifts are loaded too.
    which = tl.load(counting + tl.arange(0, 4)[None, None, :])

    split, splits = tl.program_id(2), tl.num_programs(2)
    sums = tl.zeros((LANES, ROWS, TOKENS), tl.float32)
    up_sums = sums
    for at in range(split * LANES, units, splits * LANES):
        lane = at + tl.arange(0, LANES)[:, None, None]
        half, live = (lane >> 2) * 8 + (lane & 3), (lane < units) & (token < count)
        inputs = (
            at,
            units,
            which,
            (tl.load(x + half * 16, live, 0.0), tl.load(x + half * 16 + 64, live, 0.0)),
            (tl.load(x + padded + half * 16, live, 0.0), tl.load(x + padded + half * 16 + 64, live, 0.0)),
            (tl.load(totals + half, live, 0.0), tl.load(totals + half + 4, live, 0.0)),
        )
        sums = add_units(sums, w + first * sectors * 8, sectors * 8, inputs, F)
        if up is not None:
            up_sums = add_units(up_sums, up + first * up_sectors * 8, up_sectors * 8, inputs, UP)

    y, gain = tl.sum(sums, 0, keep_dims=True), tl.sum(up_sums, 0, keep_dims=True)
    index = tl.arange(0, ROWS)[None, :, None]
    if splits > 1:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        own = partials + (tile * splits * 2 * ROWS + index) * TOKENS + tl.arange(0, TOKENS)[None, None, :]
        tl.store(own + split * 2 * y.numel, y)
        if up is not None:
            tl.store(own + (split * 2 + 1) * y.numel, gain)
        tl.debug_barrier()  # every warp has stored before one thread announces it
        if tl.atomic_add(arrivals + tile, 1) < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        y = join_splits(own, y)
        if up is not None:
            gain = join_splits(own + y.numel, gain)

    factor = tl.load(factors + token // share, token < count)
    y = rescaled(y * factor, w_scale, first + index)
    if up is not None:
        y = y / (1 + tl.exp(-y)) * rescaled(gain * factor, up_scale, first + index)
    inside = (token < count) & (start + index < outputs)
    out += token * out_stride + start + index
    if ADD:
        y += tl.load(out, inside)
    tl.store(out, y, inside)
