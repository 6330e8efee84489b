import numpy as np
import pytest

from hybrid.kernels.ops import Convolution, Hadamard, Norm
from tests.support.gpu import assert_agrees, normal
from tests.support.steps import step_of

ROWS, EXACT = 3, 2e-6


def agrees(record, *widths):
    """`record(program, backend, *buffers)` gets slices with a margin, so that a stray write shows."""

    def compute(backend):
        wholes = [backend.constant(normal(i, ROWS + 1, width + 3, scale=2)) for i, width in enumerate(widths)]
        program = backend.program()
        record(program, backend, *(whole[:, 1:-2] for whole in wholes))
        program.run(step_of(ROWS))
        return [backend.read(whole) for whole in wholes]

    assert_agrees(compute, EXACT, gpu_tiles=True)


def test_a_norm_may_write_over_its_input():
    agrees(lambda p, backend, x: p.norm(x, x, Norm(backend.constant(normal(1, 90)), 1e-6)), 90)


@pytest.mark.parametrize(
    ("block", "width", "options"),
    [(1, 3, {}), (8, 24, {"inverse": True}), (32, 96, {"grid": (3, 2)}), (1024, 2048, {"grid": (2, 4)})],
)
@pytest.mark.parametrize("normed", [False, True])
def test_a_rotation_matches_in_both_directions_and_reorders_heads(block, width, options, normed):
    def record(p, backend, out, x):
        norm = Norm(backend.constant(normal(1, width)), 1e-6) if normed else None
        p.hadamard(out, x, Hadamard(block, backend.constant(np.sign(normal(2, width))), **options), norm)

    agrees(record, width, width)


def test_silu_takes_a_factor():
    agrees(lambda p, _, out, x: p.silu(out, x, 0.25), 320, 320)


@pytest.mark.parametrize(("streams", "width"), [(1, 5), (3, 300)])
def test_streams_are_mixed_added_to_and_gated(streams, width):
    wide = streams * width
    agrees(lambda p, _, *buffers: p.mix_streams(*buffers), width, wide, wide)
    agrees(lambda p, _, *buffers: p.add_streams(*buffers), wide, width, streams)
    agrees(lambda p, _, *buffers: p.gate_streams(*buffers), wide, width, wide, wide)


@pytest.mark.parametrize(("update", "output"), [(True, True), (False, True), (True, False)])
def test_a_dilated_convolution_and_a_shift_carry_their_states_from_step_to_step(update, output):
    def compute(backend):
        states = backend.allocate([(9, 70), (70,)], [], "f16").states
        states[0].write(normal(0, 9, 70))
        out, shifted, x, skip = (backend.constant(normal(seed, 14, 70)) for seed in range(1, 5))
        program, layer = backend.program(), Convolution(backend.constant(normal(5, 4, 70)), 3, 0)
        program.convolve(out if output else None, x, skip, layer, update)
        program.shift(shifted if output else None, x, 1, update)
        for rows in (13, 2):
            program.run(step_of(rows, states=states))
        return [*map(backend.read, (out, shifted)), *backend.read_states(states)]

    assert_agrees(compute, EXACT)
