"""Writes a GGUF with a published Qwen3.5 model's exact shapes and random weights.

Speed depends on shapes and quantisation types, not on what the weights mean, so
this file stands in for the real one in benchmarks. llama.cpp loads it too.
A mix that is named after one type holds it throughout, except in the head and the embedding table.

    python -m bench.models.shape_model 0.8b Q4_K_M out.gguf
"""

import argparse
import math
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np

from hybrid.kernels.weight_types import Type as T

VOCAB, HEAD, STATE, KEY_HEADS, CONV = 248_320, 256, 128, 16, 4


class Shape(NamedTuple):
    hidden: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    tied: bool
    experts: int = 0


SHAPES = {
    "0.8b": Shape(1024, 24, 3584, 8, 2, 16, True),
    "2b": Shape(2048, 24, 6144, 8, 2, 16, True),
    "4b": Shape(2560, 32, 9216, 16, 4, 32, True),
    "9b": Shape(4096, 32, 12288, 16, 4, 32, False),
    "27b": Shape(5120, 64, 17408, 24, 4, 48, False),
    "moe": Shape(2048, 8, 512, 16, 2, 32, False, experts=256),  # 8 of 35B-A3B's 40 layers
}
MIXES = (
    *("Q4_K_M", "Q5_K_M", "Q4_0", "Q8_0", "F16", "Q2_K", "Q3_K", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"),
    *("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
    *("Q4_1", "Q5_0", "Q5_1", "Q6_K", "IQ4_NL", "BF16"),
)
# What llama-quantize chooses for the head where that is not Q6_K, and for an untied table.
HEADS = {
    **dict.fromkeys(("IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"), T.Q5_K),
    "Q8_0": T.Q8_0,
    "MXFP4": T.Q8_0,
    "F16": T.F16,
    "BF16": T.BF16,
}
TABLES = {
    **dict.fromkeys(("IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"), T.Q2_K),
    "IQ3_XXS": T.IQ3_S,
    "IQ2_S": T.IQ3_S,
    "TQ1_0": T.Q4_K,
    "TQ2_0": T.Q4_K,
    "MXFP4": T.Q8_0,
}
CENTRES = {T.Q2_K: 1.5, T.Q4_K: 7.5, T.Q5_K: 15.5}  # dmin over d, for values with a mean of zero
POOL = 4096  # blocks

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{% if 'text' in part %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tensor_type(mix: str, name: str, layer: int, shape: Shape) -> T:
    """Chooses a tensor's type in the named mix. Q4_K_M's total size is within 1% of llama-quantize's."""
    if name == "output" or (name == "token_embd" and shape.tied):
        return HEADS.get(mix, T.Q6_K)
    if name == "token_embd" and mix in TABLES:
        return TABLES[mix]
    if not mix.endswith("_K_M"):
        return T[mix]
    eighth = shape.layers // 8
    more_bits = layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2
    if more_bits and name.startswith(("ffn_down", "attn_v", "attn_qkv")):
        return T.Q6_K
    return T[mix.removesuffix("_M")]


def set_scale(blocks: np.ndarray, kind: T, scale: float) -> None:
    """Writes the factor that all of a block's values share, where its type keeps that."""
    if kind == T.NVFP4:  # four E4M3 numbers lead the block; up to 15, their bits count in steps of 2^-9
        blocks[:, :4] = np.clip(round(scale * 512), 1, 15)
    elif kind == T.IQ1_M:  # a float16, spread over the top four bits of the last four 16-bit words
        words, bits = blocks[:, -8:].view(np.uint16), np.float16(scale).view(np.uint16)
        words[:] = words & 0xFFF | (bits >> np.uint16([0, 4, 8, 12])) << 12
    else:
        raw = np.float16([scale, scale * CENTRES[kind]] if kind in CENTRES else [scale]).view(np.uint8)
        start = blocks.shape[1] - len(raw) if kind in (T.Q2_K, T.Q3_K, T.Q6_K) else 0
        blocks[:, start : start + len(raw)] = raw


@cache
def random_blocks(kind: T, cols: int) -> np.ndarray:
    """Makes blocks whose values have a variance of about 1 / cols, so that activations keep their size."""
    rng, (size, nbytes) = np.random.default_rng(cols), gguf.GGML_QUANT_SIZES[kind]
    if kind in (T.F16, T.BF16, T.Q8_0, T.Q4_0, T.Q4_1, T.Q5_0, T.Q5_1, T.MXFP4, T.TQ1_0, T.TQ2_0):
        values = rng.normal(0, cols**-0.5, (POOL, max(size, 32))).astype(np.float32)
        return gguf.quants.quantize(values, kind).view(np.uint8)
    blocks, trial = rng.integers(0, 256, (POOL, nbytes), dtype=np.uint8), 2**-6  # gguf cannot quantise these
    set_scale(blocks, kind, trial)
    set_scale(blocks, kind, trial * cols**-0.5 / float(gguf.quants.dequantize(blocks, kind).std()))
    return blocks


def random_matrix(rng: np.random.Generator, rows: int, cols: int, kind: T) -> np.ndarray:
    """Draws rows from a pool of random blocks, which is quick and leaves no two rows alike."""
    per_row = cols // max(gguf.GGML_QUANT_SIZES[kind][0], 32)
    return random_blocks(kind, cols)[rng.integers(0, POOL, (rows, per_row))].reshape(rows, -1)


def add_vocabulary(out: gguf.GGUFWriter) -> None:
    """Adds a vocabulary of bytes, byte pairs and letter runs: any text encodes and every id decodes."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in shown] + [chr(256 + i) for i in range(256 - len(shown))]
    letters = [chr(c) for c in range(97, 123)]
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    special += ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges, stems = [], ["\u0120", *letters]
    for stem in stems:
        for letter in letters:
            if len(tokens) < VOCAB - len(special):
                merges.append(f"{stem} {letter}")
                tokens.append(stem + letter)
                stems.append(stem + letter)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen35")
    out.add_token_list(tokens + special)
    out.add_token_types([1] * len(tokens) + [3] * len(special))
    out.add_token_merges(merges)
    out.add_eos_token_id(VOCAB - 1)
    out.add_chat_template(TEMPLATE)


def add_common_sizes(out: gguf.GGUFWriter, value_heads: int) -> None:
    """Writes what all published sizes share, and the DeltaNet's sizes, which follow from its heads."""
    out.add_context_length(262_144)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(1e7)
    out.add_rope_dimension_count(HEAD // 4)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(CONV)
    out.add_ssm_state_size(STATE)
    out.add_ssm_group_count(KEY_HEADS)
    out.add_ssm_time_step_rank(value_heads)
    out.add_ssm_inner_size(value_heads * STATE)
    out.add_full_attention_interval(4)


def write(size: str, mix: str, path: str, mtp: bool = False) -> None:
    s, rng = SHAPES[size], np.random.default_rng(0)
    inner, channels = s.value_heads * STATE, (2 * KEY_HEADS + s.value_heads) * STATE
    out = gguf.GGUFWriter(path, "qwen35moe" if s.experts else "qwen35")
    out.add_name(f"qwen3.5-{size}-shape")
    out.add_block_count(s.layers + mtp)
    if mtp:
        out.add_nextn_predict_layers(1)
    out.add_embedding_length(s.hidden)
    out.add_feed_forward_length(s.ffn)
    out.add_head_count(s.heads)
    out.add_head_count_kv(s.kv_heads)
    add_common_sizes(out, s.value_heads)
    if s.experts:
        out.add_expert_count(s.experts)
        out.add_expert_used_count(8)
        out.add_expert_feed_forward_length(s.ffn)
        out.add_expert_shared_feed_forward_length(s.ffn)
    add_vocabulary(out)

    def matrix(name: str, rows: int, cols: int, layer: int = -1, count: tuple[int, ...] = ()) -> None:
        kind = tensor_type(mix, name, layer, s)
        full = f"blk.{layer}.{name}.weight" if layer >= 0 else f"{name}.weight"
        data = random_matrix(rng, math.prod(count) * rows, cols, kind)
        out.add_tensor(full, data.reshape(*count, rows, -1), raw_dtype=kind)

    def floats(name: str, values: np.ndarray) -> None:
        out.add_tensor(name, values.astype(np.float32))

    matrix("token_embd", VOCAB, s.hidden)
    floats("output_norm.weight", np.ones(s.hidden))
    if not s.tied:
        matrix("output", VOCAB, s.hidden)
    for i in range(s.layers + mtp):
        floats(f"blk.{i}.attn_norm.weight", np.ones(s.hidden))
        floats(f"blk.{i}.post_attention_norm.weight", np.ones(s.hidden))
        if i == s.layers:
            matrix("nextn.eh_proj", s.hidden, 2 * s.hidden, i)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                floats(f"blk.{i}.nextn.{name}.weight", np.ones(s.hidden))
        if i < s.layers and (i + 1) % 4:
            matrix("attn_qkv", channels, s.hidden, i)
            matrix("attn_gate", inner, s.hidden, i)
            matrix("ssm_alpha", s.value_heads, s.hidden, i)
            matrix("ssm_beta", s.value_heads, s.hidden, i)
            matrix("ssm_out", s.hidden, inner, i)
            floats(f"blk.{i}.ssm_conv1d.weight", rng.normal(0, 0.5, (channels, CONV)))
            floats(f"blk.{i}.ssm_a", -np.exp(rng.uniform(-5, 1, s.value_heads)))
            floats(f"blk.{i}.ssm_dt.bias", rng.normal(-1, 1, s.value_heads))
            floats(f"blk.{i}.ssm_norm.weight", np.ones(STATE))
        else:
            matrix("attn_q", 2 * s.heads * HEAD, s.hidden, i)
            matrix("attn_k", s.kv_heads * HEAD, s.hidden, i)
            matrix("attn_v", s.kv_heads * HEAD, s.hidden, i)
            matrix("attn_output", s.hidden, s.heads * HEAD, i)
            floats(f"blk.{i}.attn_q_norm.weight", np.ones(HEAD))
            floats(f"blk.{i}.attn_k_norm.weight", np.ones(HEAD))
        for suffix, count in {"_shexp": (), "_exps": (s.experts,)}.items() if s.experts else [("", ())]:
            matrix(f"ffn_gate{suffix}", s.ffn, s.hidden, i, count)
            matrix(f"ffn_up{suffix}", s.ffn, s.hidden, i, count)
            matrix(f"ffn_down{suffix}", s.hidden, s.ffn, i, count)
        if s.experts:
            floats(f"blk.{i}.ffn_gate_inp.weight", rng.normal(0, s.hidden**-0.5, (s.experts, s.hidden)))
            floats(f"blk.{i}.ffn_gate_inp_shexp.weight", rng.normal(0, s.hidden**-0.5, s.hidden))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("path")
    parser.add_argument("--mtp", action="store_true", help="add a draft head")
    write(**vars(parser.parse_args()))
