"""Loads a model onto the GPU, and checks the result before any reply depends on it."""

import contextlib
import logging
from dataclasses import replace

import numpy as np

from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import FEW_ROWS, Device, open_device
from hybrid.kernels.gpu.formats import packed_bytes
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.weights import Weights
from hybrid.runtime import footprint
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

log = logging.getLogger("hybrid.gpu")

LEAST_CONTEXT = 4096  # tokens whose keys and values must fit beside the weights
SPARE_BYTES = 384 << 20  # compiled kernels, graphs, and the slab being repacked
SAMPLE_VOCAB = 1024
# Of the logits' length. The CPU's int8 activations add a few hundredths; a faulty kernel adds about 1.
TOLERANCE = 0.2


def checked_gpu_runner(weights: Weights, settings: Settings, mtp: bool) -> Runner:
    """Loads the model onto the GPU and checks it. On failure, nothing stays on the card."""
    device = open_device(settings.device)
    check_fit(device, weights, settings, mtp)
    log.info("loading onto %s; a model's first start also compiles its kernels", device.detail)
    check_against_cpu(sample_of(weights), settings)
    with contextlib.ExitStack() as on_failure:
        backend = on_failure.enter_context(contextlib.closing(GpuBackend(device)))
        runner = Runner(weights, backend, settings.kv_type, mtp)
        if device.on_gpu:  # the interpreter has no graphs, and nothing to compile
            check_replay(runner)
        on_failure.pop_all()
    return runner


def check_fit(device: Device, weights: Weights, settings: Settings, mtp: bool) -> None:
    c, free = weights.config, device.free_bytes()
    unused = () if mtp else f"blk.{c.layers}."
    size = sum(packed_bytes(t) for name, t in weights.tensors.items() if not name.startswith(unused))
    context = min(LEAST_CONTEXT, settings.context_length or c.context_length)
    rest = footprint.state_bytes(c) + context * footprint.kv_bytes_per_token(c, settings)
    rest += 3 * footprint.buffer_bytes(c) + SPARE_BYTES  # the kernels' scratch is about twice the buffers
    if free is not None and size + rest > free:
        raise BackendError(
            f"the model needs {format_bytes(size + rest)} ({format_bytes(size)} of weights), and "
            f"{device.detail} has {format_bytes(free)} free"
        )


def sample_of(weights: Weights) -> Weights:
    """Cuts out the first layer of each kind, with few tokens and experts, for the CPU to run quickly."""
    c = weights.config
    layers = sorted(c.recurrent.index(kind) for kind in set(c.recurrent))
    tensors = {name: t for name, t in weights.tensors.items() if not name.startswith("blk.")}
    for name in tensors.keys() & {"token_embd", "output"}:
        tensors[name] = tensors[name].rows(slice(SAMPLE_VOCAB))
    for index, layer in enumerate(layers):
        for name, t in weights.tensors.items():
            if (short := name.removeprefix(f"blk.{layer}.")) != name:
                # Every expert that is left gets chosen, so rounding cannot choose differently.
                routed = short.endswith("_exps") or short == "ffn_gate_inp"
                tensors[f"blk.{index}.{short}"] = replace(t, data=t.data[: c.top_k]) if routed else t
    kinds = tuple(c.recurrent[layer] for layer in layers)
    config = replace(c, vocab=min(c.vocab, SAMPLE_VOCAB), recurrent=kinds, mtp=False, experts=c.top_k)
    return replace(weights, config=config, tensors=tensors)


def probe(runner: Runner) -> Floats:
    """Returns the logits of a prefill and of a decoding step."""
    tokens = [(7 + 37 * i) % runner.config.vocab for i in range(FEW_ROWS + 2)]
    logits = np.stack([runner.extend(tokens[:-1]).copy(), runner.extend(tokens[-1:])])
    runner.reset()
    return logits


def check_against_cpu(sample: Weights, settings: Settings) -> None:
    with contextlib.closing(open_host_backend(sample, settings)) as host:
        expected = probe(Runner(sample, host, settings.kv_type))
    with contextlib.closing(GpuBackend(open_device(settings.device))) as gpu:
        found = probe(Runner(sample, gpu, settings.kv_type))
    error = (np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)).max()
    if not error <= TOLERANCE:
        raise BackendError(f"its logits differ from the CPU's by {error:.0%} in the start-up check")


def check_replay(runner: Runner) -> None:
    """Checks that a graph's replay gives the logits of direct launches, on the same input.

    The rest compiles what drafting launches, so that no reply waits for that.
    """
    direct, replayed = probe(runner), probe(runner)
    if not np.array_equal(direct, replayed):
        raise BackendError("a CUDA graph's replay differs from direct launches in the start-up check")
    runner.verify([0, 0])
    runner.commit(1)
    if runner.mtp:
        runner.propose(0, 1)
    runner.reset()
