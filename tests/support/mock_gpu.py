"""GPUs that cost little: one that computes with NumPy, and one that only counts the bytes of real shapes."""

import numpy as np
import torch

from hybrid.kernels.reference import NumpyBackend
from tests.support.gpu import triton_mode

with triton_mode():
    from bench.gpu_compile import Recorder
    from bench.gpu_compile import filling_share as filling_share
    from bench.gpu_compile import shape_weights as published  # noqa: F401


class NumpyGpu(NumpyBackend):
    """Plays the GPU's side of a split. Its buffers start as NaN, so a missing copy shows."""

    def __init__(self):
        self.made, self.copies = [], []

    def keep(self, made):
        self.made.append(made)
        return made

    def matrix(self, *tensors):
        return self.keep(super().matrix(*tensors))

    def constant(self, values):
        return self.keep(super().constant(values))

    def buffer(self, rows, width):
        return np.full((rows, width), np.nan, np.float32)

    def owns(self, operand):
        return any(operand is each for each in self.made)

    def export(self, buffers, rows):
        self.copies.append("out")
        return np.concatenate([buffer[:rows] for buffer in buffers], axis=1)

    def write(self, buffer, values):
        self.copies.append("in")
        buffer[: len(values)] = values


class Ledger:
    """A GPU's memory, shared by the devices opened on it. `others` is what other programs hold."""

    def __init__(self, size, others):
        self.unseen = (
            0  # taken at load by what no plan counts, such as a large context or the allocator's waste
        )
        self.size, self.others, self.devices, self.peak, self.lost = size, others, [], 0, False

    @property
    def taken(self):
        return sum(device.taken for device in self.devices)

    def open(self, index):
        self.devices.append(CountingGpu(self))
        return self.devices[-1]


class CountingGpu(Recorder):
    """Allocates as back end `cuda` does, on torch's meta device, and launches nothing."""

    name, detail, arch, on_gpu = "cuda", "A counting GPU", "sm_86", True

    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def free_bytes(self):
        return self.ledger.size - self.ledger.others - self.ledger.taken

    def zeros(self, *shape, **options):
        made = super().zeros(*shape, **options)
        if self.free_bytes() < self.ledger.unseen:
            self.free(made)
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.ledger.peak = max(self.ledger.peak, self.ledger.taken)
        return made

    def receive(self, tensor):
        if self.ledger.lost:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return np.zeros(tensor.shape, np.float32)

    def gather(self, parts, out):
        pass

    def launch(self, *args, **constants):
        pass

    def capture(self, launches):
        return lambda: None
