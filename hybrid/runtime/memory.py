"""Works out how much memory a model needs, and whether it fits."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from hybrid import host
from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.cpu.expert_backend import StreamingPlan
from hybrid.kernels.cpu.storage import packed_size
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.models.builder import VERIFY_ROWS
from hybrid.models.config import Config
from hybrid.models.registry import manifest
from hybrid.models.vision import KEPT_BYTES, working_bytes
from hybrid.models.weights import Weights
from hybrid.runtime.layout import PASS_CHECKPOINTS, Layout, snapshot_layout
from hybrid.runtime.offload import Placement
from hybrid.settings import Settings

log = logging.getLogger(__name__)

PROGRAM = 128 << 20  # the interpreter, its libraries and a tokenizer
CHUNK_ROWS = 256
# Packed weights cannot be paged out to their file, so they may take only this share of the free memory.
PACKED_SHARE = 0.85
STREAMING_SHARE = 0.92  # for all of a model whose experts are streamed, since their cache gives way
STREAMING_TOKENS = 8192  # of KV cache that the experts' budget leaves free; more makes their cache shrink
# The rows of a step, which reads each expert once, and the most of the memory that their buffers may take.
STREAMING_ROWS = {4096: 1 / 8, 2048: 1 / 4, 1024: 1 / 4, 512: 1 / 4}
LEAST_STATES, LARGEST_CACHE = 4, 4 << 30  # bound the prefix cache's default budget


@dataclass(frozen=True)
class Plan:
    """Sizes in bytes, on the host."""

    context_length: int
    weights: int
    weights_per_token: int  # what decoding one token reads
    state: int
    kv: int  # with the context full
    cache: int  # the prefix cache's budget
    buffers: int
    total: int
    available: int
    fits: bool  # whether `total` does, with nothing streamed
    runs: bool  # at all, if only from the file's mapping
    tokens_that_fit: int  # beside the weights and a full prefix cache, up to the context length
    vision: int = 0  # the vision encoder and the work on one image, from the first image on
    sequences: int = 1  # that `state` and `kv` count, and that each have `tokens_that_fit`
    lookups: int = 0  # tables that stay in the file, which `total` leaves out
    streamed: int = 0  # experts that are read from disk as needed, which `weights` leaves out


def everything(name: str) -> bool:
    return True


def weight_bytes(weights: Weights, counted: Callable[[str], bool] = everything) -> int:
    """Counts the weights as `cpu` holds them, which for a few types is more than the file does."""
    return sum(packed_size(tensor) for name, tensor in weights.tensors.items() if counted(name))


def weights_per_token(weights: Weights, counted: Callable[[str], bool] = everything) -> int:
    """Counts the bytes that one token reads: not unchosen experts, an untied table or a draft head."""
    c, total = weights.config, 0
    for name in filter(counted, weights.tensors):
        tensor = weights.tensors[name]
        if name.startswith(f"blk.{c.layers}.") or (name == "token_embd" and "output" in weights.tensors):
            continue
        total += tensor.data.nbytes * c.top_k // c.experts if name.endswith("_exps") else tensor.data.nbytes
    return total


def state_bytes(c: Config) -> int:
    return snapshot_layout(c, "cpu", Settings.kv_type, mtp=False).state_bytes


def uses_mtp(c: Config, settings: Settings) -> bool:
    """Says whether the model's MTP head will draft, and so needs memory."""
    return c.mtp and settings.draft in ("auto", "mtp") and settings.draft_max != 0


def host_layout(c: Config, settings: Settings, placement: Placement | None = None) -> Layout:
    """Gives what one sequence holds on the host: all of it, or the part of the layers that the GPU lacks."""
    blocks = slice(placement.cpu_layers if placement and placement.gpu_layers else None)
    return snapshot_layout(c, settings.backend, settings.kv_type, uses_mtp(c, settings), blocks)


def kv_bytes_per_token(c: Config, settings: Settings) -> int:
    return host_layout(c, settings).kv_bytes


