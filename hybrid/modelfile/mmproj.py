"""Reads a vision encoder's sizes and checked tensors, from an mmproj or from inside Ollama's model file."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys, shown
from hybrid.modelfile.tensors import Shapes, Tensors, refuse_the_rest, take

PROJECTOR = "qwen3vl_merger"
BUNDLING = ("qwen35", "qwen35moe")  # the architectures whose files from Ollama hold the encoder too
PATCH, MERGE = 16, 2  # a patch's side in pixels, and a token's in patches
FRAMES = ("v.patch_embd", "v.patch_embd.weight.1")  # the kernel for each of a patch's two frames
MAX_HEAD_SIZE = 256  # the kernels rely on it

# Parts of a tensor's name in Ollama's files and in transformers, and what llama.cpp calls them.
RENAMED = {
    "patch_embed.proj": "patch_embd",
    "patch_embed": "patch_embd",
    "pos_embed": "position_embd",
    "v.merger.norm": "v.post_ln",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
    "blocks": "blk",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


@dataclass(frozen=True)
class VisionConfig:
    blocks: int
    width: int
    ffn: int
    heads: int
    table_side: int  # of the square table of position embeddings
    output: int  # the language model's hidden size
    eps: float
    mean: tuple[float, ...]  # of each colour, on a scale of 0 to 1
    std: tuple[float, ...]

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class VisionWeights:
    """Holds a vision encoder's checked tensors under llama.cpp's names without `.weight`."""

    file: ModelFile
    config: VisionConfig
    tensors: Mapping[str, Tensor]

    @property
    def size(self) -> int:
        """The tensors' bytes in the file."""
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())


def has_vision(file: ModelFile) -> bool:
    return any(name.startswith("v.") for name in file.tensors)


def is_foreign(file: ModelFile) -> bool:
    """Says whether this is the mmproj of another family of models, such as Gemma or Qwen3-VL."""
    is_ours = str(file.metadata.get("general.architecture")) in BUNDLING or projector_of(file) == PROJECTOR
    return not is_ours or any("deepstack" in name for name in file.tensors)


def projector_of(file: ModelFile) -> str:
    return str(file.metadata.get("clip.projector_type", file.metadata.get("clip.vision.projector_type")))


def read_mmproj(file: ModelFile) -> VisionWeights:
    """Reads the header alone; tensors are views of the mapped file."""
    try:
        found = {common_name(name): t for name, t in file.tensors.items() if name.startswith(("v.", "mm."))}
        config = read_vision_config(file, found)
        return VisionWeights(file, config, gather(found, config))
    except ModelError as error:
        raise ModelError(f"{file.paths[0]}: {error}") from None


def common_name(name: str) -> str:
    """Returns the name that llama.cpp's converter gives this tensor, without `.weight`."""
    for theirs, ours in RENAMED.items():
        name = name.replace(f"{theirs}.", f"{ours}.")
    return name.removesuffix(".weight")


def read_vision_config(file: ModelFile, found: Tensors) -> VisionConfig:
    architecture = str(file.metadata.get("general.architecture"))
    if architecture == "clip":
        if (projector := projector_of(file)) != PROJECTOR:
            raise ModelError(f"clip.projector_type is {shown(projector)}; only {PROJECTOR} is implemented")
        if file.metadata.get("clip.use_gelu", True) is not True:
            raise ModelError("clip.use_gelu is not true; only GELU is implemented")
    elif architecture not in BUNDLING or not found:
        raise ModelError("this is not an mmproj file, and it holds no Qwen3.5 vision encoder")
    if any("deepstack" in name for name in found):
        raise ModelError("this vision encoder has deepstack layers, so it is Qwen3-VL's and not Qwen3.5's")

    def rows(name: str) -> int:
        if name not in found or len(found[name].shape) != 2:
            raise ModelError(f"the matrix {name}.weight is missing")
        return found[name].shape[0]

    keys = Keys(file.metadata, f"{architecture}.vision")
    keys.only("patch_size", PATCH)
    keys.only("spatial_merge_size", MERGE)
    c = VisionConfig(
        blocks=keys.size("block_count", most=len(found)),
        width=keys.size("embedding_length"),
        ffn=rows("v.blk.0.ffn_up"),  # Ollama's files may have no key for these three
        table_side=math.isqrt(rows("v.position_embd")),
        output=rows("mm.2"),
        heads=keys.size("attention.head_count"),
        eps=keys.positive("attention.layer_norm_epsilon", 1e-6),
        mean=colours(keys, "image_mean", least=-1),
        std=colours(keys, "image_std", least=0),
    )
    if c.width % (4 * c.heads) or c.head_size > MAX_HEAD_SIZE:
        raise ModelError(
            f"a vision encoder of width {c.width} cannot have {c.heads} heads: "
            f"their size must be a multiple of 4, up to {MAX_HEAD_SIZE}"
        )
    return c


def colours(keys: Keys, key: str, least: int) -> tuple[float, ...]:
    values = keys.get(key, np.full(3, 0.5))
    if (
        not isinstance(values, np.ndarray)
        or len(values) != 3
        or not all(least < v < math.inf for v in values)
    ):
        raise ModelError(
            f"{keys.architecture}.{key} is {shown(values)}; it must be three numbers over {least}"
        )
    return tuple(values.tolist())


def vision_shapes(c: VisionConfig) -> Shapes:
    merged = MERGE**2 * c.width
    block: Shapes = {"ln1": (c.width,), "ln2": (c.width,), "attn_out": (c.width, c.width)}
    block |= {"attn_qkv": (3 * c.width, c.width), "ffn_up": (c.ffn, c.width), "ffn_down": (c.width, c.ffn)}
    shapes = {f"v.blk.{i}.{name}": shape for i in range(c.blocks) for name, shape in block.items()}
    shapes |= {"v.post_ln": (c.width,), "mm.0": (merged, merged), "mm.2": (c.output, merged)}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    shapes |= dict.fromkeys(FRAMES, (c.width, 3, PATCH, PATCH))
    return shapes | {"v.patch_embd.bias": (c.width,), "v.position_embd": (c.table_side**2, c.width)}


def gather(found: Tensors, c: VisionConfig) -> Tensors:
    """Checks every tensor.

    Each block's `attn_qkv` becomes `attn_q`, `attn_k` and `attn_v`, which is how Ollama stores it.
    """
    split_frames(found, c.width)
    tensors: Tensors = {}
    for name, shape in vision_shapes(c).items():
        if not re.search(r"attn_qkv(\.bias)?$", name):
            tensors[name] = take(found, name, shape)
            continue
        parts = [name.replace("qkv", part) for part in "qkv"]
        if name not in found and parts[0] in found:
            tensors |= {part: take(found, part, (c.width, *shape[1:])) for part in parts}
        else:
            whole = take(found, name, shape)
            thirds = (replace(whole, data=data) for data in np.array_split(whole.data, 3))
            tensors |= dict(zip(parts, thirds, strict=True))
    refuse_the_rest(found)
    return tensors


def split_frames(found: Tensors, width: int) -> None:
    """Replaces one patch kernel for both frames, [width, colour, frame, y, x], with one for each frame."""
    both = found.get(FRAMES[0])
    if not both or FRAMES[1] in found or both.type not in (Type.F32, Type.F16, Type.BF16):
        return
    if math.prod(both.shape) == width * 3 * len(FRAMES) * PATCH**2:
        data = both.data.reshape(width, 3, len(FRAMES), PATCH, -1)
        found |= {name: replace(both, data=data[:, :, frame]) for frame, name in enumerate(FRAMES)}
