"""Lists GGUF's weight types, and decodes them: by the `gguf` package, or here for those that it lacks."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class Type(IntEnum):
    F32, F16, BF16, F64, F8_E4M3 = 0, 1, 30, 28, 43
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1 = 2, 3, 6, 7, 8, 9
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K = 10, 11, 12, 13, 14, 15
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS = 19, 29, 16, 17, 22, 18, 21, 20, 23
    TQ1_0, TQ2_0, Q1_0, Q2_0, PQ2_0, PTQ1_0 = 34, 35, 41, 42, 142, 143
    MXFP4, NVFP4 = 39, 40
    I8, I16, I32, I64 = 24, 25, 26, 27

    @property
    def block(self) -> int:
        """The weights in a block."""
        return SIZES[self][0]

    @property
    def block_bytes(self) -> int:
        return SIZES[self][1]


def codes(packed: Bytes, bits: int) -> Floats:
    """Unpacks [blocks, bytes] into codes of so many bits, each byte's lowest first."""
    unpacked = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(unpacked, np.float32).reshape(len(packed), -1)


def one_bit(blocks: Bytes) -> Floats:
    """A float16 `d`, then a bit for each weight: +d if it is set, else -d."""
    return blocks[:, :2].view(np.float16) * (2 * codes(blocks[:, 2:], 1) - 1)


def two_bits(blocks: Bytes) -> Floats:
    """A float16 `d`, then a code of two bits for each weight, which is (code - 1) * d."""
    return blocks[:, :2].view(np.float16) * (codes(blocks[:, 2:], 2) - 1)


def base_three(blocks: Bytes) -> Floats:
    """Runs of 16, 8 and 2 bytes with 5, 5 and 4 digits in each, then `d`. A weight is (digit - 1) * d.

    A run gives the first digit of each of its bytes, then the second, and so on.
    """
    runs = ((blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4))
    shifted = np.concatenate([run * np.uint8(3**n) for run, digits in runs for n in range(digits)], axis=1)
    return blocks[:, 26:].view(np.float16) * (np.asarray(shifted, np.float32) * 3 // 256 - 1)


def eight_bit_float(blocks: Bytes) -> Floats:
    """A sign, four bits of exponent and three of mantissa. There is no infinity, and all ones are NaN."""
    halves = (blocks & 0x80).astype(np.uint16) << 8 | (blocks & 0x7F).astype(np.uint16) << 7
    return np.where(blocks & 0x7F == 0x7F, np.float32("nan"), halves.view(np.float16) * np.float32(256))


class Format(NamedTuple):
    block: int
    block_bytes: int
    decode: Callable[[Bytes], Floats]  # from [blocks, block_bytes] to [blocks, block]


OWN_FORMATS = {
    Type.Q1_0: Format(128, 18, one_bit),
    Type.Q2_0: Format(64, 18, two_bits),
    Type.PQ2_0: Format(128, 34, two_bits),
    Type.PTQ1_0: Format(128, 28, base_three),
    Type.F8_E4M3: Format(1, 1, eight_bit_float),
}
SIZES = {
    kind: OWN_FORMATS[kind][:2]
    if kind in OWN_FORMATS
    else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
    for kind in Type
}
NOT_WEIGHTS = {Type.F64, Type.Q8_1, Type.Q8_K, Type.I8, Type.I16, Type.I32, Type.I64}


def dequantize(data: Bytes, kind: Type) -> Floats:
    """Decodes [..., bytes in a row] to [..., weights in a row]."""
    if own := OWN_FORMATS.get(kind):
        blocks = own.decode(data.reshape(-1, own.block_bytes))
        return np.asarray(blocks, np.float32).reshape(*data.shape[:-1], -1)
    return np.asarray(gguf.quants.dequantize(data, gguf.GGMLQuantizationType(kind)), np.float32)


def quantize(values: Floats, kind: Type) -> Bytes:
    """Encodes [..., weights in a row] as [..., bytes in a row], for the types that `gguf` can write."""
    return np.asarray(gguf.quants.quantize(values, gguf.GGMLQuantizationType(kind))).view(np.uint8)
