"""GPUs that cost little: one that computes with NumPy, and one that only counts the bytes of real shapes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bench.models import shape_model
from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Type
from hybrid.models.registry import survey
from tests.support.gpu import triton_mode

with triton_mode():
    from bench.gpu_compile import Recorder, blank, shape_weights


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


def published(name):
    """The header of the 27B or the 35B-A3B in Q4_K_M. The tensors take no memory."""
    weights, layers = shape_weights(name), {"27b": 64, "35b-a3b": 40}[name]
    c = replace(weights.config, recurrent=(True, True, True, False) * (layers // 4), mtp=False)
    mix = shape_model.SHAPES["27b"]._replace(layers=layers)

    def tensor(name, shape):
        layer, short = (int(name.split(".")[1]), name.split(".", 2)[2]) if "." in name else (-1, name)
        floats = name in manifest.constants or "ffn_gate_inp" in name
        return blank(
            name, Type.F32 if floats else shape_model.tensor_type("Q4_K_M", short, layer, mix), shape
        )

    manifest = survey(c, False, {"output": None})
    tensors = {name: tensor(name, shape) for name, shape in manifest.shapes.items()}
    return replace(
        weights, file=replace(weights.file, paths=(Path(f"{name}.gguf"),)), config=c, tensors=tensors
    )
