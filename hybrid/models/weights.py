"""Turns any layout in circulation into one set of named tensors, checked against what the layers declare."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor
from hybrid.modelfile import tensor_layouts
from hybrid.modelfile.header import ModelFile, printable, read_model
from hybrid.modelfile.pooling import keep_answers, with_pooling
from hybrid.modelfile.rotation import mark_rotated
from hybrid.modelfile.tensors import MissingTensorError, Shapes, Tensors, attach_scales, refuse_the_rest, take
from hybrid.models.builder import Manifest, Part
from hybrid.models.config import Config
from hybrid.models.registry import FAMILY_OF, read_config, survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """Holds a model's checked tensors, under the separate layout's names without `.weight`."""

    file: ModelFile
    config: Config
    tensors: Mapping[str, Tensor]
    head_file: Path | None = None  # of the MTP head, if it has its own; also the last of `file.paths`
    lookups: Mapping[str, Tensor] = field(default_factory=dict)  # tables that are never loaded

    def manifest(self, mtp: bool) -> Manifest:
        return survey(self.config, mtp, self.tensors)


def load_weights(path: Path, pooling: str | None = None) -> Weights:
    """Reads the header alone; tensors are views of the mapped file."""
    return read_weights(read_model(path), pooling)


def read_weights(file: ModelFile, pooling: str | None = None) -> Weights:
    """`pooling` makes it an embedding model that pools so, whatever the file says."""
    try:
        return gather(with_pooling(file, pooling) if pooling else file)
    except ModelError as error:
        raise ModelError(f"{file.paths[0]}: {error}") from None


def with_head_file(weights: Weights, file: ModelFile) -> Weights:
    """Returns the model with the MTP head of an `mtp-*.gguf` file, in place of any of its own."""
    c, prefix = weights.config, f"blk.{weights.config.layers}."
    try:
        found = named_tensors(file)
        mark_rotated(found, file.metadata, c.key_heads, c.value_heads)  # it may list the model's tensors too
        if str(file.metadata.get("general.architecture")) != c.architecture:
            raise ModelError(f"its architecture is not {c.architecture}")
        if prefix + "nextn.eh_proj" not in found:
            raise ModelError(f"it has no head to follow {c.layers} layers")
        if "token_embd" in found:
            take(found, "token_embd", (c.vocab, c.hidden))
        output_norm = found.get("output_norm", weights.tensors.get("output_norm"))
        if not (head := take_draft_head(found, file, c, output_norm)):
            raise ModelError("it is not whole")
        check_rotations(c, True, head)
    except ModelError as error:
        raise ModelError(f"{file.paths[0]} does not go with {weights.file.paths[0].name}: {error}") from None
    trunk = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(prefix)}
    both = replace(weights.file, paths=weights.file.paths + file.paths)
    return replace(
        weights, file=both, config=replace(c, mtp=True), tensors=trunk | head, head_file=file.paths[0]
    )


def named_tensors(file: ModelFile) -> Tensors:
    """Gives the language model's tensors their usual names, and their scales."""
    found = Tensors()
    for name, tensor in file.tensors.items():
        if name.startswith(tensor_layouts.BUNDLED):
            continue
        if found.setdefault(tensor_layouts.common_name(name), tensor) is not tensor:
            raise ModelError(f"the tensor {printable(name)} appears twice, under two names")
    attach_scales(found)
    return found


def gather(file: ModelFile) -> Weights:
    """Names and checks every tensor."""
    c, found = read_config(file), named_tensors(file)
    if absent := mark_rotated(found, file.metadata, c.key_heads, c.value_heads):
        raise ModelError(f"the tensor {printable(absent[0])}.weight is listed as rotated, but is missing")
    if c.pooling == "rank":
        keep_answers(found, file)

    manifest = survey(c, False, found)
    lookups = {name: take(found, name, shape) for name, shape in manifest.lookups.items()}
    tensors = {name: take(found, name, shape) for name, shape in manifest.ends.tensors.items()}
    for block in manifest.blocks:
        tensors |= take_block(found, block, c)
    head = take_draft_head(found, file, c, tensors.get("output_norm")) if c.mtp else {}
    refuse_the_rest(found)
    head = {} if c.pooling else head
    check_rotations(c, bool(head), tensors | lookups | head)
    return Weights(file, replace(c, mtp=bool(head)), tensors | head, lookups=lookups)


