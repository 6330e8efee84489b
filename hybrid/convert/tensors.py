"""Translates transformers' tensors to GGUF's: renames them, reorders rows, and folds constants in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hybrid.convert.k_quants import quantize
from hybrid.convert.metadata import Options
from hybrid.errors import ModelError
from hybrid.kernels.tensor import Floats, Tensor, Type
from hybrid.kernels.weight_types import NOT_WEIGHTS
from hybrid.modelfile.header import printable
from hybrid.modelfile.tensor_layouts import MTP, Order, qkvz_rows, rotary_rows

CHUNK = 1 << 20  # weights that are in float at a time

TOP = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
} | {
    f"mlp.{group}{part}_proj": f"ffn_{part}{suffix}"
    for part in ("gate", "up", "down")
    for group, suffix in (("", ""), ("shared_expert.", "_shexp"), ("experts.", "_exps"))
}
KEPT_IN_F32 = (  # by the ends of their names
    *("norm", "norm_key", "norm_query", "norm_conv", "conv1d", "ssm_a", "ssm_dt.bias"),
    *("ffn_gate_inp", "ffn_gate_inp_shexp", "rope_freqs"),
)


@dataclass(frozen=True)
class Recipe:
    """Makes one output tensor, a chunk of rows at a time. `parts` are its experts, or runs of its rows."""

    parts: tuple[Tensor, ...]
    shape: tuple[int, ...]
    rows: Order | None = None
    columns: Order | None = None
    change: Callable[[Floats], Floats] | None = None

    def chunks(self, kind: Type) -> Iterator[NDArray[np.generic]]:
        step = max(1, CHUNK // self.shape[-1])
        for part in self.parts:
            rows = np.arange(part.shape[0]) if self.rows is None else self.rows
            for at in range(0, len(rows), step):
                yield self.encode(part.rows(rows[at : at + step]), kind)
                part.release()

    def encode(self, chunk: Tensor, kind: Type) -> NDArray[np.generic]:
        if chunk.type == kind and self.columns is None and self.change is None:
            return chunk.data
        values = chunk.floats() if self.columns is None else chunk.floats().take(self.columns, axis=1)
        values = self.change(values) if self.change else values
        limit = np.finfo(np.float32 if kind in (Type.F32, Type.BF16) else np.float16).max
        if not np.abs(values).max() <= limit:
            raise ModelError(f"the tensor {chunk.name} holds values that {kind.name} cannot")
        return quantize(values, kind)


def storable(kind: Type, columns: int) -> Type:
    """Returns `kind`, or F16 if its blocks do not divide a row."""
    return Type.F16 if columns % kind.block else kind


def whole(tensor: Tensor) -> Recipe:
    data = tensor.data[:, 0] if tensor.data.ndim == 3 and "conv1d" in tensor.name else tensor.data
    matrices = data if data.ndim == 3 else data.reshape(1, -1, data.shape[-1])
    return Recipe(tuple(replace(tensor, data=each) for each in matrices), replace(tensor, data=data).shape)


def stacked(experts: dict[int, Tensor]) -> Recipe:
    first = next(iter(experts.values()))
    for index in range(len(experts)):
        if index not in experts or experts[index].shape != first.shape or len(first.shape) != 2:
            raise ModelError(f"expert {index} is missing, or differs in shape from {first.name}")
    return Recipe(tuple(experts[index] for index in range(len(experts))), (len(experts), *first.shape))


def concatenated(shards: dict[int, Tensor]) -> Recipe:
    first = next(iter(shards.values()))
    for index in range(len(shards)):
        if index not in shards or shards[index].shape[1:] != first.shape[-1:]:
            raise ModelError(f"shard {index} is missing, or differs in width from {first.name}")
    parts = tuple(shards[index] for index in range(len(shards)))
    return Recipe(parts, (sum(part.shape[0] for part in parts), first.shape[-1]))


def gguf_name(name: str, o: Options) -> tuple[str, str]:
    """Returns a tensor's GGUF name as its block's prefix and the name within the block."""
    layers = o.size("num_hidden_layers")
    own, draft = o.family.checkpoint_names, name.startswith("mtp.")
    if plain := own.get(name) or MTP.get(name) or TOP.get(name):
        return f"blk.{layers}." * draft, plain
    match = re.fullmatch(r"(?:mtp\.)?layers\.(\d+)\.(.+)", name)
    if not match or not (plain := own.get(match[2]) or BLOCK.get(match[2])):
        raise ModelError(f"the tensor {printable(name)} is not implemented")
    plain = "ffn_norm" if plain == "post_attention_norm" and not o.hybrid else plain
    return f"blk.{int(match[1]) + layers * draft}.", plain


def recipes(tensors: dict[str, Tensor], o: Options) -> dict[str, Recipe]:
    """Returns a recipe for each output tensor, by its GGUF name without `.weight`."""
    sources: dict[str, Recipe] = {}
    experts: dict[str, dict[int, Tensor]] = {}
    shards: dict[str, dict[int, Tensor]] = {}
    for name, tensor in o.family.checkpoint_tensors(o.values, tensors).items():
        name = name.removesuffix(".weight")
        if tensor.type in NOT_WEIGHTS:
            raise ModelError(
                f"the tensor {printable(tensor.name)} is {tensor.type.name}, which is no type of weight"
            )
        if match := re.fullmatch(r"(.*\.experts\.)(\d+)\.(.*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        elif match := re.fullmatch(r"(.*)\.shard_(\d+)", name):
            shards.setdefault(match[1], {})[int(match[2])] = tensor
        else:
            sources[name] = whole(tensor)
    sources |= {name: stacked(each) for name, each in experts.items()}
    sources |= {name: concatenated(each) for name, each in shards.items()}
    if "embed_tokens" not in sources:
        raise ModelError("the tensor embed_tokens.weight is missing")
    if "lm_head" not in sources and not o.values.get("tie_word_embeddings", True):
        raise ModelError("the tensor lm_head.weight is missing, and config.json does not tie the embeddings")

    made: dict[str, Recipe] = {}
    for name, source in sources.items():
        prefix, plain = gguf_name(name, o)
        made |= {prefix + part: recipe for part, recipe in adapt(plain, source, o).items()}
    return dict(sorted(made.items(), key=lambda item: [f"{word:>4}" for word in item[0].split(".")]))


def pick(recipe: Recipe, rows: Order, total: int) -> Recipe:
    """Selects `rows` from a matrix, after checking that it has `total` rows."""
    check_size(recipe, -2, total)
    return replace(recipe, rows=rows, shape=(*recipe.shape[:-2], len(rows), recipe.shape[-1]))


def check_size(recipe: Recipe, axis: int, size: int) -> None:
    if len(recipe.shape) < -axis or recipe.shape[axis] != size:
        raise ModelError(
            f"the tensor {recipe.parts[0].name} has the shape {list(recipe.shape)}, "
            f"but config.json implies {size} {'rows' if axis == -2 else 'columns'}"
        )


def adapt(name: str, recipe: Recipe, o: Options) -> dict[str, Recipe]:
    """Splits, reorders or offsets one tensor as GGUF's layout for the architecture requires."""
    if name == "ffn_gate_up_exps":
        width = o.size("moe_intermediate_size")
        check_size(recipe, -2, 2 * width)
        gate, up = (pick(recipe, rows, 2 * width) for rows in np.arange(2 * width).reshape(2, -1))
        return {"ffn_gate_exps": gate, "ffn_up_exps": up}
    if o.architecture == "llama" and name in ("attn_q", "attn_k"):
        heads = recipe.shape[0] // o.head_size
        order = np.argsort(rotary_rows(heads, o.head_size, o.rope_size))
        return {name: pick(recipe, order, len(order))}
    if not o.hybrid:
        return {name: recipe}
    if "norm" in name and name != "ssm_norm":
        return {name: replace(recipe, change=lambda weight: weight + 1)}
    if name == "ssm_a":
        recipe = replace(recipe, change=lambda a_log: -np.exp(a_log))
    if name == "ssm_in":
        qkv, z = qkvz_rows(*delta_sizes(o))
        total = len(qkv) + len(z)
        return {"attn_qkv": pick(recipe, qkv, total), "attn_gate": pick(recipe, z, total)}
    return {name: recipe if o.architecture == "qwen3next" else tiled(name, recipe, o)}


