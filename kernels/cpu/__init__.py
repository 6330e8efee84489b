"""Back end `cpu`: the C kernels in `src/`, on a pool of threads."""

import ctypes
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from hybrid.kernels.cpu import abi
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.cpu.program import Logs, Program
from hybrid.kernels.cpu.storage import KV, Arena, IndexRows, Matrix, State, make_matrix, read_states, round_up
from hybrid.kernels.cpu.vision import CpuVision
from hybrid.kernels.ops import Memory, Shape, Streaming
from hybrid.kernels.ops import State as AnyState
from hybrid.kernels.pages import Prefaulted, allocate
from hybrid.kernels.tensor import Floats, Tensor

ARITHMETIC = 7  # raise it when a change to the kernels changes any result, so that the prefix cache misses
SEQUENCE_BLOCK = 32 << 20  # bytes by which a sequence's memory grows

Mapped = Literal["weights"] | None


class CpuBackend:
    """Runs a model on the C kernels. `mapped` weights stay in the file: slower, but they need not fit."""

    name = "cpu"
    on_gpu = False
    max_rows = 256
    streaming: Streaming | None = None

    def __init__(self, library: ctypes.CDLL, isa: str, threads: int, mapped: Mapped = None) -> None:
        self.executor = Executor(library, isa, threads)
        self.mapped = mapped
        self.detail = f"{isa}, {threads} thread{'s' * (threads > 1)}{f', {mapped} mapped' if mapped else ''}"
        self.arithmetic = f"cpu {isa} {ARITHMETIC}"
        self.arena = Arena()
        self.programs: list[Program] = []  # for profiling
        self._logs: Logs = {}
        self._snapshots = Prefaulted()

    def matrix(self, *tensors: Tensor) -> Matrix:
        return make_matrix(self.executor, tensors, None if self.mapped else self.arena)

    def table(self, tensor: Tensor) -> Matrix:
        return make_matrix(self.executor, (tensor,), None)

    def constant(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def buffer(self, rows: int, width: int) -> Floats:
        """Allocates rows an odd number of cache lines apart, to spread a column over the cache's sets."""
        stride = round_up(4 * width, abi.LINE) | abi.LINE
        return allocate(rows * stride).view(np.float32).reshape(rows, -1)[:, :width]

    def read(self, buffer: Floats) -> Floats:
        return buffer

    def write(self, buffer: Floats, values: Floats) -> None:
        buffer[: len(values)] = values

    def allocate(self, states: Sequence[Shape], kvs: Sequence[Shape], kv_type: str) -> Memory:
        arena = Arena(SEQUENCE_BLOCK)
        own = tuple(State(self.executor, arena, shape) for shape in states)
        caches = (
            IndexRows(*row) if len(row) == 1 else KV(self.executor, arena, row[1], row[2], kv_type)
            for row in kvs
        )
        return Memory(own, tuple(caches))

    def read_states(self, states: Sequence[AnyState]) -> tuple[Floats, ...]:
        copies = read_states(self.executor, cast(Sequence[State], states), self._snapshots.take)
        self._snapshots.refill()
        return copies

    def program(self) -> Program:
        self.programs.append(Program(self.executor, self._logs))
        return self.programs[-1]

    def vision(self) -> CpuVision:
        return CpuVision(self.executor, self.arena)

    @property
    def loading(self) -> bool:
        return self.executor.packing

    def wait(self) -> None:
        self.executor.wait()

    def close(self) -> None:
        self.executor.close()
        self.programs.clear()
        self._snapshots = Prefaulted()
