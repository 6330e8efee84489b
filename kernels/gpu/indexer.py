"""Chooses the positions that each row of a sparse attention layer attends to. `ops.Indexer` has the rules.

No grid depends on how long the sequence is, so one graph serves every position.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.formats import PAGE, SCORES
from hybrid.kernels.gpu.intrinsics import float_dot
from hybrid.kernels.gpu.memory import DeviceKV
from hybrid.kernels.gpu.rotary import ROTARY_AXES, ROW_POSITIONS, HeadSizes, rotate_queries, rotated, rotation
from hybrid.kernels.ops import Indexer

PAGE_SIZE = constexpr(PAGE)
SLICE = constexpr(32)  # columns of a head in registers at a time
SCORE_PROGRAMS = 256


@triton.jit
def row_at(pages: tensor, position: tensor, live: tensor, S: constexpr) -> tensor:
    page = tl.load(pages + position // PAGE_SIZE, live, 0).to(tl.pointer_type(tl.float32))
    return page + position % PAGE_SIZE * (S.head + ROTARY_AXES)


@triton.jit(do_not_specialize=["count"])
def append_index(
    pages: tensor,
    keys: tensor,
    positions: tensor,
    norm: tensor,
    eps: tensor,
    frequencies: tensor,
    key_stride: tensor,
    count: tensor,
    BLOCK: constexpr,
    S: constexpr,
    BLOCKS: constexpr,
) -> None:
    """Stores the indexer's rows for the new positions in `BLOCKS` blocks, one position after another."""
    start = tl.load(positions)
    first = (start // BLOCK + tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]) * BLOCK
    at, axis = tl.arange(0, S.tile)[None, :], tl.arange(0, ROW_POSITIONS)[None, :]
    in_head, in_axes, begun = at < S.head, axis < ROTARY_AXES, first < start

    before = row_at(pages, tl.maximum(first, start - 1), begun, S)
    total = tl.load(before + at, begun & in_head, 0.0)
    opening = positions + (first - start) * ROW_POSITIONS + 1
    rotary = tl.load(opening + axis, (first >= start) & (first < start + count) & in_axes, 0).to(tl.float32)
    rotary += tl.load(before + S.head + axis, begun & in_axes, 0.0)
    for offset in range(BLOCK):
        row = first + offset - start
        live = (row >= 0) & (row < count)
        total += tl.load(keys + row * key_stride + at, live & in_head, 0.0)
        out = row_at(pages, first + offset, live, S)
        tl.store(out + at, total / tl.where(offset == BLOCK - 1, BLOCK, 1), live & in_head)
        tl.store(out + S.head + axis, rotary, live & in_axes)

    # A block's last row now holds its mean. Rotating it reads elements that other threads wrote.
    whole = first + BLOCK <= start + count
    last = row_at(pages, first + BLOCK - 1, whole, S)
    tl.debug_barrier()
    key = rotated(last, whole, last + S.head, norm, eps, frequencies, S)
    tl.debug_barrier()
    tl.store(last + at, key, whole & in_head)


@triton.jit(do_not_specialize=["count", "stride"])
def score_blocks(
    scores: tensor,
    q: tensor,
    pages: tensor,
    positions: tensor,
    count: tensor,
    stride: tensor,
    BLOCK: constexpr,
    TOP: constexpr,
    HEADS: constexpr,
    S: constexpr,
    ROWS: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """Scores the whole blocks for `ROWS` rows, whose heads are padded to `QUERIES` in all."""
    WIDTH: constexpr = QUERIES // ROWS
    first, index = tl.program_id(0) * ROWS, tl.arange(0, QUERIES)[:, None]
    row, query_row, head = first + tl.arange(0, ROWS)[:, None], first + index // WIDTH, index % WIDTH
    q += (query_row * HEADS + head) * S.tile
    whole = (tl.load(positions) + tl.minimum(first + ROWS, count)) // BLOCK
    for base in range(tl.program_id(1) * KEYS, tl.where(whole > TOP, whole, 0), tl.num_programs(1) * KEYS):
        block = base + tl.arange(0, KEYS)[None, :]
        keys = row_at(pages, block * BLOCK + BLOCK - 1, block < whole, S)
        dots = tl.zeros((QUERIES, KEYS), tl.float32)
        for start in range(0, S.tile, SLICE):
            at = start + tl.arange(0, SLICE)
            own = tl.load(q + at[None, :], (query_row < count) & (head < HEADS), 0.0)
            dots += float_dot(own, tl.load(keys + at[:, None], (block < whole) & (at[:, None] < S.head), 0.0))
        total = tl.sum(tl.reshape(tl.maximum(dots, 0.0), (ROWS, WIDTH, KEYS)), 1)
        tl.store(scores + row * stride + block, total, (row < count) & (block < whole))


@triton.jit
def ranks_of(scores: tensor, block: tensor, whole: tensor) -> tensor:
    """Loads scores as integers in the same order, and -1 past the whole blocks. No score is negative."""
    bits = tl.load(scores + block, block < whole, 0.0).to(tl.int32, bitcast=True)
    return tl.where(block < whole, bits & 0x7FFFFFFF, -1)


@triton.jit
def count_above(scores: tensor, whole: tensor, most: tensor, bar: tensor, TILE: constexpr) -> tensor:
    counts = tl.zeros((scores.shape[0], TILE), tl.int32)
    for base in range(0, most, TILE):
        counts += (ranks_of(scores, base + tl.arange(0, TILE)[None, :], whole) > bar).to(tl.int32)
    return tl.sum(counts, 1, keep_dims=True)


@triton.jit(do_not_specialize=["count", "stride"])
def choose_blocks(
    chosen: tensor,
    scores: tensor,
    positions: tensor,
    count: tensor,
    stride: tensor,
    BLOCK: constexpr,
    TOP: constexpr,
    ROWS: constexpr,
    TILE: constexpr,
) -> None:
    """Lists each row's positions in order: those of its best blocks, those after its whole blocks, then -1.

    A row with no more than `TOP` whole blocks takes them all, whatever its scores hold.
    """
    LENGTH: constexpr = TOP * BLOCK + BLOCK - 1
    first, start = tl.program_id(0) * ROWS, tl.load(positions)
    row = first + tl.arange(0, ROWS)[:, None]
    whole = tl.where(row < count, (start + row + 1) // BLOCK, 0)
    most = (start + tl.minimum(first + ROWS, count)) // BLOCK
    scores, chosen = scores + row * stride, chosen + row * LENGTH

    # The score of the last block to be taken, found a bit at a time.
    bar = tl.zeros((ROWS, 1), tl.int32)
    for bit in range(tl.where(most > TOP, 31, 0)):
        higher = bar | 0x40000000 >> bit
        bar = tl.where(count_above(scores, whole, most, higher - 1, TILE) >= TOP, higher, bar)

    ties_left, taken = TOP - count_above(scores, whole, most, bar, TILE), tl.zeros((ROWS, 1), tl.int32)
    for base in range(0, most, TILE):
        block = base + tl.arange(0, TILE)[None, :]
        rank = ranks_of(scores, block, whole)
        ties = (rank == bar).to(tl.int32)
        take = tl.where(tl.cumsum(ties, 1) <= ties_left, ties, 0) + (rank > bar).to(tl.int32)
        entry = (taken + tl.cumsum(take, 1) - 1) * BLOCK
        for offset in range(BLOCK):
            tl.store(chosen + entry + offset, block * BLOCK + offset, take == 1)
        ties_left -= tl.sum(ties, 1, keep_dims=True)
        taken += tl.sum(take, 1, keep_dims=True)

    for base in range(0, LENGTH, TILE):
        entry = base + tl.arange(0, TILE)[None, :]
        position = entry + (whole - taken) * BLOCK
        after = (row < count) & (entry >= taken * BLOCK) & (entry < LENGTH)
        tl.store(chosen + entry, tl.where(position <= start + row, position, -1), after)


def append(
    device: Device,
    positions: torch.Tensor,
    x: torch.Tensor,
    layer: Indexer,
    frequencies: torch.Tensor,
    index: DeviceKV,
) -> None:
    """Stores the indexer's rows. `x` is its input for one sequence's rows."""
    touched, s = blocks(len(x) - 1, layer.block) + 1, HeadSizes(layer.size, frequencies.shape[1])
    tile = device.tile(1, touched)
    args = (x[:, -layer.size :], positions, *rotation(layer.k_norm, frequencies), x.stride(0), len(x))
    device.launch(
        append_index, (blocks(touched, tile),), index.table, *args, BLOCK=layer.block, S=s, BLOCKS=tile
    )


def choose(
    device: Device,
    positions: torch.Tensor,
    x: torch.Tensor,
    layer: Indexer,
    frequencies: torch.Tensor,
    index: DeviceKV,
) -> torch.Tensor:
    """Returns each row's positions, as `choose_blocks` lists them. The arguments are those of `append`."""
    rows, s, heads = len(x), HeadSizes(layer.size, frequencies.shape[1]), power_of_two(layer.heads)
    few, rules = rows <= FEW_ROWS, {"BLOCK": layer.block, "TOP": layer.top}
    q = device.scratch("index queries", MAX_ROWS, layer.heads, s.tile)
    scores = device.scratch("block scores", SCORES)
    chosen = device.scratch(
        "chosen positions", MAX_ROWS, (layer.top + 1) * layer.block - 1, dtype=torch.int32
    )
    rotate_queries(device, q, x, positions, rotation(layer.q_norm, frequencies), s)

    # A graph outlives the cache's growth, so its rows of scores are as long as the table of pages allows.
    stride = blocks(PAGE * len(index.table if few else index.pages), layer.block)
    batch = max(1, SCORES // stride // 4 * 4)  # a pointer of another alignment would compile anew
    width = max(heads, 16 if few else device.tile(64, rows * heads))
    for at in range(0, rows, batch):
        count = min(batch, rows - at)
        tiles, tile = blocks(count, width // heads), device.tile(1, min(count, 64))
        device.launch(
            score_blocks,
            (tiles, 2 if device.coarse else blocks(SCORE_PROGRAMS, tiles)),
            *(scores, q[at:], index.table, positions[at:], count, stride),
            **rules,
            HEADS=layer.heads,
            S=s,
            ROWS=width // heads,
            QUERIES=width,
            KEYS=device.tile(32, 128),
            num_stages=1,
            **device.no_spills,
        )
        args = (chosen[at:], scores, positions[at:], count, stride)
        size = 256 if device.coarse else 2048
        device.launch(
            choose_blocks,
            (blocks(count, tile),),
            *args,
            **rules,
            ROWS=tile,
            TILE=size,
            num_warps=8,
            **device.no_spills,
        )
    return chosen
