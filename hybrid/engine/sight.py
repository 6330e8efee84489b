"""Gives a prompt's pictures their cache keys, and runs the vision tower for those that must be prefilled.

All pictures share one token id, so their rows are keyed by content instead. Each row's key is negative, and
holds 31 more bits of one hash. The opening marker takes the first, since its row is the same for any picture.
So the first row that differs between two pictures is behind 62 bits, the second behind 93, and so on.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property, partial

import numpy as np
import xxhash

from hybrid.cache.records import raw
from hybrid.engine.batch import Work
from hybrid.events import Progress
from hybrid.kernels.ops import EMBEDDED, text_positions
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.tower import TowerWeights
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.rows import PictureRows
from hybrid.runtime.runner import Ids, Runner
from hybrid.runtime.snapshot import Tokens
from hybrid.vision.picture import Picture, Placed
from hybrid.vision.tower import KEPT_BYTES, Tower

Encoding = Generator[float, None, Floats]


class Sight:
    """Runs the tower, for one place at a time, and keeps the latest embeddings."""

    def __init__(self, runner: Runner | FallbackRunner, weights: TowerWeights | None, on_disk: bool) -> None:
        self._runner, self._weights, self._on_disk = runner, weights, on_disk
        self._tower: Tower | None = None
        self._kept: dict[bytes, Floats] = {}  # by the picture's digest, the least recently used first
        self.user: int | None = None  # the place for which the tower is at work
        self.seconds = 0.0  # for which it may go on in a step, so that it keeps up beside a prefill

    def keyed(self, tokens: Sequence[int], pictures: Sequence[Placed]) -> Tokens:
        """Returns the keys of a prompt, or of any start or continuation of it."""
        keys = np.array(tokens, np.int32)
        for placed in pictures:
            if (rows := min(placed.stop, len(keys)) - placed.start) > 0:
                bits = hashlib.shake_256(self._identity + placed.picture.digest).digest(4 * rows)
                keys[placed.start : placed.start + rows] = np.frombuffer(bits, "<i4") | np.int32(-(2**31))
        return keys

    def rows(
        self,
        place: int,
        pictures: Sequence[Placed],
        keys: Tokens,
        start: int,
        stop: int,
        cancel: threading.Event | None,
        shown: Callable[[float], Progress],
    ) -> Work[Ids | None]:
        """Returns what the runner takes for these rows of the prompt; None if cancelled in the tower."""
        own: list[int] = keys[start:stop].tolist()
        if not any(placed.start < stop and start < placed.stop for placed in pictures):
            return own
        assert self._weights
        ids, positions = keys[start:stop].copy(), text_positions(start, stop - start)
        embeddings, lag = [np.empty((0, self._weights.config.output), np.float32)], 0
        for placed in pictures:
            picture, first, last = placed.picture, placed.start + 1, placed.stop - 1  # between the markers
            for at, marker in zip((placed.start, last), placed.markers, strict=True):
                if start <= at < stop:
                    ids[at - start] = marker
            if (low := max(first, start)) < (high := min(last, stop)):
                if (whole := (yield from self._embed(place, picture, cancel, shown))) is None:
                    return None
                here, part = slice(low - start, high - start), slice(low - first, high - first)
                ids[here], positions[here] = EMBEDDED, picture.positions(first - lag)[part]
                embeddings.append(whole[part])
            positions[max(0, last - start) :] -= picture.tokens - picture.extent
            lag += picture.tokens - picture.extent
        return PictureRows(own, ids, positions, np.concatenate(embeddings))

    def close(self) -> None:
        self._weights, self._tower, self._kept = None, None, {}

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
        self, place: int, picture: Picture, cancel: threading.Event | None, shown: Callable[[float], Progress]
    ) -> Work[Floats | None]:
        """Returns a picture's embeddings, running the tower unless they were kept; None if cancelled."""
        while self.user is not None and picture.digest not in self._kept:
            yield None
            if cancel and cancel.is_set():
                return None
        if (result := self._kept.pop(picture.digest, None)) is None:
            self.user = place
            try:
                if (result := (yield from self._encode(picture, cancel, shown))) is None:
                    return None
            finally:
                self.user = None
        while self._kept and sum(kept.nbytes for kept in self._kept.values()) + result.nbytes > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[picture.digest] = result
        return result

    def _encode(
        self, picture: Picture, cancel: threading.Event | None, shown: Callable[[float], Progress]
    ) -> Work[Floats | None]:
        """Runs the tower, at least one piece in each step."""
        assert self._weights
        if not self._tower or self._tower.backend is not self._runner.backend:
            self._tower = Tower(self._weights, self._runner.backend)
        with closing(self._tower.encode(picture)) as work:
            done, pause = -1.0, time.perf_counter() + self.seconds
            while isinstance(result := self._guard(partial(next_piece, work)), float):
                if result > done:
                    yield shown(done := result)
                if time.perf_counter() >= pause:
                    yield None
                    pause = time.perf_counter() + self.seconds
                if cancel and cancel.is_set():
                    return None
                if self._tower.backend is not self._runner.backend:
                    raise StateLost
        return result

    def _guard(self, piece: Callable[[], float | Floats]) -> float | Floats:
        """Runs a piece of the tower's work, with the writer's thread kept off the back end."""
        runner = self._runner
        with runner.lock:
            return piece() if isinstance(runner, Runner) else runner.attempt("in the vision tower", piece)


def next_piece(work: Encoding) -> float | Floats:
    """Runs one piece. Returns the share done, or at the end the embeddings."""
    try:
        return next(work)
    except StopIteration as end:
        embeddings: Floats = end.value
        return embeddings
