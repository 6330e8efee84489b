"""Reads the layout that `formats.py` draws, inside a kernel.

Each function takes half `H` of some units, [1, units, 1], of some rows, [rows, 1, 1], of `units` units.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.intrinsics import and_or, pick_bytes

ONE = constexpr(0x3F800000)  # the bits of 1.0
HALF_ONES = constexpr(0x3C003C00)  # the bits of 1.0 in float16, twice
TOP_BITS = constexpr(0x80808080 - (1 << 32))  # of each byte


@triton.jit
def plane(words: tensor, unit: tensor, which: tensor, H: constexpr, BITS: constexpr) -> tensor:
    """[rows, units, 4] words, each with one field in each byte. `which`, [1, 1, 4], holds 0 to 3."""
    i = tl.arange(0, 4)[None, None, :]
    if BITS >= 4:
        fields = tl.load(words + (unit * BITS + 4 * H % BITS + i)) >> (4 * H // BITS * BITS)
    else:
        fields = tl.load(words + (unit * BITS + H * BITS // 2)) >> ((4 * H + which) * BITS & 7)
    if BITS < 8:
        fields &= ((1 << BITS) - 1) * 0x01010101
    return fields


@triton.jit
def codes(row: tensor, unit: tensor, units: tensor, which: tensor, H: constexpr, F: constexpr) -> tensor:
    """Loads [rows, units, 4] words. Byte `b` of word `i` is the code of the unit's column `16H + 4b + i`."""
    if F.table is None:
        words = plane(row, unit, which, H, F.low)
        if F.high:
            words |= plane(row + units * F.low, unit, which, H, F.high) << F.low
    else:
        indexes = tl.load(row + (unit * 4 + tl.arange(0, 4)[None, None, :])) >> 16 * H
        zeros = tl.zeros(indexes.shape, tl.int32)
        first = pick_bytes(zeros + F.table_words[0], zeros + F.table_words[1], indexes & 0x7777)
        last = pick_bytes(zeros + F.table_words[2], zeros + F.table_words[3], indexes & 0x7777)
        words = pick_bytes(first, last, indexes >> 1 & 0x4444 | 0x3210)
    return words


