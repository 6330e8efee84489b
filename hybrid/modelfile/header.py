"""Reads a GGUF file's header with every count and offset checked, and maps its tensors."""

import errno
import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from hybrid.errors import BackendError, ModelError, NotFoundError
from hybrid.kernels.tensor import MappedFile, Tensor, Type
from hybrid.kernels.weight_types import SIZES
from hybrid.modelfile.strings import Strings, find_strings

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
MAX_DIMENSIONS = 4
MAX_NESTING = 4
MAX_ENTRIES = 1 << 20  # keys, tensors, or arrays in an array
MAX_STRINGS = 1 << 24
SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class UnknownFormatError(ModelError):
    """A file is of a kind, version or weight type that is not read here, whatever the rest of it holds."""


@dataclass(frozen=True)
class ModelFile:
    """Holds a model's metadata and mapped tensors.

    Values are Python scalars, `str`, `Strings`, NumPy arrays, or lists of arrays.
    """

    paths: tuple[Path, ...]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def token_id(file: ModelFile, text: str) -> int | None:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    return (
        next((i for i, own in enumerate(tokens) if own == text), None)
        if isinstance(tokens, Strings)
        else None
    )


class Entry(NamedTuple):
    """A tensor, as the header lists it."""

    name: str
    type: Type
    shape: tuple[int, ...]  # rows first
    offset: int  # from the start of the data

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] // self.type.block * self.type.block_bytes)


def printable(text: str) -> str:
    """Makes a name from a file fit for one line of a terminal."""
    return text if text.isprintable() and len(text) <= 120 else repr(text[:120])


class Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def need(self, size: int, what: str) -> None:
        if size > len(self.data) - self.at:
            raise self.shortage(size, what)

    def shortage(self, size: int, what: str) -> ModelError:
        return ModelError(
            f"{what} needs {size} bytes at offset {self.at}, but the file has {len(self.data)}: "
            "it is cut short or damaged"
        )

    def count(self, count: int, limit: int, size: int, what: str) -> None:
        """Checks that `count` things of at least `size` bytes can follow."""
        if count > limit:
            raise ModelError(f"{what} is the absurd count {count}: the header is damaged")
        self.need(count * size, f"{what}, {count},")

    def take(self, size: int, what: str) -> bytes:
        self.need(size, what)
        self.at += size
        return self.data[self.at - size : self.at]

    def scalar(self, code: str, what: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code), what))[0]

    def string(self, what: str) -> str:
        return self.take(self.scalar("<Q", what), what).decode(errors="replace")

    def strings(self, count: int, what: str) -> Strings:
        self.count(count, MAX_STRINGS, 8, f"the length of {what}")
        strings = find_strings(self.data, self.at, count)
        if isinstance(strings, int):
            raise self.shortage(strings, what)
        self.at = int(strings.offsets[-1])
        return strings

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
        self.count(count, MAX_ENTRIES, 12, f"the length of {what}")
        return [self.value(kind, what, depth + 1) for _ in range(count)]


def split_names(name: str) -> list[str]:
    """Lists all the files of a split model, given any one of them. Any other name stands alone."""
    match = SPLIT_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


