"""Measures what a GPU can do at best, as a yardstick for the kernels."""

import time
from collections.abc import Callable
from statistics import median

import torch

from hybrid.kernels.gpu.device import Device

PROBE_BYTES = 512 << 20  # far more than any cache holds
MATMUL = (512, 2560, 9216)  # rows, inputs and outputs: a step of the 4B's FFN


def seconds(device: Device, work: Callable[[], object], rounds: int = 5, repeats: int = 10) -> float:
    """Times one call, launches included. A first round warms up."""
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        with device.active():
            for _ in range(repeats):
                work()
        device.wait()
        times.append((time.perf_counter() - start) / repeats)
    return median(times[1:])


def limits(device: Device) -> tuple[float, float]:
    """Measures torch's float16 multiply-adds, and the bytes that it reads, in a second."""
    rows, inputs, outputs = MATMUL
    x, w = (device.zeros(count, inputs, dtype=torch.float16) for count in (rows, outputs))
    data = device.zeros(PROBE_BYTES // 4)
    with device.active():
        for values in (x, w, data):
            values.normal_()  # zeros would draw less power, and so run at a higher clock
    return rows * inputs * outputs / seconds(device, lambda: x @ w.T), data.nbytes / seconds(device, data.sum)
