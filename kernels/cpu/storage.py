"""Allocates weights, recurrent state and KV pages in the layouts that the C code reads."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from hybrid.errors import BackendError
from hybrid.kernels.cpu import abi
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.kv_types import kv_as, kv_dtype, kv_row_shape
from hybrid.kernels.pages import HUGE_PAGE, Bytes, allocate, allocate_together
from hybrid.kernels.tensor import Floats, Tensor, Type

ARENA = 64 * HUGE_PAGE
# Smaller F16 and BF16 matrices keep float32 arithmetic. They take little time, and some decide between near
# ties, as a router does.
LEAST_ROUNDED = 1 << 19
# The bytes in a packed block, for the types that `src/quant/recode.h` makes larger than they are in the file.
RECODED_BYTES = {Type.IQ1_S: 54, Type.IQ1_M: 58, Type.IQ2_XXS: 70, Type.IQ2_XS: 78, Type.IQ3_XXS: 102}
RECODED_BYTES |= {Type.IQ3_S: 134, Type.TQ1_0: 66, Type.MXFP4: 18, Type.NVFP4: 40, Type.PTQ1_0: 34}


def packed_type(tensor: Tensor) -> int:
    large = math.prod(tensor.shape[-2:]) >= LEAST_ROUNDED
    return abi.ROUNDED.get(tensor.type, tensor.type) if large else tensor.type


def packed_size(tensor: Tensor) -> int:
    """Gives a tensor's bytes once it is packed. It needs no library, so that a plan can ask."""
    kind, (*rows, columns) = tensor.type, tensor.shape
    if packed_type(tensor) != kind:  # as `src/quant/half_matmul.h` draws them
        return math.prod(rows) * (2 * round_up(columns, 8) + 4 * math.ceil(columns / abi.SLAB))
    return tensor.data.nbytes // kind.block_bytes * RECODED_BYTES.get(kind, kind.block_bytes)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Arena:
    """Hands out memory end to end, so that small pieces share huge pages too."""

    def __init__(self, block: int = ARENA) -> None:
        self.block = block
        self.free: Bytes = np.zeros(0, np.uint8)

    def take(self, size: int) -> Bytes:
        if size > len(self.free):
            self.free = allocate(max(size, self.block))
        taken, self.free = self.free[:size], self.free[round_up(size, abi.LINE) :]
        return taken


@dataclass(frozen=True)
class Matrix:
    struct: abi.Matrix
    memory: tuple[NDArray[Any], ...]  # what the struct points into
    table: "Matrix | None" = None  # the file's own rows, for `embed`, since packing may round float weights

    @property
    def shape(self) -> tuple[int, int]:
        parts = self.struct.parts[: self.struct.count]
        return sum(part.rows for part in parts), parts[0].columns


def make_matrix(executor: Executor, tensors: tuple[Tensor, ...], arena: Arena | None) -> Matrix:
    """Describes the tensors where they are. With an arena, it queues them to be packed into that."""
    parts, memory, scales = (abi.Part * len(tensors))(), list[Bytes](), list[Floats]()
    for i, tensor in enumerate(tensors):
        if not (packed_bytes := executor.packed_bytes(packed_type(tensor), tensor.shape[-1])):
            raise BackendError(f"back end cpu has no kernel for {tensor.name}'s type, {tensor.type.name}")
        data = tensor.data if tensor.data.ndim == 3 else tensor.data[None]
        if not data[0].flags.c_contiguous:
            data = np.ascontiguousarray(data)
        parts[i] = describe(tensor, data, packed=False)
        if tensor.scale is not None:
            scales.append(np.ascontiguousarray(np.broadcast_to(tensor.scale, len(data)), np.float32))
            parts[i].scales = scales[-1].ctypes.data
        if arena is not None:
            shape = (len(data), round_up(data.shape[1], executor.tile), packed_bytes)
            source, data = data, arena.take(math.prod(shape)).reshape(shape)
            file, target = np.frombuffer(tensor.mapping or b"", np.uint8), describe(tensor, data, packed=True)
            target.scales = parts[i].scales
            packing = abi.Packing(ctypes.pointer(parts[i]), target, file.ctypes.data, len(file))
            executor.queue_packing(packing, (parts, source, data))
        memory.append(data)
    floats = arena is not None and tensors[0].type.block == 1
    table = make_matrix(executor, tensors[:1], None) if floats else None
    return Matrix(abi.Matrix(parts, len(parts)), (*memory, *scales), table)


def describe(tensor: Tensor, data: Bytes, packed: bool) -> abi.Part:
    grid = codebook(tensor.type)  # cached, and so never freed
    sizes = (data.strides[0], data.shape[2], packed_type(tensor), packed, len(data), *tensor.shape[-2:])
    return abi.Part(data.ctypes.data, None if grid is None else grid.ctypes.data, None, *sizes)


