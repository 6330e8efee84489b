"""Gives a layer its tensors, state, KV cache and buffers.

A layer's constructor asks a builder for each of them, and that is their only declaration. The builder lists
the requests in a `Manifest`, from which the file's checks, the snapshot layout, the memory plan and the
placement on a GPU are all read. If it has a back end, it also loads each thing there.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hybrid.kernels.ops import Backend, Buffer, Matrix, Norm, Program, Shape
from hybrid.kernels.split import holder
from hybrid.kernels.tensor import Floats, Tensor
from hybrid.modelfile.tensors import Shapes
from hybrid.models.config import Config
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
    columns: set[int] = field(default_factory=set)  # the widths of the matrices' inputs
    buffers: dict[tuple[str, int], Buffer] = field(default_factory=dict)  # by name and width

    @property
    def shapes(self) -> Shapes:
        """The shape of every tensor, by its whole name."""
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


@dataclass(frozen=True)
class Linear:
    matrix: Matrix

    def record(self, p: Program, out: Buffer, x: Buffer, norm: Norm | None = None, add: bool = False) -> None:
        """out = matrix · norm(x), or with `add`, out += that"""
        p.matmul(out, x, self.matrix, norm, add)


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
        self.part = self.manifest.ends

    def next_block(self) -> "Builder":
        """Returns the builder for the next block, whose tensors' names start with `blk.N.`."""
        block = copy.copy(self)
        block.part = Part(f"blk.{len(self.manifest.blocks)}.")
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
        self.manifest.columns.add(shape[-1])
        return self._matrix(self.declare(name, *shape))

    def linear(self, columns: int, rows: Mapping[str, int]) -> Linear:
        """Makes one projection of tensors that read the same input. `rows` has each one's outputs."""
        self.manifest.columns.add(columns)
        return Linear(self._matrix(*(self.declare(name, count, columns) for name, count in rows.items())))

    def table(self, name: str, *shape: int) -> Matrix:
        """Makes a matrix that only `embed` reads. One that is the output head too is not loaded again."""
        whole = self.declare(name, *shape)
        return self.matrices.get((whole,)) or (self.backend and self.backend.table(self.tensors[whole]))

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
        if (name, width) not in self.manifest.buffers:
            self.manifest.buffers[name, width] = self.backend and self.backend.buffer(
                max(self.backend.max_rows, VERIFY_ROWS), width
            )
        return self.manifest.buffers[name, width]

    def verify_buffer(self, width: int) -> Buffer:
        """Returns VERIFY_ROWS rows that are the layer's own, such as the inputs that a commit replays."""
        self.part.verify_width += width
        return self.backend and self.backend.buffer(VERIFY_ROWS, width)

    def _matrix(self, *names: str) -> Matrix:
        if self.backend and names not in self.matrices:
            self.matrices[names] = holder(self.backend, names[0]).matrix(*(self.tensors[n] for n in names))
        return self.matrices.get(names)
