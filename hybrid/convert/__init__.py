"""Converts a safetensors model to a GGUF file that llama.cpp can load too, a few rows at a time.

A folder with a LoRA adapter is merged into `base`, or without that into the model in the same folder.
"""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from hybrid.convert import adapter, metadata
from hybrid.convert.mix import TYPES, Plan, choose_types, own_type
from hybrid.convert.mmproj import vision_keys, vision_plan
from hybrid.convert.output import write_weights, write_zeros, writing
from hybrid.convert.source import read_json, read_tensors, reading
from hybrid.convert.tensors import recipes, whole
from hybrid.convert.vocabulary import tokenizer_keys
from hybrid.errors import ModelError, UsageError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import ModelFile, read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.weights import gather

log = logging.getLogger(__name__)


def convert(
    folder: Path, out: Path, kind: str | None = None, name: str | None = None, base: Path | None = None
) -> None:
    """Writes the model in `folder` to `out`, which appears whole or not at all.

    `kind` is one of `TYPES`. Without it, every matrix that no adapter changes stays bit-identical.
    """
    if kind is not None and kind not in TYPES:
        raise UsageError(f"the type {kind!r} is not one of {', '.join(TYPES)}")
    with writing(folder, out) as partial, reading_model(folder, base):
        plan = write_header(folder, base, partial, TYPES.get(kind or ""), name)
        write_weights(plan, partial, out.name)
    narrow = [each for each, (recipe, stored) in plan.items() if stored == Type.F16 and recipe.shape[-1] % 32]
    if narrow and kind and TYPES[kind].block > 1:
        log.warning("%d tensors, such as %s, stay F16: rows must be a multiple of 32", len(narrow), narrow[0])


def convert_mmproj(
    folder: Path,
    out: Path,
    kind: str | None = None,
    name: str | None = None,
    base: Path | None = None,
    weights: bool = True,
) -> bool:
    """Writes the model's vision encoder as an mmproj, if it has one, and returns whether it did.

    Without `weights`, they are zeros. A faulty encoder is left out with a warning, as text does without it.
    """
    main = TYPES.get(kind or "")
    try:
        with reading_model(folder, base):
            if not (tensors := merged_tensors(folder, base, vision=True)):
                return False
            if main is not None and main.block > 1:
                main = Type.Q8_0
            elif main is None and adapter.is_adapter(folder):
                main = Type.F32 if any(each.type == Type.F32 for each in tensors.values()) else Type.F16
            with writing(folder, out) as partial:
                keys = vision_keys(base or folder)
                plan = vision_plan(tensors, keys["clip.vision.embedding_length"], main)
                keys |= general_keys(name, folder, plan["mm.0"][1] if "mm.0" in plan else Type.F16)
                read_mmproj(write_zeros(partial, "clip", keys, plan))
                if weights:
                    write_weights(plan, partial, out.name)
        return True
    except ModelError as error:
        log.warning("the model's vision encoder is left out: %s", error)
        return False


def preview(folder: Path, scratch: Path, name: str | None = None, base: Path | None = None) -> ModelFile:
    """Returns the file that `convert` would write, with zeros for its weights."""
    with reading_model(folder, base):
        write_header(folder, base, scratch, None, name)
    return read_gguf(scratch)


def preview_vision(folder: Path, scratch: Path, name: str | None = None, base: Path | None = None) -> None:
    convert_mmproj(folder, scratch, None, name, base, weights=False)


def check_config(folder: Path, label: str) -> None:
    """Refuses what config.json alone shows that we cannot convert."""
    with reading(label):
        metadata.read_options(read_json(folder / "config.json", required=True))


def reading_model(folder: Path, base: Path | None) -> AbstractContextManager[None]:
    """Checks that the folders make one model, and returns a context that names them in its errors."""
    if base and not adapter.is_adapter(folder):
        raise UsageError(f"--base is for a LoRA adapter, and {folder} has no {adapter.CONFIG}")
    if base and adapter.is_adapter(base) and not base.samefile(folder):
        raise UsageError(f"the base model {base} has an adapter of its own; only one can be merged")
    if not base and (needed := adapter.base_name(folder)):
        raise UsageError(f"{folder} is a LoRA adapter, which needs its base model, {needed}")
    return reading(f"{folder}, with the base model {base}" if base else folder)


def merged_tensors(folder: Path, base: Path | None, vision: bool = False) -> dict[str, Tensor]:
    tensors = read_tensors(base or folder, vision)
    return adapter.merge(tensors, folder, vision) if adapter.is_adapter(folder) else tensors


def write_header(folder: Path, base: Path | None, path: Path, main: Type | None, name: str | None) -> Plan:
    """Writes the header, checks it as loading will, and leaves the file at full size with zero weights."""
    base = base or folder
    config = read_json(base / "config.json", required=True)
    options = metadata.read_options(
        config | metadata.pooling_options(base) | metadata.pooling_options(folder)
    )
    tensors = merged_tensors(folder, base)
    generation = read_json(folder / "generation_config.json") or read_json(base / "generation_config.json")
    plan = make_plan({key: t for key, t in tensors.items() if not key.startswith("mtp.")}, options, main)
    embeddings = plan["token_embd"][0]
    common = {
        **general_keys(name, folder, own_type(embeddings) if main is None else main),
        **metadata.sampling_keys(generation),
        **tokenizer_keys([folder, base], embeddings.shape[0], [generation, options.values]),
    }

    def lay_out(plan: Plan, mtp_layers: int) -> bool:
        """Writes and checks one version of the header. Returns whether it loads with a draft head."""
        keys = metadata.model_keys(options, mtp_layers, tensors) | common
        return gather(write_zeros(path, options.architecture, keys, plan)).config.mtp

    lay_out(plan, 0)
    if any(key.startswith("mtp.") for key in tensors):
        try:
            layers = len({key.split(".")[2] for key in tensors if key.startswith("mtp.layers.")})
            if lay_out(whole_plan := make_plan(tensors, options, main), layers):
                return whole_plan
        except ModelError as error:  # a draft head changes no output, so a faulty one is only left out
            log.warning("the model's MTP draft head is left out: %s", error)
        lay_out(plan, 0)
    return plan


def general_keys(name: str | None, folder: Path, main: Type) -> dict[str, Any]:
    kind = next((kind.upper() for kind, each in TYPES.items() if each == main), "F16")
    return {
        "general.name": name or folder.resolve().name,
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def make_plan(tensors: dict[str, Tensor], options: metadata.Options, main: Type | None) -> Plan:
    made = recipes(tensors, options)
    if options.values["rope_type"] == "llama3":
        divisors = metadata.rope_divisors(options).view(np.uint8)
        made["rope_freqs"] = whole(Tensor("rope_freqs", Type.F32, divisors))
    return choose_types(made, main)
