"""Keeps a sequence's recurrent state, keys and values on the device."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from hybrid.kernels.gpu.device import Device, blocks
from hybrid.kernels.gpu.formats import PAGE
from hybrid.kernels.kv_types import host_row, kv_as
from hybrid.kernels.ops import Memory, Shape, State
from hybrid.kernels.pages import allocate_together
from hybrid.kernels.tensor import Floats

Q8_BLOCK = 32
TABLE_PAGES = 1024  # at first; a longer context moves the table


class DeviceState:
    def __init__(self, device: Device, shape: tuple[int, ...]) -> None:
        self.device, self.shape, self.values = device, shape, device.zeros(*shape)

    def read(self) -> Floats:
        return self.device.download(self.values)

    def write(self, values: Floats) -> None:
        with self.device.active():
            self.values.copy_(self.device.upload(values))

    def clear(self) -> None:
        with self.device.active():
            self.values.zero_()


def on_device(state: State) -> torch.Tensor:
    assert isinstance(state, DeviceState)
    return state.values


def state_of(memory: Memory, index: int) -> torch.Tensor:
    return on_device(memory.states[index])


class DeviceKV:
    """A KV cache in pages that never move. Kernels find them in `table`, so graphs outlive its growth.

    A page is `[PAGE, *shape]` in floats; or that in int8, then a float16 scale for each 32.
    """

    def __init__(self, device: Device, shape: Shape, kv_type: str) -> None:
        self.device, (self.row_shape, self.dtype) = device, host_row(shape, "cuda", kv_type)
        self.quantised, self.elements = self.dtype is np.uint8, PAGE * math.prod(shape)
        self.page_bytes = PAGE * math.prod(self.row_shape) * np.dtype(self.dtype).itemsize
        self.pages: list[torch.Tensor] = []
        self.table = device.zeros(TABLE_PAGES, dtype=torch.int64)

    def reserve(self, positions: int) -> None:
        held, wanted, device = len(self.pages), blocks(positions, PAGE), self.device
        if wanted <= held:
            return
        with device.active():
            if wanted > len(self.table):
                short, self.table = self.table, device.zeros(2 * wanted, dtype=torch.int64)
                self.table[:held] = short[:held]
                device.free(short)
            pages = device.zeros(wanted - held, self.page_bytes, dtype=torch.uint8).unbind()
            self.table[held:wanted] = device.upload(np.array([page.data_ptr() for page in pages], np.int64))
        self.pages += pages

    def read(self, start: int, stop: int) -> NDArray[np.generic]:
        (rows,) = allocate_together([(stop - start, *self.row_shape)], self.dtype)
        parts = (self._planes(page, where) for page, where, _ in self._pieces(start, stop))
        self.device.wait()
        self.device.gather(parts, rows.view(np.uint8))
        return rows

    def write(self, start: int, rows: NDArray[np.generic]) -> None:
        with self.device.active():
            for page, where, source in self._pieces(start, start + len(rows)):
                planes = self._planes(page, where)
                widths = [plane.shape[1] for plane in planes]
                values = self.device.upload(kv_as(rows[source], self.dtype)).view(torch.uint8)
                for plane, part in zip(
                    planes, torch.split(values.view(-1, sum(widths)), widths, 1), strict=True
                ):
                    plane.copy_(part)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[torch.Tensor, slice, slice]]:
        """Cuts positions at the pages' edges: each page, its rows, and those rows counted from `start`."""
        for base in range(start - start % PAGE, stop, PAGE):
            first, last = max(start, base), min(stop, base + PAGE)
            yield (
                self.pages[base // PAGE],
                slice(first - base, last - base),
                slice(first - start, last - start),
            )

    def _planes(self, page: torch.Tensor, rows: slice) -> tuple[torch.Tensor, ...]:
        """Views some rows of a page: their bytes, or each Q8_0 block's scale and its codes."""
        if not self.quantised:
            return (page.view(PAGE, -1)[rows],)
        codes, scales = (plane.view(PAGE, -1)[rows] for plane in torch.split(page, self.elements))
        return scales.view(-1, 2), codes.view(-1, Q8_BLOCK)


def cache_of(memory: Memory, index: int) -> DeviceKV:
    cache = memory.kvs[index]
    assert isinstance(cache, DeviceKV)
    return cache
