"""Makes one back end of two: a GPU, and the host for the weights that the GPU has no room for.

An operation runs where its weights are. A program is therefore a list of segments, each a program of one
side, and before each segment one copy brings over the buffers that the other side wrote last.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from hybrid.kernels import ops
from hybrid.kernels.ops import (
    Attention,
    Backend,
    Convolution,
    Delta,
    Experts,
    Hadamard,
    Matrix,
    Memory,
    Norm,
    State,
    Step,
    Vision,
)
from hybrid.kernels.tensor import Floats, Tensor

VISION = "vision"  # stands for the vision encoder among the tensors' names


class DeviceBackend(Backend, Protocol):
    """A back end whose buffers the host cannot address. The host's own are NumPy arrays."""

    def export(self, buffers: Sequence[ops.Buffer], rows: int) -> Floats:
        """Copies the buffers' first rows to the host, side by side, in one transfer."""

    def owns(self, operand: object) -> bool:
        """Tells whether it made this matrix or constant."""


@dataclass(eq=False)
class Twins:
    """A buffer, allocated on each side that uses it."""

    rows: int
    width: int
    copies: dict[Backend, ops.Buffer] = field(default_factory=dict)
    writer: Backend | None = None  # of the last operation recorded

    def on(self, side: Backend) -> ops.Buffer:
        if side not in self.copies:
            self.copies[side] = side.buffer(self.rows, self.width)
        return self.copies[side]


@dataclass(frozen=True)
class Buffer:
    """A view of twins, which is sliced once its side is known."""

    twins: Twins
    slices: tuple[Any, ...] = ()

    def __getitem__(self, index: Any) -> "Buffer":
        return Buffer(self.twins, (*self.slices, index))

    def on(self, side: Backend) -> ops.Buffer:
        view = self.twins.on(side)
        for index in self.slices:
            view = view[index]
        return view


@dataclass(frozen=True)
class Segment:
    side: Backend
    program: ops.Program
    narrowed: bool  # whether it follows `last_row`
    inputs: list[Twins] = field(default_factory=list)  # copied from the other side before it runs


