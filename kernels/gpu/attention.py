"""Runs flash attention with grouped queries. The fewer the rows, the more programs share out the keys."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, POSITIONS, Device, blocks, power_of_two
from hybrid.kernels.gpu.formats import PAGE
from hybrid.kernels.gpu.memory import DeviceKV
from hybrid.kernels.ops import AXES, KV, Attention, Norm

HALF_MAX = constexpr(65504.0)
KEYS = constexpr(32)  # positions in a tile
ROW_POSITIONS, POSITION_AXES, PAGE_SIZE = constexpr(POSITIONS), constexpr(AXES), constexpr(PAGE)
MOST_SPLITS = MAX_ROWS // FEW_ROWS


@dataclass(frozen=True)
class AttentionSizes:
    head: int
    pairs: int  # how many pairs of elements rotate
    gated: bool
    quantised: bool  # the cache

    @property
    def tile(self) -> int:
        return power_of_two(self.head, 32)

    @property
    def q_stride(self) -> int:
        return self.head * (2 if self.gated else 1)


@triton.jit
def rotated(
    x: tensor, live: tensor, positions: tensor, norm: tensor, eps: tensor, frequencies: tensor, S: constexpr
) -> tensor:
    """Norms the heads at `x`, [rows, 1], and rotates them to their `positions`: [rows, tile]."""
    at = tl.arange(0, S.tile)[None, :]
    first, turns = at < S.pairs, at < 2 * S.pairs
    partner = tl.where(first, at + S.pairs, at - S.pairs)
    own, other = tl.load(x + at, live & (at < S.head), 0.0), tl.load(x + partner, live & turns, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / S.head + eps)
        own *= factor * tl.load(norm + at, at < S.head, 0.0)
        other *= factor * tl.load(norm + partner, turns, 0.0)
    angle = tl.zeros(own.shape, tl.float32)
    for axis in tl.static_range(POSITION_AXES):
        position = tl.load(positions + 1 + axis, live, 0).to(tl.float32)
        angle += position * tl.load(frequencies + axis * S.pairs + at % S.pairs, turns, 0.0)
    return own * tl.cos(angle) + tl.where(first, -other, other) * tl.sin(angle)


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
        y = tl.where(tl.abs(y) > HALF_MAX, tl.where(y < 0, -HALF_MAX, HALF_MAX), y)
    else:
        groups = tl.reshape(y, (y.shape[0], S.tile // 32, 32))
        scale = tl.minimum(tl.max(tl.abs(groups), 2) / 127, HALF_MAX)
        group = tl.arange(0, S.tile // 32)[None, :]
        tl.store(scales + head * (S.head // 32) + group, scale, live & (group < S.head // 32))
        y = tl.reshape(groups / tl.maximum(scale, 1e-30)[:, :, None], y.shape)
        y = tl.where(y < 0, -1.0, 1.0) * tl.floor(tl.minimum(tl.abs(y), 127.0) + 0.5)
    tl.store(kv + head * S.head + at, y.to(kv.dtype.element_ty), live & (at < S.head))


@triton.jit
def load_heads(kv: tensor, scales: tensor, head: tensor, live: tensor, S: constexpr) -> tensor:
    at = tl.arange(0, S.tile)[None, :]
    y = tl.load(kv + head * S.head + at, live & (at < S.head), 0)
    if S.quantised:
        group = tl.arange(0, S.tile // 32)[None, :]
        scale = tl.load(scales + head * (S.head // 32) + group, live & (group < S.head // 32), 0.0)
        groups = tl.reshape(y.to(tl.float16), (KEYS, S.tile // 32, 32))
        y = tl.reshape(groups * scale[:, :, None], (KEYS, S.tile))
    return y


@triton.jit(do_not_specialize=["kv_heads", "count"])
def append(
    pages: tensor,
    x: tensor,
    positions: tensor,
    norm: tensor,
    frequencies: tensor,
    eps: tensor,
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
        rotated(x, live, positions + row * ROW_POSITIONS, norm, eps, frequencies, S),
        live,
        S,
    )
    values = tl.load(x + kv_heads * S.head + at, live & (at < S.head), 0.0)
    store_heads(kv, scales, head + kv_heads, values, live, S)


@triton.jit(do_not_specialize=["count"])
def queries(
    out: tensor,
    x: tensor,
    positions: tensor,
    norm: tensor,
    frequencies: tensor,
    eps: tensor,
    x_stride: tensor,
    count: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    """Norms and rotates the queries, into float16: [rows, heads, tile]."""
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    x += row * x_stride + head * S.q_stride
    q = rotated(x, row < count, positions + row * ROW_POSITIONS, norm, eps, frequencies, S)
    q = tl.where(tl.abs(q) > HALF_MAX, tl.where(q < 0, -HALF_MAX, HALF_MAX), q)
    out += (row * tl.num_programs(1) + head) * S.tile + tl.arange(0, S.tile)[None, :]
    tl.store(out, q.to(tl.float16), row < count)


@triton.jit(do_not_specialize=["count", "group", "together"])
def attend_split(
    means: tensor,
    masses: tensor,
    q: tensor,
    pages: tensor,
    positions: tensor,
    count: tensor,
    group: tensor,
    together: tensor,
    S: constexpr,
    QUERIES: constexpr,
) -> None:
    """Attends with `together` rows' queries for one KV head, over one split of the keys.

    Leaves each query's mean value and the log of its softmax mass. The grid does not depend on the
    position, so one graph serves them all.
    """
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first, index = tl.program_id(0) * together, tl.arange(0, QUERIES)
    row, stop = first + index // group, tl.minimum(first + together, count)
    query, live = (row * kv_heads + kv_head) * group + index % group, row < stop
    at = tl.arange(0, S.tile)[None, :]
    start = tl.load(positions)
    end = start + stop
    span = (end + splits * KEYS - 1) // (splits * KEYS) * KEYS

    tile = tl.load(q + query[:, None] * S.tile + at, live[:, None], 0.0)
    top = tl.full((QUERIES,), -1e30, tl.float32)
    mass = tl.full((QUERIES,), 0, tl.float32)
    total = tl.full((QUERIES, S.tile), 0, tl.float32)
    for base in range(split * span, tl.minimum(split * span + span, end), KEYS):
        key = base + tl.arange(0, KEYS)
        kv, scales = planes(tl.load(pages + base // PAGE_SIZE), kv_heads, S)
        kv, scales = tl.multiple_of(kv, 16), tl.multiple_of(scales, 16)
        head, held = (key % PAGE_SIZE)[:, None] * 2 * kv_heads + kv_head, key[:, None] < end
        scores = tl.dot(tile, tl.trans(load_heads(kv, scales, head, held, S))) * S.head**-0.5
        scores = tl.where(key[None, :] <= start + row[:, None], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]).to(tl.float16), tl.exp(top - higher)
        total = tl.dot(shares, load_heads(kv, scales, head + kv_heads, held, S), total * fade[:, None])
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


def pages_and_sizes(layer: Attention, kv: KV) -> tuple[torch.Tensor, AttentionSizes]:
    assert isinstance(kv, DeviceKV)
    return kv.table, AttentionSizes(layer.size, layer.frequencies.shape[1], layer.gated, kv.quantised)


def rotation(layer: Attention, norm: Norm | None) -> tuple[object, ...]:
    return norm and norm.weight, layer.frequencies, norm.eps if norm else 0.0


def append_kv(device: Device, positions: torch.Tensor, x: torch.Tensor, layer: Attention, cache: KV) -> None:
    """Stores one sequence's rows. `positions`, [rows, POSITIONS], says where they go."""
    (pages, s), rows, tile = pages_and_sizes(layer, cache), len(x), device.tile(1, len(x))
    args = (
        x[:, layer.q_width :],
        positions,
        *rotation(layer, layer.k_norm),
        x.stride(0),
        layer.kv_heads,
        rows,
    )
    device.launch(append, (blocks(rows, tile), layer.kv_heads), pages, *args, S=s, ROWS=tile)


