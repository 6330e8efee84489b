"""Holds the few operations that are written differently for NVIDIA, and for AMD or the interpreter."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.target_info import is_cuda

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
PERMUTE = constexpr("prmt.b32 $0, $1, $2, $3;")
AND_OR = constexpr(f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC | 0xAA};")  # a truth table of its three inputs


@triton.jit
def pick_bytes(low: tensor, high: tensor, nibbles: tensor) -> tensor:
    """Builds a word of the bytes, 0 to 7, of `high:low` that the four lowest nibbles name."""
    if INTERPRETED or not is_cuda():
        picked = tl.zeros(nibbles.shape, tl.int32)
        for b in tl.static_range(4):
            index = nibbles >> 4 * b & 7
            picked |= (tl.where(index < 4, low, high) >> (index & 3) * 8 & 255) << 8 * b
    else:
        operands = [low, high, nibbles]
        picked = tl.inline_asm_elementwise(PERMUTE, "=r,r,r,r", operands, tl.int32, True, 1)
    return picked


@triton.jit
def and_or(words: tensor, MASK: constexpr, BITS: constexpr) -> tensor:
    """Computes words & MASK | BITS in one instruction. Given two constants, NVIDIA's compiler takes two."""
    if INTERPRETED or not is_cuda():
        result = words & MASK | BITS
    else:
        operands = [words, tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, BITS, tl.int32)]
        result = tl.inline_asm_elementwise(AND_OR, "=r,r,r,r", operands, tl.int32, True, 1)
    return result


@triton.jit
def float_dot(a: tensor, b: tensor) -> tensor:
    """Multiplies float32 matrices at full accuracy. NVIDIA's default, one TF32 product, keeps 10 bits."""
    return tl.dot(a, b, input_precision="ieee" if INTERPRETED or not is_cuda() else "tf32x3")
