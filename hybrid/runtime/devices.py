"""Finds out whether to try a GPU, and opens a back end that runs on the host."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from hybrid import host
from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.host import default_threads
from hybrid.kernels.cpu import CpuBackend, Mapped, abi
from hybrid.kernels.cpu.expert_backend import StreamingBackend
from hybrid.kernels.gpu import driver
from hybrid.kernels.ops import Backend
from hybrid.kernels.reference import NumpyBackend
from hybrid.models.weights import Weights
from hybrid.runtime import memory
from hybrid.settings import Settings
from hybrid.validate import flag

log = logging.getLogger(__name__)


def gpu_present() -> bool:
    """Asks the drivers, since importing torch would take seconds."""
    return driver.nvidia_present() or driver.amd_present()


def insists_on_gpu(settings: Settings) -> bool:
    return bool(settings.gpu) or settings.backend == "cuda"


def allows_gpu(settings: Settings) -> bool:
    return settings.gpu is not False and settings.backend in ("auto", "cuda") and settings.gpu_layers != 0


def wants_gpu(settings: Settings) -> bool:
    return insists_on_gpu(settings) or (allows_gpu(settings) and gpu_present())


def warn_of_gpu_settings(settings: Settings) -> None:
    for name in ("device", "gpu_layers", "cpu_experts", "gpu_memory"):
        if getattr(settings, name):
            log.warning("%s has no effect: this model runs on the CPU", flag(name))


def open_host_part(
    weights: Weights, settings: Settings, on_host: Callable[[str], bool], held: Iterable[tuple[str, ...]]
) -> Backend:
    """Opens a back end for the host's tensors, if they fit beside those that it has `held` already."""
    wanted = set(filter(on_host, weights.tensors)).difference(*held)
    memory.check_fit(weights, wanted.__contains__)
    part = replace(weights, tensors={name: weights.tensors[name] for name in wanted})
    return open_host_backend(part, settings)


def open_host_backend(weights: Weights, settings: Settings) -> Backend:
    """Opens `cpu`, or `numpy` if it was asked for or, with a warning, if `cpu` was not built."""
    if settings.backend != "numpy":
        try:
            library = abi.load_library()
        except OSError as error:
            if settings.backend == "cpu":
                raise BackendError(f"back end cpu is unavailable: {error}") from None
            log.warning("running on the slow path, back end numpy: %s", error)
        else:
            isa = os.environ.get("HYBRID_ISA") or abi.runnable_isas(library)[0]
            if isa == "portable" and "HYBRID_ISA" not in os.environ:
                log.warning(
                    "this CPU has neither AVX2 nor NEON's dot product: using the slow portable kernels"
                )
            opening = (library, isa, settings.threads or default_threads(), what_to_map(weights))
            if plan := memory.plan_streaming(weights, settings):
                log.warning(
                    "the model does not fit in memory: its experts are streamed from disk, more slowly"
                )
                return StreamingBackend(*opening, plan)
            return CpuBackend(*opening)
    if settings.threads:
        log.warning("back end numpy leaves threads to its BLAS library: --threads has no effect")
    return NumpyBackend()


def what_to_map(weights: Weights) -> Mapped:
    """Leaves the weights in the file's mapping if even those that every token reads are too many to pack."""
    if not memory.maps_dense_weights(weights):
        return None
    log.warning(
        "%s of weights cannot be repacked in the %s available: they run from the file's mapping, slowly",
        format_bytes(memory.weight_bytes(weights)),
        format_bytes(host.available()),
    )
    return "weights"
