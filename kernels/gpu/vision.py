"""Runs the vision encoder's operations on the GPU: a Triton matmul, and torch's own norm and attention.

Operands are float16, and sums and the residual stream are float32.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from hybrid.kernels.gpu.device import Device, blocks
from hybrid.kernels.ops import Epilogue, LayerNorm
from hybrid.kernels.tensor import Floats, Tensor, Type

Buffer = torch.Tensor
Linear = tuple[Buffer, Buffer]  # a matrix and its bias
ADD, GELU_TANH, GELU_ERF = (
    tl.constexpr(int(e)) for e in (Epilogue.ADD, Epilogue.GELU_TANH, Epilogue.GELU_ERF)
)
LARGEST_HALF = 65504.0


@triton.jit
def linear_kernel(
    out: tl.tensor,  # float32 [rows, OUTPUTS]
    x: tl.tensor,  # float16 [rows, COLUMNS]
    w: tl.tensor,  # float16 [OUTPUTS, COLUMNS]
    bias: tl.tensor,  # float32 [OUTPUTS]
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """out = epilogue(w · x + bias), for one tile of rows and outputs."""
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    y = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        k = first + tl.arange(0, TILE_COLUMNS)
        a = tl.load(x + row * COLUMNS + k[None, :], (row < rows) & (k[None, :] < COLUMNS), 0.0)
        b = tl.load(w + output * COLUMNS + k[:, None], (output < OUTPUTS) & (k[:, None] < COLUMNS), 0.0)
        y = tl.dot(a, b, y)
    y += tl.load(bias + output, output < OUTPUTS, 0.0)
    target, inside = out + row * OUTPUTS + output, (row < rows) & (output < OUTPUTS)
    if EPILOGUE == ADD:
        y += tl.load(target, inside, 0.0)
    if EPILOGUE == GELU_TANH:
        y /= 1 + tl.exp(-y * (1.59576912 + 0.0713548163 * y * y))
    if EPILOGUE == GELU_ERF:
        y *= 0.5 + 0.5 * tl.erf(y * 0.707106781)
    tl.store(target, y, inside)


def half(x: Buffer) -> Buffer:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half()


def rotate(x: Buffer, rope: Buffer) -> Buffer:
    """Rotates [rows, heads, size], and returns it as float16 [heads, rows, size]."""
    (a, b), (cos, sin) = x.chunk(2, -1), rope[:, None].chunk(2, -1)
    return half(torch.cat([a * cos - b * sin, b * cos + a * sin], -1)).transpose(0, 1)


class GpuVision:
    """The vision encoder's operations. Weights last until the device closes; buffers, while in use."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def weights(self, matrix: Tensor, bias: Floats) -> Linear:
        w, b = self.device.zeros(*matrix.shape, dtype=torch.float16), self.device.zeros(len(bias))
        self.write(w, matrix.data.view("f2") if matrix.type == Type.F16 else matrix.floats())
        self.write(b, bias)
        matrix.release()
        return w, b

    def buffer(self, rows: int, width: int) -> Buffer:
        with self.device.active():
            return torch.empty((rows, width), dtype=torch.float32, device=self.device.where)

    def upload(self, values: Floats) -> Buffer:
        with self.device.active():
            return self.device.upload(values)

    def write(self, out: Buffer, values: Floats) -> None:
        with self.device.active():
            out.copy_(self.device.upload(values))

    def kv(self, patches: int, heads: int, size: int) -> Buffer:
        with self.device.active():
            return torch.empty((2, heads, patches, size), dtype=torch.float16, device=self.device.where)

    def linear(
        self,
        out: Buffer,
        x: Buffer,
        w: Linear,
        norm: LayerNorm | None = None,
        epilogue: Epilogue = Epilogue.STORE,
    ) -> None:
        device, rows, (outputs, columns) = self.device, len(x), w[0].shape
        tiles = {"TILE_ROWS": device.tile(64, rows), "TILE_OUTPUTS": device.tile(128, outputs)}
        grid = blocks(rows, tiles["TILE_ROWS"]), blocks(outputs, tiles["TILE_OUTPUTS"])
        tiles["TILE_COLUMNS"] = device.tile(32, columns)
        with device.active():
            if norm:
                runs = x.reshape(-1, len(norm.weight))
                x = functional.layer_norm(runs, norm.weight.shape, norm.weight, norm.bias, norm.eps)
            sizes = {"OUTPUTS": outputs, "COLUMNS": columns, "EPILOGUE": int(epilogue)}
            device.launch(linear_kernel, grid, out, half(x), *w, rows, **sizes, **tiles)

    def store_kv(self, kv: Buffer, start: int, x: Buffer, rope: Buffer) -> None:
        keys, values = x.view(len(x), 2, kv.shape[1], -1).unbind(1)
        with self.device.active():
            kv[0, :, start : start + len(x)] = rotate(keys, rope)
            kv[1, :, start : start + len(x)] = half(values).transpose(0, 1)

    def attend(self, out: Buffer, q: Buffer, rope: Buffer, kv: Buffer) -> None:
        with self.device.active():
            queries = rotate(q.view(len(q), kv.shape[1], -1), rope)[None]
            attended = functional.scaled_dot_product_attention(queries, kv[:1], kv[1:])
            out.copy_(attended[0].transpose(0, 1).flatten(1))

    def read(self, buffer: Buffer) -> Floats:
        return self.device.download(buffer)

    def wait(self) -> None:
        self.device.wait()
