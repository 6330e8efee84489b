"""Decides which parts of a model go on the GPU, from its header and the GPU's memory.

The GPU takes the output head and the last layers, so that a dense model crosses over once. In a mixture of
experts the routed experts come last: they are most of the bytes, and the least of what a token reads.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu.formats import MAX_ROWS, PAGE, TILE_ROWS, packed_bytes
from hybrid.kernels.split import VISION
from hybrid.kernels.tensor import Tensor
from hybrid.models.builder import VERIFY_ROWS, Manifest
from hybrid.models.config import Config
from hybrid.models.draft_vocab import COMMON_END, CORE_LAST, SCRIPT_FIRST
from hybrid.models.weights import Weights
from hybrid.runtime.layout import snapshot_layout
from hybrid.settings import Settings

log = logging.getLogger("hybrid.gpu")

# The tokens of KV cache that the GPU holds without `--context-length`, and by which that grows.
CONTEXT_STEP = 32_768
POOLING_CONTEXT = 2048  # the same for an embedder or a reranker at first, which then doubles
DRIVER_BYTES = 384 << 20  # CUDA's own context
SPARE_BYTES = 384 << 20  # compiled kernels, graphs, the allocator's rounding, and data in transit
OVERHEAD = DRIVER_BYTES + SPARE_BYTES
SPLIT_SUMS_BYTES = 3 << 20  # of matmuls whose columns several programs share
INDEXER_BYTES = 48 << 20  # sparse attention's queries, scores and chosen positions
SMALL_BYTES = 64 << 10  # for each layer: its table of pages, frequencies and the like


@dataclass(frozen=True)
class Needs:
    """What the GPU must hold besides the model's layers."""

    context: int
    mtp: bool
    vision_bytes: int = 0  # without them, a vision encoder joins only a model that is whole on the GPU


@dataclass(frozen=True)
class Placement:
    layers: int
    gpu_layers: int  # the last ones; any at all come with the output head and the draft head
    cpu_experts: int  # the first so many layers' routed experts are on the host
    tied: bool = False  # whether the embedding table is the output head
    gpu_tower: bool = False
    gpu_context: int = 0  # the tokens whose keys and values the GPU can hold, in each sequence
    gpu_bytes: int = 0

    @classmethod
    def on_host(cls, c: Config) -> "Placement":
        return cls(c.layers, 0, c.layers if c.experts else 0)

    @property
    def cpu_layers(self) -> int:
        return self.layers - self.gpu_layers

    @property
    def cut(self) -> tuple[int, int, bool]:
        """All that decides which weights are where."""
        return self.gpu_layers, self.cpu_experts, self.gpu_tower

    def on_gpu(self, name: str) -> bool:
        """Says whether a tensor, or with `blk.N.` a layer's state, is on the GPU.

        An embedding table stays on the host unless it is the output head too, as a token reads only one row.
        """
        if not self.gpu_layers or name.endswith("embed_tokens"):
            return False
        if not name.startswith("blk."):
            return {"token_embd": self.tied, VISION: self.gpu_tower}.get(name, True)
        layer = min(int(name.split(".")[1]), self.layers - 1)  # the draft head goes with the last
        return layer >= (self.cpu_experts if name.endswith("_exps") else self.cpu_layers)

    def on_cpu(self, name: str) -> bool:
        return not self.on_gpu(name)

    def facts(self) -> dict[str, Any]:
        """Gives what `/health`, `/props` and `serve plan --json` show."""
        return {name: value for name, value in asdict(self).items() if name != "tied"}

    def __str__(self) -> str:
        if not self.gpu_layers:
            return f"all {self.layers} layers on the CPU"
        experts = f", but {self.cpu_experts} layers' experts on the CPU" if self.cpu_experts else ""
        return (
            f"{self.gpu_layers} of {self.layers} layers on the GPU{experts}; it holds "
            f"{format_bytes(self.gpu_bytes)}, with room for {self.gpu_context} tokens"
        )


def first_context(c: Config, settings: Settings) -> int:
    if c.pooling:  # most inputs are short, and it usually shares the GPU with a chat model
        return min(settings.context_length or c.context_length, POOLING_CONTEXT)
    return settings.context_length or min(c.context_length, CONTEXT_STEP)


def next_context(c: Config, settings: Settings, tokens: int) -> int:
    """Picks the length to allocate for a conversation that has outgrown the last."""
    stepped = 1 << (tokens - 1).bit_length() if c.pooling else math.ceil(tokens / CONTEXT_STEP) * CONTEXT_STEP
    return max(tokens, min(stepped, settings.context_length or c.context_length))


