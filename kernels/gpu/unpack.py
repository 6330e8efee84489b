"""Reads the layout that `formats.py` draws, inside a kernel.

Each function takes half `H` of some units, [1, units, 1], of some rows, [rows, 1, 1], of `units` units.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

ONE = constexpr(0x3F800000)  # the bits of 1.0
HALF_ONES = constexpr(0x3C003C00)  # the bits of 1.0 in float16, twice
INTERPRETED = constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no assembly
PERMUTE = constexpr("prmt.b32 $0, $1, $2, $3;")
AND_OR = constexpr(f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC | 0xAA};")  # a truth table of its three inputs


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
def pick_bytes(low: tensor, high: tensor, nibbles: tensor) -> tensor:
    """Builds a word of the bytes, 0 to 7, of `high:low` that the four lowest nibbles name."""
    if INTERPRETED:
        picked = tl.zeros(nibbles.shape, tl.int32)
        for b in tl.static_range(4):
            index = nibbles >> 4 * b & 7
            picked |= (tl.where(index < 4, low, high) >> (index & 3) * 8 & 255) << 8 * b
    else:
        operands = [low, high, nibbles]
        picked = tl.inline_asm_elementwise(PERMUTE, "=r,r,r,r", operands, tl.int32, True, 1)
    return picked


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
    """Loads a scale and an offset, [rows, units, 1]: weight = (1 + code / 2^bits) * scale - offset.

    That is what a code reads as in a mantissa. Converting integers would be slower than memory.
    """
    words = row + units * (F.low + F.high)
    if F.scales == "unit":
        pair = tl.load(words + (unit >> 1)) >> (unit & 1) * 16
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
    return scale * (F.factor * (1 << F.bits)), scale * (F.factor * ((1 << F.bits) + F.zero)) + minimum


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
def as_mantissas(words: tensor, MASK: constexpr) -> tensor:
    """Computes words & MASK | HALF_ONES in one instruction. Given two constants, the compiler takes two."""
    if INTERPRETED:
        halves = words & MASK | HALF_ONES
    else:
        operands = [words, tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, HALF_ONES, tl.int32)]
        halves = tl.inline_asm_elementwise(AND_OR, "=r,r,r,r", operands, tl.int32, True, 1)
    return halves


@triton.jit
def code_halves(
    row: tensor, unit: tensor, units: tensor, which: tensor, H: constexpr, F: constexpr
) -> tensor:
    """Loads 1 + code / 2^bits as float16, [rows, 16 * units], two codes to a shift and a mask."""
    MASK: constexpr = ((1 << F.bits) - 1 << 10 - F.bits) * 0x10001
    words = codes(row, unit, units, which, H, F)
    even, odd = as_mantissas(words << 10 - F.bits, MASK), as_mantissas(words >> F.bits - 2, MASK)
    pairs = (even.to(tl.int16), odd.to(tl.int16), (even >> 16).to(tl.int16), (odd >> 16).to(tl.int16))
    return interleave(pairs).to(tl.float16, bitcast=True)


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
        scale, offset = scales(row, unit, units, H, F)
        values = ()  # type: tuple[tensor, ...]
        for b in tl.static_range(4):
            value = ((words >> 8 * b & 255) << 23 - F.bits | ONE).to(tl.float32, bitcast=True)
            values += (value * scale - offset,)
        result = interleave(values)
    return result
