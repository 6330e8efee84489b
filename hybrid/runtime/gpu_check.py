"""Checks a GPU's kernels against the CPU's at start-up, before any reply depends on them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from hybrid.errors import BackendError
from hybrid.kernels.gpu.activations import MATVEC_ROWS
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import open_device
from hybrid.kernels.gpu.formats import MAX_ROWS, PAGE
from hybrid.kernels.kv_types import kv_floats
from hybrid.kernels.ops import Attention, Backend, Buffer, Delta, Memory, Program, Span, Step, text_positions
from hybrid.kernels.tensor import Floats, Tensor, Type
from hybrid.models.layers.attention import SelfAttention
from hybrid.models.layers.delta_net import DeltaNet
from hybrid.models.weights import Weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

SAMPLE_VOCAB, SAMPLE_FFN = 1024, 2048
# The first has several chunks of the scan, the second begins from a state and has many tiles of keys.
PREFILLS = (100, MAX_ROWS, 88)
DEEP = 2 * PAGE + 50  # from here on, each of decoding's splits has a second tile of keys
# Of a result's length. The CPU's int8 activations move a model's by a few hundredths, which would hide some
# faults in a mixer. So each mixer also runs alone, on the same input on both sides.
MODEL_TOLERANCE, MIXER_TOLERANCE = 0.2, 0.03
# The sample's state fades slowly. It is then much of the scan's output, and that output is never so near zero
# that its norm magnifies rounding.
WEAK_DECAY = {"ssm_a": -0.02, "ssm_dt.bias": 0.0}

Results = Iterator[tuple[str, Floats]]


def sample_layers(weights: Weights) -> list[int]:
    """Picks a layer for each kind of mixer and each type of weight."""
    c, seen, layers = weights.config, set[object](), list[int]()
    for layer, recurrent in enumerate(c.recurrent):
        own = (t for name, t in weights.tensors.items() if name.startswith(f"blk.{layer}."))
        if not (traits := {("recurrent", recurrent), *((t.type, len(t.shape)) for t in own)}) <= seen:
            seen |= traits
            layers.append(layer)
    return layers


def sample_of(weights: Weights) -> Weights:
    """Cuts out a few layers, with few tokens and experts and a narrow FFN, for the CPU to run quickly."""
    c, layers = weights.config, sample_layers(weights)
    config = replace(c, vocab=min(c.vocab, SAMPLE_VOCAB), ffn=min(c.ffn, SAMPLE_FFN), experts=c.top_k)
    config = replace(config, recurrent=tuple(c.recurrent[layer] for layer in layers), mtp=False)

    def cut(name: str, t: Tensor) -> Tensor:
        if name in WEAK_DECAY:
            return Tensor(name, Type.F32, np.full(t.shape, WEAK_DECAY[name], np.float32).view(np.uint8))
        if name in ("token_embd", "output"):
            return t.rows(slice(config.vocab))
        if name.endswith("_exps") or name == "ffn_gate_inp":
            return replace(t, data=t.data[: c.top_k])  # all get chosen, so rounding cannot choose differently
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


def noise(backend: Backend, width: int) -> Buffer:
    return backend.constant(np.random.default_rng(0).standard_normal((MAX_ROWS, width), np.float32))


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
    kv = memory.kvs[layer.kv]
    kv.reserve(DEEP)
    kv.write(0, np.random.default_rng(1).standard_normal((DEEP, 2, c.kv_heads, c.head_size), np.float32))
    run_rows(program, memory, DEEP, 1)
    yield "attention in decoding", backend.read(out[:1])


def probe_mixers(runner: Runner) -> Results:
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
        for probe, tolerance in ((probe_mixers, MIXER_TOLERANCE), (probe_model, MODEL_TOLERANCE)):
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
        runner.propose(0, 1)
    runner.reset()
