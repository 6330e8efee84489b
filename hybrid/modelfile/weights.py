"""Turns any layout in circulation into one set of named tensors, each checked against the configuration."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.kernels.weight_types import NOT_WEIGHTS
from hybrid.modelfile import tensor_layouts
from hybrid.modelfile.config import Config, read_config
from hybrid.modelfile.header import ModelFile, printable, read_model

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, Tensor]


class MissingTensorError(ModelError):
    pass


@dataclass(frozen=True)
class Weights:
    """Holds a model's checked tensors, under the separate layout's names without `.weight`."""

    file: ModelFile
    config: Config
    tensors: Mapping[str, Tensor]
    head_file: Path | None = None  # of the MTP head, if it has its own; also the last of `file.paths`


def load_weights(path: Path) -> Weights:
    """Reads the header alone; tensors are views of the mapped file."""
    return read_weights(read_model(path))


def read_weights(file: ModelFile) -> Weights:
    try:
        return gather(file, read_config(file))
    except ModelError as error:
        raise ModelError(f"{file.paths[0]}: {error}") from None


def with_head_file(weights: Weights, file: ModelFile) -> Weights:
    """Returns the model with the MTP head of an `mtp-*.gguf` file, in place of any of its own."""
    c, prefix = weights.config, f"blk.{weights.config.layers}."
    found = {tensor_layouts.common_name(name): tensor for name, tensor in file.tensors.items()}
    try:
        if str(file.metadata.get("general.architecture")) != c.architecture:
            raise ModelError(f"its architecture is not {c.architecture}")
        if prefix + "nextn.eh_proj" not in found:
            raise ModelError(f"it has no head to follow {c.layers} layers")
        if "token_embd" in found:
            take(found, "token_embd", (c.vocab, c.hidden))
        output_norm = found.get("output_norm", weights.tensors["output_norm"])
        if not (head := take_draft_head(found, file, c, output_norm)):
            raise ModelError("it is not whole")
    except ModelError as error:
        raise ModelError(f"{file.paths[0]} does not go with {weights.file.paths[0].name}: {error}") from None
    trunk = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(prefix)}
    both = replace(weights.file, paths=weights.file.paths + file.paths)
    return Weights(both, replace(c, mtp=True), trunk | head, file.paths[0])


def file_name(name: str) -> str:
    return name if name.endswith(("ssm_a", ".bias", ".weight.1")) else f"{name}.weight"


def block_shapes(c: Config, recurrent: bool) -> Shapes:
    shapes: Shapes = {"attn_norm": (c.hidden,), "post_attention_norm": (c.hidden,)}
    if recurrent:
        shapes |= {
            "attn_qkv": (c.conv_channels, c.hidden),
            "attn_gate": (c.delta_width, c.hidden),
            "ssm_beta": (c.value_heads, c.hidden),
            "ssm_alpha": (c.value_heads, c.hidden),
            "ssm_conv1d": (c.conv_channels, c.conv_taps),
            "ssm_a": (c.value_heads,),
            "ssm_dt.bias": (c.value_heads,),
            "ssm_norm": (c.value_size,),
            "ssm_out": (c.hidden, c.delta_width),
        }
    else:
        shapes |= {
            "attn_q": (c.q_width, c.hidden),
            "attn_k": (c.kv_width, c.hidden),
            "attn_v": (c.kv_width, c.hidden),
            "attn_output": (c.hidden, c.heads * c.head_size),
        }
        if c.qk_norm:
            shapes |= {"attn_q_norm": (c.head_size,), "attn_k_norm": (c.head_size,)}
    if not c.experts:
        return shapes | swiglu_shapes("", (), c.hidden, c.ffn)
    shapes |= {"ffn_gate_inp": (c.experts, c.hidden), "ffn_gate_inp_shexp": (1, c.hidden)}
    shapes |= swiglu_shapes("_shexp", (), c.hidden, c.ffn)
    return shapes | swiglu_shapes("_exps", (c.experts,), c.hidden, c.expert_ffn)


def swiglu_shapes(suffix: str, count: tuple[int, ...], hidden: int, width: int) -> Shapes:
    return {
        f"ffn_gate{suffix}": (*count, width, hidden),
        f"ffn_up{suffix}": (*count, width, hidden),
        f"ffn_down{suffix}": (*count, hidden, width),
    }


def gather(file: ModelFile, c: Config) -> Weights:
    """Names and checks every tensor. One left over is refused, as it might change the mathematics."""
    found: Tensors = {}
    for name, tensor in file.tensors.items():
        if name.startswith(tensor_layouts.BUNDLED):
            continue
        if found.setdefault(tensor_layouts.common_name(name), tensor) is not tensor:
            raise ModelError(f"the tensor {printable(name)} appears twice, under two names")

    shapes: Shapes = {"token_embd": (c.vocab, c.hidden), "output_norm": (c.hidden,)}
    optional: Shapes = {"output": (c.vocab, c.hidden), "rope_freqs": (c.rope_size // 2,)}
    shapes |= {name: shape for name, shape in optional.items() if name in found}
    tensors = {name: take(found, name, shape) for name, shape in shapes.items()}
    if c.yarn:
        divisors = c.yarn.divisors(c.rope_size, c.rope_theta)
        divisors *= tensors["rope_freqs"].floats() if "rope_freqs" in tensors else 1
        tensors["rope_freqs"] = Tensor("rope_freqs", Type.F32, divisors.view(np.uint8))
    for layer, recurrent in enumerate(c.recurrent):
        tensors |= take_block(found, f"blk.{layer}.", block_shapes(c, recurrent), c)
    head = take_draft_head(found, file, c, tensors["output_norm"]) if c.mtp else {}
    if found:
        names = sorted(printable(tensor.name) for tensor in found.values())
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise ModelError(
            f"the tensor {names[0]}{more} is not implemented, and ignoring it could change the output"
        )
    head = {} if c.pooling else head
    return Weights(file, replace(c, mtp=bool(head)), tensors | head)


def take_draft_head(found: Tensors, file: ModelFile, c: Config, output_norm: Tensor) -> Tensors:
    """Takes every MTP block out of `found`, and returns the first if usable. Drafts change no output."""
    prefix = f"blk.{c.layers}."
    later = [name for name in found if (m := re.match(r"blk\.(\d{1,9})\.", name)) and int(m[1]) >= c.layers]
    native = {name: found.pop(name) for name in later}
    if c.recurrent[-1] and prefix + "attn_norm" in native and not any(".nextn." in name for name in native):
        raise ModelError(
            f"{prefix[:-1]} is an ordinary layer, but nextn_predict_layers makes it a draft head"
        )
    own = dict(native) or tensor_layouts.bundled_draft_head(file.tensors, prefix)
    if not own:
        return {}

    shapes = block_shapes(c, False) | {"nextn.eh_proj": (c.hidden, 2 * c.hidden)}
    shapes |= {f"nextn.{name}": (c.hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
    tables = (name for name in ("nextn.embed_tokens", "nextn.shared_head_head") if prefix + name in own)
    shapes |= dict.fromkeys(tables, (c.vocab, c.hidden))
    own.setdefault(prefix + "nextn.shared_head_norm", output_norm)
    try:
        head = take_block(own, prefix, shapes, c)
    except ModelError as error:
        if native and not isinstance(error, MissingTensorError):
            raise
        log.warning("the file's MTP draft head is not used: %s", error)
        return {}
    found |= {name: tensor for name, tensor in own.items() if name.startswith(prefix) and name in native}
    return head


def take_block(found: Tensors, prefix: str, shapes: Shapes, c: Config) -> Tensors:
    separate(found, prefix, shapes, c)
    block = {prefix + name: take(found, prefix + name, shape) for name, shape in shapes.items()}
    block = {name: tensor_layouts.with_one_added(tensor) for name, tensor in block.items()}
    if c.architecture == "llama":  # so that one rotation serves every model
        for name, heads in ((prefix + "attn_q", c.heads), (prefix + "attn_k", c.kv_heads)):
            block[name] = block[name].rows(tensor_layouts.rotary_rows(heads, c.head_size, c.rope_size))
    if c.yarn and (name := prefix + ("attn_q_norm" if c.qk_norm else "attn_q")) in block:
        block[name] = c.yarn.scale_queries(block[name], c.head_size, c.rope_size)
    return block


def take(found: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in found:
        raise MissingTensorError(f"the tensor {file_name(name)} is missing")
    tensor = found.pop(name)
    if not is_readable(tensor.type):
        raise ModelError(
            f"the tensor {tensor.name} has the weight type {tensor.type.name}, which is not implemented"
        )
    # Writers add and drop dimensions of 1.
    if tensor.shape[-1] != shape[-1] or [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
        raise ModelError(
            f"the tensor {tensor.name} has the shape {list(tensor.shape)}, "
            f"but the metadata implies {list(shape)}"
        )
    return replace(tensor, data=tensor.data.reshape(*shape[:-1], -1))


def is_readable(kind: Type) -> bool:
    return kind not in NOT_WEIGHTS


def separate(found: Tensors, prefix: str, shapes: Shapes, c: Config) -> None:
    """Replaces one block's merged or renamed tensors in `found` with those that `shapes` names."""

    def holds(merged: str, *parts: str) -> bool:
        wanted = all(part in shapes and prefix + part not in found for part in parts)
        return wanted and prefix + merged in found

    for merged, parts in tensor_layouts.MERGED.items():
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
    if not c.gated and prefix + "post_attention_norm" not in found:
        found[prefix + "post_attention_norm"] = take(found, prefix + "ffn_norm", (c.hidden,))
