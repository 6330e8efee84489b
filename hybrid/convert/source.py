"""Reads a safetensors model's folder: its JSON files, and its tensors as views of the mapped shards."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import check_is_data, printable

FLOATS = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}
VISION = ("model.visual.", "visual.")
PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")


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
    paths = sorted([folder / Path(name).name for name in listed] or folder.glob("*.safetensors"))
    if not paths:
        raise ModelError("there is no .safetensors file")
    if missing := [path.name for path in paths if not path.exists()]:
        raise ModelError(f"the shard {printable(missing[0])} is missing")
    return paths


def read_tensors(folder: Path, vision: bool = False) -> dict[str, Tensor]:
    """Returns the text model's tensors, named like `layers.0.mlp.up_proj.weight`, or the vision encoder's."""
    tensors: dict[str, Tensor] = {}
    prefixes = VISION if vision else PREFIXES
    for path in shards(folder):
        for tensor in read_shard(path, vision):
            name = next((tensor.name[len(p) :] for p in prefixes if tensor.name.startswith(p)), tensor.name)
            if tensors.setdefault(name, tensor) is not tensor:
                raise ModelError(f"the tensor {printable(tensor.name)} appears twice")
    return tensors


def read_shard(path: Path, vision: bool) -> list[Tensor]:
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
        if (
            name == "__metadata__"
            or name.startswith(VISION) != vision
            or name.endswith("rotary_emb.inv_freq")
        ):
            continue
        if entry["dtype"] not in FLOATS or not math.prod(entry["shape"]):
            raise ModelError(
                f"the tensor {printable(name)} is {entry['dtype']} {entry['shape']}; "
                f"only {', '.join(FLOATS)} weights can be converted"
            )
        start, stop = entry["data_offsets"]
        view = np.frombuffer(data, np.uint8, stop - start, base + start).reshape(*entry["shape"][:-1], -1)
        tensors.append(Tensor(name, FLOATS[entry["dtype"]], view, data))
    return tensors
