"""Measures a model's speed on this machine, beside the machine's limits, for `hybrid bench`."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from hybrid import host
from hybrid.errors import UsageError
from hybrid.kernels.cpu import CpuBackend
from hybrid.kernels.cpu.program import Program
from hybrid.kernels.pages import allocate
from hybrid.models.weights import Weights
from hybrid.runtime import memory
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.fallback import FallbackRunner, gpu_loader
from hybrid.settings import Settings

ROUNDS = 3
PROBES = 12  # about a second of each kind, to outlast a passing disturbance
PROBE_BYTES = 512 << 20  # well past any cache


@dataclass(frozen=True)
class Work:
    """For one token: multiply-adds with weights in prefill, and bytes moved in decoding."""

    macs: float
    bytes: float


@dataclass(frozen=True)
class Limits:
    macs: float  # multiply-adds a second: the CPU's in int8, or torch's on a GPU in float16
    bandwidth: float  # bytes read a second


def token_cost(weights: Weights, depth: int, settings: Settings | None = None) -> Work:
    c, macs = weights.config, 0.0
    for name, tensor in weights.tensors.items():
        if name.startswith("blk.") and not name.startswith(f"blk.{c.layers}."):
            macs += math.prod(tensor.shape) * (c.top_k / c.experts if name.endswith("_exps") else 1)
    kv = depth * memory.kv_bytes_per_token(c, replace(settings or Settings(), draft="off"))
    return Work(macs, memory.weights_per_token(weights) + memory.state_bytes(c) + kv)


def limits(weights: Weights, settings: Settings) -> Limits:
    """Probes the limits: the best of several tries, on back end `cpu`'s threads and instruction set."""
    with contextlib.closing(open_host_backend(weights, replace(settings, backend="cpu"))) as backend:
        assert isinstance(backend, CpuBackend)
        probe, call = allocate(min(PROBE_BYTES, host.available() // 2)), backend.executor.call
        probe.fill(1)
        return Limits(
            max(call("peak") for _ in range(PROBES)),
            max(call("bandwidth", probe.ctypes.data, len(probe)) for _ in range(2 * PROBES)),
        )


def gpu_limits(settings: Settings) -> Limits:
    from hybrid.kernels.gpu.limits import limits  # it imports torch

    with contextlib.closing(gpu_loader().open_device(settings.device)) as device:
        return Limits(*limits(device))


def measure(
    weights: Weights,
    settings: Settings,
    prompt_tokens: int = 512,
    decode_tokens: int = 64,
    depth: int = 0,
    profile: bool = False,
) -> dict[str, Any]:
    """Times random tokens after `depth` others, with no cache or drafting: medians of a few rounds."""
    total = depth + prompt_tokens + decode_tokens
    context = settings.context_length or weights.config.context_length
    if min(prompt_tokens, decode_tokens, depth + 1) < 1 or total > context:
        raise UsageError(
            f"the bench needs at least one token of each kind, and at most {context} in all, not {total}"
        )
    tokens = np.random.default_rng(0).integers(weights.config.vocab, size=total).tolist()
    with contextlib.closing(FallbackRunner(weights, settings)) as runner:
        if profile and not isinstance(runner.backend, CpuBackend):
            raise UsageError(f"--profile needs back end cpu, not {runner.backend.name}")
        runner.backend.wait()
        if depth:
            runner.extend(tokens[:depth])
        start, prefills, decodes = runner.snapshot(), [], []

        def prefill() -> None:
            runner.extend(tokens[depth : depth + prompt_tokens])

        def decode() -> None:
            for token in tokens[-decode_tokens:]:
                runner.extend([token])

        runner.extend(tokens[:1])  # touches every weight
        for _ in range(ROUNDS):
            runner.restore(start)
            prefills.append(timed(prefill))
            decodes.append(timed(decode))
        backend, cost = runner.backend, token_cost(weights, depth + prompt_tokens, settings)
        whole_on_gpu = backend.on_gpu and not (runner.placement.cpu_layers or runner.placement.cpu_experts)
        prefill_rate, decode_rate = prompt_tokens / median(prefills), decode_tokens / median(decodes)
        result: dict[str, Any] = {
            "model": weights.file.paths[0].name,
            "backend": backend.name,
            "detail": backend.detail,
            "depth": depth,
            "prompt_tokens": prompt_tokens,
            "decode_tokens": decode_tokens,
            "prefill_tok_per_sec": prefill_rate,
            "decode_tok_per_sec": decode_rate,
            "time_to_first_token_ms": 1000 * median(prefills),
            "prefill_gmac_per_sec": prefill_rate * cost.macs / 1e9,
            "decode_gb_per_sec": decode_rate * cost.bytes / 1e9,
        }
        if profile:
            assert isinstance(backend, CpuBackend)
            runner.restore(start)
            result["profile"] = {
                "prefill": milliseconds(backend.programs, prefill, prompt_tokens),
                "decode": milliseconds(backend.programs, decode, decode_tokens),
            }
    if isinstance(backend, CpuBackend) or whole_on_gpu:
        limit = gpu_limits(settings) if backend.on_gpu else limits(weights, settings)
        result |= {"peak_gmac_per_sec": limit.macs / 1e9, "bandwidth_gb_per_sec": limit.bandwidth / 1e9}
        result["prefill_share"] = prefill_rate * cost.macs / limit.macs
        result["decode_share"] = decode_rate * cost.bytes / limit.bandwidth
    return result


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def milliseconds(programs: list[Program], work: Callable[[], None], tokens: int) -> dict[str, float]:
    """Profiles the work: each kind of operation's time for one token, the largest first."""
    clocks = [np.zeros(len(program.ops)) for program in programs]
    for program, clock in zip(programs, clocks, strict=True):
        program.seconds = clock
    work()
    spent = defaultdict[str, float](float)
    for program, clock in zip(programs, clocks, strict=True):
        for label, seconds in zip(program.labels(), clock.tolist(), strict=True):
            spent[label] += 1000 * seconds / tokens
    return {label: ms for label, ms in sorted(spent.items(), key=lambda item: -item[1]) if ms}


def report(r: dict[str, Any]) -> str:
    lines = [
        f"{r['model']} on {r['backend']} ({r['detail']}), after {r['depth']} tokens",
        f"prefill {r['prefill_tok_per_sec']:9.1f} tokens/s {r['prefill_gmac_per_sec']:8.1f} GMAC/s",
        f"decode  {r['decode_tok_per_sec']:9.1f} tokens/s {r['decode_gb_per_sec']:8.1f} GB/s",
        f"first token after {r['time_to_first_token_ms']:.0f} ms, for a prompt of {r['prompt_tokens']}",
    ]
    if "prefill_share" in r:
        peak = "the int8 peak" if r["backend"] == "cpu" else "torch's float16 matmul"
        lines[1] += f"  {r['prefill_share']:.0%} of {peak}, {r['peak_gmac_per_sec']:.0f} GMAC/s"
        lines[2] += f"    {r['decode_share']:.0%} of the read bandwidth, {r['bandwidth_gb_per_sec']:.1f} GB/s"
    for phase, times in r.get("profile", {}).items():
        lines += ["", f"{phase}, in ms for each token"]
        lines += [f"  {name:28}{ms:9.3f} {ms / sum(times.values()):5.0%}" for name, ms in times.items()]
    return "\n".join(lines)