@triton.jit
def scales(row: tensor, unit: tensor, units: tensor, H: constexpr, F: constexpr) -> tuple[tensor, tensor]:
    """Loads a scale and a minimum, [rows, units, 1]: weight = scale * (step * code - zero) - minimum."""
    words = row + units * (F.low + F.high)
    if F.scales == "unit":
        block = unit // F.block_units
        pair = tl.load(words + (block >> 1)) >> (block & 1) * 16
    elif F.scales == "unit_min" or F.scales == "wide":
        pair = tl.load(words + unit)
    else:
        pair = tl.load(words + (units // 2 + (unit >> 3)))
        small = tl.load(words + (unit >> 1)) >> (unit & 1) * 16
    scale = pair.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    minimum = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if F.scales == "unit":
        minimum = 0.0
    elif F.scales == "wide":
        scale, minimum = (pair >> 16 * H << 16).to(tl.float32, bitcast=True), 0.0
    elif F.scales == "pair":
        scale *= (small & 255).to(tl.float32)
        minimum *= (small >> 8 & 255).to(tl.float32)
    elif F.scales == "halves":
        scale *= (small << 24 - 8 * H >> 24).to(tl.float32)
        minimum = 0.0
    elif F.scales == "nibbles":
        scale *= (small >> 8 * H & 15).to(tl.float32)
        minimum *= (small >> 8 * H + 4 & 15).to(tl.float32)
    return scale * F.factor, minimum


@triton.jit
def mantissa_scales(
    row: tensor, unit: tensor, units: tensor, H: constexpr, F: constexpr
) -> tuple[tensor, tensor]:
    """Loads a scale and an offset, [rows, units, 1]: weight = (1 + code / 2^bits) * scale - offset.

    That is what a code reads as in a mantissa. Converting integers would be slower than memory.
    """
    scale, minimum = scales(row, unit, units, H, F)
    return scale * (F.step << F.bits), scale * ((F.step << F.bits) + F.zero) + minimum


@triton.jit
def rescaled(y: tensor, scale: tensor, row: tensor) -> tensor:
    """Applies `Part.scale`, if there is one, to the results of these rows of weights."""
    return y if scale is None else y * tl.load(scale + row)


@triton.jit
def interleave(values: tensor) -> tensor:
    """Merges a tensor for each `b`, [rows, units, 4], into [rows, 16 * units], as `column` describes.

    In that order, word `i` holds just what one thread gives a tensor instruction.
    """
    joined = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    return tl.reshape(tl.permute(joined, (0, 1, 4, 2, 3)), (joined.shape[0], 16 * joined.shape[1]))


@triton.jit
def column(at: tensor, H: tensor) -> tensor:
    """Finds the column that element `at` of a half holds, counted from its first unit."""
    return (at >> 4) * 32 + 16 * H + (at & 1) * 8 + (at >> 3 & 1) * 4 + (at >> 1 & 3)


@triton.jit
def code_halves(
    row: tensor, unit: tensor, units: tensor, which: tensor, H: constexpr, F: constexpr
) -> tensor:
    """Loads 1 + code / 2^bits as float16, [rows, 16 * units], two codes to a shift and a mask."""
    MASK: constexpr = ((1 << F.bits) - 1 << 10 - F.bits) * 0x10001
    words = codes(row, unit, units, which, H, F)
    even = and_or(words << 10 - F.bits, MASK, HALF_ONES)
    odd = and_or(words >> F.bits - 2 if F.bits > 1 else words << 1, MASK, HALF_ONES)
    pairs = (even.to(tl.int16), odd.to(tl.int16), (even >> 16).to(tl.int16), (odd >> 16).to(tl.int16))
    return interleave(pairs).to(tl.float16, bitcast=True)


@triton.jit
def byte_column(at: tensor) -> tensor:
    """Finds the column that element `at` of a row of `code_bytes` holds."""
    return at & ~15 | (at & 3) * 4 | at >> 2 & 3


@triton.jit
def signed_codes(
    row: tensor, unit: tensor, units: tensor, which: tensor, H: constexpr, F: constexpr
) -> tensor:
    """Loads words as `codes` does, whose bytes are step * code - zero in two's complement."""
    words = codes(row, unit, units, which, H, F) * F.step
    return (words + (128 - F.zero) * 0x01010101) ^ TOP_BITS if F.zero else words


@triton.jit
def code_bytes(first: tensor, second: tensor) -> tensor:
    """Turns the words of a unit's two halves, each [rows, 4], into int8, [rows, 32]."""
    words = tl.permute(tl.join(first, second), (0, 2, 1))
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (first.shape[0], 32))


@triton.jit
def floats(row: tensor, unit: tensor, H: constexpr, F: constexpr) -> tensor:
    """Loads weights of a float format as float32, 16 along the last axis."""
    values = tl.load(row + (unit * 32 + 16 * H + tl.arange(0, 16)[None, None, :]))
    if F.scales == "bf16":
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def weights(row: tensor, unit: tensor, units: tensor, H: constexpr, F: constexpr) -> tensor:
    """Loads the weights as float32, [rows, 16 * units]."""
    if F.floats:
        result = tl.reshape(floats(row, unit, H, F), (row.shape[0], 16 * unit.shape[1]))
    else:
        words = codes(row, unit, units, tl.arange(0, 4)[None, None, :], H, F)
        scale, offset = mantissa_scales(row, unit, units, H, F)
        values = ()  # type: tuple[tensor, ...]
        for b in tl.static_range(4):
            value = ((words >> 8 * b & 255) << 23 - F.bits | ONE).to(tl.float32, bitcast=True)
            values += (value * scale - offset,)
        result = interleave(values)
    return result
