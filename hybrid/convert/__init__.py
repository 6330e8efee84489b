"""Converts a safetensors model to a GGUF file that llama.cpp can load too, a few rows at a time."""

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

from hybrid import host
from hybrid.convert import metadata
from hybrid.convert.mmproj import vision_keys, vision_plan
from hybrid.convert.source import read_json, read_tensors
from hybrid.convert.tensors import KEPT_IN_F32, Recipe, recipes, storable, whole
from hybrid.convert.vocabulary import tokenizer_keys
from hybrid.display import format_bytes, progress
from hybrid.errors import HybridError, ModelError, NotFoundError, UsageError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import ModelFile, read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.modelfile.tensors import file_name
from hybrid.models.weights import gather

log = logging.getLogger(__name__)

TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}

Plan = dict[str, tuple[Recipe, Type]]


def convert(folder: Path, out: Path, kind: str | None = None, name: str | None = None) -> None:
    """Writes the safetensors model in `folder` to `out`, which appears whole or not at all.

    `kind` is one of `TYPES`. Without it, every matrix stays bit-identical.
    """
    if kind is not None and kind not in TYPES:
        raise UsageError(f"the type {kind!r} is not one of {', '.join(TYPES)}")
    with writing(folder, out) as partial:
        plan = write_header(folder, partial, TYPES[kind] if kind else None, name)
        write_weights(plan, partial, out.name)
    narrow = [each for each, (_, stored) in plan.items() if stored == Type.F16]
    if narrow and kind in ("q8_0", "q4_0"):
        log.warning("%d tensors, such as %s, stay F16: rows must be a multiple of 32", len(narrow), narrow[0])


def convert_mmproj(
    folder: Path, out: Path, kind: str | None = None, name: str | None = None, weights: bool = True
) -> bool:
    """Writes the model's vision encoder as an mmproj, if it has one, and returns whether it did.

    Without `weights`, they are zeros. A faulty encoder is left out with a warning, as text does without it.
    """
    try:
        with reading(folder):
            tensors = read_tensors(folder, vision=True)
        if tensors:
            with writing(folder, out) as partial:
                keys = vision_keys(folder)
                plan = vision_plan(tensors, keys["clip.vision.embedding_length"], TYPES.get(kind or ""))
                keys |= general_keys(name, folder, plan["mm.0"][1] if "mm.0" in plan else Type.F16)
                read_mmproj(write_zeros(partial, "clip", keys, plan))
                if weights:
                    write_weights(plan, partial, out.name)
        return bool(tensors)
    except ModelError as error:
        log.warning("the model's vision encoder is left out: %s", error)
        return False


def preview_vision(folder: Path, scratch: Path, name: str | None = None) -> None:
    convert_mmproj(folder, scratch, name=name, weights=False)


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
        with reading(folder):
            yield partial
        partial.replace(target)
    except OSError as error:
        failure = NotFoundError if isinstance(error, FileNotFoundError) else HybridError
        raise failure(f"cannot convert {folder} to {out}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def preview(folder: Path, scratch: Path, name: str | None = None) -> ModelFile:
    """Returns the file that `convert` would write, with zeros for its weights."""
    with reading(folder):
        write_header(folder, scratch, None, name)
    return read_gguf(scratch)


def check_config(folder: Path, label: str) -> None:
    """Refuses what config.json alone shows that we cannot convert."""
    with reading(label):
        metadata.read_options(read_json(folder / "config.json", required=True))


def replaceable(path: Path) -> bool:
    """Says whether the path is an empty file or a GGUF file. Renaming over anything else would lose it."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) in (b"", b"GGUF")


@contextmanager
def reading(folder: Path | str) -> Iterator[None]:
    """Turns a failure to read the model into a `ModelError` that names its folder.

    Its JSON files have no schema, so a value of the wrong type surfaces as one of Python's own errors.
    """
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{folder}: the model's JSON files are malformed: {error!r:.200}") from error


def write_header(folder: Path, path: Path, kind: Type | None, name: str | None) -> Plan:
    """Writes the header, checks it as loading will, and leaves the file at full size with zero weights."""
    options = metadata.read_options(
        read_json(folder / "config.json", required=True) | metadata.pooling_options(folder)
    )
    tensors, generation = read_tensors(folder), read_json(folder / "generation_config.json")
    trunk = {each: tensor for each, tensor in tensors.items() if not each.startswith("mtp.")}
    keys, plan = metadata.model_keys(options, 0), make_plan(trunk, options, kind)
    embeddings = plan["token_embd"][0]
    main = embeddings.parts[0].type if kind is None else kind
    common = {
        **general_keys(name, folder, main),
        **metadata.sampling_keys(generation),
        **tokenizer_keys(folder, embeddings.shape[0], [generation, options.values]),
    }
    if len(trunk) < len(tensors):  # a draft head changes no output, so a faulty one is only left out
        gather(write_zeros(path, options.architecture, keys | common, plan))  # the trunk's faults come first
        try:
            layers = len({each.split(".")[2] for each in tensors if each.startswith("mtp.layers.")})
            whole_keys, whole_plan = (
                metadata.model_keys(options, layers) | common,
                make_plan(tensors, options, kind),
            )
            if gather(write_zeros(path, options.architecture, whole_keys, whole_plan)).config.mtp:
                return whole_plan
        except ModelError as error:
            log.warning("the model's MTP draft head is left out: %s", error)
    gather(write_zeros(path, options.architecture, keys | common, plan))
    return plan


def general_keys(name: str | None, folder: Path, main: Type) -> dict[str, Any]:
    return {
        "general.name": name or folder.resolve().name,
        "general.file_type": int(
            gguf.LlamaFileType[f"{'ALL' if main == Type.F32 else 'MOSTLY'}_{main.name}"]
        ),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def make_plan(tensors: dict[str, Tensor], options: metadata.Options, kind: Type | None) -> Plan:
    """Chooses the recipe and the stored type of each tensor."""
    made = recipes(tensors, options)
    if options.values["rope_type"] == "llama3":
        made["rope_freqs"] = whole(
            Tensor("rope_freqs", Type.F32, metadata.rope_divisors(options).view(np.uint8))
        )
    # Four bits are too few for the head, and for the few rows whose error the recurrence compounds.
    delicate = ("output" if "output" in made else "token_embd", "ssm_alpha", "ssm_beta", "ssm_ba")
    plan = {}
    for name, recipe in made.items():
        stored = recipe.parts[0].type if kind is None else kind
        if name.endswith(KEPT_IN_F32):
            stored = Type.F32
        elif stored == Type.Q4_0 and name.rpartition(".")[2] in delicate:
            stored = Type.Q8_0
        plan[name] = recipe, storable(stored, recipe.shape[-1])
    return plan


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
    if value is None or value == []:
        return
    unsigned = type(value) is int and not key.startswith("general.sampling.")
    writer.add_key_value(
        key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
    )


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
