import multiprocessing

import numpy as np
import pytest

from hybrid import host, hub
from hybrid.errors import InferenceError
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.support.models import likeliest
from tests.support.systems import needs_posix

TOKENS = np.random.default_rng(0).integers(700, size=600).tolist()


def open_demo(backend="cpu", threads=None, kv_type="auto"):
    weights = load_weights(hub.resolve("demo"))
    return Runner(
        weights, open_host_backend(weights, Settings(backend=backend, threads=threads)), kv_type, mtp=True
    )


@pytest.mark.parametrize("kv_type", ["auto", "f16", "q8_0"])
def test_every_way_to_the_same_tokens_gives_bit_identical_logits(kv_type):
    cold, first, second = (open_demo(threads=threads, kv_type=kv_type) for threads in (1, 2, 9))
    wanted = cold.extend(TOKENS)
    first.extend(TOKENS[:250])
    first.verify([*TOKENS[250:259], 1, 2, 3])
    first.keep({0: 9})
    likeliest(first, 5, 4)
    for token in TOKENS[259:270]:
        first.extend([token])
    second.extend([7] * 300)
    second.restore(first.snapshot())
    second.extend(TOKENS[270:-5])
    np.testing.assert_array_equal(second.verify(TOKENS[-5:])[-1], wanted)
    second.keep({0: 5})
    assert likeliest(second, 5, 4) == likeliest(cold, 5, 4)


@pytest.mark.parametrize(("source", "target"), [("cpu", "numpy"), ("numpy", "cpu")])
def test_a_snapshot_restores_on_another_back_end(source, target):
    one, other = open_demo(source), open_demo(target)
    one.extend(TOKENS[:300])
    other.restore(one.snapshot())
    np.testing.assert_allclose(other.extend(TOKENS[300:303]), one.extend(TOKENS[300:303]), atol=0.02)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_logits_that_are_not_finite_are_an_error_and_the_next_sequence_is_right(backend):
    runner = open_demo(backend)
    wanted = runner.extend(TOKENS[:9]).copy()
    state = runner.sequence_at(0).memory.states[1]
    state.write(np.full(state.shape, np.nan, np.float32))
    with pytest.raises(InferenceError, match="not finite"):
        runner.extend(TOKENS[:40])
    assert runner.held(0) == []
    np.testing.assert_array_equal(runner.extend(TOKENS[:9]), wanted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_posix("fork")
def test_a_forked_child_can_use_and_close_its_parents_runner():
    runner = open_demo(threads=4)
    runner.extend(TOKENS[:30])
    wanted = runner.verify(TOKENS[30:40])[-1].copy()

    def child():
        np.testing.assert_array_equal(runner.extend(TOKENS[30:40]), wanted)
        runner.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_checkpoint_inside_a_pass_is_the_state_at_which_a_pass_would_end(backend):
    tolerance = {"rtol": 0, "atol": 0 if backend == "cpu" else 1e-4}
    apart, together, wanted, taken = open_demo(backend), open_demo(backend), [], []
    for start, stop in ((0, 2), (2, 17), (17, 20)):
        logits = apart.extend(TOKENS[start:stop]).copy()
        wanted.append(apart.sequence_at(0).checkpoint())
    results = together.forward(
        {0: TOKENS[:20], 1: TOKENS[:20]},
        "last",
        {0: dict.fromkeys([17, 2], lambda copy: taken.append(copy()))},
    )
    np.testing.assert_allclose(np.concatenate(results), [logits] * 2, **tolerance)
    for found, right in zip(taken, wanted[:2], strict=True):
        assert found.tokens.tolist() == right.tokens.tolist()
        for ours, theirs in zip(found.states, right.states, strict=True):
            np.testing.assert_allclose(ours, theirs, **tolerance)


@pytest.mark.parametrize(
    ("offsets", "output"), [([1, 2, 3], "last"), ([0], "last"), ([5], "none"), ([1], "all")]
)
def test_checkpoints_that_a_pass_cannot_take_are_refused_before_any_work(offsets, output):
    runner = open_demo()
    runner.extend([7])
    with pytest.raises(ValueError, match="checkpoints"):
        runner.forward({0: TOKENS[:5]}, output, {0: dict.fromkeys(offsets, print)})
    assert runner.held(0) == [7]


def test_the_logits_of_every_row_can_be_had_after_the_state_has_advanced():
    runner = open_demo()
    wanted = runner.verify(TOKENS[:30]).copy()
    hidden = runner.forward({1: TOKENS[:9], 0: TOKENS[:30]}, "rows")[1]
    found = [runner.logits(hidden[at : at + 20]).copy() for at in (0, 20)]
    np.testing.assert_array_equal(np.concatenate(found), wanted)
    assert runner.held(0) == TOKENS[:30]


def test_numpy_gives_the_same_logits_where_it_cannot_keep_its_weights_as_floats(monkeypatch):
    roomy, tight = open_demo("numpy"), open_demo("numpy")
    wanted = roomy.extend(TOKENS[:9])
    monkeypatch.setattr(host, "available", lambda: tight.backend.float_bytes)
    np.testing.assert_allclose(tight.extend(TOKENS[:9]), wanted, atol=1e-4)
    assert {matrix.floats is None for matrix in tight.model.matrices.values()} == {True}
    assert roomy.model.matrices["token_embd",].floats is not None
