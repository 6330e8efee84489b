"""Turns any layout in circulation into one set of named tensors, each checked against the configuration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hybrid.config import Config, read_config
from hybrid.errors import ModelError
from hybrid.header import ModelFile, read_gguf
from hybrid.kernels.tensor import Tensor

Shapes = dict[str, tuple[int, ...]]

# A merged tensor holds these tensors' rows, in this order.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class Weights:
    """`tensors` has the separate layout's names, without `.weight`."""

    file: ModelFile
    config: Config
    tensors: Mapping[str, Tensor]


def load_weights(path: Path) -> Weights:
    """Reads the header alone; tensors are views of the mapped file."""
    file = read_gguf(path)
    try:
        config = read_config(file)
        return Weights(file, config, gather(file, config))
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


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


def blocks(c: Config) -> Iterator[tuple[str, Shapes]]:
    for layer, recurrent in enumerate(c.recurrent):
        yield f"blk.{layer}.", block_shapes(c, recurrent)
    if c.mtp:
        norms = {f"nextn.{name}": (c.hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
        yield f"blk.{c.layers}.", block_shapes(c, False) | norms | {"nextn.eh_proj": (c.hidden, 2 * c.hidden)}


def gather(file: ModelFile, c: Config) -> dict[str, Tensor]:
    found = {name.removesuffix(".weight"): tensor for name, tensor in file.tensors.items()}
    wanted: Shapes = {"token_embd": (c.vocab, c.hidden), "output_norm": (c.hidden,)}
    optional: Shapes = {"output": (c.vocab, c.hidden), "rope_freqs": (c.rope_size // 2,)}
    wanted |= {name: shape for name, shape in optional.items() if name in found}
    for prefix, shapes in blocks(c):
        separate(found, prefix, shapes, c)
        wanted |= {prefix + name: shape for name, shape in shapes.items()}
    tensors = {name: take(found, name, shape) for name, shape in wanted.items()}
    if c.architecture == "llama":
        tensors |= {
            name: half_split(t, c) for name, t in tensors.items() if name.endswith(("attn_q", "attn_k"))
        }
    return tensors


def take(found: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in found:
        raise ModelError(
            f"the tensor {name}{'' if name.endswith(('ssm_a', '.bias')) else '.weight'} is missing"
        )
    tensor = found.pop(name)
    if (1, *tensor.shape) == shape:  # writers drop a leading 1
        tensor = replace(tensor, data=tensor.data[None])
    if tensor.shape != shape:
        raise ModelError(
            f"the tensor {tensor.name} has the shape {list(tensor.shape)}, "
            f"but the metadata implies {list(shape)}"
        )
    return tensor


def separate(found: dict[str, Tensor], prefix: str, shapes: Shapes, c: Config) -> None:
    """Replaces one block's merged or renamed tensors in `found` with those that `shapes` names."""
    for merged, parts in MERGED.items():
        if prefix + merged in found and parts[0] in shapes:
            *count, _, columns = shapes[parts[0]]
            edges = np.cumsum([0, *(shapes[part][-2] for part in parts)]).tolist()
            whole = take(found, prefix + merged, (*count, edges[-1], columns))
            found |= {prefix + p: whole.rows(slice(*edges[i : i + 2])) for i, p in enumerate(parts)}
    if prefix + "ssm_ba" in found and "ssm_beta" in shapes:
        whole = take(found, prefix + "ssm_ba", (2 * c.value_heads, c.hidden))
        rows = np.arange(2 * c.value_heads).reshape(c.key_heads, 2, -1)
        found[prefix + "ssm_beta"] = whole.rows(rows[:, 0].ravel())
        found[prefix + "ssm_alpha"] = whole.rows(rows[:, 1].ravel())
    if prefix + "ffn_norm" in found and not c.gated:
        found[prefix + "post_attention_norm"] = found.pop(prefix + "ffn_norm")


def half_split(tensor: Tensor, c: Config) -> Tensor:
    """`llama` files rotate neighbouring elements. Reordering the rows lets one rotation serve every model."""
    order = np.r_[0 : c.rope_size : 2, 1 : c.rope_size : 2, c.rope_size : c.head_size]
    return tensor.rows(np.arange(tensor.shape[0]).reshape(-1, c.head_size)[:, order].ravel())
