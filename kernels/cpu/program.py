"""Records operations as C structures, and runs them all in one call.

The C code trusts what it is given, so every width is checked here as it is recorded, and every row count,
token and position as it is run.
"""

import ctypes
import math
import sys
import weakref
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.cpu import abi
from hybrid.kernels.cpu.abi import Kind
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.cpu.storage import KV, IndexRows, Matrix, State, round_up
from hybrid.kernels.ops import (
    AXES,
    EMBEDDED,
    Attention,
    Convolution,
    Delta,
    Experts,
    Hadamard,
    Memory,
    Norm,
    Step,
)
from hybrid.kernels.tensor import Floats, Type

# What `src/ops/delta.h` logs for a commit, by the address of the layer's input, and beside that buffer.
Logs = dict[int, tuple[Floats, Floats]]


class Program:
    def __init__(self, executor: Executor, logs: Logs) -> None:
        self.executor, self._logs = executor, logs
        self.ops: list[abi.Op] = []
        self.seconds: NDArray[np.float64] | None = None  # set to zeros, one for each op, to profile
        self.poll: int | None = None  # the address of a callback for `abi.Step`
        self._array = (abi.Op * 0)()
        self._alive: list[object] = []  # everything that the structures point into
        self._state_shapes: dict[int, tuple[int, ...]] = {}  # what a memory must hold, by index
        self._kv_shapes: dict[int, tuple[int, ...]] = {}
        self._tables = weakref.WeakKeyDictionary[Memory, tuple[Any, Any]]()
        self._max_rows = self._max_spans = self._vocab = sys.maxsize
        self._width = 0  # of an embedding
        self._one_row = False

    def run(self, step: Step) -> None:
        # Copies, because `last_row` narrows them in place.
        tokens, positions = np.array(step.tokens, np.int32), np.array(step.positions, np.int32, order="C")
        ids = tokens.tolist()
        if not 0 < len(ids) <= self._max_rows or min(ids) < EMBEDDED or max(ids) >= self._vocab:
            raise ValueError(f"a run takes 1 to {self._max_rows} tokens, each below {self._vocab}")
        expect(positions.shape, (len(ids), AXES))
        embeddings = None
        if self._width and EMBEDDED in ids:
            embeddings = np.ascontiguousarray(step.embeddings, np.float32)
            expect(embeddings.shape, (ids.count(EMBEDDED), self._width))
        if len(self._array) != len(self.ops):
            self._array = (abi.Op * len(self.ops))(*self.ops)
        addresses = (None if each is None else each.ctypes.data for each in (tokens, positions, embeddings))
        struct = abi.Step(*addresses, self._spans(step), len(ids), len(step.spans), self.poll)
        seconds = None if self.seconds is None else self.seconds.ctypes.data
        if not self.executor.run(self._array, len(self._array), struct, seconds):
            raise MemoryError(f"no working memory is left for a step of {len(ids)} tokens")

    def _spans(self, step: Step) -> "ctypes.Array[abi.Span]":
        if not 0 < len(step.spans) <= self._max_spans:
            raise ValueError(f"a run takes 1 to {self._max_spans} spans")
        structs, done = [], 0
        for span in step.spans:
            rows, (states, caches) = span.rows, self._tables_of(span.memory)
            checkpoint = self._tables_of(span.checkpoint)[0] if span.checkpoint else None
            if rows.step != 1 or not done <= rows.start < rows.stop <= len(step.tokens):
                raise ValueError(f"the span {rows} is out of order, or outside {len(step.tokens)} rows")
            kvs = cast(tuple[KV | IndexRows, ...], span.memory.kvs)
            if span.start < 0 or any(span.start + len(rows) > kvs[i].capacity for i in self._kv_shapes):
                raise ValueError(f"no KV is reserved for {len(rows)} rows after {span.start}")
            tables = (
                None if each is None else ctypes.addressof(each) for each in (states, checkpoint, caches)
            )
            structs.append(abi.Span(*tables, span.start, rows.start, len(rows)))
            done = rows.stop
        return (abi.Span * len(structs))(*structs)

    def _tables_of(self, memory: Memory) -> tuple[Any, Any]:
        """Checks a memory's shapes, and lists the addresses of its states and of its KV caches."""
        if known := self._tables.get(memory):
            return known
        states, kvs = cast(tuple[State, ...], memory.states), cast(tuple[KV | IndexRows, ...], memory.kvs)
        for index, shape in self._state_shapes.items():
            expect(states[index].shape, shape)
        for index, shape in self._kv_shapes.items() if kvs else ():  # a checkpoint has none
            expect(kvs[index].shape, shape)
        tables = self._tables[memory] = (
            (ctypes.c_void_p * len(states))(*(state.values.ctypes.data for state in states)),
            (ctypes.c_void_p * len(kvs))(*(ctypes.addressof(kv.struct) for kv in kvs)),
        )
        return tables

    def labels(self) -> list[str]:
        """Names each op's kind, with the types of its weights."""
        names = {number: kind.name for kind in Type for number in (kind, abi.ROUNDED.get(kind, kind))}
        types = (sorted({names[part.type] for part in op.w.parts[: op.w.count]}) for op in self.ops)
        return [" ".join([Kind(op.kind).name.lower(), *own]) for op, own in zip(self.ops, types, strict=True)]

    def embed(self, out: Floats, table: Matrix) -> None:
        table = table.table or table
        self._vocab, self._width = min(self._vocab, table.struct.parts[0].rows), table.shape[1]
        self._add(Kind.EMBED, out=self._view(out, table.shape[1]), w=self._matrix(table))

    def norm(self, out: Floats, x: Floats, norm: Norm) -> None:
        width = x.shape[1]
        self._add(Kind.NORM, out=self._view(out, width), x=self._view(x, width), norm=self._norm(norm, width))

    def matmul(self, out: Floats, x: Floats, w: Matrix, norm: Norm | None = None, add: bool = False) -> None:
        self._matmul(Kind.MATMUL, out, x, w, norm, flag=add)

    def swiglu(self, out: Floats, x: Floats, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        self._matmul(Kind.SWIGLU, out, x, gate, norm, up=self._matrix(up, gate.shape))

    def delta(self, out: Floats | None, x: Floats, layer: Delta, update: bool) -> None:
        heads, taps, width = layer.value_heads, len(layer.conv), layer.value_heads * layer.value_size
        expect((taps,), (min(taps, abi.MAX_TAPS),))
        struct = abi.Delta(
            *(layer.key_heads, heads, layer.key_size, layer.value_size),
            *(taps, layer.grouped, layer.sigmoid_gate),
            self._address(layer.conv, taps, layer.channels),
            self._address(layer.a, heads),
            self._address(layer.dt_bias, heads),
            self._norm(layer.norm, layer.value_size),
            self._state(layer.conv_state, taps - 1, layer.channels),
            self._state(layer.state, heads, layer.key_size, layer.value_size),
        )
        log_shape = (len(x), heads, round_up(layer.value_size, abi.STRIP) + layer.key_size + 1)
        if not update:
            self._logs.setdefault(x.ctypes.data, (np.empty(log_shape, np.float32), x))
        if (not update or out is None) and (logged := self._logs.get(x.ctypes.data)):
            struct.log = self._address(logged[0], *log_shape)
        inputs = self._view(x, layer.width)
        self._add(Kind.DELTA, flag=update, out=self._view(out, width), x=inputs, layer=self._layer(struct))

    def append_kv(self, x: Floats, layer: Attention) -> None:
        self._attention(Kind.APPEND_KV, None, x, layer)

    def attend(self, out: Floats, x: Floats, layer: Attention) -> None:
        self._attention(Kind.ATTEND, out, x, layer)

    def experts(
        self, out: Floats, x: Floats, route: Floats, shared: Floats, layer: Experts, add: bool = True
    ) -> None:
        inner, width = layer.gate.shape
        struct = abi.Experts(
            layer.top_k,
            self._matrix(layer.gate),
            self._matrix(layer.up, (inner, width)),
            self._matrix(layer.down, (width, inner)),
            self._view(route, layer.gate.struct.parts[0].experts + 1),
            self._view(shared, width),
        )
        self._add(
            Kind.EXPERTS,
            flag=add,
            out=self._view(out, width),
            x=self._view(x, width),
            layer=self._layer(struct),
        )

    def shift(self, out: Floats | None, x: Floats, carry: int, update: bool) -> None:
        width = x.shape[1]
        views = {"out": self._view(out, width), "x": self._view(x, width)}
        self._add(Kind.SHIFT, flag=update, window=self._state(carry, width), **views)

    def hadamard(self, out: Floats, x: Floats, layer: Hadamard, norm: Norm | None = None) -> None:
        width, block = x.shape[1], layer.block
        expect((block.bit_count(), width % block, width % math.prod(layer.grid)), (1, 0, 0))
        struct = abi.Hadamard(self._address(layer.signs, width), block, layer.inverse, *layer.grid)
        views = {"out": self._view(out, width), "x": self._view(x, width)}
        self._add(Kind.HADAMARD, norm=self._norm(norm, width), layer=self._layer(struct), **views)

    def silu(self, out: Floats, x: Floats, factor: float) -> None:
        self._add(Kind.SILU, factor=factor, out=self._view(out, x.shape[1]), x=self._view(x, x.shape[1]))

    def mix_streams(self, out: Floats, x: Floats, gates: Floats) -> None:
        width = out.shape[1]
        streams = round_up(x.shape[1], width)
        self._add(
            Kind.MIX_STREAMS,
            out=self._view(out, width),
            x=self._view(x, streams),
            y=self._view(gates, streams),
        )

    def add_streams(self, out: Floats, x: Floats, gates: Floats) -> None:
        width, count = x.shape[1], gates.shape[1]
        views = {"out": self._view(out, count * width), "x": self._view(x, width)}
        self._add(Kind.ADD_STREAMS, y=self._view(gates, count), **views)

    def gate_streams(self, out: Floats, x: Floats, keys: Floats, queries: Floats) -> None:
        streams = round_up(out.shape[1], x.shape[1])
        result, y, z = (self._view(each, streams) for each in (out, keys, queries))
        self._add(Kind.GATE_STREAMS, out=result, x=self._view(x, x.shape[1]), y=y, z=z)

    def convolve(self, out: Floats | None, x: Floats, skip: Floats, layer: Convolution, update: bool) -> None:
        taps, width = len(layer.taps), x.shape[1]
        expect((taps,), (min(taps, abi.MAX_TAPS),))
        struct = self._layer(abi.Convolution(self._address(layer.taps, taps, width), taps, layer.dilation))
        result, inputs, y = (self._view(each, width) for each in (out, x, None if out is None else skip))
        window = self._state(layer.state, (taps - 1) * layer.dilation, width)
        self._add(Kind.CONVOLVE, flag=update, window=window, out=result, x=inputs, y=y, layer=struct)

    def last_row(self, *buffers: Floats) -> None:
        for buffer in buffers:
            self._add(Kind.COPY_LAST, x=self._view(buffer, buffer.shape[1]))
        self._add(Kind.ONE_ROW)
        self._one_row = True

    def _matmul(self, kind: Kind, out: Floats, x: Floats, w: Matrix, norm: Norm | None, **more: Any) -> None:
        rows, columns = w.shape
        views = {"out": self._view(out, rows), "x": self._view(x, columns)}
        self._add(kind, norm=self._norm(norm, columns), w=self._matrix(w), **views, **more)

    def _attention(self, kind: Kind, out: Floats | None, x: Floats, layer: Attention) -> None:
        rotated = layer.frequencies.shape[1]
        expect((layer.size,), (max(layer.size, 2 * rotated),))
        self._kv_shapes[layer.kv] = (2, layer.kv_heads, layer.size)
        struct = abi.Attention(
            *(layer.heads, layer.gated, rotated, layer.kv),
            self._norm(layer.q_norm, layer.size),
            self._norm(layer.k_norm, layer.size),
            self._address(layer.frequencies, AXES, rotated),
        )
        if indexer := layer.indexer:
            sizes = (indexer.heads, indexer.size, indexer.block, indexer.top)
            expect(sizes, tuple(map(max, sizes, (1, 2 * rotated, 1, 1))))
            self._kv_shapes[indexer.rows] = (indexer.size + AXES,)
            norms = (self._norm(norm, indexer.size) for norm in (indexer.q_norm, indexer.k_norm))
            struct.indexer = abi.Indexer(*sizes, indexer.rows, *norms)
        inputs = self._view(x, layer.width)
        self._add(kind, out=self._view(out, layer.heads * layer.size), x=inputs, layer=self._layer(struct))

    def _add(self, kind: Kind, **fields: Any) -> None:
        self.ops.append(abi.Op(kind=kind, **fields))

    def _view(self, buffer: Floats | None, width: int) -> abi.View:
        if buffer is None:
            return abi.View()
        expect(buffer.shape[1:], (width,))
        if self._one_row:
            self._max_spans = min(self._max_spans, len(buffer))
        else:
            self._max_rows = min(self._max_rows, len(buffer))
        self._alive.append(buffer)
        return abi.View(buffer.ctypes.data, buffer.strides[0] // buffer.itemsize, width)

    def _address(self, constant: Floats, *shape: int) -> int:
        expect(constant.shape, shape)
        self._alive.append(constant)
        return constant.ctypes.data

    def _norm(self, norm: Norm | None, width: int) -> abi.Norm:
        return abi.Norm(self._address(norm.weight, width), norm.eps) if norm else abi.Norm()

    def _state(self, index: int, *shape: int) -> int:
        self._state_shapes[index] = shape
        return index

    def _matrix(self, matrix: Matrix, shape: tuple[int, int] | None = None) -> abi.Matrix:
        expect(matrix.shape, shape or matrix.shape)
        self.executor.start_packing()
        self._alive.append(matrix)
        return matrix.struct

    def _layer(self, struct: ctypes.Structure) -> int:
        self._alive.append(struct)
        return ctypes.addressof(struct)


def expect(shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"an operation was given the shape {shape} where it needs {wanted}")
