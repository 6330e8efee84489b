"""Keeps a sequence's recurrent state, keys and values on the device."""

import numpy as np
import torch
from numpy.typing import NDArray

from hybrid.errors import UsageError
from hybrid.kernels.gpu.device import Device
from hybrid.kernels.kv_types import kv_as
from hybrid.kernels.ops import State
from hybrid.kernels.tensor import Floats

Q8_BLOCK = 32
FIRST_POSITIONS = 1024
LARGEST_GROWTH = 16_384  # positions: doubling a long context could fail where the context itself fits


class DeviceState:
    def __init__(self, device: Device, shape: tuple[int, ...]) -> None:
        self.device, self.shape, self.values = device, shape, device.zeros(*shape)

    def read(self) -> Floats:
        return self.device.download(self.values)

    def write(self, values: Floats) -> None:
        with self.device.active():
            self.values.copy_(self.device.upload(values))


def on_device(state: State) -> torch.Tensor:
    assert isinstance(state, DeviceState)
    return state.values


class DeviceKV:
    """A KV cache, `[positions, 2, heads, size]` in float16, or in int8 with a float16 scale for each 32."""

    def __init__(self, device: Device, heads: int, size: int, kv_type: str) -> None:
        if kv_type == "q8_0" and size % Q8_BLOCK:
            raise UsageError(f"--kv-type q8_0 needs a head size that is a multiple of 32, not {size}")
        self.device = device
        quantised = kv_type == "q8_0"
        self.rows = device.zeros(0, 2, heads, size, dtype=torch.int8 if quantised else torch.float16)
        self.scales = device.zeros(0, 2, heads, size // Q8_BLOCK, dtype=torch.float16) if quantised else None

    def reserve(self, positions: int) -> None:
        if positions > len(self.rows):
            room = max(FIRST_POSITIONS, positions + min(positions, LARGEST_GROWTH))
            if self.scales is not None:
                self.scales = self._grown(self.scales, room)
            self.rows = self._grown(self.rows, room)

    def read(self, start: int, stop: int) -> NDArray[np.generic]:
        rows = self.device.download(self.rows[start:stop])
        if self.scales is None:
            return rows
        scales = self.device.download(self.scales[start:stop])[..., None].view(np.uint8)
        codes = rows.view(np.uint8).reshape(*scales.shape[:-1], Q8_BLOCK)
        return np.concatenate([scales, codes], axis=-1).reshape(*rows.shape[:-1], -1)

    def write(self, start: int, rows: NDArray[np.generic]) -> None:
        where, upload = slice(start, start + len(rows)), self.device.upload
        with self.device.active():
            if self.scales is None:
                self.rows[where] = upload(kv_as(rows, np.float16))
                return
            blocks = kv_as(rows, np.uint8).reshape(*rows.shape[:-1], -1, 2 + Q8_BLOCK)
            self.scales[where] = upload(blocks[..., :2]).view(torch.float16)[..., 0]
            self.rows[where] = upload(blocks[..., 2:]).view(torch.int8).flatten(-2)

    def _grown(self, old: torch.Tensor, positions: int) -> torch.Tensor:
        new = self.device.zeros(positions, *old.shape[1:], dtype=old.dtype)
        with self.device.active():
            new[: len(old)] = old
            self.device.free(old)
        return new
