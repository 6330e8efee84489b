"""Writes a GGUF whose recurrent state and KV cache have a published model's sizes, with few weights.

The cache's costs depend on those two sizes alone: 50 MiB and 32 KiB a token for the 9B. The weights are
random, and the vocabulary and chat template are those of `demo`.

    python -m bench.models.thin_model 9b out.gguf
"""

import argparse
from pathlib import Path

import gguf
import numpy as np

import hybrid
from bench.models.shape_model import CONV, HEAD, KEY_HEADS, SHAPES, STATE, add_common_sizes

HIDDEN = 32  # one Q8_0 block, and the feed-forward width too


def add_vocabulary(out: gguf.GGUFWriter) -> int:
    """Copies the tokenizer and template of `demo`, and returns the vocabulary's size."""
    fields = gguf.GGUFReader(Path(hybrid.__file__).with_name("data") / "demo.gguf").fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            out.add_key_value(name, field.contents(), *field.types[:2])
    return len(fields["tokenizer.ggml.tokens"].data)


def write(size: str, path: Path | str, seed: int = 0) -> None:
    s, rng = SHAPES[size], np.random.default_rng(seed)
    inner, channels = s.value_heads * STATE, (2 * KEY_HEADS + s.value_heads) * STATE
    width = s.kv_heads * HEAD  # one query head for each KV head makes attention as cheap as it can be
    out = gguf.GGUFWriter(path, "qwen35")
    out.add_name(f"qwen3.5-{size}-thin")
    out.add_block_count(s.layers)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(HIDDEN)
    out.add_head_count(s.kv_heads)
    out.add_head_count_kv(s.kv_heads)
    add_common_sizes(out, s.value_heads)
    vocab = add_vocabulary(out)

    def matrix(name: str, rows: int, columns: int = HIDDEN) -> None:
        kind, values = gguf.GGMLQuantizationType.Q8_0, rng.normal(0, columns**-0.5, (rows, columns))
        out.add_tensor(f"{name}.weight", gguf.quants.quantize(np.float32(values), kind), raw_dtype=kind)

    def floats(name: str, values: np.ndarray) -> None:
        out.add_tensor(name, values.astype(np.float32))

    matrix("token_embd", vocab)
    floats("output_norm.weight", np.ones(HIDDEN))
    for layer in range(s.layers):
        block = f"blk.{layer}"
        if (layer + 1) % 4:
            matrices = {"attn_qkv": channels, "attn_gate": inner}
            matrices |= dict.fromkeys(("ssm_alpha", "ssm_beta"), s.value_heads)
            norms = {"ssm_norm": STATE}
            matrix(f"{block}.ssm_out", HIDDEN, inner)
            floats(f"{block}.ssm_conv1d.weight", rng.normal(0, 0.5, (channels, CONV)))
            floats(f"{block}.ssm_a", -np.exp(rng.uniform(-5, 1, s.value_heads)))
            floats(f"{block}.ssm_dt.bias", rng.normal(-1, 1, s.value_heads))
        else:
            matrices = {"attn_q": 2 * width, "attn_k": width, "attn_v": width}
            norms = {"attn_q_norm": HEAD, "attn_k_norm": HEAD}
            matrix(f"{block}.attn_output", HIDDEN, width)
        for name, rows in (matrices | dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), HIDDEN)).items():
            matrix(f"{block}.{name}", rows)
        for name, length in (norms | {"attn_norm": HIDDEN, "post_attention_norm": HIDDEN}).items():
            floats(f"{block}.{name}.weight", np.ones(length))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("path")
    write(**vars(parser.parse_args()))