class Program:
    """Records each operation on the side that has its weights, with the copies between the sides.

    A buffer that a program reads before writing it must have been left on the reader's side. Slices of one
    buffer that are read together must have been written on one side.
    """

    def __init__(self, split: "SplitBackend") -> None:
        self.split, self.narrowed = split, False
        self.segments: list[Segment] = []
        self._current: dict[Twins, set[Backend]] = {}  # the sides that hold each buffer's latest values

    def run(self, step: Step) -> None:
        split = self.split
        steps = {False: step, True: step.last_rows() if self.narrowed else step}
        for segment in self.segments:
            own = steps[segment.narrowed]
            split.bring(segment.inputs, segment.side, len(own.tokens))
            segment.program.run(own if segment.side is split.gpu else split.host_step(own))

    def _record(self, side: Backend, name: str, out: Buffer | None, *args: Any, add: bool = False) -> None:
        """Records an operation on one side. With `add`, it also reads `out`."""
        if not self.segments or self.segments[-1].side is not side:
            self.segments.append(Segment(side, side.program(), self.narrowed))
        operands = [self._read(arg) if isinstance(arg, Buffer) else arg for arg in args]
        if out and add:
            self._read(out)
        if out:
            self._current[out.twins], out.twins.writer = {side}, side
        outputs = [] if name == "append_kv" else [out and out.on(side)]
        getattr(self.segments[-1].program, name)(*outputs, *operands)

    def _beside(self, operand: object) -> Backend:
        """Finds the side that holds a matrix or constant, or that last wrote a buffer."""
        if isinstance(operand, Buffer):
            return operand.twins.writer or self.split.gpu
        return self.split.gpu if self.split.gpu.owns(operand) else self.split.host

    def _read(self, buffer: Buffer) -> ops.Buffer:
        segment = self.segments[-1]
        if segment.side not in (sides := self._current.setdefault(buffer.twins, {segment.side})):
            segment.inputs.append(buffer.twins)
            sides.add(segment.side)
        return buffer.on(segment.side)

    def embed(self, out: Buffer, table: Matrix) -> None:
        self._record(self._beside(table), "embed", out, table)

    def norm(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        self._record(self._beside(norm.weight), "norm", out, x, norm)

    def matmul(self, out: Buffer, x: Buffer, w: Matrix, norm: Norm | None = None, add: bool = False) -> None:
        self._record(self._beside(w), "matmul", out, x, w, norm, add, add=add)

    def swiglu(self, out: Buffer, x: Buffer, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        self._record(self._beside(gate), "swiglu", out, x, gate, up, norm)

    def delta(self, out: Buffer | None, x: Buffer, layer: Delta, update: bool) -> None:
        self._record(self._beside(layer.conv), "delta", out, x, layer, update)

    def append_kv(self, x: Buffer, layer: Attention) -> None:
        self._record(self._beside(layer.frequencies), "append_kv", None, x, layer)

    def attend(self, out: Buffer, x: Buffer, layer: Attention) -> None:
        self._record(self._beside(layer.frequencies), "attend", out, x, layer)

    def experts(
        self, out: Buffer, x: Buffer, route: Buffer, shared: Buffer, layer: Experts, add: bool = True
    ) -> None:
        self._record(self._beside(layer.gate), "experts", out, x, route, shared, layer, add, add=add)

    def hadamard(self, out: Buffer, x: Buffer, layer: Hadamard, norm: Norm | None = None) -> None:
        self._record(self._beside(layer.signs), "hadamard", out, x, layer, norm)

    def silu(self, out: Buffer, x: Buffer, factor: float) -> None:
        self._record(self._beside(x), "silu", out, x, factor)

    def mix_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        self._record(self._beside(gates), "mix_streams", out, x, gates)

    def add_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        self._record(self._beside(gates), "add_streams", out, x, gates, add=True)

    def gate_streams(self, out: Buffer, x: Buffer, keys: Buffer, queries: Buffer) -> None:
        self._record(self._beside(keys), "gate_streams", out, x, keys, queries)

    def convolve(self, out: Buffer | None, x: Buffer, skip: Buffer, layer: Convolution, update: bool) -> None:
        self._record(
            self._beside(layer.taps), "convolve", out, x, skip if out else x, layer, update, add=True
        )

    def shift(self, out: Buffer | None, x: Buffer, carry: int, update: bool) -> None:
        self._record(self.split.gpu, "shift", out, x, carry, update)  # the draft head's state is on the GPU

    def last_row(self, *buffers: Buffer) -> None:
        segment = self.segments[-1]
        segment.program.last_row(*map(self._read, buffers))
        self._current |= {buffer.twins: {segment.side} for buffer in buffers}
        self.narrowed = True


class SplitBackend:
    """A back end of a GPU and the host. Weights go to the GPU, unless `holder` picks the host for them.

    The host has the first layers, and so the first `host_states` of a sequence's states, and the first
    `host_kvs` of its KV caches.
    """

    def __init__(
        self,
        gpu: DeviceBackend,
        host: Backend,
        gpu_holds: Callable[[str], bool],
        host_states: int,
        host_kvs: int,
        cut: str,
    ) -> None:
        """`gpu_holds` takes a tensor's name. `cut` names the split, which changes the results' last bits."""
        self.gpu, self.host, self.gpu_holds = gpu, host, gpu_holds
        self.host_states, self.host_kvs = host_states, host_kvs
        self.name, self.on_gpu, self.max_rows = gpu.name, gpu.on_gpu, gpu.max_rows
        self.detail = f"{gpu.detail}, with {host.name} ({host.detail})"
        self.arithmetic = f"{gpu.arithmetic} + {host.arithmetic}, split {cut}"
        self._host_memories = weakref.WeakKeyDictionary[Memory, Memory]()

    @property
    def loading(self) -> bool:
        return self.host.loading

    @property
    def streaming(self) -> ops.Streaming | None:
        return self.host.streaming

    def host_step(self, step: Step) -> Step:
        """Hides the GPU's part of each sequence from the host."""
        return replace(step, spans=tuple(replace(s, memory=self._host_part(s.memory)) for s in step.spans))

    def _host_part(self, memory: Memory) -> Memory:
        if memory not in self._host_memories:
            self._host_memories[memory] = Memory(
                memory.states[: self.host_states], memory.kvs[: self.host_kvs]
            )
        return self._host_memories[memory]

    def bring(self, buffers: Sequence[Twins], side: Backend, rows: int) -> None:
        """Copies the buffers' first rows to `side`. Those that leave the GPU cross together."""
        if side is self.gpu:
            for twins in buffers:
                self.gpu.write(twins.on(side), twins.on(self.host)[:rows])
        elif buffers:
            joined = self.gpu.export([twins.on(self.gpu) for twins in buffers], rows)
            edges = np.cumsum([twins.width for twins in buffers[:-1]], dtype=int)
            for twins, values in zip(buffers, np.split(joined, edges, axis=1), strict=True):
                twins.on(side)[:rows] = values

    def matrix(self, *tensors: Tensor) -> Matrix:
        return self.gpu.matrix(*tensors)

    def table(self, tensor: Tensor) -> Matrix:
        return self.host.table(tensor)

    def constant(self, values: Floats) -> ops.Buffer:
        return self.gpu.constant(values)

    def buffer(self, rows: int, width: int) -> Buffer:
        return Buffer(Twins(rows, width))

    def read(self, buffer: Buffer) -> Floats:
        side = buffer.twins.writer or self.host
        return side.read(buffer.on(side))

    def write(self, buffer: Buffer, values: Floats) -> None:
        for side in buffer.twins.copies:
            side.write(buffer.on(side), values)

    def allocate(self, states: Sequence[ops.Shape], kvs: Sequence[ops.Shape], kv_type: str) -> Memory:
        first = self.host.allocate(states[: self.host_states], kvs[: self.host_kvs], kv_type)
        rest = self.gpu.allocate(states[self.host_states :], kvs[self.host_kvs :], kv_type)
        return Memory(first.states + rest.states, first.kvs + rest.kvs)

    def read_states(self, states: Sequence[State]) -> tuple[Floats, ...]:
        """Copies all of a sequence's states."""
        first = self.host_states
        return self.host.read_states(states[:first]) + self.gpu.read_states(states[first:])

    def program(self) -> Program:
        return Program(self)

    def vision(self) -> Vision:
        return holder(self, VISION).vision()

    def wait(self) -> None:
        self.host.wait()

    def close(self) -> None:
        with contextlib.closing(self.host):
            self.gpu.close()


def holder(backend: Backend, name: str) -> Backend:
    """Finds the back end for the tensor of this name. `blk.N.` alone finds that of the layer's mixer."""
    if not isinstance(backend, SplitBackend):
        return backend
    return backend.gpu if backend.gpu_holds(name) else backend.host
