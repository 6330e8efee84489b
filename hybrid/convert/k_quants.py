"""Quantises to Q4_K, Q5_K and Q6_K, which the `gguf` package can only decode.

A block is 256 weights in groups of 32 (16 in Q6_K). Each group has a scale, and in Q4_K and Q5_K an offset,
which are small integers times the block's float16 units. A group's scale is found by search: round the group
to each of several grids, fit a line through the result by weighted least squares, and keep the best fit.

Arrays here are [weights in a group, groups], so that NumPy's inner loops run along the long axis.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hybrid import host
from hybrid.kernels import weight_types
from hybrid.kernels.weight_types import Bytes, Floats, Type

BLOCKS = 256  # in one task, whose arrays then fit a core's L2 cache
STRETCHES = np.linspace(-1, 1, 11, dtype=np.float32)  # each grid has this many more steps than the codes do


def quantize(values: Floats, kind: Type) -> Bytes:
    """Encodes [..., weights in a row] as [..., bytes in a row]. K-quants take every core."""
    if kind not in ENCODERS:
        return weight_types.quantize(values, kind)
    blocks = values.reshape(-1, kind.block)
    with ThreadPoolExecutor(host.default_threads()) as pool:
        encoded = pool.map(ENCODERS[kind], np.split(blocks, range(BLOCKS, len(blocks), BLOCKS)))
        return np.concatenate(list(encoded)).reshape(*values.shape[:-1], -1)


def with_offsets(bits: int, blocks: Floats) -> Bytes:
    """Q4_K and Q5_K: the two units, 12 bytes of 6-bit scales and offsets, any fifth bits, and the nibbles."""
    x, top = np.ascontiguousarray(blocks.reshape(-1, 32).T), (1 << bits) - 1
    scale, offset = fit_lines(x, top)
    (unit, scales), (offset_unit, offsets) = in_units(scale, 8, 0, 63), in_units(offset, 8, 0, 63)
    codes = by_group(rounded(x + (offset_unit * offsets).ravel(), ratio(1, (unit * scales).ravel()), 0, top))
    s, o = scales.astype(np.uint8), offsets.astype(np.uint8)
    packed = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (s, o)] + [s[:, 4:] & 15 | o[:, 4:] << 4]
    fifths = [pack(codes.reshape(-1, 8, 32) >> 4, 1)] if bits == 5 else []
    nibbles = pack(codes.reshape(-1, 4, 2, 32) & 15, 4)
    return np.hstack([unit.view(np.uint8), offset_unit.view(np.uint8), *packed, *fifths, nibbles])


def six_bits(blocks: Floats) -> Bytes:
    """Q6_K: the low nibbles, the top two bits, 16 signed scales and their unit. A code of 32 is zero."""
    x = np.ascontiguousarray(blocks.reshape(-1, 16).T)
    unit, scales = in_units(fit_scales(x, 32), 16, -128, 127)
    codes = by_group(rounded(x, ratio(1, (unit * scales).ravel()), -32, 31) + 32)
    low, high = pack(codes.reshape(-1, 2, 2, 64) & 15, 4), pack(codes.reshape(-1, 2, 4, 32) >> 4, 2)
    return np.hstack([low, high, scales.astype(np.int8).view(np.uint8), unit.view(np.uint8)])


def fit_lines(x: Floats, top: int) -> tuple[Floats, Floats]:
    """Finds each group's scale and offset, neither negative, so that x is near scale * code - offset."""
    weight = np.abs(x) + np.sqrt(dot(x, x) / len(x))  # large weights matter more to the model
    weight *= ratio(1, weight.sum(0))
    mean, high, offset = dot(weight, x), x.max(0), -np.minimum(x.min(0), 0)
    scale, least = (high + offset) / top, np.full_like(mean, np.inf)
    for stretch in STRETCHES:
        codes = rounded(x + offset, ratio(top + stretch, high + offset), 0, top)
        weighted = weight * codes
        c, cc, cx = weighted.sum(0), dot(weighted, codes), dot(weighted, x)
        shift = np.maximum(ratio(cx - c * mean, np.maximum(cc - c * c, 1e-3)) * c - mean, 0)
        slope = np.maximum(ratio(cx + shift * c, cc), 0)
        error = shift * (shift + 2 * mean) - slope * (cx + shift * c)  # less the mean square of x
        better, least = error < least, np.minimum(error, least)
        scale, offset = np.where(better, slope, scale), np.where(better, shift, offset)
    return scale, offset


def fit_scales(x: Floats, half: int) -> Floats:
    """Finds each group's scale, so that x is near scale * code, with codes from -half to half - 1."""
    largest = extreme(x, 0)
    weight = np.square(x * ratio(1, largest))
    scale, most = np.zeros_like(largest), np.zeros_like(largest)
    for stretch in STRETCHES:
        codes = rounded(x, ratio(-half - stretch, largest), -half, half - 1)
        weighted = weight * codes
        cx = dot(weighted, x)
        slope = ratio(cx, dot(weighted, codes))
        scale, most = np.where(slope * cx > most, slope, scale), np.maximum(slope * cx, most)
    return scale


def in_units(values: Floats, groups: int, low: int, high: int) -> tuple[NDArray[np.float16], Floats]:
    """Gives each block a float16 unit, [blocks, 1], and its groups' values as multiples, [blocks, groups]."""
    values = values.reshape(-1, groups)
    unit = (extreme(values, 1) / (low or high)).astype(np.float16)[:, None]
    return unit, rounded(values, ratio(1, unit.astype(np.float32)), low, high)


def extreme(values: Floats, axis: int) -> Floats:
    """Returns the value of largest magnitude, with its sign."""
    low, high = values.min(axis), values.max(axis)
    return np.asarray(np.where(high > -low, high, low))


def rounded(values: Floats, factor: Floats, low: int, high: int) -> Floats:
    codes = values * factor
    np.rint(codes, out=codes).clip(low, high, out=codes)
    return codes


def ratio(a: Floats | float, b: Floats) -> Floats:
    """Divides, giving zero where `b` is zero or so small that the result might overflow."""
    return np.divide(a, b, out=np.zeros_like(b), where=np.abs(b) > 1e-20)


def dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def by_group(codes: Floats) -> Bytes:
    return codes.T.astype(np.uint8, order="C")


def pack(codes: NDArray[np.integer], bits: int) -> Bytes:
    """Packs [blocks, ..., codes in a byte, bytes] into [blocks, bytes], the first code in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(codes << shifts, axis=-2)).reshape(len(codes), -1)


ENCODERS: dict[Type, Callable[[Floats], Bytes]] = {
    Type.Q4_K: partial(with_offsets, 4),
    Type.Q5_K: partial(with_offsets, 5),
    Type.Q6_K: six_bits,
}