def buffer_bytes(c: Config, rows: int = CHUNK_ROWS) -> int:
    """Estimates one pass's activations, logits and checkpoints."""
    declared = manifest(c, c.mtp)
    floats = rows * (declared.row_width + c.top_k * (c.expert_ffn + c.hidden * 5 // 4))
    floats += VERIFY_ROWS * sum(part.verify_width for part in (declared.ends, *declared.blocks))
    return 4 * floats + (PASS_CHECKPOINTS + 1) * state_bytes(c)  # and pages for the next snapshot


def cache_budget(weights: Weights, settings: Settings) -> int:
    """Returns the prefix cache's budget: `--cache-ram`, or an eighth of the memory that the model leaves.

    Ask before the model is loaded, as the plan does. A model that leaves nothing runs from its file's
    mapping, and its budget still holds a few states.
    """
    if settings.cache_ram is not None:
        return settings.cache_ram
    c, available = weights.config, host.available()
    left = available - weight_bytes(weights) - state_bytes(c) - buffer_bytes(c) - PROGRAM
    return min(max(left // 8, min(available // 5, LEAST_STATES * state_bytes(c))), LARGEST_CACHE)


def maps_dense_weights(weights: Weights, counted: Callable[[str], bool] = everything) -> bool:
    """Tells whether the weights that every token reads must stay in the file's mapping, unpacked."""
    available = host.available()
    dense = weight_bytes(weights, lambda name: counted(name) and not name.endswith("_exps"))
    return weight_bytes(weights, counted) > PACKED_SHARE * available and dense > available / 2


def plan_streaming(
    weights: Weights, settings: Settings, counted: Callable[[str], bool] = everything
) -> StreamingPlan | None:
    """Shares out the memory for a mixture of experts that does not fit. Returns None for any other model."""
    c, available, size = weights.config, host.available(), weight_bytes(weights, counted)
    experts = weight_bytes(weights, lambda name: counted(name) and name.endswith("_exps"))
    if settings.backend == "numpy" or not experts or size <= PACKED_SHARE * available:
        return None
    lengths = (n for n, share in STREAMING_ROWS.items() if buffer_bytes(c, n) <= share * available)
    rows = next(lengths, CHUNK_ROWS)
    layout = host_layout(c, settings)
    tokens = min(settings.context_length or c.context_length, STREAMING_TOKENS)
    others = size - experts + buffer_bytes(c, rows) + PROGRAM + cache_budget(weights, settings)
    others += settings.parallel * (layout.state_bytes + tokens * layout.kv_bytes)
    ours = int(STREAMING_SHARE * available)
    return StreamingPlan(experts, max(0, min(experts, ours - others)), (available - ours) // 2, rows)


def can_run(weights: Weights, counted: Callable[[str], bool]) -> bool:
    """Tells whether the model can run at all, if only from its file's mapping.

    The file is mapped already, so no `ulimit` counts it again. KV grows with use, and is left out.
    """
    private = state_bytes(weights.config) + buffer_bytes(weights.config)
    return weights_per_token(weights, counted) + private <= host.physical() and private <= host.available()


def vision_bytes(vision: VisionWeights | None, settings: Settings) -> int:
    """Counts a vision encoder's weights and its work on one image."""
    return 2 * vision.parameters + working_bytes(vision.config, settings.image_tokens) if vision else 0


def plan(
    weights: Weights,
    settings: Settings,
    vision: VisionWeights | None = None,
    placement: Placement | None = None,
) -> Plan:
    """Sizes the host's part of a session from the header. Nothing is loaded, and nothing refused."""
    c, available, counted = weights.config, host.available(), placement.on_cpu if placement else everything
    context, layout = settings.context_length or c.context_length, host_layout(c, settings, placement)
    state, per_token = settings.parallel * layout.state_bytes, settings.parallel * layout.kv_bytes
    size, cache = weight_bytes(weights, counted), cache_budget(weights, settings)
    streaming = plan_streaming(weights, settings, counted)
    buffers = buffer_bytes(c, streaming.rows if streaming else CHUNK_ROWS) + PROGRAM
    encoder = 0 if placement and placement.gpu_tower else vision_bytes(vision, settings)
    encoder += KEPT_BYTES if vision else 0
    streamed, yielded = 0, 0
    if streaming:  # the experts in memory give way to a long context and to images
        rest = size - streaming.expert_bytes + state + cache + buffers + encoder + context * per_token
        resident = max(0, min(streaming.budget, available - streaming.keep_free - rest))
        streamed, yielded = streaming.expert_bytes - streaming.budget, streaming.budget - resident
    size -= streamed
    fixed = size - yielded + state + cache + buffers + encoder
    return Plan(
        context_length=context,
        weights=size,
        weights_per_token=weights_per_token(weights, counted),
        state=state,
        kv=context * per_token,
        cache=cache,
        buffers=buffers,
        total=fixed + context * per_token,
        available=available,
        fits=not streamed and fixed + context * per_token <= available,
        runs=can_run(weights, counted),
        tokens_that_fit=max(0, min(context, (available - fixed) // max(per_token, 1))),
        vision=encoder,
        sequences=settings.parallel,
        streamed=streamed,
        lookups=sum(table.data.nbytes for table in weights.lookups.values()),
    )


def report(p: Plan) -> str:
    each = f" in each of {p.sequences} sequences" * (p.sequences > 1)
    rows = [
        ("weights", p.weights, f"{format_bytes(p.weights_per_token)} read for each token"),
        ("state", p.state, f"recurrent{each}, whatever the length"),
        ("KV", p.kv, f"at a context of {p.context_length} tokens{each}; grows with use"),
        ("cache", p.cache, "checkpoints, at most (--cache-ram)"),
        ("buffers", p.buffers, "activations and the program, estimated"),
        *[("vision", p.vision, "the vision encoder and one image, from the first image on")] * bool(p.vision),
        ("total", p.total, ""),
        ("available", p.available, ""),
        *[("streamed", p.streamed, "experts that are read from disk as needed")] * bool(p.streamed),
        *[("on disk", p.lookups, "a table that is never loaded; a token reads a few rows")] * bool(p.lookups),
    ]
    if p.streamed and p.runs:
        verdict = (
            f"It runs with {format_bytes(p.weights)} of weights in memory, and streams the rest from disk. "
            "More are streamed as the context grows."
        )
    elif p.fits:
        verdict = "It fits."
    elif p.tokens_that_fit:
        verdict = f"It fits up to about {p.tokens_that_fit} tokens of context{each}."
    elif p.weights + p.state + p.buffers <= p.available < p.weights + p.state + p.buffers + p.vision:
        verdict = "The model fits, but not with its vision encoder: use --no-images."
    elif p.weights + p.state + p.buffers <= p.available:
        verdict = "The model fits, but a full cache does not: lower --cache-ram."
    elif p.runs:
        verdict = "It does not fit whole: it runs from the file's mapping, more slowly."
    else:
        verdict = "It does not fit."
    return "\n".join(
        [*(f"{name:<10}{format_bytes(n):>11}  {note}".rstrip() for name, n, note in rows), verdict]
    )


def check_fit(weights: Weights, counted: Callable[[str], bool] = everything) -> None:
    """Refuses a model whose `counted` tensors, the host's, cannot run even from the file's mapping."""
    c, available = weights.config, host.physical()
    read, private = weights_per_token(weights, counted), state_bytes(c) + buffer_bytes(c)
    if not can_run(weights, counted):
        raise BackendError(
            f"{weights.file.paths[0].name} does not fit in memory: it needs {format_bytes(read + private)} "
            f"({format_bytes(read)} of weights for each token, {format_bytes(private)} of state and "
            f"buffers), and {format_bytes(host.available())} is available; choose a smaller model or "
            "quantisation, or free some memory"
        )
    size = weight_bytes(weights, lambda name: counted(name) and name != "token_embd")
    if size + private > available and not c.experts:  # streaming has its own warning
        log.warning(
            "%s of weights exceed the %s available: expect waits for the disk",
            format_bytes(size),
            format_bytes(available),
        )
