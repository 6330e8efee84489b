"""Gives a layer its tensors, state, KV cache and buffers.

A layer's constructor asks a builder for each of them, and that is their only declaration. The builder lists
the requests in a `Manifest`, from which the file's checks, the snapshot layout, the memory plan and the
placement on a GPU are all read. If it has a back end, it also loads each thing there.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.ops import Backend, Buffer, Hadamard, Matrix, Norm, Shape
from hybrid.kernels.split import holder
from hybrid.kernels.tensor import Floats, Rotation, Tensor
from hybrid.modelfile.tensors import Shapes
from hybrid.models.config import Config
from hybrid.models.linear import Linear, Piece, Rotated, Table
from hybrid.settings import MAX_DRAFT

VERIFY_ROWS = MAX_DRAFT + 1  # a draft, and the token before it

Matrices = dict[tuple[str, ...], Matrix]  # by the names of their tensors


@dataclass
class Part:
    """What one block has declared, or the layers outside the blocks."""

    prefix: str  # of its tensors' names
    tensors: Shapes = field(default_factory=dict)
    states: list[Shape] = field(default_factory=list)
    kvs: list[Shape] = field(default_factory=list)  # one position of each KV cache
    verify_width: int = 0  # of its buffers of VERIFY_ROWS rows, together


@dataclass
class Manifest:
    ends: Part = field(default_factory=lambda: Part(""))  # the embedding table and the output head
    blocks: list[Part] = field(default_factory=list)  # a draft head is the last
    constants: set[str] = field(default_factory=set)  # the tensors that are loaded as float32
    lookups: Shapes = field(default_factory=dict)  # the tables that stay in the file
    rotatable: set[str] = field(default_factory=set)  # the tensors whose rotation would be applied
    columns: set[int] = field(default_factory=set)  # the widths of the matrices' inputs
    buffers: dict[tuple[str, int], Buffer] = field(default_factory=dict)  # by name and width

    @property
    def shapes(self) -> Shapes:
        """The shape of every tensor that is loaded, by its whole name."""
        return {
            p.prefix + name: shape for p in (self.ends, *self.blocks) for name, shape in p.tensors.items()
        }

    @property
    def states(self) -> list[Shape]:
        return [shape for block in self.blocks for shape in block.states]

    @property
    def kvs(self) -> list[Shape]:
        return [shape for block in self.blocks for shape in block.kvs]

    @property
    def row_width(self) -> int:
        """The floats that the buffers hold for each row of a step."""
        return sum(width for _, width in self.buffers)


class Builder:
    """Without a back end, it hands out None in place of each matrix, constant and buffer."""

    def __init__(
        self,
        c: Config,
        tensors: Mapping[str, Tensor],
        backend: Backend | None = None,
        held: Matrices | None = None,
    ) -> None:
        """`held` are matrices of an earlier model, which this back end can use as they are."""
        self.config, self.tensors, self.backend, self.matrices = c, tensors, backend, dict(held or {})
        self.manifest = Manifest()
        self.part, self.layer = self.manifest.ends, -1

    def next_block(self) -> "Builder":
        """Returns the builder for the next block, whose tensors' names start with `blk.N.`."""
        block = copy.copy(self)
        block.layer = len(self.manifest.blocks)
        block.part = Part(f"blk.{block.layer}.")
        self.manifest.blocks.append(block.part)
        return block

    def has(self, name: str) -> bool:
        """Tells whether the file has an optional tensor."""
        return self.part.prefix + name in self.tensors

    def declare(self, name: str, *shape: int) -> str:
        """Requires a tensor of the file, and returns its whole name."""
        self.part.tensors[name] = shape
        return self.part.prefix + name

    def matrix(self, name: str, *shape: int) -> Matrix:
        """Makes a matrix for an operation other than `matmul`."""
        self.manifest.columns.add(shape[-1])
        return self._matrix(self.declare(name, *shape))

    def linear(self, columns: int, rows: Mapping[str, int]) -> Linear:
        """Makes one projection of tensors that read the same input. `rows` has each one's outputs."""
        self.manifest.columns.add(columns)
        pieces, first = [], 0
        for _, run in groupby(rows, self._rotation):
            names = list(run)
            matrix = self._matrix(*(self.declare(name, rows[name], columns) for name in names))
            outputs = slice(first, first := first + sum(rows[name] for name in names))
            pieces.append(Piece(matrix, outputs, self.rotated(columns, *names)))
        return Linear(tuple(pieces))

    def table(self, name: str, *shape: int) -> Table:
        """Makes an embedding table. One that is the output head too is not loaded again."""
        whole = self.declare(name, *shape)
        matrix = self.matrices.get((whole,))
        # A back end that streams experts keeps its own copy of the table.
        if self.backend and (not matrix or holder(self.backend, whole).streaming):
            matrix = self.backend.table(self.tensors[whole])
        return Table(matrix, self.rotated(shape[-1], name, inverse=True), self._rotation(name))

    def lookup(self, name: str, *shape: int) -> Tensor | None:
        """Requires a table that stays in the file. It is never loaded, and counts as no memory."""
        self.manifest.lookups[name] = shape
        return self.tensors.get(name)

    def rotated(self, columns: int, *names: str, inverse: bool = False) -> Rotated | None:
        """Makes the rotation that these matrices' input needs, if the file has folded one into them."""
        self.manifest.rotatable.update(self.part.prefix + name for name in names)
        rotation, *others = {self._rotation(name) for name in names}
        if others:
            raise ModelError(f"{self.part.prefix}{' and '.join(names)} must be rotated alike")
        if rotation is None:
            return None
        op = Hadamard(rotation.block, self.constant(rotation.signs[:columns]), rotation.grid, inverse)
        return Rotated(op, self.buffer("rotated", columns))

    def floats(self, name: str, *shape: int) -> Floats:
        """Reads a small tensor on the host."""
        self.manifest.constants.add(whole := self.declare(name, *shape))
        return self.tensors[whole].floats() if self.backend else np.broadcast_to(np.float32(1), shape)

    def constant(self, values: Floats) -> Buffer:
        return self.backend and holder(self.backend, self.part.prefix).constant(values)

    def vector(self, name: str, size: int) -> Buffer:
        return self.constant(self.floats(name, size))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.vector(name, size), self.config.eps)

    def stream_norms(self, name: str) -> list[Norm]:
        """Makes a norm for each residual stream, from one tensor of all their weights."""
        c = self.config
        weights = self.floats(name, c.streams * c.hidden).reshape(c.streams, c.hidden)
        return [Norm(self.constant(weight), c.eps) for weight in weights]

    def state(self, *shape: int) -> int:
        """Adds a float32 state to each sequence, and returns its index in `Memory.states`."""
        self.part.states.append(shape)
        return len(self.manifest.states) - 1

    def kv(self, *shape: int) -> int:
        """Adds a KV cache, with this shape at each position, and returns its index in `Memory.kvs`."""
        self.part.kvs.append(shape)
        return len(self.manifest.kvs) - 1

    def buffer(self, name: str, width: int) -> Buffer:
        """Returns activations for the rows of a step. Layers that ask by the same name share them."""
        buffers, backend = self.manifest.buffers, self.backend
        if (name, width) not in buffers:
            buffers[name, width] = backend and backend.buffer(max(backend.max_rows, VERIFY_ROWS), width)
        return buffers[name, width]

    def verify_buffer(self, width: int) -> Buffer:
        """Returns VERIFY_ROWS rows that are the layer's own, such as the inputs that a commit replays."""
        self.part.verify_width += width
        return self.backend and self.backend.buffer(VERIFY_ROWS, width)

    def _rotation(self, name: str) -> Rotation | None:
        return self.tensors[self.part.prefix + name].rotation if self.has(name) else None

    def _matrix(self, *names: str) -> Matrix:
        if not self.backend or names in self.matrices:
            return self.matrices.get(names)
        side, tensors = holder(self.backend, names[0]), [self.tensors[name] for name in names]
        matrix = side.matrix(*tensors)
        # Streamed experts are not kept, since no later back end could use them.
        if not (side.streaming and len(tensors[0].shape) == 3):
            self.matrices[names] = matrix
        return matrix
