"""Provides memory, launches and graphs: on a GPU, or on the host under Triton's interpreter."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu.formats import MAX_ROWS as MAX_ROWS
from hybrid.kernels.ops import AXES

FEW_ROWS = 8  # up to here a step runs the decoding kernels, from a graph
POSITIONS = 1 + AXES  # of each row: in the KV cache, then on each rotary axis
OLDEST_GPU = (8, 0)
COARSEST_TILE = 1024
STAGED_BYTES = 32 << 20  # that leave the GPU in one copy


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


class Device:
    """Memory and launches under Triton's interpreter, and the base class of `CudaDevice`.

    `upload`, `send`, `launch` and `capture` must run inside `active()`.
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

    def active(self) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore")  # masked lanes compute with anything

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
        with self.active():
            return tensor.to("cpu", copy=True).numpy()

    def gather(self, tensors: Iterable[torch.Tensor], out: NDArray[Any]) -> None:
        """Copies tensors end to end into `out`. Joined on the GPU, they cross in a few pinned copies."""
        # The disk cache's thread may come after a fallback, and must not read freed memory.
        if not self._owned:
            raise BackendError("back end cuda has been closed")
        flat, batch = torch.from_numpy(out.reshape(-1)), list[torch.Tensor]()
        with self.active():
            for tensor in tensors:
                batch.append(tensor.flatten())
                size = sum(map(len, batch))
                if size == len(flat) or size * out.itemsize >= STAGED_BYTES:
                    flat[:size] = torch.from_numpy(self.receive(torch.cat(batch)))
                    flat, batch = flat[size:], []

    def send(self, out: torch.Tensor, values: NDArray[Any]) -> None:
        """Writes a step's inputs, without waiting. CUDA stages pageable memory before it returns."""
        out[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)

    def receive(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Waits for a step's result."""
        return self.download(tensor)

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
    """One CUDA device and one stream of our own. Both are set on every call: they are per thread."""

    name, on_gpu, coarse = "cuda", True, False

    def __init__(self, index: int) -> None:
        super().__init__()
        if torch.version.cuda is None:
            raise BackendError(f"torch {torch.__version__} was built without CUDA")
        torch.cuda.init()  # type: ignore[no-untyped-call]
        if not 0 <= index < (count := torch.cuda.device_count()):
            raise BackendError(f"--device is {index}, but {count} CUDA device(s) are visible, counted from 0")
        self.where = torch.device("cuda", index)
        self.detail = torch.cuda.get_device_name(index)
        capability = torch.cuda.get_device_capability(index)
        self.arch = "sm_{}{}".format(*capability)
        if capability < OLDEST_GPU:
            raise BackendError(
                f"{self.detail} has compute capability {capability[0]}.{capability[1]}; the kernels need 8.0"
            )
        self.stream = torch.cuda.Stream(self.where)  # type: ignore[no-untyped-call]

    def active(self) -> contextlib.AbstractContextManager[object]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.cuda.device(self.where))
            stack.enter_context(torch.cuda.stream(self.stream))
            return stack.pop_all()

    def receive(self, tensor: torch.Tensor) -> NDArray[Any]:
        # A blocking copy: after any other, freeing the pinned block records an event, and on a lost GPU
        # that throws in a destructor and ends the process.
        with self.active():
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
        with self.active():
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.where)[0]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a lost GPU fails every call, and must still be let go
            self.stream.synchronize()
        super().close()
        with contextlib.suppress(RuntimeError), self.active():
            torch.cuda.empty_cache()


def open_device(index: int) -> Device:
    if not triton.knobs.runtime.interpret:
        return CudaDevice(index)
    if index:
        raise BackendError(f"--device is {index}, but Triton's interpreter has only device 0")
    from triton.runtime.interpreter import interpreter_builder as builder

    # It spends half its time on overflow checks whose verdict it drops unless debugging.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    return Device()
