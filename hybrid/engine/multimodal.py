"""Gives a prompt's images their cache keys, and runs the vision encoder for those that must be prefilled.

All images share one token id, so their rows are keyed by content instead. Each row's key is negative, and
holds 31 more bits of one hash. The opening marker takes the first, since its row is the same for any image.
So the first row that differs between two images is behind 62 bits, the second behind 93, and so on.
"""

import hashlib
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import wait
from contextlib import closing
from functools import cached_property, partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from hybrid.cache.records import raw
from hybrid.engine.batch import Work
from hybrid.events import Progress
from hybrid.images import ImageInput, PlacedImage
from hybrid.kernels.ops import EMBEDDED, text_positions
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.models.vision import KEPT_BYTES, VisionModel
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.rows import ImageRows
from hybrid.runtime.runner import InputIds
from hybrid.runtime.snapshot import Tokens

DECODING_POLL_SECONDS = 0.002  # that a step waits, at least, for another thread to decode an image

TokenIds = Sequence[int] | NDArray[np.integer]
Encoding = Generator[float, None, Floats]


class VisionEncoder:
    """Runs the vision encoder, for one slot at a time, and keeps the latest embeddings."""

    def __init__(self, runner: FallbackRunner, weights: VisionWeights | None, on_disk: bool) -> None:
        self._runner, self._weights, self._on_disk = runner, weights, on_disk
        self._vision: VisionModel | None = None
        self._kept: dict[bytes, Floats] = {}  # by the image's digest, the least recently used first
        self.user: int | None = None  # the slot for which the vision encoder is at work
        self.seconds = 0.0  # how long it may run in one step, so that it keeps up beside a prefill

    def keyed(self, tokens: TokenIds, images: Sequence[PlacedImage]) -> Tokens:
        """Returns the keys of a prompt, or of any start or continuation of it."""
        keys = np.array(tokens, np.int32)
        for placed in images:
            if (rows := min(placed.stop, len(keys)) - placed.start) > 0:
                bits = hashlib.shake_256(self._identity + placed.image.digest).digest(4 * rows)
                keys[placed.start : placed.start + rows] = np.frombuffer(bits, "<i4") | np.int32(-(2**31))
        return keys

    def rows(
        self,
        slot: int,
        images: Sequence[PlacedImage],
        keys: Tokens,
        start: int,
        stop: int,
        shown: Callable[[float], Progress],
    ) -> Work[InputIds]:
        """Returns what the runner takes for these rows of the prompt."""
        own: list[int] = keys[start:stop].tolist()
        if not any(placed.start < stop and start < placed.stop for placed in images):
            return own
        assert self._weights
        ids, positions = keys[start:stop].copy(), text_positions(start, stop - start)
        embeddings, mrope_offset = [np.empty((0, self._weights.config.output), np.float32)], 0
        for placed in images:
            image, first, last = placed.image, placed.start + 1, placed.stop - 1  # between the markers
            for at, marker in zip((placed.start, last), placed.markers, strict=True):
                if start <= at < stop:
                    ids[at - start] = marker
            if (low := max(first, start)) < (high := min(last, stop)):
                whole = yield from self._embed(slot, image, shown)
                here, part = slice(low - start, high - start), slice(low - first, high - first)
                ids[here], positions[here] = EMBEDDED, image.positions(first - mrope_offset)[part]
                embeddings.append(whole[part])
            positions[max(0, last - start) :] -= image.tokens - image.extent
            mrope_offset += image.tokens - image.extent
        return ImageRows(own, ids, positions, np.concatenate(embeddings))

    def close(self) -> None:
        self._weights, self._vision, self._kept = None, None, {}

    @cached_property
    def _identity(self) -> bytes:
        """A digest of what turns a file into embeddings. It can differ only between processes."""
        if not (self._on_disk and self._weights):
            return b""
        import PIL

        self._page_in()
        digest = xxhash.xxh3_128(f"{PIL.__version__} {self._weights.config}".encode())
        for name, tensor in sorted(self._weights.tensors.items()):
            digest.update(f"{name} {tensor.type}".encode())
            digest.update(raw(tensor.data))
        return digest.digest()

    def _embed(self, slot: int, image: ImageInput, shown: Callable[[float], Progress]) -> Work[Floats]:
        """Returns an image's embeddings, running the vision encoder unless they were kept."""
        while self.user is not None and image.digest not in self._kept:
            yield None
        if (result := self._kept.pop(image.digest, None)) is None:
            self.user = slot
            try:
                result = yield from self._encode(image, shown)
            finally:
                self.user = None
        while self._kept and sum(kept.nbytes for kept in self._kept.values()) + result.nbytes > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[image.digest] = result
        return result

    def _encode(self, image: ImageInput, shown: Callable[[float], Progress]) -> Work[Floats]:
        """Runs the vision encoder, at least one piece in each step."""
        assert self._weights
        decoding = image.decode_in_background()
        while not wait([decoding], max(self.seconds, DECODING_POLL_SECONDS)).done:
            yield None
        if not self._vision or self._vision.backend is not self._runner.backend:
            self._page_in()
            self._vision = VisionModel(self._weights, self._runner.backend)
        with closing(self._vision.encode(decoding.result())) as work:
            done, pause = -1.0, time.perf_counter() + self.seconds
            while isinstance(result := self._guard(partial(next_piece, work)), float):
                if result > done:
                    yield shown(done := result)
                if time.perf_counter() >= pause:
                    yield None
                    pause = time.perf_counter() + self.seconds
                if self._vision.backend is not self._runner.backend:
                    raise StateLost
        return result

    def _page_in(self) -> None:
        """Has a vanished disk fail the request by name, as it does for the experts of a streamed model."""
        if self._weights and self._runner.backend.streaming:
            for tensor in self._weights.tensors.values():
                tensor.page_in()

    def _guard(self, piece: Callable[[], float | Floats]) -> float | Floats:
        """Runs a piece of the vision encoder's work, with the writer's thread kept off the back end."""
        with self._runner.lock:
            return self._runner.attempt("in the vision encoder", piece)


def next_piece(work: Encoding) -> float | Floats:
    """Runs one piece. Returns the share done, or at the end the embeddings."""
    try:
        return next(work)
    except StopIteration as end:
        embeddings: Floats = end.value
        return embeddings
