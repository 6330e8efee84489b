"""Back end `cuda`: records programs as lists of launches, and replays short steps from a graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from hybrid.kernels.gpu import (
    attention,
    checkpoint,
    convolution,
    experts,
    formats,
    linear,
    repack,
    rows,
    scan,
)
from hybrid.kernels.gpu.device import FEW_ROWS, LOCK, MAX_ROWS, POSITIONS, Device
from hybrid.kernels.gpu.formats import Part
from hybrid.kernels.gpu.memory import DeviceKV, DeviceState, on_device, state_of
from hybrid.kernels.gpu.vision import GpuVision
from hybrid.kernels.ops import (
    EMBEDDED,
    Attention,
    Convolution,
    Delta,
    Experts,
    Hadamard,
    Memory,
    Norm,
    Shape,
    State,
    Step,
)
from hybrid.kernels.tensor import Floats, Tensor, Type

log = logging.getLogger("hybrid.gpu")

ARITHMETIC = 3  # raise it when a change to the kernels changes any result, so that the prefix cache misses

Buffer = torch.Tensor
Matrix = tuple[Part, ...]


class Inputs:
    """A step's tokens and positions on the device. A split model's programs share them, so they go once."""

    def __init__(self, device: Device) -> None:
        self.device, self.values = device, device.zeros((1 + POSITIONS) * MAX_ROWS, dtype=torch.int32)
        self.tokens, self.positions = self.values[:MAX_ROWS], self.values[MAX_ROWS:].view(MAX_ROWS, POSITIONS)
        self.step: Step | None = None

    def send(self, step: Step) -> None:
        if step is not self.step:
            self.device.send(self.values, inputs_of(step))
            self.step = step


class Program:
    """A list of launches. Tokens and positions live on the device, so one graph serves every position."""

    def __init__(self, device: Device, inputs: Inputs) -> None:
        self.device, self.inputs = device, inputs
        self.tokens, self.positions = inputs.tokens, inputs.positions
        self.launches: list[Callable[[Step], None]] = []
        self.narrowed = False  # whether `last_row` has been recorded
        self.stateful = False  # whether a launch points into a sequence's memory, which ties a graph to it
        self.graphs: dict[tuple[object, ...], Callable[[], None]] = {}
        self.moves = device.moves

    def run(self, step: Step) -> None:
        device, (span, *others) = self.device, step.spans
        key = (len(step.tokens), span.rows, self.stateful and span.memory)
        replayable = len(step.tokens) <= FEW_ROWS and not others and step.embeddings is None
        with device.active():
            # When a table of KV pages moves, the graphs still point at its old address.
            if self.moves != device.moves:
                self.graphs, self.moves = {}, device.moves
            self.inputs.send(step)
            if replayable and key in self.graphs:
                self.graphs[key]()
                return
            # The real step doubles as the warm-up: it compiles and allocates all that the capture needs.
            self.launch(step)
            if replayable and self.launches:
                self.graphs[key] = device.capture(partial(self.launch, step))

    def launch(self, step: Step) -> None:
        for launch in self.launches:
            launch(step)

    def record(self, operation: Callable[..., None], *args: object, **options: object) -> None:
        """Records an operation that treats every row alike, and takes their count."""
        narrowed, device = self.narrowed, self.device
        self.launches.append(
            lambda step: operation(device, len(step.spans if narrowed else step.tokens), *args, **options)
        )

    def record_spans(self, operation: Callable[[Memory, slice, Buffer], None]) -> None:
        """Records an operation that runs for each span, given its memory, its rows and their positions."""
        narrowed, self.stateful = self.narrowed, True

        def launch(step: Step) -> None:
            for i, span in enumerate(step.spans):
                own = slice(i, i + 1) if narrowed else slice(span.rows.start, span.rows.stop)
                operation(span.memory, own, self.positions[span.rows[-1] if narrowed else span.rows[0] :])

        self.launches.append(launch)

    def embed(self, out: Buffer, table: Matrix) -> None:
        def copy_embeddings(step: Step) -> None:
            if step.embeddings is not None:
                embedded = self.device.upload(np.flatnonzero(step.tokens == EMBEDDED))
                out[embedded] = self.device.upload(step.embeddings)

        self.record(linear.embed, out, self.tokens, *table)
        self.launches.append(copy_embeddings)

    def norm(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        self.record(rows.norm, out, x, norm)

    def matmul(self, out: Buffer, x: Buffer, w: Matrix, norm: Norm | None = None, add: bool = False) -> None:
        self.record(linear.multiply, out, x, w, norm=norm, add=add)

    def swiglu(self, out: Buffer, x: Buffer, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        if len(gate) > 1 or len(up) > 1:
            raise ValueError("each matrix of a SwiGLU must have one type")
        self.record(linear.multiply, out, x, gate, *up, norm=norm)

    def delta(self, out: Buffer | None, x: Buffer, layer: Delta, update: bool) -> None:
        def launch(memory: Memory, own: slice, _: Buffer) -> None:
            states = state_of(memory, layer.conv_state), state_of(memory, layer.state)
            scan.delta(self.device, None if out is None else out[own], x[own], layer, states, update)

        self.record_spans(launch)

    def append_kv(self, x: Buffer, layer: Attention) -> None:
        self.record_spans(lambda memory, own, at: attention.append_kv(self.device, at, x[own], layer, memory))

    def attend(self, out: Buffer, x: Buffer, layer: Attention) -> None:
        self.record_spans(
            lambda memory, own, at: attention.attend(self.device, at, out[own], x[own], layer, memory)
        )

    def experts(
        self, out: Buffer, x: Buffer, route: Buffer, shared: Buffer, layer: Experts, add: bool = True
    ) -> None:
        self.record(experts.run_experts, out, x, route, shared, layer, add)

    def hadamard(self, out: Buffer, x: Buffer, layer: Hadamard, norm: Norm | None = None) -> None:
        self.record(rows.hadamard, out, x, layer, norm)

    def silu(self, out: Buffer, x: Buffer, factor: float) -> None:
        self.record(rows.silu, out, x, factor)

    def mix_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        self.record(rows.mix_streams, out, x, gates)

    def add_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        self.record(rows.add_streams, out, x, gates)

    def gate_streams(self, out: Buffer, x: Buffer, keys: Buffer, queries: Buffer) -> None:
        self.record(rows.gate_streams, out, x, keys, queries)

    def convolve(self, out: Buffer | None, x: Buffer, skip: Buffer, layer: Convolution, update: bool) -> None:
        def launch(memory: Memory, own: slice, _: Buffer) -> None:
            history = state_of(memory, layer.state)
            if out is not None:
                convolution.add(self.device, out[own], x[own], skip[own], layer, history)
            if update:
                convolution.advance(self.device, history, x[own])

        self.record_spans(launch)

    def shift(self, out: Buffer | None, x: Buffer, carry: int, update: bool) -> None:
        def copy(memory: Memory, own: slice, _: Buffer) -> None:
            if out is not None:
                out[own][0].copy_(state_of(memory, carry))
                out[own][1:].copy_(x[own][:-1])
            if update:
                state_of(memory, carry).copy_(x[own][-1])

        self.record_spans(copy)

    def last_row(self, *buffers: Buffer) -> None:
        def copy(step: Step) -> None:
            for i, span in enumerate(step.spans):
                for buffer in buffers if span.rows[-1] != i else ():
                    buffer[i].copy_(buffer[span.rows[-1]])

        if not self.narrowed:
            self.launches.append(copy)
        self.narrowed = True


def inputs_of(step: Step) -> NDArray[np.int32]:
    """Lays a step out for the device: MAX_ROWS token ids, then each row's positions."""
    inputs = np.zeros(MAX_ROWS + POSITIONS * len(step.tokens), np.int32)
    inputs[: len(step.tokens)] = step.tokens.clip(0)
    positions = inputs[MAX_ROWS:].reshape(-1, POSITIONS)
    positions[:, 1:] = step.positions
    for span in step.spans:
        positions[span.rows.start : span.rows.stop, 0] = range(span.start, span.start + len(span.rows))
    return inputs


