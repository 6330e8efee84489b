"""Judges whether a model suits this machine before it is downloaded: by its header, or by its alias alone."""

import logging
from dataclasses import dataclass

from hybrid import host
from hybrid.errors import BackendError
from hybrid.hub.aliases import ALIASES, Alias
from hybrid.models.weights import Weights
from hybrid.runtime import fallback, memory
from hybrid.runtime.devices import allows_gpu, wants_gpu
from hybrid.runtime.offload import Needs, Placement, first_context, place
from hybrid.settings import Settings

log = logging.getLogger(__name__)

GIGABYTE = 10**9
OVERHEAD = GIGABYTE  # the program, the state, the buffers and a short conversation's KV, roughly
FITS = ("in memory", "streamed", "does not run")  # the best first


@dataclass(frozen=True)
class Suggestion:
    name: str  # an alias, with its type unless that is the default
    type: str
    size: int  # of the download, roughly
    fit: str  # one of FITS


def gpu_bytes(settings: Settings) -> int:
    """Returns the GPU memory to plan with: `--gpu-memory`, or else what the GPU at hand has free."""
    if not (allows_gpu(settings) if settings.gpu_memory else wants_gpu(settings)):
        return 0
    try:
        return settings.gpu_memory or fallback.gpu_loader().available_bytes(settings)
    except (BackendError, RuntimeError) as error:  # torch raises the second for a faulty driver
        log.warning("the plan is for the CPU, as the GPU cannot be used: %s", fallback.describe(error))
        return 0


def planned_placement(weights: Weights, settings: Settings, vision_bytes: int = 0) -> Placement:
    c = weights.config
    try:
        if free := gpu_bytes(settings):
            needs = Needs(first_context(c, settings), memory.uses_mtp(c, settings), vision_bytes)
            return place(weights, settings, needs, free)
    except BackendError as error:
        log.warning("the plan is for the CPU, as the GPU cannot be used: %s", error)
    return Placement.on_host(c)


def check_fit(weights: Weights, settings: Settings) -> None:
    """Raises the error with which loading would refuse the model."""
    memory.check_fit(weights, planned_placement(weights, settings).on_cpu)


def suggestions(settings: Settings) -> list[Suggestion]:
    """Gives each alias with the largest suggested type that fits in memory, or else that can be streamed."""
    available, gpu = host.available(), gpu_bytes(settings)
    free = available + gpu - OVERHEAD
    unstreamed = min(free, memory.PACKED_SHARE * available + gpu)  # a larger mixture of experts is streamed

    def judge(name: str, alias: Alias, quant: str) -> Suggestion:
        weights = (alias.gigabytes[quant] - alias.table) * GIGABYTE
        whole = weights <= (unstreamed if alias.active < 1 else free)
        fit = FITS[0 if whole else 1 if weights * alias.active <= free else 2]
        name = name if quant == alias.quant else f"{name}-{quant.lower()}"
        return Suggestion(name, quant, int(alias.gigabytes[quant] * GIGABYTE), fit)

    return [
        min((judge(name, alias, quant) for quant in alias.gigabytes), key=lambda each: FITS.index(each.fit))
        for name, alias in ALIASES.items()
    ]
