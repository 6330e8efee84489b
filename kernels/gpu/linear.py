"""Launches embeddings, matmuls and SwiGLU."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.activations import MATVEC_ROWS, Activations, activations
from hybrid.kernels.gpu.device import MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.formats import SECTOR_WORDS, TILE_ROWS, UNIT, Part
from hybrid.kernels.gpu.matmul import matmul
from hybrid.kernels.gpu.matvec import TOKENS, matvec
from hybrid.kernels.gpu.unpack import column, rescaled, weights
from hybrid.kernels.ops import Norm

MATVEC_TILE, MATVEC_LANES = 32, 16
PROGRAMS = 256  # that a decoding matmul wants: two for each processor of a large GPU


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
    scale: tensor,
    count: tensor,
    width: tensor,
    out_stride: tensor,
    sectors: tensor,
    F: constexpr,
    ROWS: constexpr,
    UNITS: constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < count, 0).to(tl.int64)
    source = table + token[:, None, None] * sectors * 8
    first, units = tl.program_id(1) * UNITS, (width + 31) // 32
    unit = tl.minimum(first + tl.arange(0, UNITS)[None, :, None], units - 1)
    for H in tl.static_range(2):
        at = first * 32 + column(tl.arange(0, 16 * UNITS)[None, :], H)
        inside = (row[:, None] < count) & (at < width)
        values = rescaled(weights(source, unit, units, H, F), scale, token[:, None])
        tl.store(out + row[:, None] * out_stride + at, values, inside)


def embed(device: Device, rows: int, out: torch.Tensor, tokens: torch.Tensor, table: Part) -> None:
    tile, units = device.tile(1, min(rows, 64)), 32
    grid = (blocks(rows, tile), blocks(table.columns, units * UNIT))
    args = (out, tokens, table.data, table.scale, rows, table.columns, out.stride(0), sectors(table))
    device.launch(embed_rows, grid, *args, F=table.format, ROWS=tile, UNITS=units)


def operands(part: Part, up: Part | None) -> tuple[torch.Tensor | None, ...]:
    return part.data, part.scale, *((up.data, up.scale) if up else (None, None))


def warps(device: Device) -> int:
    """RDNA 3 keeps each operand of a dot twice, so its warps take half as much of a tile."""
    return 8 if device.amd else 4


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
    few, floats = rows <= MATVEC_ROWS, {part.format.floats for part in (*parts, up) if part}
    per_row = routing.top_k // routing.share if routing else 1
    inputs = activations(device, rows, x, norm, few or True in floats, not few and False in floats, per_row)
    launch, at = few_rows if few else many_rows, 0
    for part in parts:
        launch(device, rows, out[:, at : at + part.rows], inputs, part, up, add, routing)
        at += part.rows


def few_rows(
    device: Device,
    rows: int,
    out: torch.Tensor,
    inputs: Activations,
    part: Part,
    up: Part | None,
    add: bool,
    routing: Routing | None,
) -> None:
    """Launches a decoding matmul. Its tile ignores `rows`, so verified and decoded rows are bit-identical."""
    tile, units = device.tile(MATVEC_TILE // (2 if up else 1), part.rows), blocks(part.columns, UNIT)
    tiles = blocks(part.rows, tile)
    # Routed experts have enough programs without splits, since each token of theirs has its own.
    splits = 1 if routing or device.coarse else min(blocks(PROGRAMS, tiles), blocks(units, MATVEC_LANES))
    most = MATVEC_ROWS // TOKENS.value * PROGRAMS  # tiles that are split, in under twice as many programs
    device.launch(
        matvec,
        (tiles, rows * routing.top_k if routing else blocks(rows, TOKENS.value), splits),
        *(out, *inputs[:3], *operands(part, up), routing and routing.experts, device.counting),
        device.scratch("partial sums", 2 * most, 2, MATVEC_TILE, TOKENS.value),
        device.scratch("splits done", most, dtype=torch.int32),
        *(rows, part.rows, units, out.stride(0), sectors(part), sectors(up or part)),
        routing.share if routing else 1,
        F=part.format,
        UP=up and up.format,
        ADD=add,
        ROWS=tile,
        LANES=min(MATVEC_LANES, power_of_two(units)) if device.coarse else MATVEC_LANES,
        num_warps=warps(device),
        num_stages=1,
        **device.no_spills,
    )


def many_rows(
    device: Device,
    rows: int,
    out: torch.Tensor,
    inputs: Activations,
    part: Part,
    up: Part | None,
    add: bool,
    routing: Routing | None,
) -> None:
    tile, batch = device.tile(TILE_ROWS, part.rows), device.tile(32 if routing or up else 64, rows)
    grid = (blocks(rows, batch), blocks(part.rows, tile), 1)
    device.launch(
        matmul,
        (1, grid[1], len(routing.groups)) if routing else grid,
        *(out, inputs.factors, inputs.halves, inputs.bytes, inputs.scales),
        *(*operands(part, up), routing and routing.groups, device.counting),
        *(rows, part.rows, blocks(part.columns, UNIT), out.stride(0), sectors(part), sectors(up or part)),
        F=part.format,
        UP=up and up.format,
        GROUP=1 + MAX_ROWS,
        SHARE=routing.share if routing else 1,
        ADD=add,
        ROWS=tile,
        TOKENS=batch,
        num_warps=warps(device),
        num_stages=1 if any(each and each.format.floats for each in (part, up)) else 2,
    )
