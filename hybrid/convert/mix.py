"""Chooses each tensor's stored type. The K-quant mixes are those of llama.cpp's `llama-quantize`."""

from collections.abc import Mapping

from hybrid.convert.adapter import Merged
from hybrid.convert.tensors import KEPT_IN_F32, Recipe
from hybrid.kernels.tensor import Type

TYPES = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}
TYPES |= {"q4_k_m": Type.Q4_K, "q5_k_m": Type.Q5_K, "q6_k": Type.Q6_K}  # each with most of its tensors' type
SMALL_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}  # where 256 does not divide
UNQUANTISED = ("indexer.q_proj", "indexer.k_proj")  # tiny, and they decide which positions attention reads

Plan = dict[str, tuple[Recipe, Type]]


def choose_types(recipes: Mapping[str, Recipe], main: Type | None) -> Plan:
    """Gives a type to each of the recipes, which are in order of layer. Without `main`, they keep theirs."""
    head = "output" if "output" in recipes else "token_embd"
    if main == Type.Q4_0:  # too few bits for the head, and for the rows whose error the recurrence compounds
        delicate = (name for name in recipes if name.endswith(("ssm_alpha", "ssm_beta", "ssm_ba")))
        raised = dict.fromkeys([head, *delicate], Type.Q8_0)
    else:
        raised = k_quant_mix(recipes, main, head) if main in SMALL_BLOCKS else {}
    plan = {}
    for name, recipe in recipes.items():
        kind = raised.get(name, own_type(recipe) if main is None else main)
        if name.endswith(KEPT_IN_F32):
            kind = Type.F32
        elif name.endswith(UNQUANTISED) and kind.block > 1:
            kind = own_type(recipe)
        fitting = (kind, SMALL_BLOCKS.get(kind, kind), Type.F16)
        plan[name] = recipe, next(each for each in fitting if recipe.shape[-1] % each.block == 0)
    return plan


def own_type(recipe: Recipe) -> Type:
    """Returns the source's type, but F16 for BF16 with an adapter, whose small changes BF16 rounds away."""
    kind = recipe.parts[0].type
    return Type.F16 if kind == Type.BF16 and any(isinstance(part, Merged) for part in recipe.parts) else kind


def k_quant_mix(recipes: Mapping[str, Recipe], main: Type, head: str) -> dict[str, Type]:
    """Lists the tensors that get more bits than `main`."""

    def named(*endings: str) -> list[str]:
        return [name for name in recipes if name.endswith(endings)]

    raised = dict.fromkeys(["output"] if head == "output" else named("token_embd"), Type.Q6_K)
    values, layers = named("attn_v", "attn_qkv"), 1 + max(map(layer_of, named("ffn_down", "ffn_down_exps")))
    raised |= {name: Type.Q6_K for at, name in enumerate(values) if sensitive(at, len(values))}
    downs = named("ffn_down", "ffn_down_exps", "ffn_down_shexp")
    raised |= {name: Type.Q6_K for name in downs if sensitive(layer_of(name), layers)}
    if any(recipes[name].shape[0] == 8 for name in named("ffn_down_exps")):  # a rule made for Mixtral
        raised |= dict.fromkeys([*values, *named("attn_k")], Type.Q8_0)
        raised |= dict.fromkeys(named("attn_output") if main == Type.Q4_K else (), Type.Q5_K)
    return raised


def sensitive(layer: int, layers: int) -> bool:
    """Picks the first and last eighths of the layers, and every third one between."""
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def layer_of(name: str) -> int:
    return int(name.split(".")[1])
