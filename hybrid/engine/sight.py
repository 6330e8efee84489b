"""Gives a prompt's pictures their cache keys, and runs the vision tower for those that must be prefilled.

All pictures share one token id, so their rows are keyed by content instead. Each row's key is negative, and
holds 31 more bits of one hash. The opening marker takes the first, since its row is the same for any picture.
So the first row that differs between two pictures is behind 62 bits, the second behind 93, and so on.
"""

import hashlib
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import xxhash

from hybrid.cache.records import raw
from hybrid.events import Progress
from hybrid.kernels.ops import EMBEDDED, text_positions
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.tower import TowerWeights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.rows import PictureRows
from hybrid.runtime.runner import Runner
from hybrid.vision.picture import Picture, Placed
from hybrid.vision.tower import KEPT_BYTES, Tower

T = TypeVar("T")
Work = Generator[float, None, Floats]
Guard = Callable[[Callable[[], float | Floats]], float | Floats]  # runs one piece of work on the back end


class Sight:
    """Knows the pictures of the prompt in hand, and keeps the latest embeddings."""

    def __init__(self, runner: Runner | FallbackRunner, weights: TowerWeights | None, on_disk: bool) -> None:
        self._runner, self._weights, self._on_disk = runner, weights, on_disk
        self._tower: Tower | None = None
        self._kept: dict[bytes, Floats] = {}  # by the picture's digest, the least recently used first
        self.pictures: Sequence[Placed] = ()

    def keyed(self, tokens: Sequence[int]) -> Sequence[int]:
        """Puts the pictures' keys in the prompt, or in any start or continuation of it."""
        if not self.pictures:
            return tokens
        keys = list(tokens)
        for placed in self.pictures:
            if (rows := min(placed.stop, len(keys)) - placed.start) > 0:
                bits = hashlib.shake_256(self._identity + placed.picture.digest).digest(4 * rows)
                keys[placed.start : placed.start + rows] = (
                    np.frombuffer(bits, "<i4") | np.int32(-(2**31))
                ).tolist()
        return keys

    def rows(
        self,
        keys: Sequence[int],
        start: int,
        stop: int,
        cancel: threading.Event | None,
        guard: Guard,
        shown: Callable[[float], Progress],
    ) -> Generator[Progress, None, Sequence[int] | None]:
        """Returns what the runner takes for these rows of the prompt; None if cancelled in the tower."""
        if not any(placed.start < stop and start < placed.stop for placed in self.pictures):
            return keys[start:stop]
        assert self._weights
        ids, positions = np.array(keys[start:stop], np.int32), text_positions(start, stop - start)
        embeddings, lag = [np.empty((0, self._weights.config.output), np.float32)], 0
        for placed in self.pictures:
            picture, first, last = placed.picture, placed.start + 1, placed.stop - 1  # between the markers
            for at, marker in zip((placed.start, last), placed.markers, strict=True):
                if start <= at < stop:
                    ids[at - start] = marker
            if (low := max(first, start)) < (high := min(last, stop)):
                if (whole := (yield from self._embed(picture, cancel, guard, shown))) is None:
                    return None
                here, own = slice(low - start, high - start), slice(low - first, high - first)
                ids[here], positions[here] = EMBEDDED, picture.positions(first - lag)[own]
                embeddings.append(whole[own])
            positions[max(0, last - start) :] -= picture.tokens - picture.extent
            lag += picture.tokens - picture.extent
        return PictureRows(list(keys[start:stop]), ids, positions, np.concatenate(embeddings))

    def close(self) -> None:
        self._weights, self._tower, self._kept, self.pictures = None, None, {}, ()

    @cached_property
    def _identity(self) -> bytes:
        """A digest of what turns a file into embeddings. It can differ only between processes."""
        if not (self._on_disk and self._weights):
            return b""
        import PIL

        digest = xxhash.xxh3_128(f"{PIL.__version__} {self._weights.config}".encode())
        for name, tensor in sorted(self._weights.tensors.items()):
            digest.update(f"{name} {tensor.type}".encode())
            digest.update(raw(tensor.data))
        return digest.digest()

    def _embed(
        self,
        picture: Picture,
        cancel: threading.Event | None,
        guard: Guard,
        shown: Callable[[float], Progress],
    ) -> Generator[Progress, None, Floats | None]:
        """Returns a picture's embeddings, running the tower unless they were kept; None if cancelled."""
        result: float | Floats | None = self._kept.pop(picture.digest, None)
        if result is None:
            assert self._weights
            if not self._tower or self._tower.backend is not self._runner.backend:
                self._tower = Tower(self._weights, self._runner.backend)
            with closing(self._tower.encode(picture)) as work:
                done = -1.0
                while isinstance(result := guard(partial(next_piece, work)), float):
                    if result > done:
                        yield shown(done := result)
                    if cancel and cancel.is_set():
                        return None
        assert isinstance(result, np.ndarray)
        while self._kept and sum(kept.nbytes for kept in self._kept.values()) + result.nbytes > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[picture.digest] = result
        return result


def finish(work: Generator[Progress, None, T]) -> T:
    """Runs work to its end without reporting its progress."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result


def next_piece(work: Work) -> float | Floats:
    """Runs one piece. Returns the share done, or at the end the embeddings."""
    try:
        return next(work)
    except StopIteration as end:
        embeddings: Floats = end.value
        return embeddings
