"""Runs causal, depthwise convolutions: DeltaNet's, inside its kernels, and the dilated one of the n-grams.

A `source` is the rows `x`, their stride, the `history` of rows before them, the taps, and the channels.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hybrid.kernels.gpu.device import Device, blocks
from hybrid.kernels.gpu.rows import Strided, launch_tiles, rows_of, tile_of
from hybrid.kernels.ops import Convolution


@triton.jit
def convolve(
    source: tensor, row: tensor, channel: tensor, inside: tensor, TAPS: constexpr, DILATION: constexpr = 1
) -> tensor:
    """Computes silu(conv) at these rows and channels, zero outside."""
    x, x_stride, history, taps, channels = source
    total = 0.0
    for tap in tl.static_range(TAPS):
        at = row + (tap - (TAPS - 1)) * DILATION
        address = tl.where(at < 0, history + (row + tap * DILATION) * channels, x + at * x_stride)
        weight = tl.load(taps + tap * channels + channel, channel < channels, 0.0)
        total += tl.load(address + channel, inside, 0.0) * weight
    return total / (1 + tl.exp(-total))


@triton.jit
def advance_history(source: tensor, count: tensor, channel: tensor, inside: tensor, KEPT: constexpr) -> None:
    """Keeps these channels' last `KEPT` inputs. No other program may still need the old ones."""
    x, x_stride, history, _, channels = source
    for row in tl.static_range(KEPT):
        at = count + (row - KEPT)
        address = tl.where(at < 0, history + (count + row) * channels, x + at * x_stride)
        values = tl.load(address + channel, inside)
        tl.debug_barrier()  # another warp may still be reading the row that this one overwrites
        tl.store(history + row * channels + channel, values, inside)


@triton.jit(do_not_specialize=["count"])
def keep_history(
    x: tensor,
    history: tensor,
    x_stride: tensor,
    channels: tensor,
    count: tensor,
    KEPT: constexpr,
    BLOCK: constexpr,
) -> None:
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    advance_history((x, x_stride, history, history, channels), count, channel, channel < channels, KEPT)


@triton.jit(do_not_specialize=["count"])
def add_convolution(
    count: tensor,
    width: tensor,
    out: Strided,
    x: Strided,
    skip: Strided,
    history: tensor,
    taps: tensor,
    TAPS: constexpr,
    DILATION: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    row, at, inside = tile_of(count, width, ROWS, BLOCK)
    y = convolve((x.start, x.stride, history, taps, width), row, at, inside, TAPS, DILATION)
    y += tl.load(rows_of(skip, row) + at, inside)
    target = rows_of(out, row) + at
    tl.store(target, tl.load(target, inside) + y, inside)


def advance(device: Device, history: torch.Tensor, x: torch.Tensor) -> None:
    """Takes the first columns of `x` into `history`, [rows kept, channels]."""
    kept, channels = history.shape
    args = (x, history, x.stride(0), channels, len(x))
    device.launch(keep_history, (blocks(channels, 512),), *args, KEPT=kept, BLOCK=512)


def add(
    device: Device,
    out: torch.Tensor,
    x: torch.Tensor,
    skip: torch.Tensor,
    layer: Convolution,
    history: torch.Tensor,
) -> None:
    """out += skip + silu(conv(x)), for one sequence's rows."""
    sizes = {"TAPS": len(layer.taps), "DILATION": layer.dilation}
    launch_tiles(device, add_convolution, len(x), x.shape[1], (out, x, skip), history, layer.taps, **sizes)
