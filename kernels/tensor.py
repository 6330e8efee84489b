"""Weights as a file stores them."""

import contextlib
import mmap
from dataclasses import dataclass, replace

import gguf
import numpy as np
from numpy.typing import NDArray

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
        """Some of the rows (of each expert). A slice is a view."""
        return replace(self, data=self.data[..., which, :])

    def floats(self) -> Floats:
        return np.asarray(dequantize(np.ascontiguousarray(self.data), self.type)).reshape(self.shape)

    def release(self) -> None:
        """Drop the file's pages from this process, once a back end has its own copy. They stay readable."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # locked pages cannot be dropped, and need not be
                self.mapping.madvise(mmap.MADV_DONTNEED)


def dequantize(data: NDArray[np.uint8], kind: Type) -> Floats:
    return np.asarray(gguf.quants.dequantize(data, kind), np.float32)


def kv_floats(rows: NDArray[np.generic]) -> Floats:
    """Keys and values in any host layout, as float32."""
    if rows.dtype == np.uint8:
        return dequantize(np.ascontiguousarray(rows, np.uint8), Type.Q8_0)
    return np.asarray(rows, np.float32)


def kv_as(rows: NDArray[np.generic], dtype: type[np.generic]) -> NDArray[np.generic]:
    """Keys and values in the host layout that `dtype` stands for."""
    if rows.dtype == dtype:
        return rows
    values = kv_floats(rows)
    if dtype is np.uint8:
        return np.asarray(gguf.quants.quantize(values, Type.Q8_0))
    limit = np.finfo(np.float16 if dtype is np.float16 else np.float32).max
    return np.clip(values, -limit, limit).astype(dtype)
