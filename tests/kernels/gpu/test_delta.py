import numpy as np
import pytest

from hybrid.kernels.ops import Delta, Norm
from tests.support.gpu import assert_agrees, normal
from tests.support.steps import step_of

TOLERANCE = 1e-4  # one TF32 product in place of three would miss it


def steps(lengths, heads=(1, 2), sizes=(16, 16), grouped=False, a=-0.3, state=1.0, taps=4, **options):
    """Each step's output and both states after it, from states that are not zero."""
    update, output = options.get("update", True), options.get("output", True)
    channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]

    def compute(backend):
        constants = (normal(0, taps, channels), np.full(heads[1], a, np.float32), normal(1, heads[1]))
        states = backend.allocate([(taps - 1, channels), (heads[1], *sizes)], [], "f16").states
        norm = Norm(backend.constant(1 + normal(2, sizes[1], scale=0.2)), 1e-6)
        layer = Delta(
            *heads,
            *sizes,
            grouped,
            *map(backend.constant, constants),
            norm,
            0,
            1,
            options.get("sigmoid", False),
        )
        states[0].write(normal(3, *states[0].shape))
        states[1].write(normal(4, *states[1].shape, scale=state))
        results = []
        for rows in lengths:
            values = normal(rows, rows, channels + heads[1] * (sizes[1] + 2))
            if options.get("repeated"):
                values[:], values[:, -2 * heads[1] : -heads[1]] = values[0], 9
            x, out = backend.constant(values), backend.buffer(rows + 1, heads[1] * sizes[1])
            program = backend.program()
            program.delta(out if output else None, x, layer, update)
            program.run(step_of(rows, states=states))
            results += [backend.read(out), backend.read(x), *(each.read() for each in states)]
        return results

    return compute


@pytest.mark.parametrize("rows", [1, 8, 63, 64, 65, 130])
def test_output_and_final_state_match_at_every_length(rows):
    assert_agrees(steps([rows]), TOLERANCE)


@pytest.mark.parametrize("grouped", [False, True])
def test_state_is_carried_between_the_two_kernels_with_unequal_head_counts(grouped):
    assert_agrees(steps([1, 10, 2], heads=(2, 6 if grouped else 4), grouped=grouped), TOLERANCE)


@pytest.mark.parametrize(("sizes", "taps"), [((24, 40), 2), ((20, 6), 5), ((128, 128), 4)])
def test_odd_and_published_head_sizes_in_a_gpus_tiles(sizes, taps):
    assert_agrees(steps([9, 1], heads=(1, 1), sizes=sizes, taps=taps), TOLERANCE, gpu_tiles=True)


@pytest.mark.parametrize("a", [-1e4, -20, -1e-7])
def test_very_strong_and_very_weak_decay(a):
    assert_agrees(steps([65, 2], heads=(1, 1), a=a), TOLERANCE)


def test_a_read_out_beyond_float16s_range():
    *_, state = assert_agrees(steps([1, 33], heads=(1, 1), a=-1e-3, state=1e8), TOLERANCE)
    assert np.abs(state).max() > 1e7


def test_one_token_repeated_does_not_blow_up_the_chunks_inverse():
    assert_agrees(steps([64], heads=(1, 1), a=-1e-4, repeated=True), TOLERANCE)


@pytest.mark.parametrize("options", [{"update": False}, {"output": False}], ids=["verify", "commit"])
def test_verifying_leaves_the_states_and_committing_needs_no_output(options):
    assert_agrees(steps([3, 9], **options), TOLERANCE)


def test_the_gate_may_be_a_sigmoid():
    assert_agrees(steps([2, 9], sigmoid=True), TOLERANCE)
