"""Provides memory, launches and graphs: on a GPU, or on the host under Triton's interpreter."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from hybrid import host
from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu import driver
from hybrid.kernels.gpu.formats import MAX_ROWS as MAX_ROWS
from hybrid.kernels.ops import AXES

FEW_ROWS = 8  # up to here a step runs the decoding kernels, from a graph
POSITIONS = 1 + AXES  # of each row: in the KV cache, then on each rotary axis
OLDEST_GPU = (8, 0)
COARSEST_TILE = 1024
STAGED_BYTES = 32 << 20  # that cross in one copy, through pinned memory

# Torch allows one graph capture in a process, with no other CUDA work beside it. So all devices launch and
# copy under this lock. They wait for the GPU without it, so that one model's long step holds up no other.
LOCK = threading.RLock()


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


class Device:
    """Memory and launches under Triton's interpreter, and the base class of `CudaDevice`.

    `upload`, `send`, `launch`, `mark` and `capture` must run inside `active()`.
    """

    name, detail, on_gpu = "triton-interpreter", "Triton's interpreter", False
    where = torch.device("cpu")
    arch = "interpreter"  # or such as sm_86 and gfx1100
    coarse = True  # the interpreter pays for each program, not for each element

    def __init__(self) -> None:
        self.moves = 0  # how often memory that a graph may point to has moved
        self.taken, self.budget = 0, math.inf  # bytes of `zeros`: so far, and at most
        self._owned: dict[int, torch.Tensor] = {}
        self._scratch: dict[tuple[object, ...], torch.Tensor] = {}

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def no_spills(self) -> dict[str, int]:
        """A launch's option that stops NVIDIA's assembler from spilling a little to fit one more program."""
        return {} if self.amd else {"maxnreg": 255}

    def active(self) -> contextlib.AbstractContextManager[object]:
        """Directs this thread's work to the stream that computes."""
        return np.errstate(all="ignore")  # masked lanes compute with anything

    def copying(self) -> contextlib.AbstractContextManager[object]:
        """Directs it to a second stream, which does not wait for the first."""
        return self.active()

    def wait(self) -> None:
        """Returns once all that has been launched is done. The interpreter does it at once."""

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits only for what has been launched so far."""
        return self.wait

    def tile(self, size: int, extent: int) -> int:
        """Picks the tile for an axis of `extent`, where a GPU wants `size`."""
        return max(size, min(power_of_two(extent), COARSEST_TILE)) if self.coarse else size

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.taken + (size := math.prod(shape) * dtype.itemsize) > self.budget:
            raise torch.OutOfMemoryError(f"{format_bytes(size)} more would exceed --gpu-memory")
        with self.active():
            tensor = torch.zeros(shape, dtype=dtype, device=self.where)
        self.taken += size
        self._owned[id(tensor)] = tensor
        return tensor

    def scratch(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns memory that all layers share, made on an operation's first run, which no graph captures."""
        key = (name, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = self.zeros(*shape, dtype=dtype)
        return self._scratch[key]

    @cached_property
    def counting(self) -> torch.Tensor:
        """The integers 0 to 3."""
        return self.zeros(4, dtype=torch.int32).copy_(self.upload(np.arange(4, dtype=np.int32)))

    def free(self, tensor: torch.Tensor) -> None:
        """Frees it now, whichever views and tracebacks still refer to it."""
        self.moves += 1
        self.taken -= tensor.nbytes
        self._owned.pop(id(tensor)).untyped_storage().resize_(0)

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        """Copies host values to a temporary tensor."""
        return torch.from_numpy(np.array(values, order="C")).to(self.where)

    def download(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Copies a tensor to ordinary host memory."""
        self.wait()
        with self.active():
            return tensor.to("cpu", copy=True).numpy()

    def gather(self, parts: Iterable[Sequence[torch.Tensor]], out: NDArray[Any]) -> None:
        """Copies parts end to end into `out`, beside any work in progress. A part is tensors side by side.

        Each must be ready when `parts` yields it. Joined on the GPU, they cross in a few pinned copies.
        """
        # The disk cache's thread may come after a fallback, and must not read freed memory.
        if not self._owned:
            raise BackendError("back end cuda has been closed")
        flat, batch, size = out.reshape(-1), [], 0
        for part in parts:
            batch.append(part)
            size += sum(tensor.numel() for tensor in part)
            if size == len(flat) or size * out.itemsize >= STAGED_BYTES:
                with self.copying():
                    staged = self.staged(torch.cat([torch.cat([*each], dim=-1).flatten() for each in batch]))
                flat[:size] = staged
                flat, batch, size = flat[size:], [], 0

    def send(self, out: torch.Tensor, values: NDArray[Any]) -> None:
        """Writes a step's inputs, without waiting. CUDA stages pageable memory before it returns."""
        out[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)

    def receive(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Waits for a step's result."""
        self.wait()
        with self.active():
            return self.staged(tensor)

    def staged(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Copies a tensor to host memory that the device can write directly."""
        return tensor.to("cpu", copy=True).numpy()

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
        kernel[grid](*args, **constants, enable_fp_fusion=True)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays the launches. Capturing runs none, so no state advances."""
        return launches

    def free_bytes(self) -> int | None:
        return None

    def close(self) -> None:
        self._scratch.clear()
        for tensor in list(self._owned.values()):
            self.free(tensor)


class CudaDevice(Device):
    """One GPU, NVIDIA's or AMD's, and two streams of our own. Each call sets them, as they are per thread.

    Copies through pinned memory block. After any other, freeing the pinned block records an event, and on a
    lost GPU that throws in a destructor and ends the process.
    """

    name, on_gpu, coarse = "cuda", True, False

    def __init__(self, index: int) -> None:
        super().__init__()
        driver.check_torch(torch.__version__, torch.version.cuda, torch.version.hip)
        torch.cuda.init()  # type: ignore[no-untyped-call]
        if not 0 <= index < (count := torch.cuda.device_count()):
            raise BackendError(f"--device is {index}, but {count} GPU(s) are visible, counted from 0")
        self.where, gpu = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        self.arch = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        self.detail, self.shares_memory = gpu.name, gpu.is_integrated and not self.amd
        if self.amd and not self.arch.startswith(driver.RDNA):
            raise BackendError(f"{gpu.name} is a {self.arch}; of AMD's GPUs, the kernels need RDNA 3 or 4")
        if not self.amd and (gpu.major, gpu.minor) < OLDEST_GPU:
            raise BackendError(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; the kernels need 8.0"
            )
        with LOCK:
            self.stream, self.copier = (torch.cuda.Stream(self.where) for _ in range(2))  # type: ignore[no-untyped-call]

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self._on(self.stream)

    def copying(self) -> contextlib.AbstractContextManager[object]:
        return self._on(self.copier)

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with LOCK, torch.cuda.device(self.where), torch.cuda.stream(stream):
            yield

    def wait(self) -> None:
        with self.active():
            done = self.mark()
        done()

    def mark(self) -> Callable[[], None]:
        event: torch.cuda.Event = self.stream.record_event()
        return event.synchronize

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        dtype, pinned = getattr(torch, values.dtype.name), values.nbytes <= STAGED_BYTES
        source = torch.empty(values.shape, dtype=dtype, pin_memory=pinned)
        source.numpy()[...] = values
        return source.to(self.where)

    def staged(self, tensor: torch.Tensor) -> NDArray[Any]:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
        return graph.replay

    def free_bytes(self) -> int:
        """Where the GPU shares the host's memory, CUDA would count the page cache as used."""
        with self.active():
            torch.cuda.empty_cache()
            return host.available() if self.shares_memory else torch.cuda.mem_get_info(self.where)[0]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a lost GPU fails every call, and must still be let go
            self.wait()
        super().close()
        with contextlib.suppress(RuntimeError), self.active():
            torch.cuda.empty_cache()


def open_device(index: int) -> Device:
    if not triton.knobs.runtime.interpret:
        return CudaDevice(index)
    if index:
        raise BackendError(f"--device is {index}, but Triton's interpreter has only device 0")
    from hybrid.kernels.gpu.interpreter import speed_up

    speed_up()
    return Device()
