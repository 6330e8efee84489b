"""Defines the demo's vision encoder in torch, for training on plain images, and writes it as an mmproj."""

from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.train_demo.network import HIDDEN

WIDTH, FFN, HEADS, TABLE, PATCH = 48, 96, 2, 6, 16
EPS = 1e-6


class VisionEncoder(nn.Module):
    """One block. A patch counts only by its mean colour, and attention stays zero: it is not needed."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embd = nn.Linear(3, WIDTH)
        self.table = nn.Parameter(torch.randn(WIDTH, TABLE, TABLE) * 0.7)
        self.ln2, self.post_ln = nn.LayerNorm(WIDTH, EPS), nn.LayerNorm(WIDTH, EPS)
        self.ffn_up, self.ffn_down = nn.Linear(WIDTH, FFN), nn.Linear(FFN, WIDTH)
        self.mm0, self.mm2 = nn.Linear(4 * WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, HIDDEN)

    def forward(self, colours: Tensor, rows: int, columns: int) -> Tensor:
        """Turns [images, 3], from -1 to 1, into [images, rows * columns, HIDDEN]."""
        table = F.interpolate(self.table[None], (2 * rows, 2 * columns), mode="bilinear", align_corners=True)
        table = table.reshape(WIDTH, rows, 2, columns, 2).permute(1, 3, 2, 4, 0).reshape(-1, WIDTH)
        x = self.patch_embd(colours)[:, None] + table
        x = x + self.ffn_down(F.gelu(self.ffn_up(self.ln2(x)), approximate="tanh"))
        return self.mm2(F.gelu(self.mm0(self.post_ln(x).reshape(len(x), -1, 4 * WIDTH))))

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        kernel = (self.patch_embd.weight / (2 * PATCH**2))[..., None, None].repeat(1, 1, PATCH, PATCH)
        made = {"v.patch_embd.weight": kernel, "v.patch_embd.weight.1": kernel}
        made |= {"v.patch_embd.bias": self.patch_embd.bias, "v.position_embd.weight": self.table.flatten(1).T}
        for name, rows in (("attn_qkv", 3 * WIDTH), ("attn_out", WIDTH)):
            made |= {
                f"v.blk.0.{name}.weight": torch.zeros(rows, WIDTH),
                f"v.blk.0.{name}.bias": torch.zeros(rows),
            }
        layers = {
            "v.blk.0.ln1": nn.LayerNorm(WIDTH),
            "v.post_ln": self.post_ln,
            "mm.0": self.mm0,
            "mm.2": self.mm2,
        }
        layers |= {f"v.blk.0.{name}": getattr(self, name) for name in ("ln2", "ffn_up", "ffn_down")}
        return made | {
            f"{name}.{part}": x for name, each in layers.items() for part, x in each.state_dict().items()
        }


def write(path: Path, vision: VisionEncoder) -> None:
    out = gguf.GGUFWriter(path, "clip")
    out.add_type("mmproj")
    out.add_name("demo")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_bool("clip.has_vision_encoder", True)
    out.add_string("clip.projector_type", "qwen3vl_merger")
    out.add_bool("clip.use_gelu", True)
    sizes = {
        "projection_dim": HIDDEN,
        "image_size": TABLE * PATCH,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN,
        "block_count": 1,
        "attention.head_count": HEADS,
        "spatial_merge_size": 2,
    }
    for key, size in sizes.items():
        out.add_uint32(f"clip.vision.{key}", size)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", EPS)
    out.add_array("clip.vision.image_mean", [0.5] * 3)
    out.add_array("clip.vision.image_std", [0.5] * 3)
    for name, values in vision.tensors().items():
        narrow = values.ndim > 1 and "position" not in name
        out.add_tensor(name, (values.half() if narrow else values).detach().contiguous().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