def attend(
    device: Device, positions: torch.Tensor, out: torch.Tensor, x: torch.Tensor, layer: Attention, cache: KV
) -> None:
    """Attends with one sequence's rows, given as for `append_kv`."""
    (pages, s), rows = pages_and_sizes(layer, cache), len(x)
    group, few, tile = layer.heads // layer.kv_heads, rows <= FEW_ROWS, device.tile(1, rows)
    q = device.scratch("queries", MAX_ROWS, layer.heads, s.tile, dtype=torch.float16)
    means = device.scratch("means", MAX_ROWS, layer.heads, s.tile)
    masses = device.scratch("masses", MAX_ROWS, layer.heads)
    most = 2 if device.coarse else MOST_SPLITS
    splits = min(most, MAX_ROWS // rows)
    # Few rows go one to a program, so that each splits its keys just as it would alone.
    width = power_of_two(group, 16) if few else device.tile(power_of_two(group, 64), rows * group)
    together = 1 if few else width // group

    by_head = (blocks(rows, tile), layer.heads)
    args = (q, x, positions, *rotation(layer, layer.q_norm), x.stride(0), rows)
    device.launch(queries, by_head, *args, S=s, ROWS=tile)
    device.launch(
        attend_split,
        (blocks(rows, together), layer.kv_heads, splits),
        *(means, masses, q, pages, positions, rows, group, together),
        S=s,
        QUERIES=width,
        num_warps=4 if few or device.capability[0] == 9 else 8,  # sm_90 gives a group of 4 warps 64 queries
        num_stages=2,
    )
    args = (out, means, masses, x, out.stride(0), x.stride(0), rows, splits)
    device.launch(combine, by_head, *args, S=s, ROWS=tile, SPLITS=most, num_warps=8)
