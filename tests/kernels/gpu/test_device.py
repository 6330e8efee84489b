"""The Python that only a GPU reaches. Where there is none, `torch.cuda` is played over the interpreter."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from hybrid import host
from hybrid.errors import BackendError
from hybrid.kernels.gpu import driver
from hybrid.models.weights import load_weights
from hybrid.runtime.runner import Runner
from tests.support.gpu import (
    ON_GPU,
    CudaDevice,
    Device,
    backend,
    interpreter,
    memory,
    normal,
    tiny_hybrid,
    triton_mode,
)
from tests.support.models import log_softmax
from tests.support.steps import step_of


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
    gpu = SimpleNamespace(name="A GPU", major=8, minor=9, is_integrated=0, gcnArchName="A GPU")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.version, cuda="13.0", hip=None))
        stack.enter_context(mock.patch.multiple(driver, cuda_version=lambda: None, amd_gpus=list))
        for name, result in {
            **dict.fromkeys(["init", "empty_cache", "device", "stream"], mock.MagicMock()),
            "device_count": 2,
            "get_device_properties": gpu,
            "mem_get_info": (5, 100),
        }.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True, return_value=result))
        stack.enter_context(mock.patch.object(torch.cuda, "Stream", side_effect=lambda where: mock.Mock()))
        yield torch.cuda


def played_gpu(cuda, patch):
    """Its graphs freeze their launches' arguments, and its launches insist on its device and stream."""
    interpreter.speed_up()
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

    def stage(*args, pin_memory=False, **options):
        gpu.copies.append((thread.stream, pin_memory))
        return empty(*args, **options)

    gpu.launch, gpu.copies = launch, []
    patch.setattr(cuda, "CUDAGraph", Graph)
    patch.setattr(torch, "zeros", allocate)
    patch.setattr(torch, "empty", stage)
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
    cuda.Stream.assert_called_with(torch.device("cuda", 1))
    with pytest.raises(BackendError, match="--device is 2, but 2 GPU"):
        CudaDevice(2)
    vars(cuda.get_device_properties(0)).update(major=7, minor=5)
    with pytest.raises(BackendError, match=r"A GPU has compute capability 7\.5"):
        CudaDevice(0)


def test_a_rocm_build_is_taken_on_rdna_3_and_4_only(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.version, "cuda", None)
    for arch in ("gfx1100", "gfx1151", "gfx1201"):
        cuda.get_device_properties(0).gcnArchName = f"{arch}:xnack-"
        assert (CudaDevice(0).arch, CudaDevice(0).no_spills) == (arch, {})
    cuda.get_device_properties(0).gcnArchName = "gfx1030"
    with pytest.raises(BackendError, match=r"is a gfx1030; .* RDNA 3 or 4"):
        CudaDevice(0)


def test_a_torch_that_is_too_new_for_the_driver_is_refused_before_cuda_starts(cuda):
    driver.cuda_version = lambda: (12, 4)
    with pytest.raises(BackendError, match=r"needs a driver for CUDA 13\.0, but .* 12\.4; run: .*=cu126"):
        CudaDevice(0)
    cuda.init.assert_not_called()


def test_a_gpu_that_shares_the_hosts_memory_counts_the_page_cache_as_free(cuda, monkeypatch):
    monkeypatch.setattr(host, "available", lambda: 90)
    assert CudaDevice(0).free_bytes() == 5
    cuda.get_device_properties(0).is_integrated = 1
    assert CudaDevice(0).free_bytes() == 90


def test_no_other_model_works_during_a_capture_but_one_may_while_the_gpu_is_awaited(cuda, monkeypatch):
    first, second, order = played_gpu(cuda, monkeypatch), CudaDevice(0), []

    def launches():
        other = pool.submit(lambda: order.append(second.free_bytes()))
        wait([other], timeout=0.05)
        order.append("captured")

    with ThreadPoolExecutor(1) as pool:
        with first.active():
            first.capture(launches)
        event = first.stream.record_event.return_value
        event.synchronize.side_effect = lambda: order.append(pool.submit(second.free_bytes).result(60))
        first.receive(torch.ones(1))
    assert order == ["captured", 5, 5]


def test_a_checkpoint_crosses_on_a_second_stream_while_the_next_step_runs(cuda, monkeypatch):
    gpu, gpu_done = played_gpu(cuda, monkeypatch), threading.Event()
    opened, values = backend.GpuBackend(gpu), normal(0, 9, 8)
    (state,) = states = opened.allocate([(8,)], [], "f16").states
    program = opened.program()
    program.shift(None, opened.constant(values), 0, update=True)
    state.write(values[0])
    gpu.stream.record_event.return_value.synchronize = gpu_done.wait

    taken = (values[1],) + opened.read_states(states) + (values[2],)  # noqa: RUF005
    program.run(step_of(9, states=states))
    assert gpu.copies == [(gpu.stream, True)] and len(taken) == 3  # only the restore, which is pinned too
    gpu_done.set()
    np.testing.assert_array_equal(list(taken), values[[1, 0, 2]])
    assert gpu.copies[1:] == [(gpu.copier, True)]
    np.testing.assert_array_equal(opened.read_states(states)[0], values[8])


def test_a_checkpoint_that_is_lost_on_its_way_cannot_be_read_and_one_in_flight_outlives_closing(
    cuda, monkeypatch
):
    gpu = played_gpu(cuda, monkeypatch)
    opened = backend.GpuBackend(gpu)
    states = opened.allocate([(8,)], [], "f16").states
    gpu.stream.record_event.return_value.synchronize.side_effect = [RuntimeError("CUDA error"), None, None]
    lost = opened.read_states(states)
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("Python is exiting")))
    states[0].write(np.ones(8, np.float32))
    last = opened.read_states(states)
    opened.close()
    with pytest.raises(BackendError, match=r"a checkpoint was lost .*CUDA error"):
        list(lost)
    assert last[0].tolist() == [1] * 8


def test_a_lost_gpu_still_gives_up_its_memory(cuda):
    gpu = CudaDevice(0)
    gpu.where = Device.where
    view = gpu.zeros(4, 4)[1:]
    gpu.stream.record_event.side_effect = cuda.empty_cache.side_effect = RuntimeError("CUDA error")
    gpu.close()
    assert view.untyped_storage().size() == 0 and cuda.empty_cache.called
