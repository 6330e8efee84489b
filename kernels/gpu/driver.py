"""Asks the system about its GPUs and their drivers, and says which torch fits them. It imports no torch."""

import ctypes
import os
import re
from importlib import metadata
from pathlib import Path

from hybrid import host
from hybrid.errors import BackendError

CUDA_STUB_LIBRARY, CUDA_NO_DEVICE = 34, 100
AMD_NODES, AMD_DEVICE = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev/kfd")
RDNA = ("gfx11", "gfx120")  # how the names of RDNA 3 and 4 begin
HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# The build of torch for a driver of at least this CUDA. A build runs on any driver of its major version.
BUILDS = {(13, 0): "cu130", (12, 8): "cu128", (12, 0): "cu126"}
ROCM_BUILD = "rocm7.2"
INSTALL = 'pip install uv && uv pip install --reinstall-package torch "torch>=2.11"'


def nvidia_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(host.CUDA_DRIVER)
    except OSError:
        return None


def cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that NVIDIA's driver runs, if there is a driver."""
    driver, version = nvidia_driver(), ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.pointer(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def nvidia_present() -> bool:
    """Tells whether the driver shows a GPU. It honours CUDA_VISIBLE_DEVICES."""
    driver = nvidia_driver()
    return driver is not None and driver.cuInit(0) not in (CUDA_STUB_LIBRARY, CUDA_NO_DEVICE)


def amd_gpus() -> list[str]:
    """Lists the architectures of AMD's GPUs, such as gfx1100. Linux shows each CPU as a node of version 0."""
    try:
        nodes = "".join(path.read_text() for path in sorted(AMD_NODES.glob("*/properties")))
    except OSError:  # a container may close them
        return []
    versions = map(int, re.findall(r"^gfx_target_version (\d+)", nodes, re.MULTILINE))
    return [f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in versions if n]


def amd_present() -> bool:
    """Tells whether an AMD GPU is there to be used. Many CPUs include one, so torch must be a ROCm build."""
    suitable = any(arch.startswith(RDNA) for arch in amd_gpus()) and not hidden_by()
    return suitable and "rocm" in (installed("torch") or "")


def hidden_by() -> str | None:
    """Names the environment variable that hides every GPU, if one does."""
    return next((name for name in HIDING if os.environ.get(name) in ("", "-1")), None)


def installed(*names: str) -> str | None:
    """Returns the version of the first of these packages that is installed."""
    return next((each.version for name in names for each in metadata.distributions(name=name)), None)


def remedy() -> str:
    """Says how to get a torch, with its Triton, that fits this machine's driver."""
    cuda = cuda_version()
    build = next((name for least, name in BUILDS.items() if cuda and cuda >= least), None)
    if not cuda and any(arch.startswith(RDNA) for arch in amd_gpus()):
        build = ROCM_BUILD
    if not build:
        return (
            "update NVIDIA's driver to 580 or later"
            if cuda
            else "no driver of a suitable GPU was found either"
        )
    return f"run: {INSTALL} --torch-backend={build}"


def check_torch(version: str, cuda: str | None, hip: str | None) -> None:
    """Refuses a torch that cannot work with this machine's driver. The arguments are from `torch.version`."""
    driver = cuda_version()
    if not (cuda or hip):
        raise BackendError(f"torch {version} was built without CUDA or ROCm; {remedy()}")
    if cuda and driver and int(cuda.partition(".")[0]) > driver[0]:
        raise BackendError(
            f"torch {version} needs a driver for CUDA {cuda}, but this one stops at {driver[0]}.{driver[1]}; "
            + remedy()
        )
    if (cuda and not driver and amd_gpus()) or (hip and driver and not amd_gpus()):
        raise BackendError(f"torch {version} was built for {'NVIDIA' if cuda else 'AMD'}'s GPUs; {remedy()}")
    if hip and AMD_DEVICE.exists() and not os.access(AMD_DEVICE, os.R_OK | os.W_OK):
        raise BackendError(
            f"{AMD_DEVICE} is closed to you; run this and log in again: sudo usermod -aG render,video $USER"
        )
