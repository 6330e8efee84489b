"""Translates transformers' config.json to GGUF keys."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.convert.source import read_json
from hybrid.errors import ModelError
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.tensors import Tensors
from hybrid.modelfile.yarn import default_magnitude
from hybrid.models.network import Model
from hybrid.models.registry import FAMILIES, FAMILY_OF, MULTIMODAL

ARCHITECTURES = {kind: name for family in FAMILIES for kind, name in family.architectures.items()}
SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
DELTA_SIZES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
EXPERT_SIZES = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# Options that change the mathematics, each with the values that we implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "use_sliding_window": (False,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "rope_type": ("default", "llama3", "yarn"),
    "mscale_all_dim": (0,),
    "truncate": (True,),
    "is_causal": (True,),
    "layer_types": ("full_attention",),  # for each entry
}
POOLING_TYPES = {"mean_tokens": 1, "mean": 1, "lasttoken": 3}
SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


@dataclass(frozen=True)
class Options:
    """Holds config.json, with its text part and its RoPE parameters brought to the top level."""

    architecture: str
    values: dict[str, Any]

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if not isinstance(value, int) or not 0 < value < 1 << 31:
            raise ModelError(f"{key} in config.json is {value!r:.40}; it must be a positive integer")
        return value

    @property
    def family(self) -> type[Model]:
        return FAMILY_OF[self.architecture]

    @property
    def hybrid(self) -> bool:
        return self.family.hybrid

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def rope_size(self) -> int:
        return int(self.head_size * self.values.get("partial_rotary_factor", 0.25 if self.hybrid else 1))

    @property
    def rope_theta(self) -> float:
        return float(self.values.get("rope_theta", 10_000))


def read_options(config: dict[str, Any]) -> Options:
    text = config | (config.get("text_config") or {})
    rope = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    values = {key: value for key, value in (text | rope).items() if value is not None}
    values["rope_type"] = next(
        (rope[k] for k in ("type", "rope_type") if rope.get(k) not in (None, "default")), "default"
    )
    if config.get("tie_word_embeddings"):  # a multimodal model may say so only at the top
        values["tie_word_embeddings"] = True
    kind = str(values.get("model_type")).removesuffix("_text")
    if kind not in ARCHITECTURES:
        raise ModelError(f"the model_type {kind!r:.40} is not one of {', '.join(ARCHITECTURES)}")
    options = Options(ARCHITECTURES[kind], values)
    implemented = {**IMPLEMENTED, **options.family.checkpoint_options}
    if other := set(values.get("layer_types", ())) - set(implemented.pop("layer_types")):
        raise ModelError(f"config.json has {other.pop()!r:.40} in layer_types, which is not implemented")
    for key in implemented:
        if key in values and values[key] not in implemented[key]:
            raise ModelError(f"config.json sets {key} to {values[key]!r:.60}, which is not implemented")
    if values["rope_type"] == "llama3" and kind != "llama":
        raise ModelError("config.json sets rope_type to 'llama3', which is implemented only for llama")
    return options


def model_keys(o: Options, mtp_layers: int, tensors: Tensors) -> dict[str, Any]:
    moe, layers = o.hybrid and o.values.get("num_experts"), o.size("num_hidden_layers")
    sizes = SIZES | (DELTA_SIZES if o.hybrid else {})
    sizes |= EXPERT_SIZES if moe else {"feed_forward_length": "intermediate_size"}
    keys: dict[str, Any] = {key: o.size(option) for key, option in sizes.items()} | {
        "block_count": layers + mtp_layers,
        "attention.head_count_kv": o.size("num_key_value_heads", o.size("num_attention_heads")),
        "attention.key_length": o.head_size,
        "attention.value_length": o.head_size,
        "attention.layer_norm_rms_epsilon": float(o.values.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": o.rope_size,
        "rope.freq_base": o.rope_theta,
    }
    if o.values["rope_type"] == "yarn":
        keys |= yarn_keys(o)
    if "pooling_type" in o.values:
        keys["pooling_type"] = o.size("pooling_type")
    if mtp_layers:
        keys["nextn_predict_layers"] = mtp_layers
    if o.hybrid:
        keys["ssm.inner_size"] = o.size("linear_num_value_heads") * o.size("linear_value_head_dim")
        keys["full_attention_interval"] = interval = o.size("full_attention_interval", 4)
        usual = [(layer + 1) % interval != 0 for layer in range(layers)]
        recurrent = [kind == "linear_attention" for kind in o.values.get("layer_types", ())] or usual
        if len(recurrent) != layers:
            raise ModelError(f"config.json lists {len(recurrent)} layer_types for {layers} layers")
        keys["attention.recurrent_layers"] = recurrent + [False] * mtp_layers
    keys |= o.family.checkpoint_keys(o.values, tensors, keys.get("attention.recurrent_layers", []))
    if o.architecture in MULTIMODAL:
        keys["rope.dimension_sections"] = [*o.values.get("mrope_section", (11, 11, 10)), 0][:4]
    return {f"{o.architecture}.{key}": value for key, value in keys.items()}


def yarn_keys(o: Options) -> dict[str, Any]:
    context = o.size("max_position_embeddings")
    trained = o.size("original_max_position_embeddings", context)
    factor = float(o.values.get("factor", context / trained))
    keys: dict[str, Any] = {"type": "yarn", "factor": factor, "original_context_length": trained}
    keys |= {f"yarn_{name}": float(o.values[name]) for name in ("beta_fast", "beta_slow") if name in o.values}
    if "attention_factor" in o.values:  # it replaces the default magnitude, which GGUF's key multiplies
        keys["attn_factor"] = o.values["attention_factor"] / default_magnitude(factor)
    stretched = min(max(context, int(trained * factor)), (1 << 31) - 1)
    return {f"rope.scaling.{key}": value for key, value in keys.items()} | {"context_length": stretched}


def pooling_options(folder: Path) -> dict[str, Any]:
    """Reads the pooling of a sentence-transformers model, as options to add to those of config.json."""
    if not (pooling := read_json(folder / "1_Pooling" / "config.json")):
        return {}
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "_mode_" in key and on]
    mode = str(pooling.get("pooling_mode") or " and ".join(modes))
    if mode not in POOLING_TYPES:
        raise ModelError(f"1_Pooling/config.json asks for {mode!r:.60} pooling, which is not implemented")
    modules = folder / "modules.json"
    for module in json.loads(modules.read_bytes()) if modules.exists() else ():
        if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
            raise ModelError(f"modules.json has the module {module['type']!r:.80}, which is not implemented")
    return {"pooling_type": POOLING_TYPES[mode], "tie_word_embeddings": True}  # it needs no head


def sampling_keys(generation: dict[str, Any]) -> dict[str, Any]:
    given = (option for option in SAMPLING if generation.get(option) is not None)
    return {f"general.sampling.{SAMPLING[o][0]}": SAMPLING[o][1](generation[o]) for o in given}


def rope_divisors(o: Options) -> Floats:
    """Computes Llama 3's RoPE scaling, as a divisor for each frequency.

    Low frequencies are divided by `factor`, high ones are kept, and those between are blended.
    """
    v, frequencies = o.values, o.rope_theta ** -(np.arange(0, o.rope_size, 2) / o.rope_size)
    turns = v["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip((turns - v["low_freq_factor"]) / (v["high_freq_factor"] - v["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / v["factor"]), np.float32)
