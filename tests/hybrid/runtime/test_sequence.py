"""Several sequences share one model, and a step's rows may be embeddings at any rotary position."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from hybrid.kernels.ops import EMBEDDED, Span, Step
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.runtime.sequence import Sequence
from hybrid.settings import Settings
from tests.support.gpu import gpu_backend, tiny_hybrid

TOLERANCES = {"cpu": 0, "numpy": 1e-4, "cuda": 2e-2}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return load_weights(tiny_hybrid(tmp_path_factory.mktemp("tiny")).path)


@pytest.fixture(params=TOLERANCES)
def name(request):
    return request.param


@pytest.fixture
def backend(name, weights):
    host = Settings(backend=name)
    with gpu_backend() if name == "cuda" else contextlib.closing(open_host_backend(weights, host)) as opened:
        yield opened


def together(*steps):
    ends = np.cumsum([len(step.tokens) for step in steps]).tolist()
    spans = [
        Span(step.spans[0].memory, step.spans[0].start, range(end - len(step.tokens), end))
        for step, end in zip(steps, ends, strict=True)
    ]
    return Step(
        np.concatenate([s.tokens for s in steps]), np.concatenate([s.positions for s in steps]), spans
    )


@pytest.mark.parametrize("mtp", [False, True])
def test_two_sequences_in_one_step_get_what_each_gets_alone(name, backend, weights, mtp):
    runner, other = Runner(weights, backend, mtp=mtp), Sequence(weights.config, backend, "auto", mtp)
    wanted = [runner.extend([3, 4, 5]).copy(), *runner.snapshot().states]
    runner.reset()
    runner.extend([9])
    start = runner.snapshot()
    wanted_after = runner.extend([8, 7]).copy()
    runner.restore(start)
    runner.programs.extend.run(together(runner.sequence_at(0).step([8, 7]), other.step([3, 4, 5])))
    logits = backend.read(runner.model.logits[:2])
    for found, right in zip([*logits, *other.snapshot().states], [wanted_after, *wanted], strict=True):
        np.testing.assert_allclose(found, right, rtol=0, atol=TOLERANCES[name])


def test_an_embedding_stands_for_its_token(name, backend, weights):
    runner = Runner(weights, backend)
    wanted = runner.verify([3, 4, 5]).copy()
    rows = weights.tensors["token_embd"].floats()[[3, 5]]
    runner.programs.verify.run(replace(runner.sequence_at(0).step([EMBEDDED, 4, EMBEDDED]), embeddings=rows))
    np.testing.assert_allclose(backend.read(runner.model.logits[:3]), wanted, rtol=0, atol=TOLERANCES[name])


def test_the_lag_moves_the_rotary_position_alone_and_is_part_of_a_snapshot(weights):
    runner = Runner(weights, open_host_backend(weights, Settings()))
    runner.extend([3, 4, 5, 6])
    plain = runner.verify([7]).copy()
    runner.sequence_at(0).mrope_offset = 3
    step = runner.sequence_at(0).step([7])
    assert step.positions.tolist() == [[1, 1, 1]] and step.spans[0].start == 4
    lagging, snapshot = runner.verify([7]).copy(), runner.snapshot()
    assert not np.allclose(lagging, plain, atol=1e-4)
    runner.reset()
    assert runner.sequence_at(0).mrope_offset == 0
    runner.restore(snapshot)
    np.testing.assert_array_equal(runner.verify([7]), lagging)
