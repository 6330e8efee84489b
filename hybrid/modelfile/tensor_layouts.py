"""Maps the tensor names and row orders of the various GGUF writers to ours."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.tensor import Tensor, Type

Order = NDArray[np.intp]

# A merged tensor holds these tensors' rows, in this order.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# Ollama's files bundle the vision encoder, and keep a draft head under its names in transformers.
BUNDLED = ("v.", "mm.", "mtp.")
MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.shared_head.norm": "nextn.shared_head_norm",
    "mtp.shared_head.head": "nextn.shared_head_head",
    "mtp.embed_tokens": "nextn.embed_tokens",
}


def by_key_head(key_heads: int, *widths: int) -> list[Order]:
    """Returns the rows of each part of a merged `qwen3next` tensor, which interleaves them by key head."""
    rows = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(widths[:-1]), axis=1)]


def qkvz_rows(key_heads: int, value_heads: int, key_size: int, value_size: int) -> tuple[Order, Order]:
    """Returns the rows of `ssm_in` that make `attn_qkv`, and those that make `attn_gate`."""
    values = value_heads // key_heads * value_size
    *qkv, gate = by_key_head(key_heads, key_size, key_size, values, values)
    return np.concatenate(qkv), gate


def rotary_rows(heads: int, head_size: int, rope_size: int) -> Order:
    """Returns the row order that turns a `llama` file's interleaved RoPE into the rotate-half form."""
    order = np.r_[0:rope_size:2, 1:rope_size:2, rope_size:head_size]
    return np.arange(heads * head_size).reshape(heads, -1)[:, order].ravel()


def common_name(name: str) -> str:
    """Returns the name that llama.cpp's converter gives this tensor, without `.weight`."""
    name = name.removesuffix(".weight")
    return f"{name}.bias" if name.endswith(".ssm_dt") else name


def bundled_draft_head(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns Ollama's `mtp.*` tensors, renamed as the block at `prefix`."""
    bundled = {common_name(name): tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    return {prefix + MTP.get(name, name.removeprefix("mtp.layers.0.")): t for name, t in bundled.items()}


def with_one_added(tensor: Tensor) -> Tensor:
    """Adds 1 to a norm that still has its `mtp.` name, since those store `w` for a scale of `1 + w`."""
    if not tensor.name.startswith("mtp.") or "norm" not in tensor.name:
        return tensor
    return Tensor(tensor.name, Type.F32, (tensor.floats() + 1).view(np.uint8))
