"""Describes the vision encoder once, for every back end.

    x  = patch_embd · patch + table(row, column)
    x += attn_out · attention(attn_qkv · ln1(x))             each block; all patches attend to each other
    x += ffn_down · gelu_tanh(ffn_up · ln2(x))
    e  = mm.2 · gelu_erf(mm.0 · [post_ln(x) of a token's four patches])

Patches go through in pieces. Only x and one block's keys and values are kept for the whole image.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import InferenceError
from hybrid.images import ImageInput
from hybrid.kernels.ops import PATCH_PIECE, Backend, Buffer, Epilogue, LayerNorm, Matrix, Vision
from hybrid.kernels.tensor import Floats, Tensor, Type
from hybrid.modelfile.mmproj import FRAMES, MERGE, PATCH, VisionConfig, VisionWeights

ROPE_THETA = 10_000
GROUP = MERGE**2  # patches in a token
KEPT_BYTES = 64 << 20  # of the latest images' embeddings, for when the text before one changes


@dataclass(frozen=True)
class VisionLoader:
    """Hands the tensors under `prefix` to a back end."""

    weights: VisionWeights
    ops: Vision
    prefix: str = ""

    def floats(self, name: str) -> Floats:
        return self.weights.tensors[self.prefix + name].floats()

    def linear(self, *names: str) -> Matrix:
        """Loads the matrices' rows, one after another, with their biases."""
        first, *rest = parts = [self.weights.tensors[self.prefix + name] for name in names]
        if any(part.type != first.type for part in rest):
            first = as_tensor(np.concatenate([part.floats() for part in parts]))
        elif rest:
            first = replace(first, data=np.concatenate([part.data for part in parts]))
        return self.ops.weights(first, np.concatenate([self.floats(f"{name}.bias") for name in names]))

    def norm(self, name: str) -> LayerNorm:
        weight, bias = (self.ops.upload(self.floats(each)) for each in (name, f"{name}.bias"))
        return LayerNorm(weight, bias, self.weights.config.eps)


def as_tensor(values: Floats) -> Tensor:
    return Tensor("", Type.F32, values.view(np.uint8))


