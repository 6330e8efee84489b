"""Loads a model onto the GPU, whole or split with the host, and grows its KV cache there."""

import contextlib
import logging
import math
from dataclasses import replace

from hybrid.errors import BackendError
from hybrid.kernels.gpu.backend import GpuBackend
from hybrid.kernels.gpu.device import Device, open_device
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


def usable_bytes(device: Device, settings: Settings) -> float:
    """Returns the bytes that a model may take. Opening the device has already spent the driver's share."""
    free = device.free_bytes()
    return min(math.inf if free is None else free + DRIVER_BYTES, settings.gpu_memory or math.inf)


def room_at_hand(settings: Settings) -> float:
    with contextlib.closing(open_device(settings.device)) as device:
        return usable_bytes(device, settings)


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
        last: "GpuModel | None" = None,
    ) -> None:
        """`held` are matrices that the host has loaded. `last` is the closed model that this one replaces."""
        self._weights, self._settings, self._needs = weights, settings, needs
        with contextlib.ExitStack() as on_failure:
            self.device = device = on_failure.enter_context(contextlib.closing(open_device(settings.device)))
            self.capacity: float = last.capacity if last else usable_bytes(device, settings)
            self.placement = place(weights, settings, needs, self.capacity, strict=not last)
            log.info("loading onto %s; a model's first start also compiles its kernels", device.detail)
            if not last:
                gpu_check.check_against_cpu(gpu_check.sample_of(weights), settings)
            device.budget = (settings.gpu_memory or math.inf) - OVERHEAD
            kept = {names: matrix for names, matrix in held.items() if self.placement.on_cpu(names[0])}
            backend = on_failure.enter_context(contextlib.closing(self._backend(kept)))
            self.runner = Runner(weights, backend, settings.kv_type, needs.mtp, kept)
            self._reserve(self.placement)
            backend.wait()
            if device.on_gpu:  # the interpreter has no graphs, and nothing to compile
                gpu_check.check_replay(self.runner)
            self._last_ours_or_free = self._ours_or_free()
            on_failure.pop_all()

    def extend_context(self, context: int) -> bool:
        """Grows the KV cache if no weights need move. Another program may have taken memory since."""
        ours_or_free = self._ours_or_free()
        self.capacity -= max(0, self._last_ours_or_free - ours_or_free)
        self._last_ours_or_free = ours_or_free
        needs = replace(self._needs, context=context)
        try:
            wanted = place(self._weights, self._settings, needs, self.capacity, strict=False)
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

    def _backend(self, kept: Matrices) -> Backend:
        c, p, gpu = self._weights.config, self.placement, GpuBackend(self.device)
        if p.gpu_tower and all(map(p.on_gpu, self._weights.tensors)):
            return gpu
        host = open_host_part(self._weights, self._settings, p.on_cpu, kept)
        return split_backend(gpu, host, c, p)
