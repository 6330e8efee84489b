"""A GPU that dies under a real server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import hybrid
from hybrid.engine.batch import Chunking
from hybrid.errors import BackendError
from hybrid.events import Finished, Progress, Token
from hybrid.kernels.cpu import CpuBackend
from hybrid.models.weights import load_weights
from hybrid.runtime import devices, fallback, offload
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.runner import Runner
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions
from hybrid.settings import Settings
from tests.hybrid.engine.test_parallel import together
from tests.support.cache import prefiller_of, run_alone
from tests.support.gpu import (
    NAME,
    ON_GPU,
    CudaDevice,
    Device,
    backend,
    gpu_check,
    memory,
    tiny_hybrid,
    triton_mode,
)
from tests.support.servers import PATIENCE, local_client, serving
from tests.support.spies import runner_of, scheduler_of

PROMPT = list(range(40, 52))
REQUEST = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("tiny")).path


def load(model, **settings):
    return hybrid.load(str(model), threads=1, cache_disk=0, **{"draft": "off"} | settings)


def stream(client, url):
    """The text, and each token's log-probability."""
    with client.stream("POST", url + "/v1/completions", json=REQUEST | {"stream": True}) as response:
        *chunks, end = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert (end, choices[-1]["finish_reason"]) == ("[DONE]", "length")
    scores = [score for c in choices if c.get("logprobs") for score in c["logprobs"]["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), pytest.approx(scores, abs=0.02)


@pytest.fixture(scope="module")
def undisturbed(model):
    with serving(lambda: load(model, gpu=False)) as url, local_client() as client:
        text, scores = stream(client, url)
    assert len(scores.expected) == 8
    return text, scores.expected


class Faults:
    """Once `when` fires, every use of the GPU fails until `lost` is cleared."""

    def __init__(self, patch):
        self.patch, self.lost, self.memory = patch, False, []
        kind = CudaDevice if ON_GPU else Device
        self.when(kind, "active", lambda *args: False)
        zeros = kind.zeros
        patch.setattr(kind, "zeros", lambda *a, **k: self.memory.append(zeros(*a, **k)) or self.memory[-1])

    def when(self, owner, name, condition, late=False):
        """With `late` it fails after the call has done its work, as an asynchronous error does."""
        real = getattr(owner, name)

        def call(*args, **kwargs):
            fires = condition(*args)
            result = real(*args, **kwargs) if late or not (fires or self.lost) else None
            if fires or self.lost:
                self.lost = True
                raise RuntimeError("CUDA error: unspecified launch failure\nand a page of advice")
            return result

        self.patch.setattr(owner, name, call)


@pytest.fixture
def faults(monkeypatch):
    """`auto` finds a GPU. The start-up checks have their own tests, and take seconds here."""
    monkeypatch.setattr(devices, "gpu_present", lambda: True)
    monkeypatch.setattr(Device, "on_gpu", True)
    monkeypatch.setattr(gpu_check, "check_against_cpu", lambda *args: None)
    monkeypatch.setattr(gpu_check, "check_replay", lambda *args: None)
    monkeypatch.setattr(fallback, "FIRST_RETRY", 1e6)
    with triton_mode():
        yield Faults(monkeypatch)


STAGES = {
    "prefill": (backend.Program, "run", lambda program, step: PROMPT[-1] in step.tokens, True),
    "decoding": (backend.Program, "run", lambda program, step: step.spans[0].start >= 14, True),
    "growing": (memory.DeviceKV, "reserve", lambda kv, positions: positions == 15),
    "checkpoint": (backend.GpuBackend, "read_states", lambda *args: True),
}


@pytest.mark.parametrize(("stage", "draft"), [*((stage, "off") for stage in STAGES), ("decoding", "mtp")])
def test_the_reply_goes_on_and_health_flips_in_mid_stream(model, undisturbed, faults, caplog, stage, draft):
    moving, go_on = threading.Event(), threading.Event()

    def held_runner(*args):
        moving.set()
        assert go_on.wait(PATIENCE)
        return Runner(*args)

    faults.patch.setattr(fallback, "Runner", held_runner)
    with (
        serving(lambda: load(model, draft=draft)) as url,
        local_client() as client,
        ThreadPoolExecutor() as pool,
    ):
        before = client.get(url + "/health").json()
        faults.when(*STAGES[stage])
        reply = pool.submit(stream, client, url)
        assert moving.wait(PATIENCE)
        during = client.get(url + "/health").json()
        go_on.set()
        assert reply.result() == undisturbed
        assert stream(client, url) == undisturbed
        assert "hybrid_fallbacks_total 1.0" in client.get(url + "/metrics").text

    shown = ("on_gpu", "compute_mode", "backend", "busy")
    assert [before[key] for key in shown] == [True, "gpu", NAME, False] and not before["fallback_reason"]
    assert [during[key] for key in shown] == [False, "cpu", "cpu", True]
    assert during["fallback_reason"].endswith("CUDA error: unspecified launch failure")
    assert caplog.text.count("continuing on the CPU") == 1
    assert faults.memory and not any(tensor.untyped_storage().size() for tensor in faults.memory)


def test_parallel_requests_take_turns_on_the_gpu_and_all_survive_its_failure(model, undisturbed, faults):
    options, spans = {name: REQUEST[name] for name in REQUEST.keys() - {"prompt"}}, []
    with load(model, parallel=2) as session:
        faults.when(backend.Program, "run", lambda program, step: spans.append(len(step.spans)))
        faults.when(*STAGES["decoding"])
        replies = together([session.generate(PROMPT, stream=True, **options) for _ in range(2)])
        assert (session.fallbacks, set(spans)) == (1, {1}) and len(spans) >= 6
    for reply in replies:
        scores = [token.score.logprob for token in reply.choices[0].tokens]
        assert (reply.text, pytest.approx(scores, abs=0.02)) == undisturbed


def test_a_failure_at_load_starts_on_the_cpu_and_the_gpu_is_tried_again(model, undisturbed, faults):
    faults.patch.setattr(fallback, "FIRST_RETRY", 0)
    failures = iter([False, False, True])
    faults.when(backend.GpuBackend, "matrix", lambda *args: next(failures, False))
    with serving(lambda: load(model)) as url, local_client() as client:
        assert "at load" in client.get(url + "/health").json()["fallback_reason"]
        assert not any(tensor.untyped_storage().size() for tensor in faults.memory)
        assert stream(client, url) == undisturbed
        assert not client.get(url + "/health").json()["on_gpu"]
        faults.lost = False
        assert stream(client, url) == undisturbed
        health = client.get(url + "/health").json()
    assert (health["on_gpu"], health["backend"], health["fallback_reason"]) == (True, NAME, None)


def test_the_cpu_takes_over_from_a_checkpoint_that_the_gpu_left_in_the_cache(model, faults):
    prompt, options = list(range(30, 100)), {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with load(model, gpu=False) as session:
        expected = session.generate(prompt, **options).token_ids
    with load(model) as session:
        faults.when(backend.Program, "run", lambda program, step: step.spans[0].start == 71, True)
        with mock.patch.object(Runner, "forward", autospec=True, side_effect=Runner.forward) as forward:
            assert session.generate(prompt, **options).token_ids == expected
        on_cpu = [rows[0] for (runner, rows, *_), _ in forward.call_args_list if runner.backend.name == "cpu"]
        assert on_cpu == [[prompt[-1], expected[0]], expected[1:2], expected[2:3]]
        assert session.generate(prompt, **options).cached_tokens == 69


def test_a_failed_commit_resumes_from_the_nearest_checkpoint(model, faults):
    weights, settings = load_weights(model), Settings(gpu=True, threads=1, kv_type="f16", cache_disk=0)
    runner = FallbackRunner(weights, settings)
    host = FallbackRunner(weights, Settings(gpu=False, threads=1, kv_type="f16"))
    prefiller, batcher = prefiller_of(runner, weights, settings)
    host.extend(PROMPT[:9])
    runner.restore(host.snapshot())
    prefiller.fork()
    runner.extend(PROMPT[9:10])
    runner.verify([PROMPT[10], 7])
    faults.lost = True
    with mock.patch.object(Runner, "forward", autospec=True, side_effect=Runner.forward) as forward:
        with pytest.raises(StateLost):
            runner.keep({0: 1})
        run_alone(prefiller.next_step(PROMPT[:11], Progress(0, 0)), prefiller, batcher)
    assert forward.call_args_list[0].args[1][0] == PROMPT[9:11]
    np.testing.assert_array_equal(runner.extend(PROMPT[11:]), host.extend(PROMPT[9:]))


def test_a_long_rebuild_shows_progress_and_can_be_cancelled(model, faults):
    cancel = threading.Event()
    with load(model, cache_ram=0) as session:
        events = session.generate(list(range(30, 100)), ignore_eos=True, stream=True, cancel=cancel)
        next(event for event in events if isinstance(event, Token))
        faults.lost = True
        faults.patch.setattr(Chunking, "rows", lambda *args: 8)
        assert next(event for event in events if isinstance(event, Progress)) == Progress(70, 70)
        cancel.set()
        assert [event.reason for event in events if isinstance(event, Finished)] == ["cancelled"]
        assert len(runner_of(session).held(0)) == 8


def test_if_the_cpu_cannot_open_the_dead_gpu_is_still_left(model, faults):
    runner = FallbackRunner(load_weights(model), Settings(threads=1))
    faults.lost = True
    refusing = mock.patch.object(devices, "open_host_backend", side_effect=BackendError("no threads"))
    with refusing, pytest.raises(BackendError, match="no threads"):
        runner.extend([1])
    assert (runner.backend.name, runner.backend.on_gpu) == ("none", False)
    assert not any(tensor.untyped_storage().size() for tensor in faults.memory)
    assert np.isfinite(runner.extend([1])).all() and runner.backend.name == "cpu"


@pytest.fixture(scope="module")
def three_layers(tmp_path_factory):
    return tiny_hybrid(
        tmp_path_factory.mktemp("three"), ["full_attention", "linear_attention", "full_attention"]
    )


def test_a_split_is_served_and_its_fallback_loads_only_the_gpus_part(model, undisturbed, faults):
    with serving(lambda: load(model, gpu_layers=1)) as url, local_client() as client:
        health, props = (client.get(url + path).json() for path in ("/health", "/props"))
        assert health["on_gpu"]
        assert props["placement"].items() >= {"layers": 2, "gpu_layers": 1, "gpu_context": 2048}.items()
        faults.when(*STAGES["decoding"])
        with mock.patch.object(CpuBackend, "matrix", autospec=True, side_effect=CpuBackend.matrix) as matrix:
            assert stream(client, url) == undisturbed
    assert {call.args[1].name[:6] for call in matrix.call_args_list} == {"blk.1.", "token_"}


def test_a_split_resumes_from_disk_bit_for_bit_and_only_under_the_same_split(three_layers, faults):
    faults.patch.setattr("hybrid.cache.policy.COSTLY", 0)

    def reply(layers):
        with hybrid.load(str(three_layers.path), threads=1, draft="off", gpu_layers=layers) as session:
            read = scheduler_of(session).checkpoints._read(runner_of(session).sequence_at(0), 0, 0)
            dtypes = [rows.dtype for rows in read.layers]
            assert dtypes == [np.int16, np.float16]
            return session.generate(list(range(30, 110)), max_tokens=1, temperature=0, logprobs=5)

    first, again, other = reply(1), reply(1), reply(2)
    assert (first.cached_tokens, again.cached_tokens, other.cached_tokens) == (0, 79, 0)
    assert again.choices[0].tokens == first.choices[0].tokens


def test_a_reply_that_outgrows_the_gpu_moves_a_layer_and_goes_on(model, undisturbed, faults):
    faults.patch.setattr(offload, "CONTEXT_STEP", 16)
    faults.patch.setattr(offload, "PAGE", 1)
    weights = load_weights(model)
    whole = offload.place(weights, Settings(), offload.Needs(16, False), 1 << 40)
    faults.patch.setattr(
        CudaDevice if ON_GPU else Device,
        "free_bytes",
        lambda device: whole.gpu_bytes - offload.DRIVER_BYTES - device.taken,
    )
    with serving(lambda: load(model)) as url, local_client() as client:
        before = client.get(url + "/props").json()["placement"]
        assert stream(client, url) == undisturbed
        after = client.get(url + "/health").json() | client.get(url + "/props").json()
    assert [(p["gpu_layers"], p["gpu_context"]) for p in (before, after["placement"])] == [(2, 16), (1, 32)]
    assert after["on_gpu"] and not after["fallback_reason"]


def test_a_model_gives_way_on_a_gpu_that_holds_only_one(model, faults):
    settings = Settings(threads=1, cache_disk=0, draft="off")
    models = ServedModels([ServedModel(ModelOptions(str(model), name, settings)) for name in "ab"])
    faults.patch.setattr(
        CudaDevice if ON_GPU else Device,
        "free_bytes",
        lambda device: 0 if any(each.on_gpu and not each.loading for each in models) else 1 << 40,
    )
    with serving(models) as url, local_client(base_url=url) as client:
        for name in "aba":
            assert client.post("/api/generate", json={"model": name}).json()["done_reason"] == "load"
            listed = client.get("/health").json()["models"]
            assert [(each["name"], each["on_gpu"]) for each in listed if each["state"] == "loaded"] == [
                (name, True)
            ]


def test_a_bad_argument_is_not_the_gpus_fault(model, faults):
    runner = FallbackRunner(load_weights(model), Settings())
    with pytest.raises(ValueError, match="each from 0"):
        runner.extend([10**6])
    assert (runner.fallbacks, runner.backend.name) == (0, NAME)


def test_the_wait_between_tries_doubles(model, faults):
    faults.lost, tries = True, []
    faults.patch.setattr(fallback, "FIRST_RETRY", 10)
    with mock.patch.object(fallback, "time") as clock:
        clock.monotonic.return_value = 0
        runner = FallbackRunner(load_weights(model), Settings(threads=1))
        faults.when(fallback, "open_gpu", lambda *args: tries.append(clock.monotonic()))
        for clock.monotonic.return_value in range(100):
            runner.retry_gpu()
    assert (tries, runner.fallbacks) == ([10, 30, 70], 1)
