"""Reads routed experts from the model's file, on a few threads.

The reads bypass the file's mapping and, where the system allows, its page cache. So they push no other
program's memory out, and a failure of the disk is an exception and not a signal.
"""

import ctypes
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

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
        # The same in the file's layout, with room for the sectors in which each tensor starts and ends.
        sizes = [round_up(tensor.data[0].nbytes, SECTOR) + SECTOR for tensor in tensors]
        *self.raw_starts, self.raw_bytes = accumulate(sizes, initial=0)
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

    def read(self, layer: ExpertTensors, expert: int, memory: Bytes, pack: bool) -> list[Future[None]]:
        """Starts to put an expert in `memory`, and to describe it in `layer.parts`.

        Packing repays only an expert that is used again. The kernels give the same bits without it.
        """
        if self._pid != os.getpid():  # a forked child does not have the threads
            self._pid, self._threads = os.getpid(), ThreadPoolExecutor(THREADS, "hybrid-experts")
        for tensor in layer.tensors:
            if tensor.file not in self._descriptors:
                self._descriptors[tensor.file] = host.open_uncached(tensor.file.descriptor)
        load = self._load_packed if pack else self._load_raw
        return [self._threads.submit(load, layer, expert, i, memory) for i in range(len(layer.tensors))]

    def close(self) -> None:
        self._threads.shutdown(wait=self._pid == os.getpid())
        while not self._idle.empty():
            self._idle.get().executor.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _load_raw(self, layer: ExpertTensors, expert: int, index: int, memory: Bytes) -> None:
        self._read(layer, expert, index, memory[layer.raw_starts[index] :])

    def _load_packed(self, layer: ExpertTensors, expert: int, index: int, memory: Bytes) -> None:
        try:
            own = self._idle.get_nowait()
        except queue.Empty:
            own = Workspace(self._open_executor())
        try:
            if len(own.buffer) < layer.raw_bytes:
                own.buffer = allocate(layer.raw_bytes)
            part, shape = self._read(layer, expert, index, own.buffer), layer.shapes[index]
            packed = memory[layer.starts[index] :][: shape[1] * shape[2]].reshape(shape)
            target = describe(layer.tensors[index], packed, packed=True)
            target.scales = part.scales
            own.executor.call("pack", abi.Packing(ctypes.pointer(part), target), 1, ctypes.c_bool())
        finally:
            self._idle.put(own)

    def _read(self, layer: ExpertTensors, expert: int, index: int, buffer: Bytes) -> abi.Part:
        """Reads an expert's part of one tensor, and returns its entry in `layer.parts`."""
        tensor, at = layer.tensors[index], len(layer.tensors) * expert + index
        sector, start = divmod(layer.offsets[index] + expert * tensor.data.strides[0], SECTOR)
        stop = start + tensor.data[0].nbytes
        view, done = buffer[: round_up(stop, SECTOR)].data, 0
        with tensor.reading():
            while done < stop:
                if not (
                    count := host.read_into(
                        self._descriptors[tensor.file], view[done:], sector * SECTOR + done
                    )
                ):
                    raise EOFError
                done += count
        layer.parts[at] = describe(
            tensor, buffer[start:stop].reshape(1, *tensor.data.shape[1:]), packed=False
        )
        part: abi.Part = layer.parts[at]
        part.scales = None if tensor.scale is None else tensor.scale[expert:].ctypes.data
        return part
