"""Writes a GGUF with a published model's exact shapes and random weights.

Speed depends on shapes and quantisation types, not on what the weights mean, so this file stands in for the
real one in benchmarks. llama.cpp loads it too.

    python -m bench.models.shape_model 0.8b Q4_K_M out.gguf
    python -m bench.models.shape_model 4b Q4_K_M out.gguf --accept 0.7
    python -m bench.models.shape_model 27b Q2_0 out.gguf --rotated --layers 8

With --accept the layers add almost nothing, so that at temperature 0 token t is followed by t + 1 from 1000
to 5000, and the MTP head guesses that share of them. Every runtime sees that acceptance, at the true cost.
Those tokens choose their experts at random. A second run, from 10,000 to 14,000, has a trained model's
locality: of 256 experts, a layer's latest 64 and 128 hold about 69% and 80% of a token's. Time it undrafted.
"""

import argparse
import math
from collections.abc import Iterable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from hybrid.kernels.tensor import Tensor
from hybrid.kernels.weight_types import Type as T
from hybrid.kernels.weight_types import dequantize, quantize
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.tensors import file_name
from hybrid.models.qwen4 import NGRAM_TABLE
from hybrid.models.registry import read_config, survey
from hybrid.models.weights import Weights, read_weights

VOCAB, HEAD, STATE, KEY_HEADS, CONV = 248_320, 256, 128, 16, 4
FIRST, CHAIN = 1000, 4000  # the tokens that --accept scripts
LOCAL_FIRST = 10_000  # of the run whose neighbours share experts
TOPIC_SHARE, TOPIC_MEMORY = 0.75, 0.9  # of such a token's variance, and what the next keeps of that part
NGRAM_HEADS, NGRAM_ROWS, NGRAM_WIDTH = 16, 250_007, 160  # an eightieth of each head's published rows
ROTATED = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out")
ROTATED += ("ffn_gate", "ffn_up", "ffn_down", "output")

Script = dict[str, dict[int, np.ndarray]]  # runs of some tensors' rows, by the first row of each


class Shape(NamedTuple):
    hidden: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    tied: bool
    experts: int = 0
    top_k: int = 8
    streams: int = 1
    vocab: int = VOCAB


