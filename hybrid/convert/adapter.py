"""Merges a PEFT LoRA adapter into its base model's tensors, a few rows at a time as they are written."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.convert.source import ADAPTER, VISION, read_json, read_shard, reading, short_name
from hybrid.errors import ModelError, UsageError
from hybrid.kernels.tensor import Floats, Tensor, Type, dequantize
from hybrid.kernels.weight_types import Bytes
from hybrid.modelfile.header import printable

CONFIG = "adapter_config.json"
# PEFT switches a variant of LoRA on by one of these options. All but the harmless ones change the result.
VARIANT = re.compile(r"use_.*|.*_config|lora_bias|layer_replication|alora_.*|trainable_token_indices")
HARMLESS = {"use_rslora", "runtime_config", "eva_config", "megatron_config"}
# The other initialisations change the base model's weights, so their adapters do not fit the original.
PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.weight)?")
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Factor:
    """One of LoRA's two matrices, as a view of its file that can be sliced and transposed."""

    cells: Bytes  # [rows, columns, bytes in a weight]
    type: Type

    def __getitem__(self, index: Any) -> "Factor":
        return Factor(self.cells[index], self.type)

    def transposed(self) -> "Factor":
        return Factor(self.cells.swapaxes(0, 1), self.type)

    def floats(self) -> Floats:
        return dequantize(np.ascontiguousarray(self.cells).reshape(len(self.cells), -1), self.type)


@dataclass(frozen=True)
class Merged(Tensor):
    """A base matrix, to whose rows `gain * up @ down` is added as they are read."""

    up: Factor = field(kw_only=True)  # [rows, rank]
    down: Factor = field(kw_only=True)  # [rank, columns]
    gain: float = field(kw_only=True)

    def rows(self, which: slice | NDArray[np.intp]) -> Tensor:
        values = self.gain * self.up[which].floats() @ self.down.floats()
        values += dequantize(self.data[which], self.type)
        if not np.isfinite(values).all():
            raise ModelError(f"the adapter gives the tensor {self.name} values that are not finite")
        return Tensor(self.name, Type.F32, values.view(np.uint8))

    def floats(self) -> Floats:
        return self.rows(slice(None)).floats()


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / ADAPTER).exists()


def base_name(folder: Path) -> str | None:
    """Names the base model that an adapter needs; None if the folder is no adapter, or holds its base."""
    if not is_adapter(folder):
        return None
    with reading(folder):
        config = read_config(folder)
    if (folder / "config.json").exists() and any(folder.glob("model*.safetensors")):
        return None
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    for path in (Path(name).expanduser(), folder / name, folder.resolve().parent / name) if name else ():
        if path.is_dir():
            return str(path.resolve())
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        reason = (
            f"its base model, {printable(name)}, is not here" if name else f"{CONFIG} names no base model"
        )
    elif revision not in (None, "main"):
        reason = f"it needs revision {printable(str(revision))} of {name}, which cannot be downloaded by name"
    else:
        return f"hf://{name}"
    raise UsageError(f"{folder} is a LoRA adapter, and {reason}; name the base model with --base")


def read_config(folder: Path) -> dict[str, Any]:
    """Reads the adapter's options, and refuses any adapter but plain LoRA and rsLoRA."""
    config = read_json(folder / CONFIG, required=True)
    if (kind := config.get("peft_type")) != "LORA":
        found = f"has the peft_type {kind!r:.40}" if kind else "has no peft_type"
        raise ModelError(f"{CONFIG} {found}; only PEFT's LoRA adapters can be merged")
    for key, value in config.items():
        variant = value and VARIANT.fullmatch(key) and key not in HARMLESS
        if variant or (key == "init_lora_weights" and value not in PLAIN_INITS):
            name = " (DoRA)" if key == "use_dora" else ""
            raise ModelError(
                f"{CONFIG} sets {printable(key)} to {value!r:.40}{name}, and only plain LoRA and rsLoRA can "
                "be merged; merge it with PEFT's merge_and_unload() first"
            )
    if not (folder / ADAPTER).exists():
        pickled = (folder / "adapter_model.bin").exists()
        raise ModelError(
            f"{ADAPTER} is missing" + "; adapter_model.bin is a pickle, and is not read" * pickled
        )
    return config