class Buffers:
    """One image's activations."""

    def __init__(self, c: VisionConfig, ops: Vision, cells: NDArray[np.intp]) -> None:
        patches, piece = len(cells), min(len(cells), PATCH_PIECE)
        self.x = ops.buffer(patches, c.width)  # the residual stream
        self.rope = ops.upload(rope_table(cells, c.head_size))
        self.kv = ops.kv(patches, c.heads, c.head_size)
        # The rest hold one piece.
        self.q = ops.buffer(piece, c.width)
        self.keys_values = ops.buffer(piece, 2 * c.width)
        self.attended = ops.buffer(piece, c.width)
        self.ffn = ops.buffer(piece, c.ffn)
        self.merged = ops.buffer(piece // GROUP, GROUP * c.width)  # the merger's hidden layer


def working_bytes(c: VisionConfig, tokens: int) -> int:
    """Estimates the memory that one image takes while the vision encoder runs."""
    patch = 8 * c.width + 4 * c.head_size + 6 * PATCH**2  # x, int16 keys and values, rope, pixels
    return tokens * (GROUP * patch + 4 * c.output) + PATCH_PIECE * (36 * c.width + 6 * c.ffn)


class VisionBlock:
    def __init__(self, load: VisionLoader) -> None:
        self.ln1, self.ln2 = load.norm("ln1"), load.norm("ln2")
        self.q, self.kv = load.linear("attn_q"), load.linear("attn_k", "attn_v")
        self.out = load.linear("attn_out")
        self.up, self.down = load.linear("ffn_up"), load.linear("ffn_down")

    def store_kv(self, ops: Vision, b: Buffers, piece: slice) -> None:
        x = b.x[piece]
        ops.linear(b.keys_values[: len(x)], x, self.kv, self.ln1)
        ops.store_kv(b.kv, piece.start, b.keys_values[: len(x)], b.rope[piece])

    def advance(self, ops: Vision, b: Buffers, piece: slice) -> None:
        """Takes a piece through the block, once every piece's keys and values are stored."""
        x = b.x[piece]
        q, attended, ffn = (buffer[: len(x)] for buffer in (b.q, b.attended, b.ffn))
        ops.linear(q, x, self.q, self.ln1)
        ops.attend(attended, q, b.rope[piece], b.kv)
        ops.linear(x, attended, self.out, epilogue=Epilogue.ADD)
        ops.linear(ffn, x, self.up, self.ln2, Epilogue.GELU_TANH)
        ops.linear(x, ffn, self.down, epilogue=Epilogue.ADD)


class VisionModel:
    """A vision encoder on one back end. Its weights load with the first image, and stay until it closes."""

    def __init__(self, weights: VisionWeights, backend: Backend) -> None:
        self.weights, self.config, self.backend = weights, weights.config, backend
        self._blocks: list[VisionBlock] = []
        self._ends: Ends | None = None

    def encode(self, image: ImageInput) -> Generator[float, None, Floats]:
        """Returns the embeddings, [image.tokens, hidden]. Yields the share done after each piece of work.

        To cancel, close the generator. The pixels are decoded at once, and damaged ones raise RequestError.
        """
        return self._run(*cut_patches(image.pixels()))

    def _run(self, patches: NDArray[np.uint8], cells: NDArray[np.intp]) -> Generator[float, None, Floats]:
        c, ops = self.config, self.backend.vision()
        load, pieces = VisionLoader(self.weights, ops), pieces_of(len(patches))
        ends = self._ends = self._ends or Ends(load)
        b = Buffers(c, ops, cells)
        for piece in pieces:
            ends.embed(ops, b.x[piece], patches[piece], cells[piece] / cells[-1])
            yield 0.0
        for index in range(c.blocks):
            if index == len(self._blocks):
                self._blocks.append(VisionBlock(replace(load, prefix=f"v.blk.{index}.")))
            for piece in pieces:
                self._blocks[index].store_kv(ops, b, piece)
                ops.wait()
                yield index / c.blocks
            for piece in pieces:
                self._blocks[index].advance(ops, b, piece)
                ops.wait()
                yield (index + piece.stop / len(patches)) / c.blocks
        out = ops.buffer(len(patches) // GROUP, c.output)
        for piece in pieces:
            ends.merge(ops, out[piece.start // GROUP : piece.stop // GROUP], b, piece)
            yield 1.0
        embeddings = ops.read(out)
        if not np.isfinite(embeddings).all():
            raise InferenceError(
                f"the vision encoder gave values that are not finite on back end {self.backend.name}; "
                f"{self.weights.file.paths[0]} may be damaged"
            )
        return embeddings


class Ends:
    """The layers before the blocks, and after them."""

    def __init__(self, load: VisionLoader) -> None:
        c = load.weights.config
        kernel = load.floats(FRAMES[0]) + load.floats(FRAMES[1])  # a still image is both frames
        self.kernel = load.ops.weights(
            as_tensor(kernel.reshape(c.width, -1)), load.floats("v.patch_embd.bias")
        )
        self.table = load.floats("v.position_embd").reshape(c.table_side, c.table_side, c.width)
        self.mean, self.std = (255 * np.array(each, np.float32).repeat(PATCH**2) for each in (c.mean, c.std))
        self.norm, self.up, self.down = load.norm("v.post_ln"), load.linear("mm.0"), load.linear("mm.2")

    def embed(self, ops: Vision, x: Buffer, patches: NDArray[np.uint8], shares: NDArray[np.float64]) -> None:
        ops.write(x, interpolate(self.table, shares))
        ops.linear(x, ops.upload((patches - self.mean) / self.std), self.kernel, epilogue=Epilogue.ADD)

    def merge(self, ops: Vision, out: Buffer, b: Buffers, piece: slice) -> None:
        merged = b.merged[: len(out)]
        ops.linear(merged, b.x[piece].reshape(len(out), -1), self.up, self.norm, Epilogue.GELU_ERF)
        ops.linear(out, merged, self.down)


def pieces_of(patches: int) -> list[slice]:
    return [slice(at, min(at + PATCH_PIECE, patches)) for at in range(0, patches, PATCH_PIECE)]


def cut_patches(pixels: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Cuts [height, width, 3] into patches of (colour, y, x), and gives each one's row and column.

    Tokens go row by row, and so do the four patches of each.
    """
    rows, columns = (side // (MERGE * PATCH) for side in pixels.shape[:2])
    patches = pixels.reshape(rows, MERGE, PATCH, columns, MERGE, PATCH, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    cells = np.indices((MERGE * rows, MERGE * columns)).reshape(2, rows, MERGE, columns, MERGE)
    return patches.reshape(-1, 3 * PATCH**2), cells.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def interpolate(table: Floats, shares: NDArray[np.float64]) -> Floats:
    """Reads [side, side, width] bilinearly at each (row, column), where 0 is the first and 1 the last."""
    last = len(table) - 1

    def between(at: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        low = (at * last).astype(np.intp)
        return low, np.minimum(low + 1, last), (at * last - low).astype(np.float32)[:, None]

    distinct, row = np.unique(shares[:, 0], return_inverse=True)
    (above, below, down), (left, right, across) = between(distinct), between(shares[:, 1])
    lines = table[above] + (table[below] - table[above]) * down[:, None]
    return np.asarray(lines[row, left] * (1 - across) + lines[row, right] * across, np.float32)


def rope_table(cells: NDArray[np.intp], size: int) -> Floats:
    """Computes each patch's cosines, then sines. Half the pairs rotate by its row, half by its column."""
    frequencies = ROPE_THETA ** -(np.arange(0, size, 4) / size)
    angles = (cells[:, :, None] * frequencies).astype(np.float32).reshape(len(cells), -1)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
