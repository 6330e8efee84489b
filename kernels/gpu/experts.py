"""Runs the routed experts. Decoding reads only the chosen ones; prefill groups the rows by expert."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.activations import MATVEC_ROWS
from hybrid.kernels.gpu.device import MAX_ROWS, Device, blocks, power_of_two
from hybrid.kernels.gpu.linear import Routing, multiply
from hybrid.kernels.gpu.rows import Strided, launch_tiles, rows_of, sigmoid, tile_of
from hybrid.kernels.ops import Experts


@triton.jit(do_not_specialize=["count"])
def choose(
    chosen: tensor,
    weights: tensor,
    route: tensor,
    count: tensor,
    stride: tensor,
    EXPERTS: constexpr,
    TOP_K: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
) -> None:
    """Finds each row's top experts, the lower index first among equals, and their softmax."""
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    logits = tl.load(route + row * stride + expert, (row < count) & (expert < EXPERTS), float("-inf"))
    # Damaged weights must give NaN, not an index outside the experts: so the ranking sees only numbers.
    left = tl.where(expert < EXPERTS, tl.where(logits > -1e38, logits, -1e38), float("-inf"))
    shares = tl.exp(logits - tl.max(left, 1, keep_dims=True))
    rank = tl.full((ROWS, WIDTH), TOP_K, tl.int32)
    for k in range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left, 1, keep_dims=True), expert, WIDTH), 1, keep_dims=True)
        rank = tl.where(expert == best, k, rank)
        left = tl.where(expert == best, float("-inf"), left)
    shares /= tl.sum(tl.where(rank < TOP_K, shares, 0.0), 1, keep_dims=True)
    taken = (row < count) & (rank < TOP_K)
    tl.store(chosen + row * TOP_K + rank, expert, taken)
    tl.store(weights + row * TOP_K + rank, shares, taken)


@triton.jit(do_not_specialize=["tokens"])
def group(groups: tensor, chosen: tensor, tokens: tensor, GROUP: constexpr, TOKENS: constexpr) -> None:
    """Lists one expert's tokens in order, after their count."""
    token = tl.arange(0, TOKENS)
    mine = (tl.load(chosen + token, token < tokens, -1) == tl.program_id(0)).to(tl.int32)
    groups += tl.program_id(0) * GROUP
    tl.store(groups + tl.cumsum(mine, 0), token, mine == 1)
    tl.store(groups, tl.sum(mine, 0))


@triton.jit(do_not_specialize=["count"])
def mix(
    count: tensor,
    width: tensor,
    out: Strided,
    shared: Strided,
    gates: Strided,
    results: tensor,
    weights: tensor,
    TOP_K: constexpr,
    ADD: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = tl.load(rows_of(shared, row) + at, inside) * sigmoid(tl.load(rows_of(gates, row), row < count))
    for k in tl.static_range(TOP_K):
        token = row * TOP_K + k
        y += tl.load(weights + token, row < count) * tl.load(results + token * width + at, inside)
    target = rows_of(out, row) + at
    tl.store(target, tl.load(target, inside) + y if ADD else y, inside)


def run_experts(
    device: Device,
    rows: int,
    out: torch.Tensor,
    x: torch.Tensor,
    route: torch.Tensor,
    shared: torch.Tensor,
    layer: Experts,
    add: bool,
) -> None:
    k, width, tokens = layer.top_k, out.shape[1], MAX_ROWS * layer.top_k
    chosen = device.scratch("chosen", tokens, dtype=torch.int32)
    groups = device.scratch("groups", layer.count, 1 + MAX_ROWS, dtype=torch.int32)
    weights = device.scratch("expert weights", tokens)
    hidden = device.scratch("expert hidden", tokens, layer.gate[0].rows)
    results = device.scratch("expert results", tokens, width)
    tile = device.tile(1, rows)

    args = (chosen, weights, route, rows, route.stride(0))
    sizes = {"EXPERTS": layer.count, "TOP_K": k, "ROWS": tile, "WIDTH": power_of_two(layer.count)}
    device.launch(choose, (blocks(rows, tile),), *args, **sizes, num_warps=1)
    if rows > MATVEC_ROWS:
        sizes = {"GROUP": groups.stride(0), "TOKENS": power_of_two(tokens)}
        device.launch(group, (layer.count,), groups, chosen, rows * k, **sizes)
    multiply(device, rows, hidden, x, layer.gate, layer.up[0], routing=Routing(chosen, groups, k, share=k))
    multiply(device, rows, results, hidden, layer.down, routing=Routing(chosen, groups, k, share=1))
    buffers = (out, shared, route[:, layer.count :])
    launch_tiles(device, mix, rows, width, buffers, results, weights, TOP_K=k, ADD=add)
