from itertools import accumulate

import numpy as np
import pytest

from hybrid.kernels.ops import AXES, Attention, Indexer, Norm
from tests.support.gpu import assert_agrees, backend, formats, gpu_backend, normal
from tests.support.steps import frequencies_by_axis, step_of

SIZE = 32


def sparse(lengths, past=0, heads=2, size=24, block=4, top=3, kv_type="f16", scale=1.0):
    """The outputs of some steps, then the indexer's rows. `scale` multiplies the indexer's queries."""
    end = past + sum(lengths)

    def compute(backend):
        norms = (Norm(backend.constant(n * (1 + normal(0, size, scale=0.2))), 1e-6) for n in (scale, 1))
        frequencies = backend.constant(frequencies_by_axis(1e2 ** -np.linspace(0, 1, 4)))
        layer = Attention(
            3, 1, SIZE, True, None, None, frequencies, 0, Indexer(heads, size, block, top, *norms, 1)
        )
        kv, index = kvs = backend.allocate([], [(2, 1, SIZE), (size + AXES,)], kv_type).kvs
        for cache, rows in zip(
            kvs, (normal(1, past, 2, 1, SIZE), normal(2, past, size + AXES).round()), strict=True
        ):
            cache.reserve(end)
            cache.write(0, rows) if past else None
        x, out, program = (
            backend.buffer(max(lengths), layer.width),
            backend.buffer(max(lengths), 3 * SIZE),
            backend.program(),
        )
        program.append_kv(x, layer)
        program.attend(out, x, layer)
        inputs, outputs = normal(3, end, layer.width), []
        for start, rows in zip(accumulate(lengths, initial=past), lengths, strict=False):
            backend.write(x, inputs[start : start + rows])
            program.run(step_of(rows, start, kvs=[kv, index]))
            outputs.append(backend.read(out[:rows]).copy())
        return [np.concatenate(outputs), index.read(0, end)]

    return compute


@pytest.mark.parametrize(("heads", "block", "top"), [(4, 4, 3), (3, 1, 7), (1, 5, 2)])
def test_rows_attend_to_their_best_blocks_from_dense_to_sparse(heads, block, top):
    assert_agrees(sparse([2, 33, 1], heads=heads, block=block, top=top), 2e-3)


def test_blocks_that_tie_at_zero_go_to_the_earliest():
    assert_agrees(sparse([10], past=600, scale=0.0), 2e-3)


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f16", 2e-3), ("q8_0", 1e-2)])
def test_a_block_crosses_a_page_and_scores_are_taken_in_batches(monkeypatch, kv_type, tolerance):
    monkeypatch.setattr(backend.attention.indexer, "SCORES", 4 * formats.PAGE)
    assert_agrees(sparse([9], formats.PAGE - 3, block=3, top=100, kv_type=kv_type), tolerance)


@pytest.mark.slow
def test_a_gpus_tiles_choose_the_same_blocks():
    assert_agrees(sparse([1, 9], past=70, heads=4, size=128), 2e-3, gpu_tiles=True)


def test_rows_of_a_short_step_are_bit_identical_to_those_rows_alone():
    with gpu_backend() as opened:
        together, alone = (sparse(lengths, past=41)(opened) for lengths in ([3], [1, 1, 1]))
    for found, expected in zip(together, alone, strict=True):
        np.testing.assert_array_equal(found, expected)
