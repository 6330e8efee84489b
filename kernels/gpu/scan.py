"""Runs Gated DeltaNet for prefill, as a chunked scan on tensor cores.

Within a chunk, with G the running sum of log(decay) and D[t, s] = exp(G[t] - G[s]) for s <= t:

    T = (I + strictly lower part of (beta K Kᵀ * D))⁻¹
    E = T (beta V) - T (beta exp(G) K) S          the rows' corrections, given the state S before them
    O = (exp(G) Q) S + (Q Kᵀ * D) E
    S = exp(G[last]) S + (exp(G[last] - G) K)ᵀ E

`prepare` makes all that is free of S, for every chunk at once; `carry` then takes S through the chunks.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.convolution import advance, convolve
from hybrid.kernels.gpu.delta import L2_EPS, DeltaSizes, gated, gates, key_head_of, recur
from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device, blocks
from hybrid.kernels.gpu.intrinsics import float_dot
from hybrid.kernels.ops import Delta

Buffer = torch.Tensor
States = tuple[Buffer, Buffer]  # the conv's history, and the recurrent state

LEVELS = constexpr(5)
CHUNK = constexpr(1 << LEVELS.value)
SLICE = constexpr(32)  # columns of a head in registers at a time
SCAN_WARPS = CHUNK.value // 16  # a warp takes 16 rows of a chained dot, so more would repeat its work
LEAST_LOG_DECAY = constexpr(-40.0)  # as good as zero, and it keeps G's differences accurate


@triton.jit
def invert(lower: tensor) -> tensor:
    """Computes (I + lower)⁻¹ by doubling diagonal blocks. A power series would blow up on repeated keys."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((t ^ s) >> level == 1, lower, 0.0)
        left = float_dot(inverse, corners)
        inverse -= float_dot(left, inverse)
    return inverse


@triton.jit
def apply(out: tensor, matrix: tensor, x: tensor, live: tensor, SIZE: constexpr, TILE: constexpr) -> None:
    """out = matrix · x, for a chunk's rows."""
    for start in range(0, TILE, SLICE):
        at = start + tl.arange(0, SLICE)[None, :]
        tl.store(out + at, float_dot(matrix, tl.load(x + at, live & (at < SIZE), 0.0)))


