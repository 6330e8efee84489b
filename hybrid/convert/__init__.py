"""Converts a safetensors checkpoint to a GGUF file that llama.cpp can load too, a slab at a time."""

import logging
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

from hybrid.config import read_config
from hybrid.convert.checkpoint import read_json, read_tensors
from hybrid.convert.metadata import model_keys, read_options, rope_divisors, sampling_keys
from hybrid.convert.tensors import KEPT_IN_F32, Recipe, recipes, whole
from hybrid.convert.vocabulary import tokenizer_keys
from hybrid.errors import HybridError, ModelError, NotFoundError, UsageError
from hybrid.header import ModelFile, read_gguf
from hybrid.kernels.tensor import Tensor, Type
from hybrid.memory import show
from hybrid.progress import progress
from hybrid.weights import file_name, gather

log = logging.getLogger(__name__)

TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}

Plan = dict[str, tuple[Recipe, Type]]


def convert(folder: Path, out: Path, kind: str | None = None, name: str | None = None) -> None:
    """`kind` is one of `TYPES`; without it every weight keeps its bits. `out` appears whole or not at all."""
    if kind is not None and kind.lower() not in TYPES:
        raise UsageError(f"the type {kind!r} is not one of {', '.join(TYPES)}")
    if out.is_dir():
        raise UsageError(f"{out} is a folder; name the file to write")
    if out.is_file() and out.stat().st_size and not is_gguf(out):
        raise UsageError(f"{out} exists and is not a GGUF file; it is left as it is")
    partial = out.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with reading(folder):
            plan = write_header(folder, partial, TYPES[kind.lower()] if kind else None, name)
            gather(file := read_gguf(partial), read_config(file))  # before the long part
            write_weights(plan, partial, out.name)
        partial.replace(out)
    except OSError as error:
        failure = NotFoundError if isinstance(error, FileNotFoundError) else HybridError
        raise failure(f"cannot convert {folder} to {out}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def preview(folder: Path, scratch: Path, name: str | None = None) -> ModelFile:
    """What `convert` would write, with holes for weights."""
    with reading(folder):
        write_header(folder, scratch, None, name)
    return read_gguf(scratch)


def check_config(folder: Path, label: str) -> None:
    """Refuses what config.json alone shows that we cannot convert."""
    with reading(label):
        read_options(read_json(folder / "config.json", required=True))


def is_gguf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"GGUF"


@contextmanager
def reading(folder: Path | str) -> Iterator[None]:
    """The checkpoint's JSON files have no schema, so a value of the wrong kind shows as one of these."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{folder}: the checkpoint's JSON files are malformed: {error!r:.200}") from error


def write_header(folder: Path, path: Path, kind: Type | None, name: str | None) -> Plan:
    """Leaves the file at its full size, with holes where the weights go."""
    options = read_options(read_json(folder / "config.json", required=True))
    tensors, generation = read_tensors(folder), read_json(folder / "generation_config.json")
    mtp_layers = len({name.split(".")[2] for name in tensors if name.startswith("mtp.layers.")})
    keys = model_keys(options, mtp_layers)
    if options.hybrid and keys[f"{options.architecture}.ssm.time_step_rank"] % options.size(
        "linear_num_key_heads"
    ):
        raise ModelError("linear_num_value_heads in config.json is no multiple of linear_num_key_heads")
    made = recipes(tensors, options)
    if options.values["rope_type"] == "llama3":
        made["rope_freqs"] = whole(Tensor("rope_freqs", Type.F32, rope_divisors(options).view(np.uint8)))
    plan = {name: (recipe, weight_type(name, recipe, kind)) for name, recipe in made.items()}
    kind = kind or made["token_embd"].parts[0].type
    if narrow := [name for name, (_, each) in plan.items() if each == Type.F16 and kind.name.startswith("Q")]:
        log.warning(
            "%d tensors, such as %s, stay F16: %s needs rows of a multiple of 32",
            len(narrow),
            narrow[0],
            kind.name,
        )

    keys |= {
        "general.name": name or folder.resolve().name,
        "general.file_type": int(
            gguf.LlamaFileType[f"{'ALL' if kind == Type.F32 else 'MOSTLY'}_{kind.name}"]
        ),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    keys |= sampling_keys(generation)
    keys |= tokenizer_keys(folder, made["token_embd"].shape[0], [generation, options.values])
    with closing(gguf.GGUFWriter(path, options.architecture)) as writer:
        for key, value in keys.items():
            add_key(writer, key, value)
        for each, (recipe, stored) in plan.items():
            size = size_of(recipe, stored)
            writer.add_tensor_info(file_name(each), recipe.shape, np.dtype(np.float32), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    os.truncate(path, padded(path.stat().st_size) + data_size(plan))
    return plan


def add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Sizes and ids are unsigned, as llama.cpp insists."""
    if value is None or value == []:
        return
    unsigned = type(value) is int and not key.startswith("general.sampling.")
    writer.add_key_value(
        key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
    )


def weight_type(name: str, recipe: Recipe, kind: Type | None) -> Type:
    if name.endswith(KEPT_IN_F32):
        return Type.F32
    if kind is None:
        return recipe.parts[0].type
    if kind == Type.Q4_0 and name.endswith(("ssm_alpha", "ssm_beta", "ssm_ba")):
        kind = Type.Q8_0  # a few rows, whose error the recurrence compounds
    return Type.F16 if recipe.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def size_of(recipe: Recipe, kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(recipe.shape, kind))


def padded(size: int) -> int:
    return size + -size % int(gguf.GGUF_DEFAULT_ALIGNMENT)


def data_size(plan: Plan) -> int:
    return sum(padded(size_of(*entry)) for entry in plan.values())


def write_weights(plan: Plan, path: Path, label: str) -> None:
    total, free = data_size(plan), shutil.disk_usage(path).free
    if total > free:
        raise HybridError(f"{label} needs {show(total)}, but {path.parent} has {show(free)} free")
    with path.open("r+b") as stream, progress(f"converting {label}", total) as advance:
        stream.seek(-total, os.SEEK_END)
        for recipe, kind in plan.values():
            for slab in recipe.slabs(kind):
                advance(stream.write(slab.tobytes()))
            advance(stream.write(bytes(padded(stream.tell()) - stream.tell())))
        stream.flush()
        os.fsync(stream.fileno())
