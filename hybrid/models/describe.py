"""Describes a model from its header alone."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from hybrid.display import format_bytes
from hybrid.errors import ModelError
from hybrid.modelfile.header import ModelFile, printable
from hybrid.modelfile.mmproj import VisionWeights, has_vision, read_mmproj
from hybrid.modelfile.strings import Strings
from hybrid.models.weights import read_weights

MAX_LISTED = 128


def plain(value: Any) -> Any:
    """Converts a metadata value to one that JSON can hold. A long array becomes its length."""
    if isinstance(value, Strings | np.ndarray | list):
        if len(value) > MAX_LISTED:
            return {"length": len(value)}
        return [plain(each) for each in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def describe(file: ModelFile, vision: VisionWeights | None = None) -> dict[str, Any]:
    """Collects a model's facts. If it cannot be run, `config` is None and `problem` says why."""
    try:
        config = read_weights(file).config
        facts, problem = asdict(config) | {"layers": config.layers, "summary": config.summary()}, None
    except ModelError as error:
        facts, problem = None, str(error).removeprefix(f"{file.paths[0]}: ")
    if not vision and has_vision(file):  # an mmproj, given by itself
        with suppress(ModelError):
            vision = read_mmproj(file)
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.data.nbytes
    counts = Counter(tensor.type.name for tensor in file.tensors.values())
    return {
        "path": str(file.paths[0]),
        "files": len(file.paths),
        "name": plain(file.metadata.get("general.name")),
        "architecture": plain(file.metadata.get("general.architecture")),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "size_bytes": sizes.total(),
        "tensor_count": len(file.tensors),
        "types": {kind: {"tensors": counts[kind], "bytes": size} for kind, size in sizes.most_common()},
        "supported": problem is None,
        "problem": problem,
        "config": facts,
        "vision": vision_facts(vision) if vision else None,
        "metadata": {key: plain(value) for key, value in file.metadata.items()},
        "tensors": [{"name": t.name, "type": t.type.name, "shape": t.shape} for t in file.tensors.values()],
    }


def vision_facts(vision: VisionWeights) -> dict[str, Any]:
    facts = {"path": str(vision.file.paths[0]), "type": vision.tensors["mm.0"].type.name}
    return facts | {"parameters": vision.parameters, "size_bytes": vision.size, **asdict(vision.config)}


def vision_row(v: dict[str, Any]) -> str:
    return (
        f"{v['blocks']} blocks of {v['width']}, {v['parameters'] / 1e6:.1f} M parameters, "
        f"{v['type']} {format_bytes(v['size_bytes'])}, from {v['path']}"
    )


def report(found: dict[str, Any], tensors: bool = False) -> str:
    count, types = found["parameters"], found["types"].items()
    rows = {
        "path": found["path"] + (f" (split in {found['files']})" if found["files"] > 1 else ""),
        "name": printable(str(found["name"] or "none")),
        "architecture": printable(str(found["architecture"])),
        "parameters": f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.1f} M",
        "weights": f"{format_bytes(found['size_bytes'])} in {found['tensor_count']} tensors",
        "types": ", ".join(f"{kind} {format_bytes(each['bytes'])}" for kind, each in types) or "none",
        **(found["config"]["summary"] if found["config"] else {"cannot run": found["problem"]}),
        "vision": vision_row(found["vision"]) if found["vision"] else "none",
        "template": "in the file" if "tokenizer.chat_template" in found["metadata"] else "none",
    }
    lines = [f"{name:<14}{row}" for name, row in rows.items()]
    if tensors:
        lines += [
            "",
            *(f"{printable(t['name']):<44}{t['type']:<9}{list(t['shape'])}" for t in found["tensors"]),
        ]
    return "\n".join(lines)