def read_model(path: Path) -> ModelFile:
    """Reads a model's metadata and tensors, from its one file or from any of its split files."""
    given = read_gguf(path)
    count = integer(given, "split.count", 1)
    if count <= 1:
        return given
    if len(split_names(path.name)) != count:
        path = path.resolve()  # a link may have another name
    paths = tuple(path.with_name(name) for name in split_names(path.name))
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} split files; their names must end as in -00001-of-{count:05}.gguf"
        )
    if missing := [each for each in paths if not each.exists()]:
        raise NotFoundError(f"{missing[0]} is missing: it is one of the model's {count} split files")
    files = [given if each == path else read_gguf(each) for each in paths]
    tensors: dict[str, Tensor] = {}
    for number, file in enumerate(files):
        if (integer(file, "split.no", -1), integer(file, "split.count", -1)) != (number, count):
            raise ModelError(
                f"{file.paths[0]}: split.no and split.count do not make it file {number + 1} of {count}"
            )
        if twice := tensors.keys() & file.tensors.keys():
            raise ModelError(f"{file.paths[0]}: the tensor {printable(min(twice))} is in an earlier file too")
        tensors |= file.tensors
    if (promised := integer(files[0], "split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"{paths[0]}: split.tensors.count is {promised}, but the files hold {len(tensors)}")
    return ModelFile(paths, files[0].metadata, tensors)


def integer(file: ModelFile, key: str, default: int) -> int:
    value = file.metadata.get(key, default)
    if not isinstance(value, int):
        raise ModelError(f"{file.paths[0]}: {key} is not an integer")
    return value


def read_gguf(path: Path) -> ModelFile:
    """Reads one file's metadata, and maps its tensors without reading them."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise ModelError("not a regular file")
        with path.open("rb") as stream:
            check_magic(stream.read(256))
            data = MappedFile.open(path, stream.fileno())
        return parse(path, Cursor(data))
    except FileNotFoundError:
        raise NotFoundError(f"no such file: {path}") from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            size, limit = path.stat().st_size >> 20, "the memory that this process may address (`ulimit -v`)"
            raise BackendError(f"{path} does not fit: its {size} MiB exceed {limit}") from None
        raise ModelError(f"{path}: {error.strerror}") from None
    except ModelError as error:
        raise type(error)(f"{path}: {error}") from None


def check_magic(head: bytes) -> None:
    if not head.startswith(b"GGUF"):
        check_is_data(head)
        if head[8:10] == b'{"':
            raise ModelError("this is one file of a safetensors model; give its folder")
        raise UnknownFormatError(f"not a GGUF file: it starts with {head[:4]!r}")


def check_is_data(head: bytes) -> None:
    """Refuses, by name, what failed downloads leave in a model's place, such as an HTML page."""
    if not head:
        raise ModelError("the file is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<") and b"\0" not in head:
        raise UnknownFormatError("this is an HTML page, not the model; download the file itself")


def parse(path: Path, cursor: Cursor) -> ModelFile:
    cursor.take(4, "the magic number")
    version = cursor.scalar("<I", "the version")
    if version not in (2, 3):
        raise UnknownFormatError(
            f"GGUF version {version} is not supported, only little-endian versions 2 and 3"
        )
    tensor_count, key_count = cursor.scalar("<Q", "the tensor count"), cursor.scalar("<Q", "the key count")
    cursor.count(tensor_count, MAX_ENTRIES, 24, "the number of tensors")
    cursor.count(key_count, MAX_ENTRIES, 13, "the number of keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string("a key")
        if key in metadata:
            raise ModelError(f"the key {key[:80]!r} appears twice: the header is damaged")
        metadata[key] = cursor.value(cursor.scalar("<I", "a key"), f"the key {key[:80]!r}")

    entries = [tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 4 or alignment.bit_count() != 1:
        raise ModelError("general.alignment is not a power of two, 4 or more")
    base = -(-cursor.at // alignment) * alignment
    tensors: dict[str, Tensor] = {}
    end = 0
    entries.sort(key=lambda entry: entry.offset)
    for entry in as_stored(entries, len(cursor.data) - base, alignment):
        name, kind, _, offset = entry
        byte_shape = entry.byte_shape
        what, size = f"the tensor {name[:80]!r}", math.prod(byte_shape)
        if name in tensors:
            raise ModelError(f"{what} appears twice")
        cursor.at = base + offset
        cursor.need(size, what)
        if offset % alignment or offset < end:
            fault = "overlaps the one before" if offset < end else f"is not aligned to {alignment} bytes"
            raise ModelError(f"{what} at offset {offset} {fault}: the header is damaged")
        view = np.frombuffer(cursor.data, np.uint8, size, cursor.at).reshape(byte_shape)
        tensors[name], end = Tensor(name, kind, view, cursor.data), offset + size
    return ModelFile((path,), metadata, tensors)


def as_stored(entries: list[Entry], size: int, alignment: int) -> list[Entry]:
    """Corrects the type in Prism's first files, which store PQ2_0 under Q2_0's number.

    Only the offsets tell: each such tensor then ends just where the next begins, and Q2_0 would not fit.
    """
    corrected = [e._replace(type=Type.PQ2_0) if e.type == Type.Q2_0 else e for e in entries]
    ends, overlaps = [*(entry.offset for entry in entries[1:]), size], False
    for given, other, end in zip(entries, corrected, ends, strict=False):
        if given.type == Type.Q2_0:
            spare = end - other.offset - math.prod(other.byte_shape)
            if other.shape[-1] % other.type.block or not 0 <= spare < alignment:
                return entries
            overlaps |= given.offset + math.prod(given.byte_shape) > end
    return corrected if overlaps else entries


def tensor_entry(cursor: Cursor) -> Entry:
    name = cursor.string("a tensor's name")
    what = f"the tensor {name[:80]!r}"
    rank = cursor.scalar("<I", what)
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise ModelError(f"{what} has {rank} dimensions")
    columns, *outer = (cursor.scalar("<Q", what) for _ in range(rank))
    code, offset = cursor.scalar("<I", what), cursor.scalar("<Q", what)
    if code not in SIZES:
        raise UnknownFormatError(f"{what} has the unknown weight type {code}")
    if 0 in (columns, *outer) or columns % Type(code).block:
        raise ModelError(
            f"{what} has the shape {[*outer[::-1], columns]}, which {Type(code).name} cannot hold"
        )
    return Entry(name, Type(code), (*outer[::-1], columns), offset)
