"""Applies a model's matrices, with the Hadamard rotation that some files have folded into them."""

from dataclasses import dataclass

from hybrid.kernels.ops import Buffer, Hadamard, Matrix, Norm, Program
from hybrid.kernels.reference import hadamard
from hybrid.kernels.tensor import Floats, Rotation


@dataclass(frozen=True)
class Rotated:
    """A rotation, and the buffer for rows in the rotated basis."""

    op: Hadamard
    buffer: Buffer


def record_input(
    p: Program, rotated: Rotated | None, x: Buffer, norm: Norm | None
) -> tuple[Buffer, Norm | None]:
    """Returns what a matrix must read in place of norm(x)."""
    if rotated is None:
        return x, norm
    p.hadamard(rotated.buffer, x, rotated.op, norm)
    return rotated.buffer, None


@dataclass(frozen=True)
class Piece:
    matrix: Matrix
    outputs: slice
    rotated: Rotated | None


@dataclass(frozen=True)
class Linear:
    """A projection. It is one matmul, unless only some of its tensors are rotated."""

    pieces: tuple[Piece, ...]

    def record(self, p: Program, out: Buffer, x: Buffer, norm: Norm | None = None, add: bool = False) -> None:
        """out = w · norm(x), or with `add`, out += w · norm(x)"""
        for piece in self.pieces:
            own, own_norm = record_input(p, piece.rotated, x, norm)
            p.matmul(out[:, piece.outputs], own, piece.matrix, own_norm, add)


@dataclass(frozen=True)
class Table:
    matrix: Matrix
    rotated: Rotated | None  # the inverse, if the rows are stored rotated
    rotation: Rotation | None  # the same, on the host

    def record(self, p: Program, out: Buffer) -> None:
        """out = table[tokens]"""
        p.embed(self.rotated.buffer if self.rotated else out, self.matrix)
        if self.rotated:
            p.hadamard(out, self.rotated.buffer, self.rotated.op)

    def as_stored(self, embeddings: Floats) -> Floats:
        """Puts a step's own embeddings, an image's, in the basis of the table's rows."""
        return (
            hadamard(embeddings * self.rotation.signs, self.rotation.block) if self.rotation else embeddings
        )
