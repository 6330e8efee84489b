"""Runs flash attention with grouped queries. The fewer the rows, the more programs share out the keys."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu import indexer
from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.indexer import PAGE_SIZE
from hybrid.kernels.gpu.memory import cache_of
from hybrid.kernels.gpu.rotary import (
    HALF_MAX,
    ROW_POSITIONS,
    HeadSizes,
    rotate_queries,
    rotated,
    rotation,
    within_half,
)
from hybrid.kernels.ops import Attention, Memory

TILE_KEYS = 32
MOST_SPLITS = MAX_ROWS // FEW_ROWS


@triton.jit
def planes(page: tensor, kv_heads: tensor, S: constexpr) -> tuple[tensor, tensor]:
    """Turns a page's address into pointers to its values, and to the scales that a quantised one has."""
    kv = page.to(tl.pointer_type(tl.int8 if S.quantised else tl.float16))
    scales = (page + PAGE_SIZE * 2 * kv_heads * S.head).to(tl.pointer_type(tl.float16))
    return kv, scales


@triton.jit
def store_heads(kv: tensor, scales: tensor, head: tensor, y: tensor, live: tensor, S: constexpr) -> None:
    """Writes `y` into the cache. `head`, [rows, 1], counts heads from the start of its page."""
    at = tl.arange(0, S.tile)[None, :]
    if not S.quantised:
        y = within_half(y)
    else:
        groups = tl.reshape(y, (y.shape[0], S.tile // 32, 32))
        scale = tl.minimum(tl.max(tl.abs(groups), 2) / 127, HALF_MAX)
        group = tl.arange(0, S.tile // 32)[None, :]
        tl.store(scales + head * (S.head // 32) + group, scale, live & (group < S.head // 32))
        y = tl.reshape(groups / tl.maximum(scale, 1e-30)[:, :, None], y.shape)
        y = tl.where(y < 0, -1.0, 1.0) * tl.floor(tl.minimum(tl.abs(y), 127.0) + 0.5)
    tl.store(kv + head * S.head + at, y.to(kv.dtype.element_ty), live & (at < S.head))


@triton.jit
def load_heads(
    kv: tensor, scales: tensor, head: tensor, live: tensor, start: tensor, WIDTH: constexpr, S: constexpr
) -> tensor:
    """Reads `WIDTH` columns from `start` as float16. `head` is as for `store_heads`."""
    at = start + tl.arange(0, WIDTH)[None, :]
    y = tl.load(kv + head * S.head + at, live & (at < S.head), 0)
    if S.quantised:
        group = start // 32 + tl.arange(0, WIDTH // 32)[None, :]
        scale = tl.load(scales + head * (S.head // 32) + group, live & (group < S.head // 32), 0.0)
        groups = tl.reshape(y.to(tl.float16), (y.shape[0], WIDTH // 32, 32))
        y = tl.reshape(groups * scale[:, :, None], y.shape)
    return y


@triton.jit(do_not_specialize=["kv_heads", "count"])
def append(
    pages: tensor,
    x: tensor,
    positions: tensor,
    norm: tensor,
    eps: tensor,
    frequencies: tensor,
    x_stride: tensor,
    kv_heads: tensor,
    count: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    """Stores one KV head of ROWS rows of `x`, [rows, keys | values], at their positions in the cache."""
    row, at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, S.tile)[None, :]
    position, live = tl.load(positions) + row, row < count
    x += row * x_stride + tl.program_id(1) * S.head
    kv, scales = planes(tl.load(pages + position // PAGE_SIZE, live, 0), kv_heads, S)
    head = position % PAGE_SIZE * 2 * kv_heads + tl.program_id(1)
    store_heads(
        kv,
        scales,
        head,
        rotated(x, live, positions + row * ROW_POSITIONS + 1, norm, eps, frequencies, S),
        live,
        S,
    )
    values = tl.load(x + kv_heads * S.head + at, live & (at < S.head), 0.0)
    store_heads(kv, scales, head + kv_heads, values, live, S)


@triton.jit(do_not_specialize=["count", "group", "together"])
def attend_split(
    means: tensor,
    masses: tensor,
    q: tensor,
    pages: tensor,
    positions: tensor,
    chosen: tensor,
    count: tensor,
    group: tensor,
    together: tensor,
    S: constexpr,
    CHOSEN: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
    SLICE: constexpr,
) -> None:
    """Attends with `together` rows' queries for one KV head, over one split of the keys.

    Leaves each query's mean value and the log of its softmax mass. The grid does not depend on the
    position, so one graph serves them all. In a sparse layer, the keys are those that `chosen` lists for
    these rows, one list of `CHOSEN` after another. Scores are summed over `SLICE` columns at a time.
    """
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first, index = tl.program_id(0) * together, tl.arange(0, QUERIES)
    row, stop = first + index // group, tl.minimum(first + together, count)
    query, live = (row * kv_heads + kv_head) * group + index % group, row < stop
    at = tl.arange(0, S.tile)[None, :]
    start = tl.load(positions)
    end = start + stop
    if chosen is not None:
        end = (stop - first - 1) * CHOSEN + tl.minimum(end, CHOSEN)
    span = (end + splits * KEYS - 1) // (splits * KEYS) * KEYS

    q += query[:, None] * S.tile
    tile = tl.load(q + at, live[:, None], 0.0)
    top = tl.full((QUERIES,), -1e30, tl.float32)
    mass = tl.full((QUERIES,), 0, tl.float32)
    total = tl.full((QUERIES, S.tile), 0, tl.float32)
    for base in range(split * span, tl.minimum(split * span + span, end), KEYS):
        entry = base + tl.arange(0, KEYS)
        if chosen is None:
            key, held, seen = entry, entry < end, entry[None, :] <= start + row[:, None]
            kv, scales = planes(tl.load(pages + base // PAGE_SIZE), kv_heads, S)
            kv, scales = tl.multiple_of(kv, 16), tl.multiple_of(scales, 16)
        else:
            key = tl.load(chosen + first * CHOSEN + entry, entry < end, -1)
            held = key >= 0
            seen = held[None, :] & (first + entry[None, :] // CHOSEN == row[:, None])
            kv, scales = planes(tl.load(pages + key // PAGE_SIZE, held, 0)[:, None], kv_heads, S)
            kv, scales = tl.multiple_of(kv, (16, 16)), tl.multiple_of(scales, (16, 16))
        head, held = (key % PAGE_SIZE)[:, None] * 2 * kv_heads + kv_head, held[:, None]
        if S.tile == SLICE:
            scores = tl.dot(tile, tl.trans(load_heads(kv, scales, head, held, 0, S.tile, S)))
        else:
            scores = tl.zeros((QUERIES, KEYS), tl.float32)
            for column in range(0, S.tile, SLICE):
                own = tl.load(q + column + tl.arange(0, SLICE)[None, :], live[:, None], 0.0)
                scores = tl.dot(own, tl.trans(load_heads(kv, scales, head, held, column, SLICE, S)), scores)
        scores = tl.where(seen, scores * S.head**-0.5, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]).to(tl.float16), tl.exp(top - higher)
        values = load_heads(kv, scales, head + kv_heads, held, 0, S.tile, S)
        total = tl.dot(shares, values, total * fade[:, None])
        top, mass = higher, mass * fade + tl.sum(shares.to(tl.float32), 1)

    part = query * splits + split
    tl.store(masses + part, top + tl.log(mass), live)
    tl.store(means + part[:, None] * S.tile + at, total / mass[:, None], (live & (mass != 0))[:, None])


@triton.jit(do_not_specialize=["count", "splits"])
def combine(
    out: tensor,
    means: tensor,
    masses: tensor,
    x: tensor,
    out_stride: tensor,
    x_stride: tensor,
    count: tensor,
    splits: tensor,
    S: constexpr,
    ROWS: constexpr,
    SPLITS: constexpr,
) -> None:
    """Joins one head's splits, and applies the gate."""
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None], tl.program_id(1)
    split, at = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, S.tile)[None, None, :]
    part = (row * tl.num_programs(1) + head) * splits + split
    mass = tl.load(masses + part, (row < count) & (split < splits), float("-inf"))
    share = tl.exp(mass - tl.max(mass, 1, keep_dims=True))
    mean = tl.load(means + part * S.tile + at, mass > float("-inf"), 0.0)
    y = tl.sum(mean * share, 1, keep_dims=True) / tl.sum(share, 1, keep_dims=True)
    inside = (row < count) & (at < S.head)
    if S.gated:
        y /= 1 + tl.exp(-tl.load(x + row * x_stride + head * S.q_stride + S.head + at, inside))
    tl.store(out + row * out_stride + head * S.head + at, y, inside)


def pages_and_sizes(layer: Attention, memory: Memory) -> tuple[torch.Tensor, HeadSizes]:
    kv = cache_of(memory, layer.kv)
    return kv.table, HeadSizes(layer.size, layer.frequencies.shape[1], layer.gated, kv.quantised)


def append_kv(
    device: Device, positions: torch.Tensor, x: torch.Tensor, layer: Attention, memory: Memory
) -> None:
    """Stores one sequence's rows. `positions`, [rows, POSITIONS], says where they go."""
    (pages, s), rows, tile = pages_and_sizes(layer, memory), len(x), device.tile(1, len(x))
    args = (x[:, layer.q_width :], positions, *rotation(layer.k_norm, layer.frequencies), x.stride(0))
    device.launch(
        append, (blocks(rows, tile), layer.kv_heads), pages, *args, layer.kv_heads, rows, S=s, ROWS=tile
    )
    if index := layer.indexer:
        own = x[:, layer.qkv_width : layer.width]
        indexer.append(device, positions, own, index, layer.frequencies, cache_of(memory, index.rows))


def attend(
    device: Device,
    positions: torch.Tensor,
    out: torch.Tensor,
    x: torch.Tensor,
    layer: Attention,
    memory: Memory,
) -> None:
    """Attends with one sequence's rows, given as for `append_kv`."""
    (pages, s), rows, chosen = pages_and_sizes(layer, memory), len(x), None
    group, tile = layer.heads // layer.kv_heads, device.tile(1, rows)
    q = device.scratch("queries", MAX_ROWS, layer.heads, s.tile, dtype=torch.float16)
    means = device.scratch("means", MAX_ROWS, layer.heads, s.tile)
    masses = device.scratch("masses", MAX_ROWS, layer.heads)
    rotate_queries(device, q, x, positions, rotation(layer.q_norm, layer.frequencies), s)
    if index := layer.indexer:
        own = x[:, layer.qkv_width : layer.width]
        chosen = indexer.choose(
            device, positions, own, index, layer.frequencies, cache_of(memory, index.rows)
        )

    most = 2 if device.coarse else MOST_SPLITS
    splits = min(most, MAX_ROWS // rows)
    # Few rows go one to a program, so that each splits its keys just as it would alone. Sparse rows do too,
    # as they share no keys.
    alone = rows <= FEW_ROWS or (index and not device.coarse)
    width = power_of_two(group, 16) if alone else device.tile(power_of_two(group, 64), rows * group)
    together = 1 if alone else width // group
    device.launch(
        attend_split,
        (blocks(rows, together), layer.kv_heads, splits),
        *(means, masses, q, pages, positions, chosen, rows, group, together),
        S=s,
        CHOSEN=None if chosen is None else chosen.shape[1],
        QUERIES=width,
        KEYS=device.tile(TILE_KEYS, together * TILE_KEYS) if index else TILE_KEYS,
        SLICE=32 if device.amd else s.tile,  # each of AMD's threads holds whole rows of a dot's operands
        # sm_90 gives a group of 4 warps 64 queries.
        num_warps=4 if (alone or device.arch == "sm_90") and not device.amd else 8,
        num_stages=1 if device.amd else 2,
    )
    args = (out, means, masses, x, out.stride(0), x.stride(0), rows, splits)
    device.launch(combine, (blocks(rows, tile), layer.heads), *args, S=s, ROWS=tile, SPLITS=most, num_warps=8)