SHAPES = {
    "0.8b": Shape(1024, 24, 3584, 8, 2, 16, True),
    "2b": Shape(2048, 24, 6144, 8, 2, 16, True),
    "4b": Shape(2560, 32, 9216, 16, 4, 32, True),
    "9b": Shape(4096, 32, 12288, 16, 4, 32, False),
    "27b": Shape(5120, 64, 17408, 24, 4, 48, False),
    "moe": Shape(2048, 8, 512, 16, 2, 32, False, experts=256),  # 8 of 35B-A3B's 40 layers
    "35b": Shape(2048, 40, 512, 16, 2, 32, False, experts=256),
    "flash-next": Shape(2560, 4, 640, 24, 2, 48, False, experts=512, top_k=10, streams=4),  # 4 of 48 layers
}
LOW_BIT = ("Q1_0", "Q2_0", "PQ2_0", "PTQ1_0")
MIXES = (
    *("Q4_K_M", "Q5_K_M", "Q4_0", "Q8_0", "F16", "Q2_K", "Q3_K", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"),
    *("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
    *("Q4_1", "Q5_0", "Q5_1", "Q6_K", "IQ4_NL", "BF16"),
    *LOW_BIT,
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
# What it chooses where a type's blocks do not divide a row, if that is not IQ4_NL.
NARROWER = {T.Q4_K: T.Q5_0, T.Q5_K: T.Q5_1, T.Q6_K: T.Q8_0}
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
    """Chooses a matrix's type in the named mix. Q4_K_M's total size is within 1% of llama-quantize's.

    A mix that is named after one type holds it throughout, except in the head and the tables. The low-bit
    ones follow Bonsai, whose head has that type too, and ISTA's Flash-Next, whose stream matrices are BF16.
    """
    if name == NGRAM_TABLE:
        return T.IQ4_NL
    if mix in LOW_BIT:
        return T.BF16 if "hc_" in name else T[mix]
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
        start = blocks.shape[1] - len(raw) if kind in (T.Q2_K, T.Q3_K, T.Q6_K, T.PTQ1_0) else 0
        blocks[:, start : start + len(raw)] = raw


@cache
def random_blocks(kind: T, spread: float) -> np.ndarray:
    """Makes blocks whose values have this standard deviation."""
    rng = np.random.default_rng(0)
    if kind in (T.F16, T.BF16, T.Q8_0, T.Q4_0, T.Q4_1, T.Q5_0, T.Q5_1, T.MXFP4, T.TQ1_0, T.TQ2_0):
        return quantize(rng.normal(0, spread, (POOL, max(kind.block, 32))).astype(np.float32), kind)
    blocks, trial = rng.integers(0, 256, (POOL, kind.block_bytes), np.uint8), 2**-6  # gguf cannot write these
    if kind in (T.Q2_0, T.PQ2_0):  # ternary codes, whose mean is zero
        blocks = (rng.integers(0, 3, (*blocks.shape, 4)) << [0, 2, 4, 6]).sum(axis=2).astype(np.uint8)
    set_scale(blocks, kind, trial)
    set_scale(blocks, kind, trial * spread / float(dequantize(blocks, kind).std()))
    return blocks


def random_matrix(rng: np.random.Generator, shape: tuple[int, ...], kind: T, gain: float) -> np.ndarray:
    """Draws rows from a pool of random blocks, which is quick and leaves no two rows alike.

    With a gain of 1, activations keep their size.
    """
    rows, columns = math.prod(shape[:-1]), shape[-1]
    picks = rng.integers(0, POOL, (rows, columns // max(kind.block, 32)), np.uint16)
    return random_blocks(kind, gain * columns**-0.5)[picks].reshape(rows, -1)


def random_floats(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if "norm" in name:
        return np.ones(shape)
    if name == "ssm_a":
        return -np.exp(rng.uniform(-5, 1, shape))
    return rng.normal(-1, 1, shape) if name == "ssm_dt.bias" else rng.normal(0, shape[-1] ** -0.5, shape)


def q6_k(values: np.ndarray) -> np.ndarray:
    """Encodes rows as Q6_K blocks with one scale for all."""
    d = np.float16(np.abs(values).max() / 31)
    q = (np.rint(values / d) + 32).astype(np.uint8).reshape(-1, 2, 4, 32)
    low = np.concatenate([q[:, :, 0] & 15 | q[:, :, 2] << 4, q[:, :, 1] & 15 | q[:, :, 3] << 4], axis=2)
    high = sum((q[:, :, i] >> 4) << 2 * i for i in range(4)).astype(np.uint8).reshape(-1, 64)
    tail = np.tile(np.concatenate([np.ones(16, np.uint8), np.array([d]).view(np.uint8)]), (len(q), 1))
    return np.concatenate([low.reshape(-1, 128), high, tail], axis=1).reshape(len(values), -1)


def chain(rng: np.random.Generator, hidden: int, accept: float) -> Script:
    """Makes the rows that script the reply.

    The MTP head sees only half of an embedding. Where it is to miss, a decoy matches that half better.
    """
    codes, half = rng.choice([-1.0, 1.0], (CHAIN, hidden)), np.arange(hidden) < hidden // 2
    decoys = codes * half * 1.5 * (rng.random((CHAIN, 1)) >= accept)
    own, topics = rng.choice([-1.0, 1.0], (CHAIN, hidden)), rng.normal(size=(CHAIN, hidden))
    for at in range(1, CHAIN):
        topics[at] = TOPIC_MEMORY * topics[at - 1] + math.sqrt(1 - TOPIC_MEMORY**2) * topics[at]
    local = math.sqrt(TOPIC_SHARE) * topics + math.sqrt(1 - TOPIC_SHARE) * own
    return {
        "token_embd": {FIRST: codes, LOCAL_FIRST: local},
        "output": {
            FIRST + 1: np.concatenate([codes, decoys]) * 40 / hidden,
            LOCAL_FIRST + 1: own * 80 / hidden,
        },
        "nextn.eh_proj": {0: np.concatenate([np.diag(half * 1.0), np.zeros((hidden, hidden))], axis=1)},
    }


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


def model_keys(s: Shape, mtp: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": s.layers + mtp,
        "context_length": 262_144,
        "embedding_length": s.hidden,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": HEAD // 4,
        "rope.dimension_sections": np.int32([11, 11, 10, 0]),
        "ssm.conv_kernel": CONV,
        "ssm.state_size": STATE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": s.value_heads,
        "ssm.inner_size": s.value_heads * STATE,
        "full_attention_interval": 4,
    }
    if mtp:
        keys["nextn_predict_layers"] = 1
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": s.top_k}
        keys |= {"expert_feed_forward_length": s.ffn, "expert_shared_feed_forward_length": s.ffn}
    if s.streams > 1:
        keys |= {
            "hyper_connection.count": s.streams,
            "hyper_connection.low_rank": 320,
            "attention.indexer.head_count": 4,
            "attention.indexer.key_length": 128,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": np.int32([4 * (i % 4 == 3) for i in range(s.layers)] + [4] * mtp),
            "ple.layers": np.int32([1]),
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": NGRAM_HEADS // 2,
            "ple.conv_kernel": CONV,
            "ple.eos_token_id": VOCAB - 3,
            "ple.image_token_id": VOCAB - 4,
            "ple.layer_multipliers": np.random.default_rng(0).integers(1 << 44, size=3, dtype=np.uint64) | 1,
            "ple.head_offsets": np.arange(NGRAM_HEADS, dtype=np.uint64) * NGRAM_ROWS,
            "ple.head_vocab_sizes": np.full(NGRAM_HEADS, NGRAM_ROWS, np.uint64),
            "embedding_length_per_layer_input": NGRAM_WIDTH,
        }
    architecture = "qwen4exp" if s.streams > 1 else "qwen35moe" if s.experts else "qwen35"
    return {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}


def rotation_keys(tensors: Iterable[Tensor], tied: bool) -> dict[str, Any]:
    """Says that the matrices are rotated, as Bonsai 2's are."""
    rotated = [tensor for tensor in tensors if place_of(tensor.name)[1] in ROTATED]
    widths = sorted({tensor.shape[-1] for tensor in rotated})
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": math.gcd(1024, *widths),
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "gdn_v_grouped": True,
        "weight_names": [tensor.name for tensor in rotated],
        "inverse_weight_names": ["token_embd.weight"],
        "sign_mode": "explicit",
        "sign_widths": np.int32(widths),
        "sign_values": np.random.default_rng(0).choice(np.int32([-1, 1]), sum(widths)),
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def place_of(name: str) -> tuple[int, str]:
    """Gives a tensor's layer, or -1, and its name there."""
    name = name.removesuffix(".weight")
    return (int(name.split(".")[1]), name.split(".", 2)[2]) if name.startswith("blk.") else (-1, name)


def blank(name: str, kind: T, shape: tuple[int, ...]) -> Tensor:
    """Makes a tensor of zeros that takes no memory."""
    row_bytes = shape[-1] // kind.block * kind.block_bytes
    return Tensor(name, kind, np.broadcast_to(np.uint8(0), (*shape[:-1], row_bytes)))


def header(s: Shape, mix: str, mtp: bool = False, rotated: bool = False) -> Weights:
    """Returns the model with blank tensors and no vocabulary."""
    metadata = model_keys(s, mtp)
    tables = {"token_embd": (s.vocab, s.hidden), NGRAM_TABLE: (NGRAM_HEADS * NGRAM_ROWS, NGRAM_WIDTH)}
    stubs = {file_name(name): blank(name, T.F32, shape) for name, shape in tables.items()}
    config = read_config(ModelFile((Path("shape.gguf"),), metadata, stubs))
    manifest = survey(config, mtp, {} if s.tied else {"output": stubs["token_embd.weight"]})
    tensors = {}
    for name, shape in (manifest.shapes | manifest.lookups).items():
        layer, short = place_of(name)
        in_floats = name in manifest.constants or short.startswith("ffn_gate_inp")
        kind = T.F32 if in_floats else tensor_type(mix, short, layer, s)
        kind = NARROWER.get(kind, T.IQ4_NL) if shape[-1] % kind.block else kind
        tensors[file_name(name)] = blank(file_name(name), kind, shape)
    metadata |= rotation_keys(tensors.values(), s.tied) if rotated else {}
    return read_weights(ModelFile((Path("shape.gguf"),), metadata, tensors))


def add_keys(out: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    kinds = gguf.GGUFValueType
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            out.add_key_value(key, value.tolist(), kinds.ARRAY, kinds[value.dtype.name.upper()])
        elif key != "general.architecture":
            out.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))


def fill(out: gguf.GGUFWriter, file: ModelFile, rng: np.random.Generator, scripted: Script) -> None:
    """Writes a header's keys, and random weights in place of its blank ones, a tensor at a time."""
    add_keys(out, dict(file.metadata))
    tensors = [
        blank(t.name, T.Q6_K, t.shape) if place_of(t.name)[1] in scripted else t
        for t in file.tensors.values()
    ]
    for t in tensors:
        out.add_tensor_info(t.name, t.shape, np.dtype("f4"), t.data.nbytes, t.type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for t in tensors:
        name = place_of(t.name)[1]
        if t.type == T.F32:
            data = random_floats(rng, name, t.shape).astype(np.float32)
        else:
            quiet = scripted and name.startswith(("ssm_out", "attn_output", "ffn_down"))
            data = random_matrix(rng, t.shape, t.type, 0.05 if quiet else 1.0)
        for first, values in scripted.get(name, {}).items():
            data[first : first + len(values)] = q6_k(values)
        out.write_tensor_data(data)


def write(
    size: str,
    mix: str,
    path: str,
    mtp: bool = False,
    accept: float | None = None,
    rotated: bool = False,
    layers: int | None = None,
) -> None:
    s, rng = SHAPES[size]._replace(layers=layers or SHAPES[size].layers), np.random.default_rng(0)
    scripted = {} if accept is None else chain(rng, s.hidden, accept)
    if scripted and (rotated or s.streams > 1):
        raise SystemExit("--accept cannot script a model that is rotated, or has several residual streams")
    file = header(s._replace(tied=s.tied and not scripted), mix, mtp or bool(scripted), rotated).file
    with closing(gguf.GGUFWriter(path, file.metadata["general.architecture"])) as out:
        out.add_name(f"qwen3.5-{size}-shape")
        add_vocabulary(out)
        fill(out, file, rng, scripted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("path")
    parser.add_argument("--mtp", action="store_true", help="add a draft head")
    parser.add_argument(
        "--accept", type=float, help="script the reply, and give a draft head this acceptance"
    )
    parser.add_argument(
        "--rotated", action="store_true", help="declare a Hadamard rotation, as Bonsai 2 does"
    )
    parser.add_argument("--layers", type=int, help="write this many layers, a multiple of 4")
    write(**vars(parser.parse_args()))
