"""Checks a GPU's kernels against the CPU's at start-up, before any reply depends on them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from hybrid.errors import BackendError
from hybrid.kernels.gpu.activations import MATVEC_ROWS
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import open_device
from hybrid.kernels.gpu.formats import MAX_ROWS, PAGE
from hybrid.kernels.kv_types import kv_floats
from hybrid.kernels.ops import (
    AXES,
    Attention,
    Backend,
    Buffer,
    Convolution,
    Delta,
    Hadamard,
    Indexer,
    Memory,
    Norm,
    Program,
    Span,
    Step,
    text_positions,
)
from hybrid.kernels.tensor import Floats, Rotation, Tensor, Type
from hybrid.models.layers.attention import SelfAttention
from hybrid.models.layers.delta_net import DeltaNet
from hybrid.models.qwen4 import NgramBlock, Qwen4Config
from hybrid.models.weights import Weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

SAMPLE_VOCAB, SAMPLE_FFN = 1024, 2048
# The first has several chunks of the scan, the second begins from a state and has many tiles of keys.
PREFILLS = (100, MAX_ROWS, 88)
DEEP = 2 * PAGE + 50  # from here on, each of decoding's splits has a second tile of keys
# Of a result's length. The CPU's int8 activations move a model's by a few hundredths, which would hide some
# faults. So each operation without a matrix also runs alone, on the same input on both sides.
MODEL_TOLERANCE, ALONE_TOLERANCE = 0.2, 0.03
# The sample's state fades slowly. It is then much of the scan's output, and that output is never so near zero
# that its norm magnifies rounding.
WEAK_DECAY = {"ssm_a": -0.02, "ssm_dt.bias": 0.0}

Results = Iterator[tuple[str, Floats]]


def sample_layers(weights: Weights) -> list[int]:
    """Picks a layer for each kind of tensor and each type of weight."""
    seen, layers = set[object](), list[int]()
    for layer in range(weights.config.layers):
        prefix = f"blk.{layer}."
        own = {name.removeprefix(prefix): t for name, t in weights.tensors.items() if name.startswith(prefix)}
        if not (traits := {*own, *((t.type, len(t.shape)) for t in own.values())}) <= seen:
            seen |= traits
            layers.append(layer)
    return layers


def sample_of(weights: Weights) -> Weights:
    """Cuts out a few layers, with few tokens and experts and a narrow FFN, for the CPU to run quickly."""
    layers = sample_layers(weights)
    c = weights.config.with_layers(layers)
    ffn = max([SAMPLE_FFN, *(t.rotation.block for t in weights.tensors.values() if t.rotation)])
    config = replace(c, vocab=min(c.vocab, SAMPLE_VOCAB), ffn=min(c.ffn, ffn), experts=c.top_k, mtp=False)
    if isinstance(config, Qwen4Config):  # as with the experts, all the blocks of a prefill get chosen
        least = math.ceil((sum(PREFILLS) + 1) / config.index_block) * config.index_block
        config = replace(config, index_budget=max(config.index_budget, least))

    def cut(name: str, t: Tensor) -> Tensor:
        if name in WEAK_DECAY:
            return Tensor(name, Type.F32, np.full(t.shape, WEAK_DECAY[name], np.float32).view(np.uint8))
        if name in ("token_embd", "output"):
            return t.rows(slice(config.vocab))
        if name.endswith("_exps") or name == "ffn_gate_inp":
            # All get chosen, so that rounding cannot choose differently.
            return replace(t, data=t.data[: c.top_k], scale=None if t.scale is None else t.scale[: c.top_k])
        if name.removesuffix("_shexp") in ("ffn_gate", "ffn_up"):
            return t.rows(slice(config.ffn))
        if name.removesuffix("_shexp") == "ffn_down":
            return replace(t, data=t.data[:, : config.ffn // t.type.block * t.type.block_bytes])
        return t

    tensors = {name: cut(name, t) for name, t in weights.tensors.items() if not name.startswith("blk.")}
    for index, layer in enumerate(layers):
        for name, t in weights.tensors.items():
            if (short := name.removeprefix(f"blk.{layer}.")) != name:
                tensors[f"blk.{index}.{short}"] = cut(short, t)
    return replace(weights, config=config, tensors=tensors)


def some_tokens(runner: Runner, count: int) -> list[int]:
    return list(map(int, np.random.default_rng(count).integers(runner.config.vocab, size=count)))


def run_rows(program: Program, memory: Memory, start: int, rows: int) -> None:
    for kv in memory.kvs:
        kv.reserve(start + rows)
    span = Span(memory, start, range(rows))
    program.run(Step(np.zeros(rows, np.int32), text_positions(start, rows), (span,)))


def normal(seed: int, *shape: int) -> Floats:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def noise(backend: Backend, width: int, seed: int = 0) -> Buffer:
    return backend.constant(normal(seed, MAX_ROWS, width))


def probe_rows(runner: Runner, name: str, record: Callable[..., None], *widths: int) -> Results:
    """Runs `record(program, *buffers)` on random buffers of these widths. The first is the output."""
    backend, program = runner.backend, runner.backend.program()
    buffers = [noise(backend, width, seed) for seed, width in enumerate(widths)]
    record(program, *buffers)
    for rows in (PREFILLS[0], 1):
        run_rows(program, runner.sequence_at(0).memory, 0, rows)
        yield name, backend.read(buffers[0][:rows])


def probe_rotation(runner: Runner, rotation: Rotation, width: int) -> Results:
    signs = runner.backend.constant(rotation.signs[:width])
    norm = Norm(runner.backend.constant(normal(2, width)), runner.config.eps)
    forward = Hadamard(rotation.block, signs, rotation.grid)
    inverse = Hadamard(rotation.block, signs, inverse=True)
    yield from probe_rows(runner, "rotation", lambda p, *b: p.hadamard(*b, forward, norm), width, width)
    yield from probe_rows(runner, "inverse rotation", lambda p, *b: p.hadamard(*b, inverse), width, width)


def probe_streams(runner: Runner) -> Results:
    count, one = runner.config.streams, runner.config.hidden
    wide = count * one
    yield from probe_rows(runner, "SiLU", lambda p, *b: p.silu(*b, 1 / count), one, one)
    yield from probe_rows(runner, "mix of streams", lambda p, *b: p.mix_streams(*b), one, wide, wide)
    yield from probe_rows(runner, "sum into streams", lambda p, *b: p.add_streams(*b), wide, one, count)
    yield from probe_rows(runner, "gate of streams", lambda p, *b: p.gate_streams(*b), wide, one, wide, wide)


def probe_convolution(runner: Runner, layer: Convolution) -> Results:
    widths = [layer.taps.shape[1]] * 3
    yield from probe_rows(runner, "convolution", lambda p, *b: p.convolve(*b, layer, True), *widths)


def probe_delta(runner: Runner, layer: Delta) -> Results:
    c, backend, memory = runner.config, runner.backend, runner.sequence_at(0).memory
    program = backend.program()
    out = backend.buffer(MAX_ROWS, c.delta_width)
    program.delta(out, noise(backend, layer.width), layer, update=True)
    for rows in (*PREFILLS, 1):
        run_rows(program, memory, 0, rows)
        yield f"DeltaNet in {'prefill' if rows > 1 else 'decoding'}", backend.read(out[:rows])
        yield "DeltaNet's state", memory.states[layer.state].read()


def probe_attention(runner: Runner, layer: Attention) -> Results:
    c, backend, memory = runner.config, runner.backend, runner.sequence_at(0).memory
    program = backend.program()
    x, out = noise(backend, layer.width), backend.buffer(MAX_ROWS, c.heads * c.head_size)
    program.append_kv(x, layer)
    program.attend(out, x, layer)
    for start, rows in zip(accumulate(PREFILLS, initial=0), PREFILLS, strict=False):
        run_rows(program, memory, start, rows)
        yield "attention in prefill", backend.read(out[:rows])
    index = layer.indexer
    deep = DEEP + (index.top * index.block if index else 0)
    for kv in memory.kvs:
        kv.reserve(deep)
    memory.kvs[layer.kv].write(0, normal(1, deep, 2, c.kv_heads, c.head_size))
    if index:
        memory.kvs[index.rows].write(0, graded_keys(deep, index))
    for rows in (MATVEC_ROWS, 1) if index else (1,):
        run_rows(program, memory, deep, rows)
        yield (
            f"{'sparse ' * bool(index)}attention in {'prefill' if rows > 1 else 'decoding'}",
            backend.read(out[:rows]),
        )


def graded_keys(count: int, layer: Indexer) -> Floats:
    """Makes an indexer's rows that are multiples of one key, so that no two scores are within rounding."""
    rows = np.zeros((count, layer.size + AXES), np.float32)
    rows[:, : layer.size] = np.outer(
        np.random.default_rng(2).permutation(count) / count + 1, normal(3, layer.size)
    )
    return rows


