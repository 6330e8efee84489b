"""Supplies each layer with the experts that a step needs: first those in memory, then each as it is read.

An expert that is not worth keeping passes through one of a few spare buffers. Their number bounds how far
the reads run ahead of the arithmetic, within a layer and into the next.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from hybrid import host
from hybrid.kernels.cpu.expert_cache import ExpertCache
from hybrid.kernels.cpu.expert_reader import ExpertReader, ExpertTensors
from hybrid.kernels.ops import Streaming
from hybrid.kernels.pages import Bytes, allocate

SPARE_SHARE = 1 / 16  # of the budget, at most, for the spare buffers
# A step that needs this share of one layer's experts will need about as many of the next. Reading the rest
# for nothing costs less than leaving the disk idle until that layer's routing is known.
READ_AHEAD_SHARE = 0.8
CHECK_SECONDS = 0.5  # between two looks at the free memory


@dataclass(frozen=True, eq=False)
class Layer:
    tensors: ExpertTensors
    cache: ExpertCache


@dataclass(frozen=True)
class Read:
    pieces: list[futures.Future[None]]
    spare: Bytes | None  # where it goes, unless the cache keeps it


class ExpertStream:
    def __init__(self, reader: ExpertReader, figures: Streaming, keep_free: int) -> None:
        """It shrinks the caches, if it must, to leave `keep_free` bytes of memory."""
        self._reader, self._figures, self._keep_free = reader, figures, keep_free
        self._layers: list[Layer] = []
        self._spares: list[Bytes] = []
        self._spare_bytes, self._checked = 0, -np.inf
        self._reads: dict[tuple[Layer, int], Read] = {}  # under way, or done and not yet used
        self._waiting: deque[tuple[Layer, int, NDArray[np.bool_] | None]] = deque()  # for a spare buffer

    def add(self, tensors: ExpertTensors) -> Layer:
        self._layers.append(Layer(tensors, ExpertCache(tensors.count, tensors.packed_bytes)))
        self._spare_bytes, self._checked = 0, -np.inf
        return self._layers[-1]

    def begin(self) -> None:
        """Gives every layer the same share of its experts, within the budget and the free memory."""
        if time.monotonic() < self._checked + CHECK_SECONDS:
            return
        figures, tensors = self._figures, [layer.tensors for layer in self._layers]
        if not self._spare_bytes:
            size = max(each.raw_bytes for each in tensors)
            count = max(1, min(tensors[0].count // 2, int(figures.budget * SPARE_SHARE) // size))
            self._spares, self._spare_bytes = list(allocate(count * size).reshape(count, size)), count * size
        allowed = min(
            figures.budget - self._spare_bytes, figures.resident_bytes + host.available() - self._keep_free
        )
        share = max(0, allowed) / sum(each.count * each.packed_bytes for each in tensors)
        for layer in self._layers:
            layer.cache.resize(int(share * layer.tensors.count))
        self._count_resident()
        self._checked = time.monotonic()

    def supply(
        self, layer: Layer, uses: NDArray[np.int32], top_k: int, following: Layer | None
    ) -> Iterator[list[int]]:
        """Yields the experts that have `uses`, in batches. Each is valid until the next is asked for."""
        cache, needed = layer.cache, uses > 0
        cache.count_uses(uses, int(uses.sum()) // top_k)
        self._finish([key for key in self._reads if not needed[key[1]]])  # read ahead in vain
        started = [expert for _, expert in self._reads]
        others = [expert for expert in np.flatnonzero(needed).tolist() if (layer, expert) not in self._reads]
        hits, missing = [e for e in others if cache.held[e]], [e for e in others if not cache.held[e]]
        self._figures.hits += len(hits)
        self._figures.misses += len(started) + len(missing)

        self._waiting = deque((layer, expert, needed) for expert in missing)
        if following and needed.mean() >= READ_AHEAD_SHARE:
            self._waiting += ((following, e, None) for e in np.flatnonzero(~following.cache.held).tolist())
        self._start_reads()
        if hits:
            yield hits
        left = started + missing  # in the order in which they are read
        while left:
            futures.wait(self._reads[layer, left[0]].pieces)
            batch = list(takewhile(lambda expert: self._has_arrived(layer, expert), left))
            yield batch
            self._finish([(layer, expert) for expert in batch])
            self._start_reads()
            left = left[len(batch) :]

    def end(self) -> None:
        """Leaves no read under way, also after a run that failed."""
        self._waiting.clear()
        self._finish(list(self._reads))
        self._count_resident()

    def close(self) -> None:
        self._reader.close()
        for layer in self._layers:
            layer.cache.resize(0)
        self._spares.clear()
        self._count_resident()

    def _has_arrived(self, layer: Layer, expert: int) -> bool:
        """Raises the error of a read that has failed."""
        read = self._reads.get((layer, expert))
        return read is not None and all(piece.done() and piece.result() is None for piece in read.pieces)

    def _start_reads(self) -> None:
        while self._waiting:
            layer, expert, needed = self._waiting[0]
            kept = layer.cache.admit(expert, needed)
            if kept is None and not self._spares:
                return
            memory = self._spares.pop() if kept is None else kept
            read = self._reads[layer, expert] = Read([], memory if kept is None else None)
            read.pieces.extend(self._reader.read(layer.tensors, expert, memory, pack=kept is not None))
            self._figures.bytes_read += layer.tensors.file_bytes
            self._waiting.popleft()

    def _finish(self, keys: list[tuple[Layer, int]]) -> None:
        """Waits for these reads, and frees their spare buffers. The cache forgets any that failed."""
        for layer, expert in keys:
            read = self._reads[layer, expert]
            failed = [piece.exception() for piece in read.pieces]
            if read.spare is not None:
                self._spares.append(read.spare)
            elif any(failed) or not read.pieces:
                layer.cache.drop(expert)
            del self._reads[layer, expert]

    def _count_resident(self) -> None:
        self._figures.resident_bytes = sum(layer.cache.nbytes for layer in self._layers)
