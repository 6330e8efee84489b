"""Reads a GGUF file's header with every count and offset checked, and maps its tensors."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from hybrid.errors import ModelError, NotFoundError
from hybrid.kernels.tensor import Tensor, Type

Value = gguf.GGUFValueType
SCALARS = {
    Value.UINT8: "<B",
    Value.INT8: "<b",
    Value.UINT16: "<H",
    Value.INT16: "<h",
    Value.UINT32: "<I",
    Value.INT32: "<i",
    Value.UINT64: "<Q",
    Value.INT64: "<q",
    Value.FLOAT32: "<f",
    Value.FLOAT64: "<d",
    Value.BOOL: "<?",
}
LENGTH = struct.Struct("<Q")
MAX_DIMENSIONS = 4
MAX_NESTING = 4


@dataclass(frozen=True)
class Strings:
    """An array of strings, left in the file: a vocabulary is read once and takes 30 MB as objects."""

    data: mmap.mmap
    start: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, end, length = self.data, self.start, LENGTH.unpack_from
        for _ in range(self.count):
            start = end + 8
            end = start + length(data, end)[0]
            yield data[start:end].decode(errors="replace")


@dataclass(frozen=True)
class ModelFile:
    """Values are Python scalars, `str`, `Strings`, NumPy arrays, or lists of arrays."""

    paths: tuple[Path, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


class Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def need(self, size: int, what: str) -> None:
        if size > len(self.data) - self.at:
            raise ModelError(
                f"{what} needs {size} bytes at offset {self.at}, but the file has {len(self.data)}: "
                "it is cut short or damaged"
            )

    def take(self, size: int, what: str) -> bytes:
        self.need(size, what)
        self.at += size
        return self.data[self.at - size : self.at]

    def scalar(self, code: str, what: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code), what))[0]

    def string(self, what: str) -> str:
        return self.take(self.scalar("<Q", what), what).decode(errors="replace")

    def strings(self, count: int, what: str) -> Strings:
        self.need(8 * count, what)
        data, start, end, length = self.data, self.at, self.at, LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self.need(end - start, what)
        self.at = end
        return Strings(data, start, count)

    def value(self, kind: int, what: str, depth: int = 0) -> Any:
        if kind in SCALARS:
            return self.scalar(SCALARS[Value(kind)], what)
        if kind == Value.STRING:
            return self.string(what)
        if kind != Value.ARRAY or depth > MAX_NESTING:
            raise ModelError(f"{what} has the unknown value type {kind}: the header is damaged")
        kind, count = self.scalar("<I", what), self.scalar("<Q", what)
        if kind in SCALARS:
            dtype = np.dtype(SCALARS[Value(kind)])
            return np.frombuffer(self.take(count * dtype.itemsize, what), dtype)
        if kind == Value.STRING:
            return self.strings(count, what)
        self.need(12 * count, what)
        return [self.value(kind, what, depth + 1) for _ in range(count)]


def read_gguf(path: Path) -> ModelFile:
    """One file's metadata and tensors. No weight is read."""
    try:
        with path.open("rb") as stream:
            check_magic(stream.read(256))
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return parse(path, Cursor(data))
    except FileNotFoundError:
        raise NotFoundError(f"no such file: {path}") from None
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def check_magic(head: bytes) -> None:
    if head.startswith(b"GGUF"):
        return
    if not head:
        raise ModelError("the file is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise ModelError("this is an HTML page, not the model; download the file itself")
    raise ModelError(f"not a GGUF file: it starts with {head[:4]!r}")


def parse(path: Path, cursor: Cursor) -> ModelFile:
    cursor.take(4, "the magic number")
    version = cursor.scalar("<I", "the version")
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported, only little-endian versions 2 and 3")
    tensor_count, key_count = cursor.scalar("<Q", "the tensor count"), cursor.scalar("<Q", "the key count")
    cursor.need(
        24 * tensor_count + 13 * key_count, f"a header of {tensor_count} tensors and {key_count} keys"
    )

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string("a key")
        if key in metadata:
            raise ModelError(f"the key {key[:80]!r} appears twice: the header is damaged")
        metadata[key] = cursor.value(cursor.scalar("<I", "a key"), f"the key {key[:80]!r}")

    entries = [tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ModelError("general.alignment is not a positive integer")
    base = -(-cursor.at // alignment) * alignment
    tensors: dict[str, Tensor] = {}
    for name, kind, byte_shape, offset in entries:
        if name in tensors:
            raise ModelError(f"the tensor {name!r} appears twice")
        cursor.at, size = base + offset, math.prod(byte_shape)
        cursor.need(size, f"the tensor {name!r}")
        view = np.frombuffer(cursor.data, np.uint8, size, cursor.at).reshape(byte_shape)
        tensors[name] = Tensor(name, kind, view, cursor.data)
    return ModelFile((path,), metadata, tensors)


def tensor_entry(cursor: Cursor) -> tuple[str, Type, tuple[int, ...], int]:
    """Name, type, shape in bytes (rows first), and offset from the start of the data."""
    name = cursor.string("a tensor's name")
    what = f"the tensor {name[:80]!r}"
    rank = cursor.scalar("<I", what)
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise ModelError(f"{what} has {rank} dimensions")
    columns, *outer = (cursor.scalar("<Q", what) for _ in range(rank))
    code, offset = cursor.scalar("<I", what), cursor.scalar("<Q", what)
    if code not in gguf.GGML_QUANT_SIZES:
        raise ModelError(f"{what} has the unknown weight type {code}")
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type(code)]
    if 0 in (columns, *outer) or columns % block:
        raise ModelError(
            f"{what} has the shape {[*outer[::-1], columns]}, which {Type(code).name} cannot hold"
        )
    return name, Type(code), (*outer[::-1], columns // block * block_bytes), offset
