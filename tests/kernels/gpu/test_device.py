"""The Python that only a GPU reaches. Where there is none, `torch.cuda` is played over the interpreter."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from hybrid.errors import BackendError
from hybrid.models.weights import load_weights
from hybrid.runtime.runner import Runner
from tests.support.gpu import (
    NAME,
    ON_GPU,
    CudaDevice,
    Device,
    backend,
    gpu_backend,
    memory,
    tiny_hybrid,
    triton_mode,
)
from tests.support.models import build, log_softmax


class Thread(threading.local):
    """What CUDA keeps for each thread."""

    device = stream = capturing = None

    @contextlib.contextmanager
    def using(self, name, value):
        with mock.patch.object(self, name, value), np.errstate(all="ignore"):
            yield


@pytest.fixture
def cuda():
    """Two GPUs. Each function keeps the installed torch's signature."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.version.cuda", "13.0"))
        for name, result in {
            **dict.fromkeys(["init", "empty_cache", "device", "stream"], mock.MagicMock()),
            "device_count": 2,
            "get_device_name": "A GPU",
            "get_device_capability": (8, 9),
        }.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True, return_value=result))
        stack.enter_context(mock.patch.object(torch.cuda, "Stream"))
        yield torch.cuda


def played_gpu(cuda, patch):
    """Its graphs freeze their launches' arguments, and its launches insist on its device and stream."""
    gpu, thread, empty, zeros = CudaDevice(1), Thread(), torch.empty, torch.zeros
    gpu.where, gpu.coarse = Device.where, True
    cuda.device.side_effect = lambda device: thread.using("device", device)
    cuda.stream.side_effect = lambda stream: thread.using("stream", stream)

    def launch(*args, **constants):
        assert (thread.device, thread.stream) == (gpu.where, gpu.stream)
        assert all(arg.untyped_storage().size() for arg in args if isinstance(arg, torch.Tensor))
        if thread.capturing is None:
            Device.launch(gpu, *args, **constants)
        else:
            thread.capturing.append((args, constants))

    class Graph(list):
        def capture_begin(self, capture_error_mode):
            assert thread.stream is gpu.stream and capture_error_mode == "thread_local"
            thread.capturing = self

        def capture_end(self):
            thread.capturing = None

        def replay(self):
            for args, constants in self:
                launch(*args, **constants)

    def allocate(*args, **options):
        assert thread.capturing is None and thread.stream is gpu.stream
        return zeros(*args, **options)

    gpu.launch = launch
    patch.setattr(cuda, "CUDAGraph", Graph)
    patch.setattr(torch, "zeros", allocate)
    patch.setattr(torch, "empty", lambda *args, pin_memory=False, **options: empty(*args, **options))
    return gpu


def test_another_thread_decodes_from_a_graph_that_outlives_the_caches_growth(tmp_path, request, monkeypatch):
    monkeypatch.setattr(memory, "TABLE_PAGES", 4)
    tiny, tokens = tiny_hybrid(tmp_path), [5, 17, 99, 3]
    expected, calls = tiny.logprobs(tokens), []
    gpu = CudaDevice(0) if ON_GPU else played_gpu(request.getfixturevalue("cuda"), monkeypatch)
    with triton_mode(), contextlib.closing(backend.GpuBackend(gpu)) as opened, ThreadPoolExecutor() as pool:
        runner, spy = Runner(load_weights(tiny.path), opened), mock.Mock()
        for name in ("launch", "capture", "upload", "download", "receive"):
            getattr(spy, name).side_effect = getattr(gpu, name)
            setattr(gpu, name, getattr(spy, name))
        for at, token in enumerate(tokens):
            runner.sequence_at(0).memory.kvs[0].reserve(1500 * at)  # the last outgrows the table of pages
            spy.reset_mock()
            logits = pool.submit(runner.extend, [token]).result()
            np.testing.assert_allclose(log_softmax(logits), expected[at], atol=0.02)
            calls.append([name for name, *_ in spy.mock_calls])
    assert [step.count("capture") for step in calls] == [1, 0, 0, 1]
    assert calls[1] == calls[2] == ["receive"]  # no launch, and one wait


def test_a_gpu_is_chosen_by_number_and_a_missing_or_old_one_is_refused(cuda):
    assert CudaDevice(1).where == torch.device("cuda", 1)
    cuda.Stream.assert_called_once_with(torch.device("cuda", 1))
    with pytest.raises(BackendError, match="--device is 2, but 2 CUDA"):
        CudaDevice(2)
    cuda.get_device_capability.return_value = (7, 5)
    with pytest.raises(BackendError, match=r"A GPU has compute capability 7\.5"):
        CudaDevice(0)


def test_a_lost_gpu_still_gives_up_its_memory(cuda):
    gpu = CudaDevice(0)
    gpu.where = Device.where
    view = gpu.zeros(4, 4)[1:]
    gpu.stream.synchronize.side_effect = cuda.empty_cache.side_effect = RuntimeError("CUDA error")
    gpu.close()
    assert view.untyped_storage().size() == 0 and cuda.empty_cache.called


@pytest.mark.slow
def test_the_benchmark_reports_each_target_and_each_peer(tmp_path, monkeypatch, capsys):
    from bench import gpu

    def measure(weights, settings, decode_tokens):
        return real(weights, settings, prompt_tokens=1, decode_tokens=1) | {"decode_gb_per_sec": 0.003}

    def seconds(work):
        work()
        return next(times)

    real, times = gpu.measure, iter([1e-3, 2e-4, 5e-4])
    small = {"PROBE_BYTES": 4000, "MAX_ROWS": 9, "KEY_HEADS": 1, "HEADS": 2, "SIZE": 16}
    small |= {
        "SERVED_TOKENS": 20,
        "DEPTH": 1,
        "ROUNDS": 1,
        "timed": lambda work, rows: work(rows) or 9 + rows,
    }
    for name, value in (small | {"measure": measure, "seconds": seconds}).items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr("hybrid.measure.speed.ROUNDS", 1)
    monkeypatch.setattr("hybrid.runtime.gpu_check.check_against_cpu", lambda *args: None)
    with gpu_backend() as opened:
        mixture = build(
            tmp_path / "moe", "moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
        )
        gpu.benchmark(opened.device, tiny_hybrid(tmp_path).path, mixture.path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith(f"model.gguf on {NAME}") and lines[4].startswith("decoding uses 75% of")
    assert lines[5].startswith("served prefill of 20 tokens: ") and lines[5].endswith("the target is 5%")
    assert lines[6].startswith("verifying 4 tokens takes 1.30 steps, and 8 take 1.70")
    assert lines[8] == "with the experts on the CPU" and ", with cpu (" in lines[9]
    assert lines[-3] == "hybrid 200 us" and lines[-2].startswith("flash-linear-attention not run")
    assert lines[-1] == "transformers 500 us 2.50 times ours"