@functools.cache
def codebook(kind: Type) -> NDArray[np.uint16] | None:
    """Encodes the type's grid, if it has one, as `src/quant/codebooks.h` describes."""
    quant = getattr(gguf.quants, kind.name, None)
    if quant is None or quant.grid_hex is None:
        return None
    quant.init_grid()
    levels = np.searchsorted(quant.grid_map, quant.grid).reshape(quant.grid_shape)
    nibbles = levels if levels.shape[1] == 4 else levels[:, :4] | levels[:, 4:] << 2
    table = allocate(2 * len(nibbles)).view(np.uint16)  # aligned, unlike NumPy's own memory
    table[:] = (nibbles << [0, 8, 4, 12]).sum(axis=1)
    return table


class State:
    """A state kept as [heads, strips, rows, STRIP]. Only a DeltaNet's has three axes; others are one row."""

    def __init__(self, executor: Executor, arena: Arena, shape: tuple[int, ...]) -> None:
        self.executor, self.shape = executor, shape
        self.axes = heads, rows, columns = shape if len(shape) == 3 else (1, 1, math.prod(shape))
        self.values = arena.take(4 * heads * rows * round_up(columns, abi.STRIP))

    def read(self) -> Floats:
        return read_states(self.executor, [self])[0]

    def write(self, values: Floats) -> None:
        host = np.ascontiguousarray(np.broadcast_to(values, self.shape), np.float32)
        self.executor.call("copy_states", self.copy(host, store=True), 1)

    def clear(self) -> None:
        self.values.fill(0)

    def copy(self, host: Floats, store: bool) -> abi.StateCopy:
        return abi.StateCopy(self.values.ctypes.data, host.ctypes.data, *self.axes, store)


def read_states(
    executor: Executor, states: Sequence[State], source: Callable[[int], Bytes] = allocate
) -> tuple[Floats, ...]:
    """Copies states to the host, on all threads and into shared huge pages: page faults cost the most."""
    hosts = allocate_together([state.shape for state in states], np.float32, source)
    copies = (state.copy(host, store=False) for state, host in zip(states, hosts, strict=True))
    executor.call("copy_states", (abi.StateCopy * len(states))(*copies), len(states))
    return hosts


class KV:
    """Keys and values in pages that never move, in the layout that `src/ops/kv.h` draws."""

    def __init__(self, executor: Executor, arena: Arena, heads: int, size: int, kv_type: str) -> None:
        self.executor, self.arena, self.shape = executor, arena, (2, heads, size)
        self.dtype = kv_dtype("cpu", kv_type, size)
        self.row_shape = kv_row_shape(heads, size, self.dtype)
        padded_row = kv_row_shape(heads, round_up(size, 32), self.dtype)
        self.page_bytes = abi.PAGE * math.prod(padded_row) * np.dtype(self.dtype).itemsize
        self.pages: list[Bytes] = []
        self.addresses: list[int] = []
        self.struct = abi.Kv(None, heads, size, abi.KV_TYPES.index(self.dtype.__name__))

    @property
    def capacity(self) -> int:
        return len(self.addresses) * abi.PAGE

    def reserve(self, positions: int) -> None:
        if positions > self.capacity:
            while len(self.pages) * abi.PAGE < positions:
                self.pages.append(self.arena.take(self.page_bytes))
            addresses = self.addresses + [page.ctypes.data for page in self.pages[len(self.addresses) :]]
            self.struct.pages = (ctypes.c_void_p * len(addresses))(*addresses)
            self.addresses = addresses

    def read(self, start: int, stop: int) -> NDArray[np.generic]:
        rows = np.empty((stop - start, *self.row_shape), self.dtype)
        self._copy(start, rows, store=False)
        return rows

    def write(self, start: int, rows: NDArray[np.generic]) -> None:
        self._copy(start, np.ascontiguousarray(kv_as(rows, self.dtype)), store=True)

    def _copy(self, start: int, rows: NDArray[np.generic], store: bool) -> None:
        if rows.shape[1:] != self.row_shape or not 0 <= start <= self.capacity - len(rows):
            raise ValueError(f"KV rows {rows.shape} at {start} do not fit {(self.capacity, *self.row_shape)}")
        row_bytes = math.prod(self.row_shape) * rows.itemsize
        self.executor.call("copy_kv", self.struct, start, len(rows), rows.ctypes.data, row_bytes, store)


class IndexRows:
    """An indexer's float32 row for each position, in one allocation that doubles when it is full."""

    def __init__(self, width: int) -> None:
        self.shape, self.rows = (width,), np.zeros((0, width), np.float32)
        self.struct = abi.Kv(None, 1, width)

    @property
    def capacity(self) -> int:
        return len(self.rows)

    def reserve(self, positions: int) -> None:
        if positions > self.capacity:
            count = max(round_up(positions, abi.PAGE), 2 * self.capacity)
            rows = allocate(4 * count * self.shape[0]).view(np.float32).reshape(count, -1)
            rows[: self.capacity] = self.rows
            self.rows, self.struct.pages = rows, (ctypes.c_void_p * 1)(rows.ctypes.data)

    def read(self, start: int, stop: int) -> NDArray[np.generic]:
        return self.rows[start:stop].copy()

    def write(self, start: int, rows: NDArray[np.generic]) -> None:
        self.rows[start : start + len(rows)] = rows