class GpuBackend:
    max_rows, loading, streaming = MAX_ROWS, False, None

    def __init__(self, device: Device) -> None:
        self.device, self.name, self.detail, self.on_gpu = device, device.name, device.detail, device.on_gpu
        self.arithmetic = f"{device.name} {device.detail} {ARITHMETIC}"
        self.inputs = Inputs(device)
        self.programs: list[Program] = []
        self.converted: set[Type] = set()
        self._set_aside: list[Buffer] = []
        self._transfer: checkpoint.Transfer | None = None  # of the last checkpoint

    def matrix(self, *tensors: Tensor) -> Matrix:
        for kind in {tensor.type for tensor in tensors} - formats.FORMATS.keys() - self.converted:
            self.converted.add(kind)
            log.warning(
                "the GPU has no kernel for %s: converting those weights to F16, which is larger", kind.name
            )
        parts = repack.allocate(self.device, tensors)
        with self.device.active():
            for part, run in parts:
                repack.fill(self.device, part, run)
        return tuple(part for part, _ in parts)

    def table(self, tensor: Tensor) -> Matrix:
        return self.matrix(tensor)

    def constant(self, values: Floats) -> Buffer:
        self.write(buffer := self.device.zeros(*values.shape), np.array(values, np.float32))
        return buffer

    def buffer(self, rows: int, width: int) -> Buffer:
        return self.device.zeros(rows, width)

    def read(self, buffer: Buffer) -> Floats:
        return self.device.receive(buffer)

    def export(self, buffers: Sequence[Buffer], rows: int) -> Floats:
        with self.device.active():
            joined = torch.cat([buffer[:rows] for buffer in buffers], dim=1)
        return self.device.receive(joined)

    def write(self, buffer: Buffer, values: Floats) -> None:
        with self.device.active():
            self.device.send(buffer, np.ascontiguousarray(values))

    def owns(self, operand: object) -> bool:
        return isinstance(operand[0] if isinstance(operand, tuple) else operand, Buffer | Part)

    def allocate(self, states: Sequence[Shape], kvs: Sequence[Shape], kv_type: str) -> Memory:
        own = tuple(DeviceState(self.device, shape) for shape in states)
        return Memory(own, tuple(DeviceKV(self.device, shape, kv_type) for shape in kvs))

    def read_states(self, states: Sequence[State]) -> tuple[Floats, ...]:
        if not states:
            return ()
        self._finish_transfer()
        arriving = checkpoint.take(self.device, [*map(on_device, states)])
        self._transfer = arriving.transfer
        return arriving

    def _finish_transfer(self) -> None:
        if self._transfer:
            self._transfer.finish()

    def program(self) -> Program:
        self.programs.append(Program(self.device, self.inputs))
        return self.programs[-1]

    def set_aside(self, size: int) -> None:
        """Holds memory for the vision encoder, so that nothing takes it before the first image."""
        self._set_aside.append(self.device.zeros(size, dtype=torch.uint8))

    def vision(self) -> GpuVision:
        while self._set_aside:
            self.device.free(self._set_aside.pop())
        return GpuVision(self.device)

    def wait(self) -> None:
        """Returns at once: each matrix was uploaded as it was made."""

    def close(self) -> None:
        self._finish_transfer()
        with LOCK:
            for program in self.programs:
                program.launches.clear()
                program.graphs.clear()
        self.device.close()
