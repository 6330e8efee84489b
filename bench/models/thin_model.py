"""Writes a GGUF whose recurrent state and KV cache have a published model's sizes, with few weights.

The cache's costs depend on those two sizes alone: 50 MiB and 32 KiB a token for the 9B. The weights are
random, and the vocabulary and chat template are those of `demo`.

    python -m bench.models.thin_model 9b out.gguf
"""

import argparse
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

import hybrid
from bench.models.shape_model import SHAPES, fill, header

HIDDEN = 32  # one Q8_0 block, and the feed-forward width too


def add_vocabulary(out: gguf.GGUFWriter) -> int:
    """Copies the tokenizer and template of `demo`, and returns the vocabulary's size."""
    fields = gguf.GGUFReader(Path(hybrid.__file__).with_name("data") / "demo.gguf").fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            out.add_key_value(name, field.contents(), *field.types[:2])
    return len(fields["tokenizer.ggml.tokens"].data)


def write(size: str, path: Path | str, seed: int = 0) -> None:
    s = SHAPES[size]  # one query head for each KV head makes attention as cheap as it can be
    s = s._replace(hidden=HIDDEN, ffn=HIDDEN, heads=s.kv_heads, tied=True, experts=0, streams=1)
    with closing(gguf.GGUFWriter(path, "qwen35")) as out:
        out.add_name(f"qwen3.5-{size}-thin")
        file = header(s._replace(vocab=add_vocabulary(out)), "Q8_0").file
        fill(out, file, np.random.default_rng(seed), {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("path")
    write(**vars(parser.parse_args()))
