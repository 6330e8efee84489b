"""The rotation, and the operations of several residual streams, against the NumPy back end."""

import numpy as np
import pytest

from hybrid.kernels.ops import Hadamard, Norm
from hybrid.kernels.reference import NumpyBackend
from tests.kernels.cpu.test_operations import filled, run


def assert_agrees(open_cpu, widths, record):
    """The buffers are slices of one, so a write outside the output shows too."""

    def compute(backend):
        whole = filled(backend, np.random.default_rng(0).normal(size=(5, sum(widths))))
        whole[1, widths[0] :] = 0
        run(backend, 4, lambda p: record(p, *np.split(whole, np.cumsum(widths)[:-1], axis=1)))
        return whole

    np.testing.assert_allclose(compute(open_cpu()), compute(NumpyBackend()), atol=1e-5)


@pytest.mark.parametrize("block", [1, 2, 4, 8, 16, 32, 1024])
@pytest.mark.parametrize(("grid", "inverse"), [((1, 1), False), ((3, 2), False), ((1, 1), True)])
def test_the_rotation_agrees(open_cpu, block, grid, inverse):
    rng, width = np.random.default_rng(1), 6 * block
    layer = Hadamard(block, np.float32(rng.choice([-1, 1], width)), grid, inverse)
    norm = None if inverse else Norm(np.float32(rng.uniform(0.5, 2, width)), 1e-6)
    assert_agrees(open_cpu, [width, width], lambda p, out, x: p.hadamard(out, x, layer, norm))


@pytest.mark.parametrize(
    ("name", "widths", "more"),
    [
        ("silu", [37, 37], [0.25]),
        ("mix_streams", [37, 111, 111], []),
        ("add_streams", [111, 37, 3], []),
        ("gate_streams", [111, 37, 111, 111], []),
    ],
)
def test_the_streams_operations_agree(open_cpu, name, widths, more):
    assert_agrees(open_cpu, widths, lambda p, *buffers: getattr(p, name)(*buffers, *more))
