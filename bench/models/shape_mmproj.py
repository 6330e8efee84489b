"""Write an F16 mmproj GGUF with a published Qwen3.5 vision encoder's exact shapes and random weights.

It goes with shape_model.py's text model of the same size. Keys, names and types
are those that llama.cpp's converter writes, and llama.cpp loads it.

    python -m bench.models.shape_mmproj 0.8b mmproj.gguf
"""

import sys
from typing import NamedTuple

import gguf
import numpy as np

PATCH, GRID, MERGE = 16, 48, 2


class Shape(NamedTuple):
    width: int
    blocks: int
    ffn: int
    heads: int
    text_hidden: int


SHAPES = {
    "0.8b": Shape(768, 12, 3072, 12, 1024),
    "2b": Shape(1024, 24, 4096, 16, 2048),
    "4b": Shape(1024, 24, 4096, 16, 2560),
    "9b": Shape(1152, 27, 4304, 16, 4096),
    "27b": Shape(1152, 27, 4304, 16, 5120),
}


def write(size: str, path: str) -> None:
    s, rng = SHAPES[size], np.random.default_rng(0)
    out = gguf.GGUFWriter(path, "clip")
    out.add_type("mmproj")
    out.add_name(f"qwen3.5-{size}-shape")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_bool("clip.has_vision_encoder", True)
    out.add_string("clip.projector_type", "qwen3vl_merger")
    out.add_bool("clip.use_gelu", True)
    for key, value in {
        "projection_dim": s.text_hidden,
        "image_size": GRID * PATCH,
        "patch_size": PATCH,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "block_count": s.blocks,
        "attention.head_count": s.heads,
        "spatial_merge_size": MERGE,
    }.items():
        out.add_uint32(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    out.add_array("clip.vision.image_mean", [0.5] * 3)
    out.add_array("clip.vision.image_std", [0.5] * 3)
    out.add_array("clip.vision.is_deepstack_layers", [False] * s.blocks)

    def random(name: str, deviation: float, *shape: int, dtype: type = np.float32) -> None:
        out.add_tensor(name, (rng.standard_normal(shape, np.float32) * deviation).astype(dtype))

    def linear(name: str, rows: int, cols: int) -> None:
        random(f"{name}.weight", cols**-0.5, rows, cols, dtype=np.float16)
        random(f"{name}.bias", 0.02, rows)

    def norm(name: str) -> None:
        out.add_tensor(f"{name}.weight", np.ones(s.width, np.float32))
        random(f"{name}.bias", 0.02, s.width)

    for frame in ("", ".1"):
        random(
            f"v.patch_embd.weight{frame}", (6 * PATCH**2) ** -0.5, s.width, 3, PATCH, PATCH, dtype=np.float16
        )
    random("v.patch_embd.bias", 0.02, s.width)
    random("v.position_embd.weight", 0.5, GRID**2, s.width)
    for i in range(s.blocks):
        norm(f"v.blk.{i}.ln1")
        linear(f"v.blk.{i}.attn_qkv", 3 * s.width, s.width)
        linear(f"v.blk.{i}.attn_out", s.width, s.width)
        norm(f"v.blk.{i}.ln2")
        linear(f"v.blk.{i}.ffn_up", s.ffn, s.width)
        linear(f"v.blk.{i}.ffn_down", s.width, s.ffn)
    norm("v.post_ln")
    linear("mm.0", MERGE**2 * s.width, MERGE**2 * s.width)
    linear("mm.2", s.text_hidden, MERGE**2 * s.width)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(f"usage: shape_mmproj.py {{{','.join(SHAPES)}}} OUT.gguf")
    write(*sys.argv[1:])
