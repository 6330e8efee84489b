"""Makes the benchmark's model files, prompts and images."""

import io
import random
import re
from contextlib import closing
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from PIL import Image

from bench.models import shape_mmproj, shape_model
from bench.models.shape_model import CHAIN, FIRST, VOCAB
from hybrid.kernels.weight_types import Type, dequantize
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.pooling import ANSWERS, POOLING_TYPES
from hybrid.text.embedding import RERANK_CLOSING, RERANK_INSTRUCTION, RERANK_OPENING

ACCEPT = 0.7
SMALL, MEDIUM = "0.8b-Q4_K_M-accept", "4b-Q4_K_M-accept"
MMPROJ, EMBEDDER, RERANKER = "0.8b-mmproj", "0.6b-embedding", "0.6b-reranker"
NAME = re.compile(
    rf"(?P<size>{'|'.join(shape_model.SHAPES)})(-(?P<layers>\d+)layers)?"
    rf"-(?P<mix>{'|'.join(shape_model.MIXES)})(?P<accept>-accept)?(?P<rotated>-rotated)?"
)


def write_model(name: str, path: str) -> None:
    if found := NAME.fullmatch(name):
        shape_model.write(
            found["size"],
            found["mix"],
            path,
            accept=ACCEPT if found["accept"] else None,
            rotated=bool(found["rotated"]),
            layers=int(found["layers"] or 0),
        )
    elif name == MMPROJ:
        shape_mmproj.write("0.8b", path)
    else:
        write_qwen3({EMBEDDER: "last", RERANKER: "rank"}[name], path)


def write_qwen3(pooling: str, path: str) -> None:
    """Writes the shape that Qwen3-Embedding-0.6B and Qwen3-Reranker-0.6B share, in Q8_0."""
    layers, hidden, ffn, heads, kv_heads, head = 28, 1024, 3072, 16, 8, 128
    keys = {"block_count": layers, "context_length": 32_768, "pooling_type": POOLING_TYPES[pooling]}
    keys |= {"embedding_length": hidden, "feed_forward_length": ffn, "rope.freq_base": 1e6}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    keys |= {"attention.key_length": head, "attention.value_length": head}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    layer |= {"attn_q": (heads * head, hidden), "attn_output": (hidden, heads * head)}
    layer |= {"attn_k": (kv_heads * head, hidden), "attn_v": (kv_heads * head, hidden)}
    layer |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    shapes = {"token_embd": (VOCAB, hidden), "output_norm": (hidden,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    with closing(gguf.GGUFWriter(path, "qwen3")) as out:
        shape_model.add_vocabulary(out)
        shape_model.add_keys(out, {f"qwen3.{key}": value for key, value in keys.items()})
        if pooling == "rank":
            shapes["cls.output"] = (len(ANSWERS), hidden)
            out.add_classifier_output_labels(ANSWERS)
            question = f"<Instruct>: {RERANK_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}"
            out.add_string("tokenizer.chat_template.rerank", RERANK_OPENING + question + RERANK_CLOSING)
        for name, shape in shapes.items():
            if len(shape) == 1:
                out.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            else:
                blocks = shape_model.random_matrix(rng, shape, Type.Q8_0, 1.0)
                out.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(1 << 22)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def tokens(rng: random.Random, count: int) -> list[int]:
    """Makes a prompt whose last token starts a scripted reply, and whose others no reply repeats."""
    others = [rng.randrange(FIRST + 3 * CHAIN, 200_000) for _ in range(count - 1)]
    return [*others, rng.randrange(FIRST, FIRST + CHAIN - 1000)]


def fair_starts(path: Path, reply: int) -> list[int]:
    """Gives tokens that start separate scripted replies, first those of which the MTP head guesses ACCEPT.

    Over a short reply from any token, it might guess half or nearly all.
    """
    decoys = read_gguf(path).tensors["output.weight"].rows(np.arange(CHAIN) + FIRST + 1 + CHAIN)
    guessed = ~dequantize(decoys.data, decoys.type).any(axis=1)
    starts = sorted(range(0, CHAIN - reply, reply), key=lambda at: abs(guessed[at:][:reply].mean() - ACCEPT))
    return [FIRST + at for at in starts]


def text(rng: random.Random, count: int) -> str:
    """Makes `count` words, each one token of the shapes' vocabulary that can start a scripted reply."""
    return "".join(f" {rng.choice(ascii_lowercase[2:])}{rng.choice(ascii_lowercase)}" for _ in range(count))


def photo(seed: int, width: int, height: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    with io.BytesIO() as file:
        Image.fromarray(coarse).resize((width, height)).save(file, "JPEG")
        return file.getvalue()
