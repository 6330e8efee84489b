"""Block-sparse attention against the NumPy back end, and against itself in other chunks."""

from itertools import accumulate

import numpy as np
import pytest

from hybrid.kernels.ops import AXES, Attention, Indexer, Norm
from hybrid.kernels.reference import NumpyBackend
from tests.kernels.cpu.test_operations import filled, run
from tests.support.steps import frequencies_by_axis


def attend(backend, kv_type, size, indexer, chunks, ties=False):
    """Gives the output and the indexer's rows. With `ties`, most blocks score zero."""
    rng, index_size = np.random.default_rng(0), indexer[1]
    norms = [Norm(backend.constant(rng.uniform(0.5, 2, index_size)), 1e-6) for _ in range(2)]
    frequencies = backend.constant(frequencies_by_axis(rng.uniform(0, 1, 4)))
    layer = Attention(4, 2, size, True, None, None, frequencies, 0, Indexer(*indexer, *norms, 1))
    kvs = backend.allocate([], [(2, 2, size), (index_size + AXES,)], kv_type).kvs
    x = filled(backend, rng.normal(size=(sum(chunks), layer.width)))
    if ties:
        x[:, -index_size:] *= rng.random((len(x), 1)) < 0.02
    out = backend.buffer(len(x), 4 * size)
    for at, rows in zip(accumulate(chunks, initial=0), chunks, strict=False):
        for kv in kvs:
            kv.reserve(at + rows)
        run(
            backend,
            rows,
            lambda p, at=at: (p.append_kv(x[at:], layer), p.attend(out[at:], x[at:], layer)),
            at,
            kvs=kvs,
        )
    return out, kvs[1].read(0, len(x))


@pytest.mark.parametrize(
    ("kv_type", "size", "indexer", "ties"),
    [
        ("auto", 64, (4, 32, 4, 8), False),
        ("auto", 20, (5, 10, 3, 2), True),
        ("f16", 32, (2, 16, 8, 33), True),  # more than a page is chosen
        ("f16", 20, (1, 8, 1, 7), True),
        ("q8_0", 64, (2, 16, 4, 3), False),
        ("q8_0", 32, (2, 16, 2, 9), False),
    ],
    ids=str,
)
def test_it_matches_the_reference_and_itself(open_cpu, kv_type, size, indexer, ties):
    whole = attend(open_cpu(threads=1), kv_type, size, indexer, [300], ties)
    pieces = attend(open_cpu(threads=3), kv_type, size, indexer, [1, 2, 31, 1, 1, 201, 30, 1, 32], ties)
    reference = attend(NumpyBackend(), kv_type, size, indexer, [300], ties)
    for a, b, wanted in zip(whole, pieces, reference, strict=True):
        np.testing.assert_array_equal(a, b)
        np.testing.assert_allclose(a, wanted, atol=0.06 if kv_type == "q8_0" else 0.005)
