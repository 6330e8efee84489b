"""Encodes and reads cache files. All numbers are little-endian.

    magic and version (8 bytes) | token count (4) | tokens (4 each) | checksum (8) | arrays | checksum (8)

A file of states has one number in place of tokens: the sequence's `mrope_offset`.

A checksum covers the file's name and everything before it. The arrays' shapes come from the model, never
from the file, so a file cannot make the reader allocate or pass on anything unexpected.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from hybrid.kernels.ops import Shape
from hybrid.kernels.pages import allocate_together
from hybrid.runtime.snapshot import Tokens

VERSION = 2
MAGIC = b"HYBRID" + VERSION.to_bytes(2, "little")
HEAD = struct.Struct("<8sI")
CHECKSUM_BYTES = 8
OVERHEAD = HEAD.size + 2 * CHECKSUM_BYTES
MAX_TOKENS = 512  # in one file, whose keys and values are in memory while it is read or written

Array = NDArray[np.generic]


class DamageError(OSError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"{path.name} is damaged: {fault}")


def raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encode(name: str, tokens: Tokens, arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    checksum = xxhash.xxh3_64(name.encode())
    head: list[bytes | memoryview] = [HEAD.pack(MAGIC, len(tokens)), raw(tokens)]
    for section in (head, map(raw, arrays)):
        for part in section:
            checksum.update(part)
            yield part
        yield checksum.digest()


class Reader:
    """Reads and checks the tokens at once, and the arrays on request."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream, self._checksum = path, stream, xxhash.xxh3_64(path.name.encode())
        magic, count = HEAD.unpack(self._fill(np.empty(HEAD.size, np.uint8)).tobytes())
        if magic != MAGIC or count > MAX_TOKENS:
            raise DamageError(path, f"it is not a cache file of version {VERSION}")
        self.tokens: Tokens = self._fill(np.empty(count, np.int32)).view(np.int32)
        self._check()

    def arrays(self, shapes: Sequence[Shape], dtype: type[np.generic]) -> tuple[Array, ...]:
        arrays = tuple(map(self._fill, allocate_together(shapes, dtype)))
        self._check()
        if self._stream.tell() != os.fstat(self._stream.fileno()).st_size:
            raise DamageError(self._path, "it is too long")
        return arrays

    def _fill(self, array: Array) -> Array:
        if self._stream.readinto(raw(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise DamageError(self._path, "it is cut short")
        self._checksum.update(raw(array))
        return array

    def _check(self) -> None:
        if self._stream.read(CHECKSUM_BYTES) != self._checksum.digest():
            raise DamageError(self._path, "its checksum is wrong")
