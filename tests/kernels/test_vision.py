"""The CPU's vision operations against NumPy's, at odd sizes and at the limits of their 32-bit sums."""

import numpy as np
import pytest

from hybrid.kernels.ops import Epilogue, LayerNorm
from hybrid.kernels.reference import NumpyVision
from hybrid.kernels.tensor import Type
from tests.kernels.cpu.conftest import open_cpu as open_cpu
from tests.support.models import tensor


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_agrees(open_cpu, compute):
    backend = open_cpu()
    found, expected = compute(backend.vision()), compute(NumpyVision())
    backend.close()
    np.testing.assert_allclose(found, expected, 0, 1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("rows", "outputs", "columns", "kind", "epilogue", "runs"),
    [
        (1, 1, 1, Type.F32, Epilogue.STORE, 0),
        (101, 70, 259, Type.F16, Epilogue.ADD, 1),
        (7, 130, 600, Type.BF16, Epilogue.GELU_ERF, 4),
        (13, 33, 288, Type.Q8_0, Epilogue.GELU_TANH, 0),
    ],
)
def test_linear_agrees(open_cpu, rows, outputs, columns, kind, epilogue, runs):
    x, matrix = normal(0, rows, columns), normal(1, outputs, columns) * columns**-0.5
    norm = LayerNorm(*normal(2, 2, columns // runs), 1e-6) if runs else None

    def compute(ops):
        out = normal(3, rows, outputs)
        ops.linear(out, x, ops.weights(tensor(matrix, kind), normal(4, outputs)), norm, epilogue)
        return out

    assert_agrees(open_cpu, compute)


def test_an_outlier_costs_only_its_share_of_the_rows_norm(open_cpu):
    """Rounding both sides to 1/32,700 of their norms gives a deviation of 1.25e-5 of the norms' product."""
    x, matrix, backend = normal(0, 13, 288), normal(1, 33, 288), open_cpu()
    x[:, 0] *= 300
    ops, out = backend.vision(), np.zeros((13, 33), np.float32)
    ops.linear(out, x, ops.weights(tensor(matrix), np.zeros(33, np.float32)))
    backend.close()
    norms = np.outer(*(np.linalg.norm(each, axis=1) for each in (x, matrix)))
    assert (np.abs(out - x @ matrix.T) / norms).max() < 5e-5


def test_parallel_rows_do_not_overflow(open_cpu):
    x = np.concatenate([np.ones((1, 512)), -np.eye(1, 512), np.zeros((1, 512))]).astype(np.float32)

    def compute(ops):
        out = ops.buffer(3, 3)
        ops.linear(out, x, ops.weights(tensor(x), np.zeros(3, np.float32)))
        return out

    assert_agrees(open_cpu, compute)


@pytest.mark.parametrize(
    ("patches", "size", "sharpness", "spread"),
    [(4, 4, 1, 1), (100, 72, 1, 1), (292, 64, 4, 1), (192, 256, 0, 0)],
    ids=["tiny", "odd", "sharp", "equal weights and values"],
)
def test_attention_agrees(open_cpu, patches, size, sharpness, spread):
    angles, x = normal(0, patches, size // 2), 1 + spread * normal(1, patches, 4 * size)
    rope = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    def compute(ops):
        kv, out = ops.kv(patches, 2, size), ops.buffer(patches, 2 * size)
        ops.store_kv(kv, 0, x, rope)
        ops.attend(out, sharpness * normal(2, patches, 2 * size), rope, kv)
        return out

    assert_agrees(open_cpu, compute)
