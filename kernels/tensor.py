"""Holds weights as a file stores them, and converts keys and values between their host layouts."""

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
        """Picks some of the rows (of each expert). A slice is a view."""
        return replace(self, data=self.data[..., which, :])

    def floats(self) -> Floats:
        return np.asarray(dequantize(np.ascontiguousarray(self.data), self.type)).reshape(self.shape)

    def release(self) -> None:
        """Drops the file's pages from this process, once a back end has a copy. They stay readable."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # locked pages cannot be dropped, and need not be
                self.mapping.madvise(mmap.MADV_DONTNEED)


def dequantize(data: NDArray[np.uint8], kind: Type) -> Floats:
    return np.asarray(gguf.quants.dequantize(data, kind), np.float32)


def kv_dtype(kv_type: str, exact: bool = False) -> type[np.generic]:
    """Picks the element that stands for a KV type on the host. `exact` is for the reference, `numpy`."""
    return np.uint8 if kv_type == "q8_0" else np.float32 if exact else np.float16


def kv_row_shape(heads: int, size: int, dtype: type[np.generic]) -> tuple[int, int, int]:
    """Gives the shape of one slot of one layer on the host: keys, then values."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type.Q8_0]
    return 2, heads, size // block * block_bytes if dtype is np.uint8 else size


def kv_floats(rows: NDArray[np.generic]) -> Floats:
    """Converts keys and values from any host layout to float32."""
    if rows.dtype == np.uint8:
        return dequantize(np.ascontiguousarray(rows, np.uint8), Type.Q8_0)
    return np.asarray(rows, np.float32)


def kv_as(rows: NDArray[np.generic], dtype: type[np.generic]) -> NDArray[np.generic]:
    """Converts keys and values to the host layout that `dtype` stands for."""
    if rows.dtype == dtype:
        return rows
    values = kv_floats(rows)
    if dtype is np.uint8:
        return np.asarray(gguf.quants.quantize(values, Type.Q8_0))
    limit = np.finfo(np.float16 if dtype is np.float16 else np.float32).max
    return np.clip(values, -limit, limit).astype(dtype)
