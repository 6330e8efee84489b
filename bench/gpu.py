"""Runs `hybrid doctor`, the GPU tests and then the benchmark on a real GPU. It needs no network.

    python -m bench.gpu [--model FILE] [--skip-tests]

It builds the C kernels if the checkout lacks them, and without a model it writes the 4B Q4_K_M shape to a
temporary folder. It also writes the `moe` shape, to run with its experts on the CPU. It exits 1 if a
test fails.
"""

import argparse
import importlib.util
import inspect
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import hybrid
from bench.models import shape_model
from hybrid.kernels.cpu import abi
from hybrid.kernels.gpu import scan
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import MAX_ROWS, Device, open_device
from hybrid.kernels.gpu.limits import seconds
from hybrid.kernels.ops import Delta, Norm
from hybrid.measure import doctor
from hybrid.measure.speed import measure, report, timed
from hybrid.models.weights import load_weights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import Settings

ROOT = Path(__file__).resolve().parents[1]
KEY_HEADS, HEADS, SIZE, TAPS = 16, 32, 128, 4  # the 4B's DeltaNet
PREFILL_TARGET, BANDWIDTH_TARGET, CHECKPOINT_TARGET, VERIFY_TARGET = 0.8, 0.7, 0.05, 1.3
SERVED_TOKENS, DEPTH, ROUNDS = 8192, 512, 5
PEERS = {
    "flash-linear-attention": ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    "transformers": ("transformers.models.qwen3_5.modeling_qwen3_5", "torch_chunk_gated_delta_rule"),
}


def our_scan(device: Device) -> Callable[[], None]:
    """Prepares our DeltaNet layer without its projections. The peers also leave out conv, gates and norm."""
    backend, channels = GpuBackend(device), (2 * KEY_HEADS + HEADS) * SIZE

    def random(*shape: int) -> torch.Tensor:
        return backend.constant(np.random.default_rng(0).standard_normal(shape, np.float32))

    constants = (
        random(TAPS, channels),
        backend.constant(np.full(HEADS, -0.5, np.float32)),
        random(HEADS),
        Norm(random(SIZE), 1e-6),
    )
    states = backend.allocate([(TAPS - 1, channels), (HEADS, SIZE, SIZE)], [], "f16").states
    layer = Delta(KEY_HEADS, HEADS, SIZE, SIZE, False, *constants, conv_state=0, state=1)
    out, x = backend.buffer(MAX_ROWS, HEADS * SIZE), random(MAX_ROWS, channels + HEADS * (SIZE + 2))
    return partial(scan.delta, device, out, x, layer, tuple(state.values for state in states), update=True)


def peer_scan(device: Device, module: str, name: str) -> Callable[[], object]:
    """Prepares a peer's scan in bfloat16, which is how the peers are used."""
    function = getattr(importlib.import_module(module), name)
    if module.startswith("transformers"):
        function = inspect.unwrap(function)  # its own code, not a kernel that it found elsewhere
    q, k, v = torch.randn(3, 1, MAX_ROWS, HEADS, SIZE, device=device.where, dtype=torch.bfloat16)
    g, beta = torch.rand(2, 1, MAX_ROWS, HEADS, device=device.where)
    options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    options["initial_state"] = torch.zeros(1, HEADS, SIZE, SIZE, device=device.where)
    return partial(function, q, k, v, g=-g, beta=beta.bfloat16(), **options)


def compare_scans(device: Device) -> None:
    ours = seconds(device, our_scan(device))
    print(f"\nscan of {MAX_ROWS} tokens, one 4B layer\n{'hybrid':24}{ours * 1e6:9.0f} us")
    for peer, source in PEERS.items():
        try:
            theirs = seconds(device, peer_scan(device, *source))
        except Exception as error:  # not installed, or not working on this GPU
            print(f"{peer:24}not run: {error!r:.200}")
        else:
            print(f"{peer:24}{theirs * 1e6:9.0f} us  {theirs / ours:.2f} times ours")