def probe_alone(runner: Runner, sample: Weights) -> Results:
    rotations = {t.rotation: t.shape[-1] for t in sample.tensors.values() if t.rotation}
    for rotation, width in rotations.items():
        yield from probe_rotation(runner, rotation, width)
    if runner.config.streams > 1:
        yield from probe_streams(runner)
    for block in runner.model.blocks:
        if isinstance(block, NgramBlock):
            yield from probe_convolution(runner, block.embedding.conv)
    for mixer in {type(block.mixer): block.mixer for block in runner.model.blocks}.values():
        if isinstance(mixer, DeltaNet):
            yield from probe_delta(runner, mixer.op)
        elif isinstance(mixer, SelfAttention):
            yield from probe_attention(runner, mixer.op)
    runner.reset()


def probe_model(runner: Runner) -> Results:
    """Yields the whole model's logits, then its states and KV, which show the rows that have no logits."""
    for rows in (PREFILLS[0], sum(PREFILLS[1:]), 1):
        yield f"logits in {'prefill' if rows > 1 else 'decoding'}", runner.extend(some_tokens(runner, rows))
    snapshot = runner.snapshot()
    yield from (("recurrent state", state) for state in snapshot.states)
    yield from (("KV cache", kv_floats(rows)) for rows in snapshot.segments[0].layers)


