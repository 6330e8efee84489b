"""Reads routed experts from the model's file and packs them, on a few threads.

The reads bypass the file's mapping and, where the system allows, its page cache. So they push no other
program's memory out, and a failure of the disk is an exception and not a signal.
"""

import ctypes
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import numpy as np

from hybrid import host
from hybrid.kernels.cpu import abi
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.cpu.storage import describe, packed_type, round_up
from hybrid.kernels.pages import Bytes, allocate
from hybrid.kernels.tensor import MappedFile, Tensor

THREADS = 8  # enough reads at once to keep a fast SSD busy
SECTOR = 4096  # uncached reads must be aligned to this, in the file and in memory


class ExpertTensors:
    """A layer's gate, up and down tensors: where each expert is in the file, and its layout once packed."""

    def __init__(self, executor: Executor, *tensors: Tensor) -> None:
        self.tensors, self.count = tensors, tensors[0].shape[0]
        self.offsets = [tensor.offset for tensor in tensors]
        self.shapes = [
            (1, round_up(t.shape[1], executor.tile), executor.packed_bytes(packed_type(t), t.shape[2]))
            for t in tensors
        ]
        sizes = [round_up(rows * row_bytes, abi.LINE) for _, rows, row_bytes in self.shapes]
        *self.starts, self.packed_bytes = accumulate(sizes, initial=0)
        self.file_bytes = sum(tensor.data[0].nbytes for tensor in tensors)
        # What the C code reads: each expert's three, valid while it is in memory.
        self.parts = (abi.Part * (len(tensors) * self.count))()


class Workspace:
    """What one thread needs: an executor without a pool, and aligned memory to read into."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.buffer = executor, allocate(0)


class ExpertReader:
    def __init__(self, open_executor: Callable[[], Executor]) -> None:
        self._open_executor, self._pid = open_executor, os.getpid()
        self._threads = ThreadPoolExecutor(THREADS, "hybrid-experts")
        self._idle = queue.SimpleQueue[Workspace]()
        self._descriptors: dict[MappedFile, int] = {}

    def read(self, layer: ExpertTensors, expert: int, memory: Bytes) -> list[Future[None]]:
        """Starts to put an expert in `memory`, and to describe it in `layer.parts`."""
        if self._pid != os.getpid():  # a forked child does not have the threads
            self._pid, self._threads = os.getpid(), ThreadPoolExecutor(THREADS, "hybrid-experts")
        for tensor in layer.tensors:
            if tensor.file not in self._descriptors:
                self._descriptors[tensor.file] = host.open_uncached(tensor.file.descriptor)
        return [self._threads.submit(self._load, layer, expert, i, memory) for i in range(len(layer.tensors))]

    def close(self) -> None:
        self._threads.shutdown(wait=self._pid == os.getpid())
        while not self._idle.empty():
            self._idle.get().executor.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _load(self, layer: ExpertTensors, expert: int, index: int, memory: Bytes) -> None:
        try:
            own = self._idle.get_nowait()
        except queue.Empty:
            own = Workspace(self._open_executor())
        try:
            tensor, shape = layer.tensors[index], layer.shapes[index]
            stored = self._read(own, tensor, layer.offsets[index] + expert * tensor.data.strides[0])
            packed = memory[layer.starts[index] :][: shape[1] * shape[2]].reshape(shape)
            at, target = len(layer.tensors) * expert + index, describe(tensor, packed, packed=True)
            target.scales = None if tensor.scale is None else tensor.scale[expert:].ctypes.data
            layer.parts[at] = describe(tensor, stored, packed=False)  # which packing replaces with `target`
            own.executor.call(
                "pack", abi.Packing(ctypes.pointer(layer.parts[at]), target), 1, ctypes.c_bool()
            )
        finally:
            self._idle.put(own)

    def _read(self, own: Workspace, tensor: Tensor, offset: int) -> Bytes:
        """Reads one expert of a tensor: [1, rows, bytes in a row]."""
        first, shape = offset // SECTOR * SECTOR, (1, *tensor.data.shape[1:])
        stop = offset - first + int(np.prod(shape))
        if len(own.buffer) < round_up(stop, SECTOR):
            own.buffer = allocate(round_up(stop, SECTOR) + SECTOR)
        view, done = own.buffer[: round_up(stop, SECTOR)].data, 0
        with tensor.reading():
            while done < stop:
                if not (count := host.read_into(self._descriptors[tensor.file], view[done:], first + done)):
                    raise EOFError
                done += count
        return own.buffer[offset - first : stop].reshape(shape)