def check_rotations(c: Config, mtp: bool, tensors: Tensors) -> None:
    """Refuses a rotation that no layer would apply, such as one of routed experts."""
    rotated = {name for name, tensor in tensors.items() if tensor.rotation}
    if rotated and (others := rotated - survey(c, mtp, tensors).rotatable):
        raise ModelError(
            f"the tensor {tensors[min(others)].name} is rotated, which is not implemented for it"
        )


def take_draft_head(found: Tensors, file: ModelFile, c: Config, output_norm: Tensor | None) -> Tensors:
    """Takes every MTP block out of `found`, and returns the first if usable. Drafts change no output."""
    prefix = f"blk.{c.layers}."
    later = [name for name in found if (m := re.match(r"blk\.(\d{1,9})\.", name)) and int(m[1]) >= c.layers]
    native = {name: found.pop(name) for name in later}
    if c.recurrent[-1] and native and not any(".nextn." in name for name in native):
        raise ModelError(
            f"{prefix[:-1]} is an ordinary layer, but nextn_predict_layers makes it a draft head"
        )
    own = dict(native) or tensor_layouts.bundled_draft_head(file.tensors, prefix)
    if not own:
        return {}

    if output_norm:
        own.setdefault(prefix + "nextn.shared_head_norm", output_norm)
    try:
        head = take_block(own, survey(c, True, own).blocks[-1], c)
    except ModelError as error:
        if native and not isinstance(error, MissingTensorError):
            raise
        log.warning("the file's MTP draft head is not used: %s", error)
        return {}
    found |= {name: tensor for name, tensor in own.items() if name.startswith(prefix) and name in native}
    return head


def take_block(found: Tensors, block: Part, c: Config) -> Tensors:
    separate(found, block.prefix, block.tensors, c)
    taken = {name: take(found, block.prefix + name, shape) for name, shape in block.tensors.items()}
    adapt = FAMILY_OF[c.architecture].adapt
    return {
        block.prefix + name: adapt(c, name, tensor_layouts.with_one_added(t)) for name, t in taken.items()
    }


def separate(found: Tensors, prefix: str, shapes: Shapes, c: Config) -> None:
    """Replaces one block's merged or renamed tensors in `found` with those that `shapes` names."""

    def holds(merged: str, *parts: str) -> bool:
        wanted = all(part in shapes and prefix + part not in found for part in parts)
        return wanted and prefix + merged in found

    for merged, parts in FAMILY_OF[c.architecture].merged.items():
        if holds(merged, *parts):
            *count, _, columns = shapes[parts[0]]
            edges = np.cumsum([0, *(shapes[part][-2] for part in parts)]).tolist()
            whole = take(found, prefix + merged, (*count, edges[-1], columns))
            found |= {prefix + p: whole.rows(slice(*edges[i : i + 2])) for i, p in enumerate(parts)}
    if holds("ssm_in", "attn_qkv", "attn_gate"):
        whole = take(found, prefix + "ssm_in", (c.conv_channels + c.delta_width, c.hidden))
        qkv, gate = tensor_layouts.qkvz_rows(c.key_heads, c.value_heads, c.key_size, c.value_size)
        found |= {prefix + "attn_qkv": whole.rows(qkv), prefix + "attn_gate": whole.rows(gate)}
    if holds("ssm_ba", "ssm_beta", "ssm_alpha"):
        whole = take(found, prefix + "ssm_ba", (2 * c.value_heads, c.hidden))
        ratio = c.value_heads // c.key_heads
        beta, alpha = tensor_layouts.by_key_head(c.key_heads, ratio, ratio)
        found |= {prefix + "ssm_beta": whole.rows(beta), prefix + "ssm_alpha": whole.rows(alpha)}
