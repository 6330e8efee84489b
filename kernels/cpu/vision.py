"""Runs the vision encoder's operations on the C kernels, in the layouts that `src/ops/vision*.h` draw.

The C code trusts what it is given, so every shape is checked here.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.cpu import abi
from hybrid.kernels.cpu.abi import PATCH_BLOCK, SLAB, TALL, VisionKind
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.cpu.program import expect
from hybrid.kernels.cpu.storage import Arena, round_up
from hybrid.kernels.ops import Epilogue, LayerNorm
from hybrid.kernels.pages import allocate, allocate_together
from hybrid.kernels.tensor import Floats, Tensor, Type

WIDEST_PANEL = 64


@dataclass(frozen=True)
class Allocation:
    struct: Any  # an `abi.Linear` or an `abi.PatchKv`
    memory: tuple[NDArray[Any], ...]  # what the struct points into


class CpuVision:
    def __init__(self, executor: Executor, arena: Arena) -> None:
        self.executor, self.arena = executor, arena

    def weights(self, matrix: Tensor, bias: Floats) -> Allocation:
        (rows, columns), padded = matrix.shape, round_up(len(bias), WIDEST_PANEL)
        expect(bias.shape, (rows,))
        halves = self.arena.take(2 * padded * round_up(columns, 2))
        units = np.zeros(padded * round_up(columns, SLAB) // SLAB, np.float32)
        memory = halves, units, np.pad(np.asarray(bias, np.float32), (0, padded - rows))
        struct = abi.Linear(*(each.ctypes.data for each in memory), rows, columns)
        is_float = matrix.type in (Type.F32, Type.F16, Type.BF16)
        data = np.ascontiguousarray(matrix.data) if is_float else matrix.floats()
        kind = matrix.type if is_float else Type.F32
        source = abi.Part(data=data.ctypes.data, row_bytes=data[0].nbytes, type=kind)
        self._run(VisionKind.PACK_LINEAR, w=struct, source=source)
        matrix.release()
        if not np.isfinite(units).all():  # attention's integer sums would hide that, so the bias becomes NaN
            memory[2][:] = np.nan
        return Allocation(struct, memory)

    def buffer(self, rows: int, width: int) -> Floats:
        return allocate_together([(rows, width)], np.float32)[0]

    def upload(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def write(self, out: Floats, values: Floats) -> None:
        out[...] = values

    def kv(self, patches: int, heads: int, size: int) -> Allocation:
        expect((size,), (min(round_up(size, 2), SLAB),))
        blocks, padded = heads * round_up(patches, PATCH_BLOCK) // PATCH_BLOCK, round_up(size, TALL)
        memory: tuple[NDArray[Any], ...] = (
            # Zeros: the kernels multiply a block's padding too.
            *(allocate(2 * blocks * PATCH_BLOCK * count) for count in (size, padded)),
            *(np.zeros((blocks, count), np.float32) for count in (PATCH_BLOCK, padded)),
        )
        return Allocation(abi.PatchKv(*(each.ctypes.data for each in memory), patches, heads, size), memory)

    def linear(
        self,
        out: Floats,
        x: Floats,
        w: Allocation,
        norm: LayerNorm | None = None,
        epilogue: Epilogue = Epilogue.STORE,
    ) -> None:
        rows, columns, struct = len(x), w.struct.columns, abi.LayerNorm()
        if norm:
            width = len(norm.weight)
            expect((*norm.bias.shape, columns % width), (width, 0))
            struct = abi.LayerNorm(norm.weight.ctypes.data, norm.bias.ctypes.data, norm.eps, width)
        views = {"out": view(out, rows, w.struct.rows), "x": view(x, rows, columns)}
        self._run(VisionKind.LINEAR, rows=rows, epilogue=epilogue, norm=struct, w=w.struct, **views)

    def store_kv(self, kv: Allocation, start: int, x: Floats, rope: Floats) -> None:
        rows, s = len(x), kv.struct
        if start % PATCH_BLOCK or not 0 <= start <= s.patches - rows:
            raise ValueError(f"{rows} rows at {start} are not a piece of {s.patches} patches")
        views = {"x": view(x, rows, 2 * s.heads * s.size), "rope": view(rope, rows, s.size)}
        self._run(VisionKind.STORE_PATCHES, rows=rows, start=start, kv=s, **views)

    def attend(self, out: Floats, q: Floats, rope: Floats, kv: Allocation) -> None:
        rows, size, width = len(q), kv.struct.size, kv.struct.heads * kv.struct.size
        views = {"out": view(out, rows, width), "x": view(q, rows, width), "rope": view(rope, rows, size)}
        self._run(VisionKind.ATTEND_PATCHES, rows=rows, kv=kv.struct, **views)

    def read(self, buffer: Floats) -> Floats:
        return buffer

    def wait(self) -> None:
        """Each operation is done when it returns."""

    def _run(self, kind: VisionKind, **fields: Any) -> None:
        if not self.executor.call("vision", abi.VisionOp(kind=kind, **fields)):
            raise MemoryError("no working memory is left for the vision encoder")


def view(buffer: Floats, rows: int, width: int) -> abi.View:
    expect((*buffer.shape, buffer.strides[1]), (max(rows, 1), width, 4))
    return abi.View(buffer.ctypes.data, buffer.strides[0] // 4, width)
