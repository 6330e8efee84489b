"""The types that `gguf` cannot decode, against their layouts written out one weight at a time."""

import gguf
import numpy as np
import pytest

from hybrid.kernels.weight_types import OWN_FORMATS, Type, dequantize

D = np.float16(0.375)


def ternary_digit(data, j):
    for first, size, digits in ((0, 16, 5), (16, 8, 5), (24, 2, 4)):
        if j < size * digits:
            return (data[first + j % size] * 3 ** (j // size) % 256 * 3) >> 8
        j -= size * digits
    raise IndexError(j)


WEIGHTS = {
    Type.Q1_0: lambda data, j: 1 if data[j // 8] >> j % 8 & 1 else -1,
    Type.Q2_0: lambda data, j: (data[j // 4] >> 2 * (j % 4) & 3) - 1,
    Type.PQ2_0: lambda data, j: (data[j // 4] >> 2 * (j % 4) & 3) - 1,
    Type.PTQ1_0: lambda data, j: ternary_digit(data, j) - 1,
}


@pytest.mark.parametrize("kind", WEIGHTS, ids=lambda kind: kind.name)
def test_a_low_bit_block_decodes_as_its_layout_says(kind):
    codes = np.random.default_rng(0).integers(256, size=(3, 2, kind.block_bytes - 2), dtype=np.uint8)
    scale = np.broadcast_to(np.array([D]).view(np.uint8), (3, 2, 2))
    blocks = np.concatenate([codes, scale] if kind == Type.PTQ1_0 else [scale, codes], axis=2)
    wanted = [
        [WEIGHTS[kind](data, j) * D for data in row for j in range(kind.block)] for row in codes.tolist()
    ]
    np.testing.assert_array_equal(dequantize(blocks.reshape(3, -1), kind), wanted)


def test_every_eight_bit_float_decodes_as_the_standard_says():
    exponent, mantissa = np.divmod(np.arange(127), 8)
    positive = [*np.where(exponent, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa / 512), np.nan]
    found = dequantize(np.arange(256, dtype=np.uint8), Type.F8_E4M3)
    np.testing.assert_array_equal(found, [*positive, *np.negative(positive)])
    assert found[126] == 448


def test_the_other_types_have_the_gguf_packages_numbers():
    ours = {kind.name: kind.value for kind in Type if kind not in OWN_FORMATS}
    assert ours.items() <= {kind.name: kind.value for kind in gguf.GGMLQuantizationType}.items()
