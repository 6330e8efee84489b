"""Reads a safetensors model's folder: its JSON files, and its tensors as views of the mapped shards."""

import json
import math
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import check_is_data, printable

DTYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16, "I64": Type.I64}  # I64 is for hash constants
ADAPTER = "adapter_model.safetensors"
VISION = ("model.visual.", "visual.")
PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")


@contextmanager
def reading(folder: Path | str) -> Iterator[None]:
    """Turns a failure to read the model into a `ModelError` that names its folder.

    Its JSON files have no schema, so a value of the wrong type surfaces as one of Python's own errors.
    """
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise ModelError(f"{folder}: the model's JSON files are malformed: {error!r:.200}") from error


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not path.exists():
        if required:
            raise ModelError(f"{path.name} is missing")
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path.name} does not hold a JSON object")
    return value


def shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    listed = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    paths = sorted(
        [folder / Path(name).name for name in listed] or {*folder.glob("*.safetensors")} - {folder / ADAPTER}
    )
    if not paths:
        raise ModelError("there is no .safetensors file")
    if missing := [path.name for path in paths if not path.exists()]:
        raise ModelError(f"the shard {printable(missing[0])} is missing")
    return paths


def read_tensors(folder: Path, vision: bool = False) -> dict[str, Tensor]:
    """Returns the text model's tensors, named like `layers.0.mlp.up_proj.weight`, or the vision encoder's."""
    tensors: dict[str, Tensor] = {}
    for path in shards(folder):
        for tensor in (each for each in read_shard(path) if each.name.startswith(VISION) == vision):
            if tensors.setdefault(short_name(tensor.name), tensor) is not tensor:
                raise ModelError(f"the tensor {printable(tensor.name)} appears twice")
    return tensors


def short_name(name: str) -> str:
    return next((name.removeprefix(each) for each in VISION + PREFIXES if name.startswith(each)), name)


def read_shard(path: Path) -> list[Tensor]:
    """Maps one file's tensors. The safetensors library only checks it, as it has no BF16 for NumPy."""
    with path.open("rb") as stream:
        try:
            check_is_data(stream.read(256))
            safe_open(path, "numpy")  # type: ignore[no-untyped-call, unused-ignore]
        except (SafetensorError, ModelError) as error:
            raise ModelError(f"{path.name} is cut short or damaged: {error}") from None
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    base, tensors = 8 + int.from_bytes(data[:8], "little"), []
    for name, entry in json.loads(data[8:base]).items():
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):
            continue
        if entry["dtype"] not in DTYPES or not math.prod(entry["shape"]):
            raise ModelError(
                f"the tensor {printable(name)} is {entry['dtype']} {entry['shape']}; "
                "only F32, F16 and BF16 weights can be converted"
            )
        start, stop = entry["data_offsets"]
        view = np.frombuffer(data, np.uint8, stop - start, base + start).reshape(*entry["shape"][:-1], -1)
        tensors.append(Tensor(name, DTYPES[entry["dtype"]], view, data))
    return tensors
