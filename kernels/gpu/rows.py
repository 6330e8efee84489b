"""Runs the operations that take each row alone, without a matrix: norm, rotation, and the residual streams.

Each kernel takes the count of rows, a width, and then its buffers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels import ops
from hybrid.kernels.gpu.device import Device, blocks, power_of_two

GATE_EPS = constexpr(ops.GATE_EPS)
COLUMNS = 256  # in a tile, where the operation leaves the choice
Buffer = torch.Tensor


class Strided(NamedTuple):
    """A buffer as a kernel takes it."""

    start: tensor
    stride: tensor  # of its rows


@triton.jit
def tile_of(count: tensor, width: tensor, ROWS: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor, tensor]:
    """Gives this program's rows, its columns, and which of those exist."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, at, (row < count) & (at < width)


@triton.jit
def rows_of(buffer: Strided, row: tensor) -> tensor:
    return buffer.start + row * buffer.stride


def launch_tiles(
    device: Device,
    kernel: Any,
    rows: int,
    width: int,
    buffers: Sequence[Buffer],
    *args: object,
    block: int = COLUMNS,
    **constants: object,
) -> None:
    """Launches a program for each tile of `block` columns."""
    tile = device.tile(1, min(rows, tl.TRITON_MAX_TENSOR_NUMEL // block))
    strided = (Strided(buffer, buffer.stride(0)) for buffer in buffers)
    constants |= {"ROWS": tile, "BLOCK": block, "num_warps": 4 if block <= 1024 else 8}
    device.launch(
        kernel, (blocks(rows, tile), blocks(width, block)), rows, width, *strided, *args, **constants
    )


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=["count"])
def norm_rows(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    weight: tensor,
    eps: tensor,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    values = tl.load(rows_of(x, row) + at, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(rows_of(out, row) + at, values * tl.load(weight + at, at < width), inside)


def norm(device: Device, rows: int, out: Buffer, x: Buffer, norm: ops.Norm) -> None:
    width = x.shape[1]
    launch_tiles(device, norm_rows, rows, width, (out, x), norm.weight, norm.eps, block=power_of_two(width))


@triton.jit(do_not_specialize=["count"])
def rotate_rows(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    signs: tensor,
    norm: tensor,
    eps: tensor,
    outer: tensor,
    inner: tensor,
    INVERSE: constexpr,
    ROUNDS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Applies H to one block. The row is read as [outer, inner, rest], with its first two axes swapped."""
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    own, rest = rows_of(x, row), width // (outer * inner)
    source = (at // rest % outer * inner + at // rest // outer) * rest + at % rest
    y, sign = tl.load(own + source, inside, 0.0) * BLOCK**-0.5, tl.load(signs + at)
    if norm is not None:
        squares = tl.zeros(y.shape, tl.float32)
        for start in range(0, width, BLOCK):
            values = tl.load(own + start + tl.arange(0, BLOCK)[None, :], inside, 0.0)
            squares += values * values
        y *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps) * tl.load(norm + source)
    if not INVERSE:
        y *= sign
    for _ in tl.static_range(ROUNDS):  # each combines the index's lowest bit, and makes it the highest
        even, odd = tl.split(tl.reshape(y, (ROWS, BLOCK // 2, 2)))
        y = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, BLOCK))
    tl.store(rows_of(out, row) + at, y * sign if INVERSE else y, inside)


def hadamard(
    device: Device, rows: int, out: Buffer, x: Buffer, layer: ops.Hadamard, norm: ops.Norm | None
) -> None:
    args = (layer.signs, norm and norm.weight, norm.eps if norm else 0.0, *layer.grid)
    sizes = {"INVERSE": layer.inverse, "ROUNDS": layer.block.bit_length() - 1}
    launch_tiles(device, rotate_rows, rows, x.shape[1], (out, x), *args, block=layer.block, **sizes)


@triton.jit(do_not_specialize=["count"])
def silu_rows(
    count: tensor, width: tensor, out: Strided, x: Strided, factor: tensor, ROWS: constexpr, BLOCK: constexpr
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = factor * tl.load(rows_of(x, row) + at, inside)
    tl.store(rows_of(out, row) + at, y * sigmoid(y), inside)


def silu(device: Device, rows: int, out: Buffer, x: Buffer, factor: float) -> None:
    launch_tiles(device, silu_rows, rows, x.shape[1], (out, x), float(factor))


@triton.jit(do_not_specialize=["count"])
def mix_rows(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    gates: Strided,
    STREAMS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = tl.zeros(inside.shape, tl.float32)
    for stream in tl.static_range(STREAMS):
        gate = tl.load(rows_of(gates, row) + stream * width + at, inside)
        y += tl.load(rows_of(x, row) + stream * width + at, inside) * sigmoid(gate)
    tl.store(rows_of(out, row) + at, y / STREAMS, inside)


def mix_streams(device: Device, rows: int, out: Buffer, x: Buffer, gates: Buffer) -> None:
    launch_tiles(device, mix_rows, rows, out.shape[1], (out, x, gates), STREAMS=x.shape[1] // out.shape[1])


@triton.jit(do_not_specialize=["count"])
def add_rows(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    gates: Strided,
    STREAMS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = tl.load(rows_of(x, row) + at, inside)
    for stream in tl.static_range(STREAMS):
        weight = 2 * sigmoid(tl.load(rows_of(gates, row) + stream, row < count) / STREAMS)
        target = rows_of(out, row) + stream * width + at
        tl.store(target, tl.load(target, inside) + weight * y, inside)


def add_streams(device: Device, rows: int, out: Buffer, x: Buffer, gates: Buffer) -> None:
    launch_tiles(device, add_rows, rows, x.shape[1], (out, x, gates), STREAMS=gates.shape[1])


@triton.jit(do_not_specialize=["count"])
def gate_rows(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    keys: Strided,
    queries: Strided,
    STREAMS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = tl.load(rows_of(x, row) + at, inside)
    for stream in range(STREAMS):
        key = tl.load(rows_of(keys, row) + stream * width + at, inside, 0.0)
        query = tl.load(rows_of(queries, row) + stream * width + at, inside, 0.0)
        s = tl.sum(key * query, 1, keep_dims=True) * tl.rsqrt(width + 0.0)
        sign = tl.where(s > 0, 1.0, tl.where(s < 0, -1.0, s))
        weight = sigmoid(sign * tl.sqrt(tl.maximum(tl.abs(s), GATE_EPS)))
        tl.store(rows_of(out, row) + stream * width + at, weight * y, inside)


def gate_streams(device: Device, rows: int, out: Buffer, x: Buffer, keys: Buffer, queries: Buffer) -> None:
    width, buffers = x.shape[1], (out, x, keys, queries)
    launch_tiles(
        device, gate_rows, rows, width, buffers, block=power_of_two(width), STREAMS=out.shape[1] // width
    )
