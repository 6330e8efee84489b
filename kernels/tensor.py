"""Holds weights as a file stores them."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from hybrid import host
from hybrid.errors import InferenceError
from hybrid.kernels.weight_types import Floats as Floats
from hybrid.kernels.weight_types import Type as Type
from hybrid.kernels.weight_types import dequantize as dequantize

Ids = NDArray[np.intp]  # of tokens, as indices

READ_BYTES = 4 << 20


class MappedFile(mmap.mmap):
    """A file's mapping, with a descriptor that reads the same file even once its path leads elsewhere."""

    path: Path
    descriptor: int

    @classmethod
    def open(cls, path: Path, descriptor: int) -> "MappedFile":
        mapping = cls(descriptor, 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor = path, os.dup(descriptor)
        weakref.finalize(mapping, os.close, mapping.descriptor).atexit = False  # a thread may outlive exit
        return mapping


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

    @property
    def file(self) -> MappedFile:
        assert isinstance(self.mapping, MappedFile)
        return self.mapping

    @property
    def offset(self) -> int:
        """Where the data starts in `file`."""
        return int(self.data.ctypes.data - np.frombuffer(self.file, np.uint8).ctypes.data)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the tensor and its file in the error of a read from `file.descriptor`."""
        try:
            yield
        except (OSError, EOFError) as error:
            cause = error.strerror if isinstance(error, OSError) else "the file has been cut short"
            raise ReadError(f"could not read {self.name} from {self.file.path}: {cause}") from None

    def fetch(self, rows: NDArray[np.intp]) -> Floats:
        """Reads scattered rows of a table that is not in memory, after asking the disk for them all at once.

        It does not go through the mapping, where a failure of the disk would end the process.
        """
        offsets, size = (self.offset + rows * self.data.strides[0]).tolist(), self.data.shape[1]
        host.prefetch(self.file, offsets, size)
        with self.reading():
            data = b"".join([host.read_at(self.file.descriptor, size, offset) for offset in offsets])
            if len(data) < len(rows) * size:
                raise EOFError
        return replace(self, data=np.frombuffer(data, np.uint8).reshape(-1, size)).floats()

    def page_in(self) -> None:
        """Reads the tensor into the system's file cache, just before it is used through the mapping.

        If the disk has gone, this raises ReadError, where the mapping would end the process.
        """
        if not isinstance(self.mapping, MappedFile) or not 0 <= (start := self.offset) < len(self.mapping):
            return  # it is a copy
        low, high = byte_bounds(self.data)
        stop = start + high - low
        with self.reading():
            for at in range(start, stop, READ_BYTES):
                if len(host.read_at(self.file.descriptor, size := min(READ_BYTES, stop - at), at)) < size:
                    raise EOFError

    def release(self) -> None:
        """Drops the file's pages from this process, once a back end has a copy. They stay readable."""
        if self.mapping is not None:
            host.drop_pages(self.mapping)
