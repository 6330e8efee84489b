"""Loads a model onto the GPU, whole or split with the host, and grows its KV cache there."""

import contextlib
import logging
import math
from dataclasses import replace

from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import open_device as open_device
from hybrid.kernels.ops import Backend
from hybrid.kernels.split import DeviceBackend, SplitBackend
from hybrid.models.builder import Matrices
from hybrid.models.config import Config
from hybrid.models.weights import Weights
from hybrid.runtime import gpu_check
from hybrid.runtime.devices import open_host_part
from hybrid.runtime.layout import first_state, kv_index
from hybrid.runtime.offload import DRIVER_BYTES, OVERHEAD, Needs, Placement, place, reserved_positions
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

log = logging.getLogger("hybrid.gpu")

FIRST_SPARE, MOST_SPARE = 512 << 20, 4 << 30  # left unplanned once the GPU has run out; it doubles each time


def available_bytes(settings: Settings) -> float:
    """Returns the bytes that a model may take. Opening the device has already spent the driver's share."""
    with contextlib.closing(open_device(settings.device)) as device:
        free = device.free_bytes()
    return min(math.inf if free is None else free + DRIVER_BYTES, settings.gpu_memory or math.inf)


def split_backend(gpu: DeviceBackend, host: Backend, c: Config, p: Placement) -> SplitBackend:
    states, kvs = first_state(c, p.cpu_layers), kv_index(c, p.cpu_layers)
    return SplitBackend(gpu, host, p.on_gpu, states, kvs, cut=str(p.cut))


class GpuModel:
    """A runner on the GPU, with its placement. If loading fails, nothing stays on the GPU."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        needs: Needs,
        held: Matrices,
        spare: int,
        last: "GpuModel | None" = None,
    ) -> None:
        """Leaves `spare` bytes of the GPU unplanned, or more if it runs out of memory in loading.

        `held` are matrices that the host has loaded. `last` is the closed model that this one replaces.
        """
        self._weights, self._settings, self._needs, self.spare = weights, settings, needs, spare
        self.capacity: float = last.capacity if last else available_bytes(settings)
        self.placement = place(weights, settings, needs, self.capacity - spare, strict=not last)
        log.info("loading onto the GPU; a model's first start also compiles its kernels")
        if not last:
            gpu_check.check_against_cpu(gpu_check.sample_of(weights), settings)
        while not self._load(held):
            log.warning(
                "the GPU ran out of memory; placing the model again in %s less", format_bytes(self.spare)
            )
            self.capacity = min(self.capacity, available_bytes(settings))
            self.placement = place(weights, settings, needs, self.capacity - self.spare, strict=not last)

    def spare_after(self, error: Exception) -> int:
        """Returns how much to leave unplanned after a failure: more, if the GPU ran out of memory."""
        ran_out = type(error).__name__ == "OutOfMemoryError" or "out of memory" in str(error)
        more = min(2 * self.spare or FIRST_SPARE, MOST_SPARE)
        return more if ran_out and not isinstance(error, MemoryError) else self.spare

    def _load(self, held: Matrices) -> bool:
        """Returns False, having raised `spare`, if another try with less on the GPU may succeed."""
        p, settings = self.placement, self._settings
        kept = {names: matrix for names, matrix in held.items() if p.on_cpu(names[0])}
        try:
            with contextlib.ExitStack() as on_failure:
                self.device = on_failure.enter_context(contextlib.closing(open_device(settings.device)))
                self.device.budget = (settings.gpu_memory or math.inf) - OVERHEAD
                gpu = GpuBackend(self.device)
                backend = on_failure.enter_context(contextlib.closing(self._backend(gpu, kept)))
                self.runner = Runner(self._weights, backend, settings.kv_type, self._needs.mtp, kept)
                self._reserve(p)
                backend.wait()
                if self.device.on_gpu:  # the interpreter has no graphs, and nothing to compile
                    gpu_check.check_replay(self.runner)
                self.runner.snapshot()  # which takes the memory that checkpoints pass through
                gpu.set_aside(self._needs.vision_bytes * p.gpu_tower)
                self._last_ours_or_free = self._ours_or_free()
                on_failure.pop_all()
        except Exception as error:
            if (spare := self.spare_after(error)) == self.spare:
                raise
            self.spare = spare
            return False
        return True

    def extend_context(self, context: int) -> bool:
        """Grows the KV cache if no weights need move. Another program may have taken memory since."""
        ours_or_free = self._ours_or_free()
        self.capacity -= max(0, self._last_ours_or_free - ours_or_free)
        self._last_ours_or_free = ours_or_free
        needs = replace(self._needs, context=context)
        try:
            wanted = place(self._weights, self._settings, needs, self.capacity - self.spare, strict=False)
        except BackendError:
            return False
        if wanted.cut != self.placement.cut:
            return False
        self._reserve(wanted)
        return True

    def _ours_or_free(self) -> int:
        """Counts the bytes that are ours or free. The interpreter has no limit, and so nothing to lose."""
        free = self.device.free_bytes()
        return 0 if free is None else free + self.device.taken

    def _reserve(self, placement: Placement) -> None:
        """Takes the GPU's KV memory now, so that nothing else can take it in mid-reply."""
        first = kv_index(self._weights.config, placement.cpu_layers)
        for index in range(self._settings.parallel):
            for kv in self.runner.sequence_at(index).memory.kvs[first:]:
                kv.reserve(reserved_positions(placement.gpu_context))
        self.placement = placement

    def _backend(self, gpu: GpuBackend, kept: Matrices) -> Backend:
        c, p = self._weights.config, self.placement
        if p.gpu_tower and all(map(p.on_gpu, self._weights.tensors)):
            return gpu
        host = open_host_part(self._weights, self._settings, p.on_cpu, kept)
        return split_backend(gpu, host, c, p)
