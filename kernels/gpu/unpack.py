"""Reads the layout that `formats.py` draws, inside a kernel."""

import triton
import triton.language as tl
from gguf.quants import IQ4_NL
from triton.language import constexpr, tensor

ONE = constexpr(0x3F800000)  # the bits of 1.0
IQ4_BYTES = bytes(value + 128 for value in IQ4_NL.kvalues)
IQ4_FIRST = constexpr(int.from_bytes(IQ4_BYTES[:8], "little", signed=True))
IQ4_LAST = constexpr(int.from_bytes(IQ4_BYTES[8:], "little", signed=True))


@triton.jit
def plane(words: tensor, unit: tensor, H: constexpr, BITS: constexpr) -> tensor:
    """[rows, units, 4] words, each with one field in each byte."""
    i = tl.arange(0, 4)[None, None, :]
    if BITS >= 4:
        fields = tl.load(words + (unit * BITS + 4 * H % BITS + i)) >> (4 * H // BITS * BITS)
    else:
        fields = tl.load(words + (unit * BITS + H * BITS // 2)) >> ((4 * H + i) * BITS % 8)
    if BITS < 8:
        fields &= ((1 << BITS) - 1) * 0x01010101
    return fields


@triton.jit
def scales(words: tensor, unit: tensor, units: tensor, H: constexpr, F: constexpr) -> tuple[tensor, tensor]:
    """Loads the scale and the minimum, [rows, units, 1]."""
    if F.scales == "unit":
        pair = tl.load(words + (unit >> 1)) >> (unit & 1) * 16
    elif F.scales == "unit_min":
        pair = tl.load(words + unit)
    else:
        pair = tl.load(words + (units // 2 + (unit >> 3)))
        small = tl.load(words + (unit >> 1)) >> (unit & 1) * 16
    scale = pair.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    minimum = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if F.scales == "unit":
        minimum = 0.0
    elif F.scales == "pair":
        scale *= (small & 255).to(tl.float32)
        minimum *= (small >> 8 & 255).to(tl.float32)
    elif F.scales == "halves":
        scale *= (small << 24 - 8 * H >> 24).to(tl.float32)
        minimum = 0.0
    elif F.scales == "nibbles":
        scale *= (small >> 8 * H & 15).to(tl.float32)
        minimum *= (small >> 8 * H + 4 & 15).to(tl.float32)
    return scale, minimum


@triton.jit
def half(
    row: tensor, unit: tensor, units: tensor, one: tensor, H: constexpr, F: constexpr
) -> tuple[tensor, ...]:
    """Loads half `H` of some units, [1, units, 1], of some rows, [rows, 1, 1], as `values, scale, offset`.

    The weight in a unit's column `16H + 4b + i` is `values[b][row, unit, i] * scale - offset`.
    `one` is `ONE`: as a run-time argument it sits in a register, which saves an instruction a weight.
    """
    values = ()  # type: tuple[tensor, ...]
    if F.floats:
        for b in tl.static_range(4):
            value = tl.load(row + (((4 * H + b) * units + unit) * 4 + tl.arange(0, 4)[None, None, :]))
            if F.scales == "bf16":
                value = (value.to(tl.int32) << 16).to(tl.float32, bitcast=True)
            values += (value.to(tl.float32),)
        scale, offset = 1.0, 0.0
    else:
        BITS: constexpr = 8 if F.lookup else F.low + F.high
        codes = plane(row, unit, H, F.low)
        if F.high:
            codes |= plane(row + units * F.low, unit, H, F.high) << F.low
        for b in tl.static_range(4):
            code = codes >> 8 * b & 255
            if F.lookup:
                table = tl.where(code < 8, IQ4_FIRST, IQ4_LAST)
                code = (table >> ((code & 7) * 8).to(tl.int64)).to(tl.int32) & 255
            # As a mantissa the code reads 1 + code / 2^BITS. Converting integers would be slower than memory.
            values += ((code << 23 - BITS | one).to(tl.float32, bitcast=True),)
        scale, minimum = scales(row + units * (F.low + F.high), unit, units, H, F)
        scale, offset = scale * (1 << BITS), scale * ((1 << BITS) + F.zero) + minimum
    return values, scale, offset


@triton.jit
def weights(row: tensor, unit: tensor, units: tensor, H: constexpr, F: constexpr) -> tensor:
    """Loads half `H` as float32, [rows, 16 * units]. Element `4i + b` of each 16 is column `4b + i`."""
    values, scale, offset = half(row, unit, units, ONE, H, F)
    if not F.floats:
        values = (
            values[0] * scale - offset,
            values[1] * scale - offset,
            values[2] * scale - offset,
            values[3] * scale - offset,
        )
    joined = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    return tl.reshape(joined, (row.shape[0], 16 * unit.shape[1]))


@triton.jit
def column(at: tensor, H: tensor) -> tensor:
    """Finds the column that element `at` of `weights` holds, counted from its first unit."""
    return (at >> 4) * 32 + 16 * H + (at & 3) * 4 + (at >> 2 & 3)