@triton.jit(do_not_specialize=["count"])
def activate(
    out: tensor,
    x: tensor,
    history: tensor,
    taps: tensor,
    x_stride: tensor,
    key_heads: tensor,
    heads: tensor,
    count: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    """Applies the conv, and for q and k the norm, to one head of `[q | k | v]`."""
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    channels = 2 * key_heads * S.key_size + heads * S.value_size
    is_value = part >= 2 * key_heads
    at = tl.arange(0, S.key_tile if S.key_size > S.value_size else S.value_tile)[None, :]
    channel = (
        tl.where(
            is_value, 2 * key_heads * (S.key_size - S.value_size) + part * S.value_size, part * S.key_size
        )
        + at
    )
    inside = (row < count) & (at < tl.where(is_value, S.value_size, S.key_size))
    y = convolve((x, x_stride, history, taps, channels), row, channel, inside, S.taps)
    squares = (tl.sum(y * y, 1, keep_dims=True) + L2_EPS) * tl.where(part < key_heads, S.key_size, 1)
    tl.store(out + row * channels + channel, tl.where(is_value, y, y * tl.rsqrt(squares)), inside)


@triton.jit(do_not_specialize=["count"])
def prepare(
    by_key: tensor,
    by_value: tensor,
    scores: tensor,
    decays: tensor,
    qkv: tensor,
    x: tensor,
    a: tensor,
    dt_bias: tensor,
    x_stride: tensor,
    key_heads: tensor,
    heads: tensor,
    count: tensor,
    S: constexpr,
) -> None:
    """Computes the terms that are free of S, for one chunk of one value head.

    From `qkv`, [count, channels], and the gates in `x`, it writes for each (chunk, head): `by_key`,
    [3, CHUNK, key tile], holding T beta exp(G) K and the decayed Q and K; `by_value`, [CHUNK, value tile],
    T beta V; `scores`, [CHUNK, CHUNK], Q Kᵀ * D; and `decays`, exp(G[last]). Rows past the last have no key
    and no decay, so they change nothing.
    """
    head, t = tl.program_id(1), tl.arange(0, CHUNK)
    row, piece = tl.program_id(0) * CHUNK + t, tl.program_id(0) * heads + head
    keys, values = key_heads * S.key_size, heads * S.value_size
    channels = 2 * keys + values
    live = row[:, None] < count

    x += tl.minimum(row, count - 1) * x_stride + channels + values
    beta, log_decay = gates(x, a, dt_bias, head, heads)
    log_decay = tl.where(row < count, tl.maximum(log_decay, LEAST_LOG_DECAY), 0.0)
    g = tl.cumsum(log_decay, 0)
    whole = tl.min(tl.where(t == CHUNK - 1, g, float("inf")), 0)
    fade = tl.exp(tl.where(t[:, None] >= t[None, :], g[:, None] - g[None, :], float("-inf")))
    tl.store(decays + piece, tl.exp(whole))

    q_at = qkv + row[:, None] * channels + key_head_of(head, key_heads, heads, S) * S.key_size
    by_key += (piece * 3 * CHUNK + t[:, None]) * S.key_tile
    within = tl.full((CHUNK, CHUNK), 0, tl.float32)
    overlap = within
    for start in range(0, S.key_tile, SLICE):
        i = start + tl.arange(0, SLICE)[None, :]
        q = tl.load(q_at + i, live & (i < S.key_size), 0.0)
        k = tl.load(q_at + keys + i, live & (i < S.key_size), 0.0)
        tl.store(by_key + CHUNK * S.key_tile + i, q * tl.exp(g)[:, None])
        tl.store(by_key + 2 * CHUNK * S.key_tile + i, k * tl.exp(whole - g)[:, None])
        within += float_dot(q, tl.trans(k))
        overlap += float_dot(k, tl.trans(k))
    tl.store(scores + (piece * CHUNK + t[:, None]) * CHUNK + t[None, :], within * fade)

    solve = invert(tl.where(t[:, None] > t[None, :], overlap * fade * beta[:, None], 0.0)) * beta[None, :]
    apply(by_key, solve * tl.exp(g)[None, :], q_at + keys, live, S.key_size, S.key_tile)
    v_at = qkv + row[:, None] * channels + 2 * keys + head * S.value_size
    apply(
        by_value + (piece * CHUNK + t[:, None]) * S.value_tile, solve, v_at, live, S.value_size, S.value_tile
    )


@triton.jit(do_not_specialize=["count", "update"])
def carry(
    out: tensor,
    state: tensor,
    by_key: tensor,
    by_value: tensor,
    scores: tensor,
    decays: tensor,
    heads: tensor,
    count: tensor,
    update: tensor,
    S: constexpr,
    COLUMNS: constexpr,
) -> None:
    """Takes some columns of one head's state through every chunk, in slices that fit in registers."""
    SLICES: constexpr = S.key_tile // SLICE
    head, t, i = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, SLICE)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state += (head * S.key_size + i[:, None]) * S.value_size + j
    s = ()  # type: tuple[tensor, ...]
    for n in tl.static_range(SLICES):
        inside = (n * SLICE + i[:, None] < S.key_size) & (j < S.value_size)
        s += (tl.load(state + n * SLICE * S.value_size, inside, 0.0),)

    for chunk in range((count + CHUNK - 1) // CHUNK):
        piece, row = chunk * heads + head, chunk * CHUNK + t[:, None]
        keyed = by_key + (piece * 3 * CHUNK + t[:, None]) * S.key_tile + i[None, :]
        errors = tl.load(by_value + (piece * CHUNK + t[:, None]) * S.value_tile + j)
        o = tl.full((CHUNK, COLUMNS), 0, tl.float32)
        for n in tl.static_range(SLICES):
            errors -= float_dot(tl.load(keyed + n * SLICE), s[n])
            o += float_dot(tl.load(keyed + n * SLICE + CHUNK * S.key_tile), s[n])
        within = tl.load(scores + (piece * CHUNK + t[:, None]) * CHUNK + t[None, :])
        o += float_dot(within, errors)
        tl.store(out + (row * heads + head) * S.value_size + j, o, (row < count) & (j < S.value_size))
        decay = tl.load(decays + piece)
        advanced = ()  # type: tuple[tensor, ...]
        for n in tl.static_range(SLICES):
            k = tl.load(keyed + n * SLICE + 2 * CHUNK * S.key_tile)
            advanced += (s[n] * decay + float_dot(tl.trans(k), errors),)
        s = advanced

    if update != 0:
        for n in tl.static_range(SLICES):
            inside = (n * SLICE + i[:, None] < S.key_size) & (j < S.value_size)
            tl.store(state + n * SLICE * S.value_size, s[n], inside)


@triton.jit(do_not_specialize=["count"])
def gated_norm(
    out: tensor,
    o: tensor,
    gate: tensor,
    norm: tensor,
    out_stride: tensor,
    gate_stride: tensor,
    count: tensor,
    eps: tensor,
    S: constexpr,
    ROWS: constexpr,
) -> None:
    row, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, S.value_tile)[None, :]
    at, inside = tl.program_id(1) * S.value_size + j, (row < count) & (j < S.value_size)
    y = tl.load(o + row * tl.num_programs(1) * S.value_size + at, inside, 0.0)
    tl.store(
        out + row * out_stride + at, gated(y, gate + row * gate_stride + at, inside, norm, eps, S), inside
    )


