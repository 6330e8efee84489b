"""Translates a safetensors model's vision encoder to the keys and tensors of an mmproj file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.convert.metadata import Options
from hybrid.convert.source import read_json
from hybrid.convert.tensors import Recipe, storable, whole
from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.mmproj import FRAMES, PROJECTOR, common_name, split_frames

SIZES = {
    "block_count": "depth",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_heads",
    "projection_dim": "out_hidden_size",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
}


def vision_keys(folder: Path) -> dict[str, Any]:
    o = Options("clip", read_json(folder / "config.json", required=True).get("vision_config") or {})
    if (activation := o.values.get("hidden_act", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise ModelError(
            f"vision_config in config.json sets hidden_act to {activation!r:.40}, which is not implemented"
        )
    processor = read_json(folder / "preprocessor_config.json")
    processor = read_json(folder / "processor_config.json").get("image_processor", processor)
    keys: dict[str, Any] = {key: o.size(option) for key, option in SIZES.items()}
    keys["image_size"] = math.isqrt(o.size("num_position_embeddings")) * keys["patch_size"]
    keys["attention.layer_norm_epsilon"] = 1e-6
    keys["is_deepstack_layers"] = [False] * min(keys["block_count"], 1024)
    keys |= {key: list(map(float, processor.get(key) or [0.5] * 3)) for key in ("image_mean", "image_std")}
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": PROJECTOR,
        "clip.use_gelu": True,
    } | {f"clip.vision.{key}": value for key, value in keys.items()}


def vision_plan(
    tensors: Mapping[str, Tensor], width: int, kind: Type | None
) -> dict[str, tuple[Recipe, Type]]:
    """Chooses each tensor's recipe and stored type, as llama.cpp's converter does."""
    found = {common_name(f"v.{name}"): tensor for name, tensor in tensors.items()}
    split_frames(found, width)
    plan = {}
    for name, tensor in sorted(found.items()):
        stored = tensor.type if kind is None else kind
        if name in FRAMES:
            rows = np.ascontiguousarray(tensor.data).reshape(len(tensor.data), -1)
            recipe = Recipe((replace(tensor, data=rows),), tensor.shape)
            plan[name] = recipe, Type.F16 if stored == Type.F16 else Type.F32
        elif len(tensor.shape) == 1 or name == "v.position_embd":
            plan[name] = whole(tensor), Type.F32
        else:
            plan[name] = whole(tensor), storable(stored, tensor.shape[-1])
    return plan
