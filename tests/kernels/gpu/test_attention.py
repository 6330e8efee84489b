import numpy as np
import pytest

from hybrid.kernels.kv_types import kv_floats
from hybrid.kernels.ops import Attention, Norm
from tests.support.gpu import assert_agrees, formats, memory, normal
from tests.support.steps import frequencies_by_axis, step_of


def attention(rows, past, heads=(4, 2), size=32, turning=8, gated=True, kv_type="f16", last_row=False):
    """The output and the cache, after `past` positions that were written from the host and then grown."""

    def compute(backend):
        norms = [
            Norm(backend.constant(1 + normal(i, size, scale=0.2)), 1e-6) if gated else None for i in (0, 1)
        ]
        frequencies = backend.constant(frequencies_by_axis(1e4 ** -np.linspace(0, 1, turning // 2)))
        layer = Attention(*heads, size, gated, *norms, frequencies, 0)
        (kv,) = backend.allocate([], [(2, heads[1], size)], kv_type).kvs
        kv.reserve(past + 1)
        kv.write(0, normal(2, past + 1, 2, heads[1], size))
        kv.reserve(past + 2000)
        x = backend.constant(normal(3, rows, layer.q_width + 2 * heads[1] * size))
        out, program = backend.buffer(rows + 1, heads[0] * size), backend.program()
        program.append_kv(x, layer)
        if last_row:
            program.last_row(x)
        program.attend(out, x, layer)
        program.run(step_of(rows, past, kvs=[kv]))
        return [backend.read(out), kv_floats(kv.read(0, past + rows + 1))]

    return compute


@pytest.mark.parametrize(("rows", "past"), [(1, 0), (3, 63), (63, 0), (64, 1), (65, 70), (200, 0)])
def test_output_and_cache_match_at_every_length(rows, past):
    assert_agrees(attention(rows, past), 2e-3)


@pytest.mark.parametrize(("rows", "past"), [(1, 70), (23, 40)])
def test_a_gpus_splits_with_three_queries_to_a_key(rows, past):
    assert_agrees(attention(rows, past, heads=(3, 1)), 2e-3, gpu_tiles=True)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("size", "turning", "gated"), [(10, 10, False), (80, 20, True), (256, 64, True)])
def test_odd_and_published_head_sizes(rows, size, turning, gated):
    assert_agrees(attention(rows, 33, (2, 1), size, turning, gated), 2e-3)


@pytest.mark.parametrize("rows", [2, 20])
def test_the_last_row_attends_from_its_own_position(rows):
    assert_agrees(attention(rows, 5, last_row=True), 2e-3)


@pytest.mark.parametrize("rows", [1, 20])
def test_a_q8_0_cache_matches_to_a_rounding_step(rows):
    assert_agrees(attention(rows, 40, size=96, kv_type="q8_0"), 1e-2)


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f16", 2e-3), ("q8_0", 1e-2)])
def test_rows_cross_the_edge_of_a_page_and_outlive_a_move_of_the_table(monkeypatch, kv_type, tolerance):
    monkeypatch.setattr(memory, "TABLE_PAGES", 1)
    assert_agrees(attention(9, formats.PAGE - 4, heads=(1, 1), kv_type=kv_type), tolerance)
