"""Writes a GGUF file: first its header, which can then be checked, and then its weights."""

import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from hybrid import host
from hybrid.convert.mix import Plan
from hybrid.convert.tensors import Recipe
from hybrid.display import format_bytes, progress
from hybrid.errors import HybridError, NotFoundError, UsageError
from hybrid.kernels.tensor import Type
from hybrid.modelfile.header import ModelFile, read_gguf
from hybrid.modelfile.tensors import file_name


@contextmanager
def writing(folder: Path, out: Path) -> Iterator[Path]:
    """Yields a temporary file, which replaces `out` if the block succeeds."""
    if out.is_dir():
        raise UsageError(f"{out} is a folder; name the file to write")
    if out.exists() and not replaceable(out):
        raise UsageError(f"{out} exists and is not a GGUF file; it is left as it is")
    target = Path(os.path.realpath(out))  # a link stays a link
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(target)
    except OSError as error:
        failure = NotFoundError if isinstance(error, FileNotFoundError) else HybridError
        raise failure(f"cannot convert {folder} to {out}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def replaceable(path: Path) -> bool:
    """Says whether the path is an empty file or a GGUF file. Renaming over anything else would lose it."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) in (b"", b"GGUF")


def write_zeros(path: Path, architecture: str, keys: dict[str, Any], plan: Plan) -> ModelFile:
    """Writes the file with zero weights, and returns a scratch copy to check.

    Reading a file maps it, and Windows could then neither rewrite nor remove it.
    """
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in keys.items():
            add_key(writer, key, value)
        for name, (recipe, kind) in plan.items():
            size, stored = size_of(recipe, kind), gguf.GGMLQuantizationType(kind)
            writer.add_tensor_info(file_name(name), recipe.shape, np.dtype("f4"), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    size = padded(path.stat().st_size) + data_size(plan)
    with host.scratch_folder() as scratch:
        copy = shutil.copyfile(path, Path(scratch, path.name))
        for each in (path, copy):
            with each.open("r+b") as stream:
                host.extend_with_zeros(stream.fileno(), size)
        return read_gguf(copy)


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Adds one metadata key. Sizes and ids are written unsigned, as llama.cpp insists."""
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray):  # of uint64
        writer.add_key_value(key, value.tolist(), kinds.ARRAY, sub_type=kinds.UINT64)
    elif value is not None and value != []:
        unsigned = type(value) is int and not key.startswith("general.sampling.")
        writer.add_key_value(key, value, kinds.UINT32 if unsigned else kinds.get_type(value))


def size_of(recipe: Recipe, kind: Type) -> int:
    return math.prod(recipe.shape) // kind.block * kind.block_bytes


def padded(size: int) -> int:
    return size + -size % int(gguf.GGUF_DEFAULT_ALIGNMENT)


def data_size(plan: Plan) -> int:
    return sum(padded(size_of(*entry)) for entry in plan.values())


def write_weights(plan: Plan, path: Path, label: str) -> None:
    total, free = data_size(plan), shutil.disk_usage(path).free
    if total > free:
        raise HybridError(
            f"{label} needs {format_bytes(total)}, but {path.parent} has {format_bytes(free)} free"
        )
    with path.open("r+b") as stream, progress(f"converting {label}", total) as advance:
        stream.seek(-total, os.SEEK_END)
        for recipe, kind in plan.values():
            for chunk in recipe.chunks(kind):
                advance(stream.write(chunk.tobytes()))
            advance(stream.write(bytes(padded(stream.tell()) - stream.tell())))
        stream.flush()
        os.fsync(stream.fileno())