def reserved_positions(context: int) -> int:
    """Counts the KV positions behind a context. A draft writes past its end."""
    return math.ceil((context + VERIFY_ROWS) / PAGE) * PAGE


def place(weights: Weights, settings: Settings, needs: Needs, limit: float, strict: bool = True) -> Placement:
    """Finds the fastest placement that takes at most `limit` bytes of the GPU.

    With `strict`, `--gpu-layers` and `--cpu-experts` hold exactly. Without, more may go to the CPU.
    """
    c, manifest = weights.config, weights.manifest(needs.mtp)
    sizes = {name: gpu_bytes(weights.tensors[name], name in manifest.constants) for name in manifest.shapes}
    for layers, experts in candidates(c, settings, strict):
        p = Placement(c.layers, layers, experts, "output" not in weights.tensors, gpu_context=needs.context)
        held = sum(size for name, size in sizes.items() if p.on_gpu(name))
        size = held + other_bytes(weights, manifest, settings, needs.mtp, p)
        if size <= limit:
            # A vision encoder is used now and then, so it displaces nothing that every token reads.
            vision = needs.vision_bytes
            fits = size + vision <= limit if vision else not (p.cpu_layers or p.cpu_experts)
            return replace(p, gpu_tower=fits, gpu_bytes=size + vision * fits)
    raise BackendError(
        f"{layers} of the model's {c.layers} layers need {format_bytes(size)} ({format_bytes(held)} of "
        f"weights, and room for {needs.context} tokens), but the GPU has {format_bytes(int(limit))} for them"
    )


def candidates(c: Config, settings: Settings, strict: bool) -> Iterator[tuple[int, int]]:
    """Yields the layers on the GPU and the layers of experts on the host, the fastest first."""
    most = min(settings.gpu_layers or c.layers, c.layers)
    asked = c.layers if settings.cpu_experts == "all" else min(int(settings.cpu_experts or 0), c.layers)
    fewest = most if strict and settings.gpu_layers else 1
    for layers in range(most, fewest - 1, -1):
        first = max(asked, c.layers - layers) if c.experts else 0
        if not c.experts or (strict and settings.cpu_experts is not None):
            yield layers, first
        else:
            yield from ((layers, n) for n in range(first if layers == most else c.layers, c.layers + 1))


def gpu_bytes(tensor: Tensor, constant: bool) -> int:
    if constant:
        return 4 * math.prod(tensor.shape)
    size, rows = packed_bytes(tensor), math.prod(tensor.shape[:-1])
    return size + size // rows * (-tensor.shape[-2] % TILE_ROWS)


def other_bytes(weights: Weights, manifest: Manifest, settings: Settings, mtp: bool, p: Placement) -> int:
    """Counts all that the GPU holds but the file's tensors and the vision encoder."""
    c, blocks = weights.config, slice(p.cpu_layers, None)
    layout = snapshot_layout(c, "cuda", settings.kv_type, mtp, blocks)
    size = settings.parallel * (layout.state_bytes + layout.kv_bytes * reserved_positions(p.gpu_context))
    size += layout.state_bytes + SPLIT_SUMS_BYTES  # checkpoints leave through a spare state
    size += INDEXER_BYTES * any(len(row) == 1 for row in layout.kv_rows)
    size += 4 * VERIFY_ROWS * sum(part.verify_width for part in (manifest.ends, *manifest.blocks[blocks]))
    if mtp:  # the draft head's short vocabulary, with one script besides ASCII
        head = weights.tensors.get("output") or weights.tensors["token_embd"]
        size += (packed_bytes(head) // c.vocab + 4) * min(c.vocab, COMMON_END + CORE_LAST + SCRIPT_FIRST)
    return size + MAX_ROWS * row_bytes(c, manifest) + (p.gpu_layers + 1) * SMALL_BYTES + OVERHEAD


def row_bytes(c: Config, manifest: Manifest) -> int:
    """Counts a step's activations and the kernels' working memory, for one row."""
    attended, routed = c.heads * c.head_size, c.top_k * c.expert_ffn
    inputs = 23 / 16 * (sum(manifest.columns) + routed)
    scan = c.conv_channels + 2 * c.delta_width + c.value_heads * (3 * c.key_size + 33)
    experts = routed + c.top_k * c.hidden + 3 * c.experts
    return math.ceil(4 * (manifest.row_width + inputs + scan + experts + 1.5 * attended + c.heads))
