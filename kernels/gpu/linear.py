"""Launches embeddings, matmuls, SwiGLU and the plain norm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.formats import SECTOR_WORDS, TILE_ROWS, UNIT, Part
from hybrid.kernels.gpu.matmul import STEP, matmul, to_halves
from hybrid.kernels.gpu.matvec import TOKENS, matvec
from hybrid.kernels.gpu.unpack import column, weights
from hybrid.kernels.ops import Norm

MATVEC_ROWS = 16  # up to here `matmul`'s tiles would be mostly empty, and too few to fill a GPU
MATVEC_TILE, MATVEC_LANES, MATVEC_WARPS = 32, 16, 4

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # what `to_halves` writes


@dataclass(frozen=True)
class Routing:
    """A row counts as `top_k` tokens, one for each of its experts. `share` tokens read one row of input."""

    experts: torch.Tensor  # [tokens]
    groups: torch.Tensor  # [experts, 1 + MAX_ROWS]: a count, then that many tokens
    top_k: int
    share: int


@triton.jit(do_not_specialize=["count", "sectors"])
def embed_rows(
    out: tensor,
    tokens: tensor,
    table: tensor,
    count: tensor,
    width: tensor,
    out_stride: tensor,
    sectors: tensor,
    F: constexpr,
    ROWS: constexpr,
    UNITS: constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    source = table + tl.load(tokens + row, row < count, 0).to(tl.int64)[:, None, None] * sectors * 8
    first, units = tl.program_id(1) * UNITS, (width + 31) // 32
    unit = tl.minimum(first + tl.arange(0, UNITS)[None, :, None], units - 1)
    for H in tl.static_range(2):
        at = first * 32 + column(tl.arange(0, 16 * UNITS)[None, :], H)
        inside = (row[:, None] < count) & (at < width)
        tl.store(out + row[:, None] * out_stride + at, weights(source, unit, units, H, F), inside)


@triton.jit(do_not_specialize=["count"])
def norm_rows(
    out: tensor,
    x: tensor,
    weight: tensor,
    count: tensor,
    width: tensor,
    out_stride: tensor,
    x_stride: tensor,
    eps: tensor,
    ROWS: constexpr,
    WIDTH: constexpr,
) -> None:
    row, at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (row < count) & (at < width)
    values = tl.load(x + row * x_stride + at, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(out + row * out_stride + at, values * tl.load(weight + at, at < width), inside)


def embed(device: Device, rows: int, out: torch.Tensor, tokens: torch.Tensor, table: Part) -> None:
    tile, units = device.tile(1, min(rows, 64)), 32
    grid = (blocks(rows, tile), blocks(table.columns, units * UNIT))
    sizes = (rows, table.columns, out.stride(0), sectors(table))
    device.launch(embed_rows, grid, out, tokens, table.data, *sizes, F=table.format, ROWS=tile, UNITS=units)


def normalize(device: Device, rows: int, out: torch.Tensor, x: torch.Tensor, norm: Norm) -> None:
    tile, width = device.tile(1, min(rows, 64)), x.shape[1]
    args = (out, x, norm.weight, rows, width, out.stride(0), x.stride(0), norm.eps)
    device.launch(norm_rows, (blocks(rows, tile),), *args, ROWS=tile, WIDTH=power_of_two(width), num_warps=8)


def sectors(part: Part) -> int:
    return part.data.stride(0) // SECTOR_WORDS


def multiply(
    device: Device,
    rows: int,
    out: torch.Tensor,
    x: torch.Tensor,
    parts: tuple[Part, ...],
    up: Part | None = None,
    norm: Norm | None = None,
    add: bool = False,
    routing: Routing | None = None,
) -> None:
    """out (+)= parts · norm(x); with `up`, SwiGLU."""
    inputs, at = split_input(device, rows, x, norm, routing), 0
    launch = few_rows if rows <= MATVEC_ROWS else many_rows
    for part in parts:
        launch(device, rows, out[:, at : at + part.rows], inputs, part, up, add, routing)
        at += part.rows


def few_rows(
    device: Device,
    rows: int,
    out: torch.Tensor,
    inputs: Inputs,
    part: Part,
    up: Part | None,
    add: bool,
    routing: Routing | None,
) -> None:
    """Launches a decoding matmul. Its tile ignores `rows`, so verified and decoded rows are bit-identical."""
    tile, units = device.tile(MATVEC_TILE // (2 if up else 1), part.rows), blocks(part.columns, UNIT)
    device.launch(
        matvec,
        (blocks(part.rows, tile), rows * routing.top_k if routing else blocks(rows, TOKENS.value)),
        *(out, *inputs, part.data, up and up.data, routing and routing.experts, device.counting),
        *(rows, part.rows, units, out.stride(0), sectors(part), sectors(up or part)),
        routing.share if routing else 1,
        F=part.format,
        UP=up and up.format,
        ADD=add,
        ROWS=tile,
        LANES=min(MATVEC_LANES, power_of_two(units)) if device.coarse else MATVEC_LANES,
        num_warps=MATVEC_WARPS,
        maxnreg=255,  # or the assembler may spill a little to fit one more program on a processor
        num_stages=1,
    )


def split_input(
    device: Device, rows: int, x: torch.Tensor, norm: Norm | None, routing: Routing | None
) -> Inputs:
    width, per_row = x.shape[1], routing.top_k // routing.share if routing else 1
    padded = blocks(width, STEP.value) * STEP.value
    halves = device.scratch("halves", MAX_ROWS * per_row, 2, padded, dtype=torch.float16)
    factors = device.scratch("factors", MAX_ROWS * per_row)
    totals = device.scratch("totals", MAX_ROWS * per_row, padded // 16)
    count, tile = rows * per_row, device.tile(1, rows)
    device.launch(
        to_halves,
        (blocks(count, tile),),
        *(halves, factors, totals, x, norm and norm.weight),
        *(count, width, x.stride(0), norm.eps if norm else 0.0),
        ROWS=tile,
        BLOCK=min(2048, power_of_two(padded)),
        num_warps=8,
    )
    return halves, factors, totals


def many_rows(
    device: Device,
    rows: int,
    out: torch.Tensor,
    inputs: Inputs,
    part: Part,
    up: Part | None,
    add: bool,
    routing: Routing | None,
) -> None:
    tile, batch = device.tile(TILE_ROWS, part.rows), device.tile(32 if routing else 64, rows)
    grid = (blocks(rows, batch), blocks(part.rows, tile), 1)
    device.launch(
        matmul,
        (1, grid[1], len(routing.groups)) if routing else grid,
        *(out, *inputs[:2], part.data, up and up.data, routing and routing.groups),
        *(rows, part.rows, blocks(part.columns, UNIT), out.stride(0), sectors(part), sectors(up or part)),
        F=part.format,
        UP=up and up.format,
        GROUP=1 + MAX_ROWS,
        SHARE=routing.share if routing else 1,
        ADD=add,
        ROWS=tile,
        TOKENS=batch,
        num_stages=1 if any(each and each.format.floats for each in (part, up)) else 2,
    )
