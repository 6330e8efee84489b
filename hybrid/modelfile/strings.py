"""Reads GGUF arrays of strings quickly: a vocabulary has half a million.

Each string is an 8-byte length followed by that many bytes of UTF-8.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LENGTH = struct.Struct("<Q")
BULK = range(64, 1 << 20)  # counts worth finding at once, which takes about 100 bytes of memory for each
USUAL_BYTES = 32  # above the mean for a vocabulary's entries, with their lengths


@dataclass(frozen=True, eq=False)
class Strings:
    """Decodes strings from the file on demand. As Python objects, a vocabulary would take 30 MB."""

    data: mmap.mmap | bytes
    offsets: NDArray[np.int64]  # of each string's length, then of the array's end

    def copy(self) -> "Strings":
        """Returns the same strings in memory of their own, which does not keep the file open."""
        return Strings(self.data[self.offsets[0] : self.offsets[-1]], self.offsets - self.offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return self.data[self.offsets[index] + LENGTH.size : self.offsets[index + 1]].decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        raw = np.frombuffer(self.data[self.offsets[0] : self.offsets[-1]], np.uint8).copy()
        lengths(raw)[self.offsets[:-1] - self.offsets[0]] = 0
        if len(raw) - np.count_nonzero(raw) == LENGTH.size * len(self):  # no text holds a zero byte
            return iter(raw.tobytes().decode(errors="replace").split("\0" * LENGTH.size)[1:])
        spans = zip(self.offsets[:-1] + LENGTH.size, self.offsets[1:], strict=True)
        return (self.data[start:end].decode(errors="replace") for start, end in spans)


def lengths(raw: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Views the bytes at every offset as an 8-byte integer, without copying them."""
    return np.ndarray(max(0, len(raw) - LENGTH.size + 1), LENGTH.format, raw.data, strides=(1,))


def find_strings(data: mmap.mmap, start: int, count: int) -> Strings | int:
    """Locates the array's strings. If the file ends inside it, returns the fewest bytes that it needs."""
    if count not in BULK or (offsets := guess_offsets(data, start, count)) is None:
        offsets, end = np.empty(count + 1, np.int64), start
        for index in range(count):
            offsets[index], end = end, end + LENGTH.size
            if end > len(data) or (end := end + LENGTH.unpack_from(data, end - LENGTH.size)[0]) > len(data):
                return end - start
        offsets[-1] = end
    return Strings(data, offsets)


def guess_offsets(data: mmap.mmap, start: int, count: int) -> NDArray[np.int64] | None:
    """Finds every string's offset in one vectorised pass, or returns None if that fails.

    A short string's length ends in zero bytes, so each end of a run of zeros is taken as the start of a text.
    The lengths found there must then lead exactly from each string to the next.
    """
    raw = np.frombuffer(data, np.uint8)[start : start + USUAL_BYTES * count]
    zero = raw == 0
    found = np.flatnonzero(zero[6:-2] & zero[7:-1] & ~zero[8:])[:count]
    if len(found) < count or (sizes := lengths(raw)[found]).max() > len(raw):
        return None
    offsets = np.append(0, found + LENGTH.size + sizes.astype(np.int64))
    return start + offsets if np.array_equal(offsets[:-1], found) and offsets[-1] <= len(raw) else None