def check_against_cpu(sample: Weights, settings: Settings) -> None:
    with (
        contextlib.closing(open_host_backend(sample, settings)) as host,
        contextlib.closing(GpuBackend(open_device(settings.device))) as gpu,
    ):
        runners = [Runner(sample, backend, settings.kv_type) for backend in (host, gpu)]
        for probe, tolerance in (
            (partial(probe_alone, sample=sample), ALONE_TOLERANCE),
            (probe_model, MODEL_TOLERANCE),
        ):
            for (name, expected), (_, found) in zip(*map(probe, runners), strict=True):
                error = np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30)
                if not error <= tolerance:
                    raise BackendError(f"the start-up check found its {name} {error:.0%} away from the CPU's")


def check_replay(runner: Runner) -> None:
    """Checks that a graph's replay gives the logits of direct launches, on the same input.

    The rest compiles what drafting launches, so that no reply waits for that.
    """
    tokens, logits = some_tokens(runner, MATVEC_ROWS + 2), []
    for _ in range(2):
        runner.extend(tokens[:-1])
        logits.append(runner.extend(tokens[-1:]).copy())
        runner.reset()
    if not np.array_equal(logits[0], logits[1]):
        raise BackendError("a CUDA graph's replay differs from direct launches in the start-up check")
    runner.verify([0, 0])
    runner.keep({0: 1})
    if runner.mtp:
        runner.draft(0, lambda ids, logits: (0, False))
    runner.reset()