def served_prefill(model: Path, **cache: int) -> float:
    """Times a session's prefill of new prompts, in tokens a second. The first request is a warm-up."""
    with hybrid.load(model, gpu=True, draft="off", cache_disk=0, **cache) as session:
        prompts = np.random.default_rng(0).integers(session.config.vocab, size=(1 + ROUNDS, SERVED_TOKENS))
        replies = [session.generate(prompt, max_tokens=1) for prompt in prompts.tolist()]
        if session.fallbacks:
            raise SystemExit("the GPU failed during the benchmark, so there is no figure")
    return SERVED_TOKENS / median(reply.choices[0].finished.prefill_seconds for reply in replies[1:])


def compare_checkpoints(model: Path) -> None:
    kept, bare = served_prefill(model), served_prefill(model, cache_ram=0)
    print(
        f"served prefill of {SERVED_TOKENS} tokens: {kept:.0f} tokens/s with checkpoints and {bare:.0f} "
        f"without, a cost of {bare / kept - 1:.1%}; the target is {CHECKPOINT_TARGET:.0%}"
    )


def compare_verification(model: Path) -> None:
    """Times verifying and committing a draft, in decoding steps. Each first run captures a graph."""
    with closing(FallbackRunner(load_weights(model), Settings(gpu=True))) as runner:

        def step(rows: int) -> None:
            if rows == 1:
                runner.extend([0])
                return
            runner.verify(range(rows))
            runner.keep({0: rows})  # which the next step waits for

        runner.extend([0] * DEPTH)
        times = {rows: median([timed(step, rows) for _ in range(1 + 4 * ROUNDS)][1:]) for rows in (1, 4, 8)}
    print(
        f"verifying 4 tokens takes {times[4] / times[1]:.2f} steps, and 8 take {times[8] / times[1]:.2f}; "
        f"the target for 4 is {VERIFY_TARGET}"
    )


def benchmark(device: Device, model: Path, mixture: Path) -> None:
    print(report(measure(load_weights(model), Settings(gpu=True), decode_tokens=128)))
    print(f"the targets are {PREFILL_TARGET:.0%} in prefill and {BANDWIDTH_TARGET:.0%} in decoding")
    compare_checkpoints(model)
    compare_verification(model)
    print("\nwith the experts on the CPU")
    print(report(measure(load_weights(mixture), Settings(gpu=True, cpu_experts="all"), decode_tokens=128)))
    with torch.inference_mode():
        compare_scans(device)


def succeeds(*arguments: str | Path) -> bool:
    return subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode == 0


def tests_pass() -> bool:
    """Runs the GPU tests side by side, since they mostly compile; at most 8, as each holds GPU memory."""
    spread = ["--numprocesses=auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    return succeeds(
        "-m",
        "pytest",
        *spread,
        "-m",
        "",
        *sorted(ROOT.glob("tests/**/test_gpu*.py")),
        ROOT / "tests/kernels/gpu",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path)
    parser.add_argument("--skip-tests", action="store_true")
    args = parser.parse_args()
    try:
        abi.load_library()
    except OSError:  # the start-up check and the tests of falling back need back end cpu
        succeeds("setup.py", "--quiet", "build_ext", "--inplace")
    print(doctor.machine_report(doctor.machine(Settings())), flush=True)
    print(doctor.gpu_report(gpu := doctor.examine_gpu(Settings())), flush=True)
    if not gpu["gpu"]:  # after a failed check, the tests show which kernel is at fault
        parser.exit(14, "this needs a GPU\n")
    passed = args.skip_tests or tests_pass()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or Path(folder) / "4b-Q4_K_M.gguf"
        if not args.model:
            shape_model.write("4b", "Q4_K_M", str(model))
        shape_model.write("moe", "Q4_K_M", str(mixture := Path(folder) / "moe-Q4_K_M.gguf"))
        benchmark(open_device(0), model, mixture)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
