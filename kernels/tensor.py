"""Holds weights as a file stores them."""

import mmap
from dataclasses import dataclass, replace

import gguf
import numpy as np
from numpy.typing import NDArray

from hybrid import host

Floats = NDArray[np.float32]
Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Tensor:
    name: str
    type: Type
    data: NDArray[np.uint8]  # [..., rows, bytes in a row], usually a view of `mapping`
    mapping: mmap.mmap | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return (*self.data.shape[:-1], self.data.shape[-1] // block_bytes * block)

    def rows(self, which: slice | NDArray[np.intp]) -> "Tensor":
        """Picks some of the rows (of each expert). A slice is a view."""
        return replace(self, data=self.data[..., which, :])

    def floats(self) -> Floats:
        return np.asarray(dequantize(np.ascontiguousarray(self.data), self.type)).reshape(self.shape)

    def release(self) -> None:
        """Drops the file's pages from this process, once a back end has a copy. They stay readable."""
        if self.mapping is not None:
            host.drop_pages(self.mapping)


def dequantize(data: NDArray[np.uint8], kind: Type) -> Floats:
    return np.asarray(gguf.quants.dequantize(data, kind), np.float32)