def delta(device: Device, out: Buffer | None, x: Buffer, layer: Delta, states: States, update: bool) -> None:
    """Runs one sequence's rows through a layer."""
    rows = len(x)
    sizes = DeltaSizes(layer.key_size, layer.value_size, len(layer.conv), layer.grouped, layer.sigmoid_gate)
    if rows > FEW_ROWS:
        chunked(device, out, x, layer, states, update, sizes)
        return
    if out is None:  # a kernel compiled without an output could sum the state in another order
        out = device.scratch("unread", FEW_ROWS, layer.value_heads * layer.value_size)
    arrivals = device.scratch("arrivals", layer.key_heads, dtype=torch.int32)
    device.launch(
        recur,
        (layer.value_heads,),
        *(out, states[1], arrivals, layer.norm.weight, out.stride(0), layer.norm.eps),
        *(x, states[0], layer.conv, layer.a, layer.dt_bias),
        *(x.stride(0), layer.key_heads, layer.value_heads, rows, int(update)),
        S=sizes,
        ROWS=FEW_ROWS,
        num_warps=8,
        num_stages=1,
    )


def chunked(
    device: Device, out: Buffer | None, x: Buffer, layer: Delta, states: States, update: bool, s: DeltaSizes
) -> None:
    (history, state), warps = states, 8 if device.amd else SCAN_WARPS  # AMD's float32 dots use no tensor core
    rows, heads, chunk = len(x), layer.value_heads, CHUNK.value
    pieces, tile = MAX_ROWS // chunk * heads, device.tile(8, rows)
    qkv = device.scratch("qkv", MAX_ROWS, layer.channels)
    o = device.scratch("read-out", MAX_ROWS, heads, s.value_size)
    prepared = (
        device.scratch("by key", pieces, 3, chunk, s.key_tile),  # T beta exp(G) K, then Q and K as decayed
        device.scratch("by value", pieces, chunk, s.value_tile),
        device.scratch("scores", pieces, chunk, chunk),
        device.scratch("decays", pieces),
    )
    counts = (x.stride(0), layer.key_heads, heads, rows)

    grid = (blocks(rows, tile), 2 * layer.key_heads + heads)
    device.launch(activate, grid, qkv, x, history, layer.conv, *counts, S=s, ROWS=tile)
    args: tuple[object, ...] = (*prepared, qkv, x, layer.a, layer.dt_bias, *counts)
    device.launch(prepare, (blocks(rows, chunk), heads), *args, S=s, num_warps=warps, num_stages=1)
    columns = device.tile(16, s.value_tile)
    args = (o, state, *prepared, heads, rows, int(update))
    device.launch(
        carry,
        (heads, s.value_tile // columns),
        *args,
        S=s,
        COLUMNS=columns,
        num_warps=warps,
        num_stages=1,
    )
    if out is not None:
        args = (out, o, x[:, layer.channels :], layer.norm.weight, out.stride(0), x.stride(0), rows)
        device.launch(gated_norm, (grid[0], heads), *args, layer.norm.eps, S=s, ROWS=tile)
    if update:
        advance(device, history, x)