def merge(base: dict[str, Tensor], folder: Path, vision: bool) -> dict[str, Tensor]:
    """Returns the text model's tensors, or the vision encoder's, with the adapter in `folder` applied."""
    config, tensors, trained = read_config(folder), dict(base), dict[str, Tensor]()
    factors: dict[tuple[str, str], dict[str, Factor]] = {}
    if not (stored := read_shard(folder / ADAPTER)):
        raise ModelError(f"{ADAPTER} holds no tensors")
    for tensor in stored:
        name = tensor.name.removeprefix("base_model.model.")
        if name.startswith(VISION) != vision:
            continue
        if (match := FACTOR.fullmatch(name)) and len(tensor.shape) == 2:
            module, nesting, embedding, letter = match.groups()
            factor = Factor(tensor.data.reshape(*tensor.shape, -1), tensor.type)
            if embedding:  # its update is the transpose of B @ A
                factor, letter = factor.transposed(), "B" if letter == "A" else "A"
            factors.setdefault((module, nesting), {})[letter] = factor
        elif (key := short_name(name.replace(".base_layer", ""))) not in {*base, HEAD}:
            raise ModelError(
                f"{ADAPTER} has the tensor {printable(name)}, which fits nothing in the base model"
            )
        else:  # the table under a LoRA, which may have been resized; or a whole module that was trained
            (tensors if ".base_layer." in name else trained)[key] = tensor

    changed = {*trained, *(f"{short_name(module)}.weight" for module, _ in factors)}
    tied = HEAD not in base and EMBEDDING in base
    if tied and changed & {EMBEDDING, HEAD}:  # PEFT changes the two separately, which unties them
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    tensors |= trained
    for (module, _), pair in factors.items():
        if len(pair) < 2 or pair["B"].cells.shape[1] != len(pair["A"].cells):
            raise ModelError(f"{ADAPTER} lacks a matching lora_A and lora_B for {printable(module)}")
        (add_to_experts if module.endswith(".experts") else add)(
            tensors, module, pair["B"], pair["A"], config
        )
    if tied and config.get("ensure_weight_tying") and EMBEDDING in changed:
        del tensors[HEAD]
    return tensors


def add(
    tensors: dict[str, Tensor], module: str, up: Factor, down: Factor, config: dict[str, Any], name: str = ""
) -> None:
    """Adds one module's update to its matrix, or to the matrix `name`."""
    name, rank = f"{name or short_name(module)}.weight", len(down.cells)
    shape, found = (len(up.cells), down.cells.shape[1]), tensors.get(name)
    if found is None or found.shape != shape:
        has = f"the shape {list(found.shape)}" if found else "no such tensor"
        raise ModelError(
            f"the adapter changes {printable(name)}, of shape {list(shape)}, but the base model has {has}"
        )
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
    gain = next(alphas, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    tensors[name] = Merged(found.name, found.type, found.data, found.mapping, up=up, down=down, gain=gain)


def add_to_experts(
    tensors: dict[str, Tensor], module: str, up: Factor, down: Factor, config: dict[str, Any]
) -> None:
    """Adds an update to all of a layer's experts. Only its shape tells which projection it is for.

    `down` holds each expert's rows together, and `up` interleaves the experts' columns.
    """
    prefix = short_name(module)
    for part in ("gate_up_proj", "down_proj"):
        if (stack := tensors.pop(f"{prefix}.{part}", None)) is not None:
            tensors |= {
                f"{prefix}.{n}.{part}.weight": replace(stack, data=m) for n, m in enumerate(stack.data)
            }
    count = sum(name.startswith(f"{prefix}.") and name.endswith("down_proj.weight") for name in tensors)
    if not count or len(down.cells) % count:
        raise ModelError(f"the adapter's {printable(module)} does not fit the base model's {count} experts")
    is_down = tensors[f"{prefix}.0.down_proj.weight"].shape == (len(up.cells), down.cells.shape[1])
    parameter, rank = "down_proj" if is_down else "gate_up_proj", len(down.cells) // count
    parts = {parameter: up}
    if f"{prefix}.0.{parameter}.weight" not in tensors:
        parts = {"gate_proj": up[: len(up.cells) // 2], "up_proj": up[len(up.cells) // 2 :]}
    for n in range(count):
        for part, rows in parts.items():
            factors = rows[:, n::count], down[n * rank : (n + 1) * rank]
            add(tensors, f"{module}.{parameter}", *factors, config, f"{prefix}.{n}.{part}")
