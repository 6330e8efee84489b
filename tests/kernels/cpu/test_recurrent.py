"""The operations that carry a state: against the NumPy back end, in any chunks, and with checkpoints."""

from dataclasses import replace

import numpy as np
import pytest

from hybrid.kernels.ops import Convolution, Delta, Norm, Span
from hybrid.kernels.reference import NumpyBackend
from tests.kernels.cpu.test_operations import filled
from tests.support.steps import step_of


def delta(backend, rng, sizes=(2, 4, 32, 40, 4), grouped=False, sigmoid_gate=False):
    """A layer with decays from almost none to total."""
    key_heads, heads, key_size, value_size, taps = sizes
    channels = 2 * key_heads * key_size + heads * value_size
    layer = Delta(
        *sizes[:4],
        grouped,
        conv=backend.constant(rng.normal(size=(taps, channels))),
        a=backend.constant(-np.logspace(-6, 2.5, heads)),
        dt_bias=backend.constant(rng.normal(size=heads)),
        norm=Norm(backend.constant(rng.uniform(0.5, 2, value_size)), 1e-6),
        conv_state=0,
        state=1,
        sigmoid_gate=sigmoid_gate,
    )
    shapes = [(taps - 1, channels), (heads, key_size, value_size)]
    return shapes, layer.width, heads * value_size, lambda p, out, x, update: p.delta(out, x, layer, update)


def convolution(backend, rng):
    layer = Convolution(backend.constant(rng.normal(size=(4, 37))), 3, 0)
    return [(9, 37)], 74, 37, lambda p, out, x, update: p.convolve(out, x[:, :37], x[:, 37:], layer, update)


def shift(backend, rng):
    return [(21,)], 21, 21, lambda p, out, x, update: p.shift(out, x, 0, update)


each_operation = pytest.mark.parametrize("operation", [delta, convolution, shift])


class Case:
    """An operation on 70 random rows, from random states."""

    def __init__(self, backend, operation, **options):
        rng, self.backend = np.random.default_rng(5), backend
        self.shapes, *widths, self.record = operation(backend, rng, **options)
        self.x, self.out = (filled(backend, rng.normal(size=(70, width))) for width in widths)
        self.memory = self.new_memory()
        for state in self.memory.states:
            state.write(rng.normal(size=state.shape).astype(np.float32))

    def new_memory(self):
        return self.backend.allocate(self.shapes, [], "auto")

    def run(self, *ranges, update=True, output=True, checkpoint=None):
        """Runs a span for each range, the first with the checkpoint. Gives the output and the states."""
        program = self.backend.program()
        self.record(program, self.out if output else None, self.x, update)
        first, *others = (Span(self.memory, rows.start, rows) for rows in ranges)
        program.run(replace(step_of(70), spans=(replace(first, checkpoint=checkpoint), *others)))
        return self.out.copy(), *read(self.memory)


def read(memory):
    return [state.read() for state in memory.states]


def assert_identical(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        (delta, {"sizes": sizes, "grouped": grouped, "sigmoid_gate": grouped})
        for sizes in [(2, 6, 32, 64, 4), (3, 6, 20, 37, 2)]
        for grouped in (False, True)
    ]
    + [(convolution, {}), (shift, {})],
)
@pytest.mark.parametrize("update", [False, True])
def test_output_and_states_match_the_reference(open_cpu, operation, options, update):
    got, wanted = (
        Case(b, operation, **options).run(range(65), update=update) for b in (open_cpu(), NumpyBackend())
    )
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3)


@each_operation
def test_any_spans_give_the_same_bits(open_cpu, operation):
    pieces = map(range, [0, 1, 3, 6, 39, 43], [1, 3, 6, 39, 43, 70])
    whole = Case(open_cpu(threads=1), operation).run(range(70))
    assert_identical(Case(open_cpu(threads=3), operation).run(*pieces), whole)


@each_operation
def test_a_checkpoint_inside_a_pass_is_the_state_of_a_pass_that_ends_there(open_cpu, operation):
    case = Case(open_cpu(), operation)
    checkpoint = case.new_memory()
    case.run(range(5), range(5, 70), checkpoint=checkpoint)
    assert_identical(read(checkpoint), Case(open_cpu(), operation).run(range(5))[1:])


@each_operation
@pytest.mark.parametrize("accepted", [range(1), range(3), range(20, 55)], ids=str)
def test_committing_verified_rows_gives_the_bits_of_running_them(open_cpu, operation, accepted):
    case = Case(open_cpu(), operation)
    checkpoint = case.new_memory()
    case.run(range(accepted.start, 70), update=False)
    states = case.run(accepted, output=False, checkpoint=checkpoint)[1:]
    assert_identical(states, Case(open_cpu(), operation).run(accepted)[1:])
    assert_identical(read(checkpoint), states)
