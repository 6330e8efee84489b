"""The back end's interface: programs are lists of launches, and short steps replay them from a graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from hybrid.kernels.gpu import attention, experts, formats, linear, scan
from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device
from hybrid.kernels.gpu.formats import Part
from hybrid.kernels.gpu.memory import DeviceKV, DeviceState, on_device
from hybrid.kernels.ops import Attention, Delta, Experts, Norm, State
from hybrid.kernels.tensor import Floats, Tensor, Type

log = logging.getLogger("hybrid.gpu")

Buffer = torch.Tensor
Matrix = tuple[Part, ...]


class Program:
    """Tokens and position live on the device, so a graph depends only on its row count."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.inputs = device.zeros(1 + MAX_ROWS, dtype=torch.int32)  # the position, then the tokens
        self.steps: list[Callable[[int], None]] = []  # each takes the run's row count
        self.narrowed = False  # whether `last_row` has been recorded
        self.graphs: dict[int, Callable[[], None]] = {}
        self.moves = device.moves

    def run(self, tokens: Sequence[int], position: int) -> None:
        device, rows = self.device, len(tokens)
        with device.active():
            if self.moves != device.moves:  # the KV cache grew, and the graphs point at its old place
                self.graphs, self.moves = {}, device.moves
            device.send(self.inputs, [position, *tokens])
            if rows in self.graphs:
                self.graphs[rows]()
                return
            # The real step doubles as the warm-up: it compiles and allocates all that the capture needs.
            self.launch(rows)
            if rows <= FEW_ROWS and self.steps:
                self.graphs[rows] = device.capture(partial(self.launch, rows))

    def launch(self, rows: int) -> None:
        for step in self.steps:
            step(rows)

    def record(self, operation: Callable[..., None], *args: object, **options: object) -> None:
        narrowed, device = self.narrowed, self.device
        self.steps.append(lambda rows: operation(device, 1 if narrowed else rows, *args, **options))

    def embed(self, out: Buffer, table: Matrix) -> None:
        self.record(linear.embed, out, self.inputs[1:], *table)

    def norm(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        self.record(linear.normalize, out, x, norm)

    def matmul(self, out: Buffer, x: Buffer, w: Matrix, norm: Norm | None = None, add: bool = False) -> None:
        self.record(linear.product, out, x, w, norm=norm, add=add)

    def swiglu(self, out: Buffer, x: Buffer, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        if len(gate) > 1 or len(up) > 1:
            raise ValueError("each matrix of a SwiGLU must have one type")
        self.record(linear.product, out, x, gate, *up, norm=norm)

    def delta(self, out: Buffer | None, x: Buffer, layer: Delta, update: bool) -> None:
        self.record(scan.delta, out, x, layer, update)

    def append_kv(self, x: Buffer, layer: Attention) -> None:
        self.record_at(attention.append_kv, x, layer)

    def attend(self, out: Buffer, x: Buffer, layer: Attention) -> None:
        self.record_at(attention.attend, out, x, layer)

    def record_at(self, operation: Callable[..., None], *args: object) -> None:
        """For an operation that needs its position: the run's, plus the rows that `last_row` skipped."""
        narrowed, device, start = self.narrowed, self.device, self.inputs

        def step(rows: int) -> None:
            skipped = rows - 1 if narrowed else 0
            operation(device, rows - skipped, start, skipped, *args)

        self.steps.append(step)

    def experts(self, out: Buffer, x: Buffer, route: Buffer, shared: Buffer, layer: Experts) -> None:
        self.record(experts.add_experts, out, x, route, shared, layer)

    def shift(self, out: Buffer | None, x: Buffer, carry: State, update: bool) -> None:
        def copy(_: Device, rows: int) -> None:
            if out is not None:
                out[0].copy_(on_device(carry))
                out[1:rows].copy_(x[: rows - 1])
            if update:
                on_device(carry).copy_(x[rows - 1])

        self.record(copy)

    def last_row(self, *buffers: Buffer) -> None:
        def copy(_: Device, rows: int) -> None:
            for buffer in buffers if rows > 1 else ():
                buffer[0].copy_(buffer[rows - 1])

        self.record(copy)
        self.narrowed = True


class GpuBackend:
    max_rows = MAX_ROWS

    def __init__(self, device: Device) -> None:
        self.device, self.name, self.detail, self.on_gpu = device, device.name, device.detail, device.on_gpu
        self.programs: list[Program] = []
        self.converted: set[Type] = set()

    def matrix(self, *tensors: Tensor) -> Matrix:
        for kind in {tensor.type for tensor in tensors} - formats.FORMATS.keys() - self.converted:
            self.converted.add(kind)
            log.warning(
                "the GPU has no kernel for %s: converting those weights to F16, which is larger", kind.name
            )
        parts = formats.allocate(self.device, tensors)
        with self.device.active():
            for part, run in parts:
                formats.fill(self.device, part, run)
        return tuple(part for part, _ in parts)

    def table(self, tensor: Tensor) -> Matrix:
        return self.matrix(tensor)

    def constant(self, values: Floats) -> Buffer:
        state = self.state(*values.shape)
        state.write(np.asarray(values, np.float32))
        return state.values

    def buffer(self, rows: int, width: int) -> Buffer:
        return self.device.zeros(rows, width)

    def read(self, buffer: Buffer) -> Floats:
        return self.device.receive(buffer)

    def state(self, *shape: int) -> DeviceState:
        return DeviceState(self.device, shape)

    def read_states(self, states: Sequence[State]) -> tuple[Floats, ...]:
        return tuple(state.read() for state in states)

    def kv(self, heads: int, size: int, kv_type: str) -> DeviceKV:
        return DeviceKV(self.device, heads, size, kv_type)

    def program(self) -> Program:
        self.programs.append(Program(self.device))
        return self.programs[-1]

    def wait(self) -> None:
        """Each matrix was uploaded as it was made."""

    def close(self) -> None:
        for program in self.programs:
            program.steps.clear()
            program.graphs.clear()
        self.device.close()
