"""Holds weights as a file stores them."""

import mmap
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hybrid import host
from hybrid.errors import InferenceError
from hybrid.kernels.weight_types import Floats as Floats
from hybrid.kernels.weight_types import Type as Type
from hybrid.kernels.weight_types import dequantize as dequantize


class ReadError(InferenceError):
    """Weights could not be read from the model's file during a step."""


@dataclass(frozen=True, eq=False)
class Rotation:
    """Says that a matrix expects its input Hadamard-rotated. `ops.Hadamard` has the meaning of each field."""

    block: int
    signs: Floats
    grid: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Tensor:
    name: str
    type: Type
    data: NDArray[np.uint8]  # [..., rows, bytes in a row], usually a view of `mapping`
    mapping: mmap.mmap | None = None
    scale: Floats | None = None  # multiplies the stored values: [experts], or [1] for any other tensor
    rotation: Rotation | None = None  # the model records it, so a back end need not look

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] // self.type.block_bytes * self.type.block)

    def rows(self, which: slice | NDArray[np.intp]) -> "Tensor":
        """Picks some of the rows (of each expert). A slice is a view."""
        return replace(self, data=self.data[..., which, :])

    def expert(self, index: int) -> "Tensor":
        return replace(self, data=self.data[index], scale=None if self.scale is None else self.scale[[index]])

    def floats(self) -> Floats:
        values = dequantize(np.ascontiguousarray(self.data), self.type).reshape(self.shape)
        return values if self.scale is None else values * self.scale.reshape(-1, *[1] * (values.ndim - 1))

    def fetch(self, rows: NDArray[np.intp]) -> Floats:
        """Reads scattered rows of a table that is not in memory. It asks the disk for them all at once."""
        if self.mapping is not None:
            start = self.data.ctypes.data - np.frombuffer(self.mapping, np.uint8).ctypes.data
            host.prefetch(self.mapping, (start + rows * self.data.strides[0]).tolist(), self.data.shape[1])
        return self.rows(rows).floats()

    def release(self) -> None:
        """Drops the file's pages from this process, once a back end has a copy. They stay readable."""
        if self.mapping is not None:
            host.drop_pages(self.mapping)