def delta_sizes(o: Options) -> tuple[int, int, int, int]:
    key_heads, value_heads = o.size("linear_num_key_heads"), o.size("linear_num_value_heads")
    if value_heads % key_heads:
        raise ModelError("linear_num_value_heads in config.json is no multiple of linear_num_key_heads")
    return key_heads, value_heads, o.size("linear_key_head_dim"), o.size("linear_value_head_dim")


def tiled(name: str, recipe: Recipe, o: Options) -> Recipe:
    """Reorders value heads from transformers' order to GGUF's.

    In transformers, value head h reads key head `h // ratio`. In GGUF it reads `h % key_heads`.
    """
    key_heads, value_heads, key_size, value_size = delta_sizes(o)
    heads = np.arange(value_heads).reshape(key_heads, -1).T.ravel()
    values = np.arange(value_heads * value_size).reshape(value_heads, -1)[heads].ravel()
    channels = np.r_[: 2 * key_heads * key_size, 2 * key_heads * key_size + values]
    rows = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values}
    rows |= {"ssm_beta": heads, "ssm_alpha": heads}
    columns = {"ssm_out": values, "ssm_a": heads, "ssm_dt.bias": heads}
    if name in columns:
        check_size(recipe, -1, len(columns[name]))
        return replace(recipe, columns=columns[name])
    return pick(recipe, rows[name], len(rows[name])) if name in rows else recipe
