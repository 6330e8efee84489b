"""Finds out what this machine offers, and why its GPU is not used, for `hybrid doctor`."""

import contextlib
import math
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybrid import host, hub
from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu import driver
from hybrid.kernels.tensor import Tensor, Type
from hybrid.measure import speed
from hybrid.modelfile.header import ModelFile
from hybrid.models.config import Config
from hybrid.models.registry import manifest
from hybrid.models.weights import Weights, load_weights
from hybrid.runtime import devices, fallback
from hybrid.settings import Settings
from hybrid.version import __version__

PCI_DEVICES, NVIDIA_VENDOR, DISPLAY_CLASS = Path("/sys/bus/pci/devices"), "0x10de", "0x03"
# Eight layers of the 4B, with a small vocabulary: larger than any GPU's cache, and under 1 GB.
PROBE = Config(
    "qwen35",
    vocab=32_768,
    context_length=4096,
    hidden=2560,
    eps=1e-6,
    recurrent=(True, True, True, False) * 2,
    mtp=False,
    ffn=9216,
    heads=16,
    kv_heads=4,
    head_size=256,
    rope_size=64,
    rope_theta=1e7,
    gated=True,
    qk_norm=True,
    key_heads=16,
    value_heads=32,
    key_size=128,
    value_size=128,
    conv_taps=4,
)


def random_weights(c: Config) -> Weights:
    """Makes a model in Q4_K_M's two types: blocks of random bytes, whose scales keep each weight small."""
    random, needed = np.random.default_rng(0), manifest(c, False)
    q4, q6 = (random.integers(0, 256, (4096, kind.block_bytes), np.uint8) for kind in (Type.Q4_K, Type.Q6_K))
    q4[:, :4] = np.array([2**-14, 7.5 * 2**-14], np.float16).view(np.uint8)  # so that the mean is zero
    q6[:, -2:] = np.array([2**-16], np.float16).view(np.uint8)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if name in needed.constants:
            values = random.uniform(0.5, 1, shape) * (-1 if name.endswith("ssm_a") else 1)
            return Tensor(name, Type.F32, values.astype(np.float32).view(np.uint8))
        kind, blocks = (Type.Q6_K, q6) if name.endswith(("token_embd", "ffn_down")) else (Type.Q4_K, q4)
        picks = random.integers(len(blocks), size=math.prod(shape) // kind.block)
        return Tensor(name, kind, blocks[picks].reshape(*shape[:-1], -1))

    file = ModelFile((Path(f"{c.layers} random layers"),), {}, {})
    return Weights(file, c, {name: tensor(name, shape) for name, shape in needed.shapes.items()})


def demo() -> Weights:
    return load_weights(hub.resolve("demo"))


def machine(settings: Settings) -> dict[str, Any]:
    """Describes the machine and what is installed on it, without importing torch."""
    with contextlib.closing(devices.open_host_backend(demo(), settings)) as backend:
        cpu_path = f"{backend.name} ({backend.detail})"
    cuda, amd = driver.cuda_version(), driver.amd_gpus()
    drivers = [f"NVIDIA, for CUDA {cuda[0]}.{cuda[1]}"] if cuda else []
    return {
        "hybrid": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu_path": cpu_path,
        "cores": host.default_threads(),
        "memory_bytes": host.physical(),
        "available_bytes": host.available(),
        "driver": "; ".join([*drivers, *(f"AMD, for {arch}" for arch in amd)]) or None,
        "torch": driver.installed("torch"),
        "triton": driver.installed("triton", "triton-rocm", "triton-windows"),
    }


def why_none_is_tried() -> tuple[str, bool]:
    """Explains why `devices.gpu_present` is false, and says whether that is a fault that can be mended."""
    amd = driver.amd_gpus()
    if sys.platform == "darwin":
        return "on a Mac, models run on the CPU", False
    if name := driver.hidden_by():
        return f"{name} hides every GPU; run: unset {name}", False
    if any(arch.startswith(driver.RDNA) for arch in amd):
        return f"AMD's GPUs need a ROCm build of torch; {driver.remedy()}", True
    if not driver.cuda_version() and any(nvidia_gpus()):
        return "an NVIDIA GPU has no driver; install one, on Ubuntu with: sudo ubuntu-drivers install", True
    if amd:
        return f"{amd[0]} is not one of AMD's RDNA 3 or 4, which the kernels need", False
    return "no GPU of NVIDIA's or AMD's is visible", False


def nvidia_gpus() -> Iterator[Path]:
    for device in PCI_DEVICES.glob("*"):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS):
            yield device


def lacks_compiler() -> bool:
    """Tells whether Triton cannot build its launcher, which takes a C compiler and Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return sys.platform == "linux" and not (
        compiler and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def examine_gpu(settings: Settings) -> dict[str, Any]:
    """Loads a model on the GPU as any run does, with the start-up checks, and times it.

    The result's `fault` is true if the GPU goes unused for a reason that the user can mend.
    """
    found: dict[str, Any] = {"gpu": None, "not_used": None, "fault": False, "checks": None, "benchmark": None}
    if not (devices.gpu_present() or os.environ.get("TRITON_INTERPRET") == "1"):
        found["not_used"], found["fault"] = why_none_is_tried()
        return found
    settings = replace(settings, gpu=True)
    try:
        with contextlib.closing(fallback.gpu_loader().open_device(settings.device)) as device:
            if not device.on_gpu:
                fallback.FallbackRunner(demo(), settings).close()
                why = "Triton's interpreter stands in for it; run: unset TRITON_INTERPRET"
                return found | {"not_used": why, "checks": "passed"}
            found["gpu"] = f"{device.detail} ({device.arch}), {format_bytes(device.free_bytes())} free"
        weights = random_weights(PROBE)
        whole = replace(settings, gpu_layers=weights.config.layers)
        return found | {"benchmark": speed.measure(weights, whole), "checks": "passed"}
    except Exception as error:  # torch and Triton fail in many ways
        why = fallback.describe(error.__cause__ or error if isinstance(error, BackendError) else error)
        if found["gpu"] and lacks_compiler():
            why += "; Triton needs a C compiler and Python's headers: sudo apt install gcc python3-dev"
        return found | {"not_used": why, "fault": True}


def machine_report(m: dict[str, Any]) -> str:
    return table(
        hybrid=f"{m['hybrid']}, on Python {m['python']}",
        system=m["system"],
        CPU=m["cpu_path"],
        cores=m["cores"],
        memory=f"{format_bytes(m['memory_bytes'])} free, {format_bytes(m['available_bytes'])} usable",
        driver=m["driver"] or "none for a GPU",
        torch=m["torch"] or "not installed",
        Triton=m["triton"] or "not installed",
    )


def gpu_report(g: dict[str, Any]) -> str:
    gpu = "; ".join(filter(None, [g["gpu"], g["not_used"] and f"not used: {g['not_used']}"]))
    text = table(GPU=gpu, checks=g["checks"])
    return f"{text}\n\n{speed.report(g['benchmark'])}" if g["benchmark"] else text


def table(**rows: object) -> str:
    return "\n".join(f"{name:8}{value}" for name, value in rows.items() if value)
