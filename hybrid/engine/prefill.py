"""Prefills prompts from the best checkpoint on, and rebuilds the runner's state when it is lost."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from hybrid.cache import plan
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.sampling import score
from hybrid.engine.sight import Sight, finish
from hybrid.events import Event, Progress, PromptScored, Score
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.tower import TowerWeights
from hybrid.modelfile.weights import Weights
from hybrid.runtime import footprint
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.model import VERIFY_ROWS
from hybrid.runtime.runner import Runner
from hybrid.runtime.snapshot import Tokens, common_prefix
from hybrid.settings import HOST_BACKENDS, Settings
from hybrid.vision.picture import Placed

T = TypeVar("T")

PASS_ROWS = 5  # a chunk of any size streams all the weights, which takes as long as this many more rows
STEP_ROWS = 2 * VERIFY_ROWS  # the most KV slots that one step of decoding writes, with a draft
FIRST_GUESS = 2e11  # rows x weight bytes a second, until a chunk has been timed


class Prefiller:
    """Brings the runner to the end of a prompt, and leaves checkpoints in the cache on the way.

    A request's prompt is `urgent`. The next turn's history, which is prefilled while the session is idle,
    is not. One thread at a time may use this.
    """

    def __init__(
        self,
        runner: Runner | FallbackRunner,
        weights: Weights,
        settings: Settings,
        tower: TowerWeights | None = None,
    ) -> None:
        self.runner, self._chunking = runner, Chunking(footprint.weights_per_token(weights))
        self._checkpoints = Checkpoints(runner, weights, settings)
        self.cache = self._checkpoints.cache
        self._sight = Sight(runner, tower, self.cache.on_disk)

    def resume(self, tokens: Sequence[int], urgent: bool = True, pictures: Sequence[Placed] = ()) -> int:
        """Puts the runner at the longest prefix that it or the cache holds, and returns that length.

        A request needs the logits of its last token, so that token is always left to prefill.
        The `pictures` hold for every call until the next prompt.
        """
        self._sight.pictures = pictures
        prompt = np.array(self._sight.keyed(tokens), np.int32)
        self._checkpoints.take_if_new(plan.LIKELY)
        self.cache.visit(prompt, self._checkpoints.sequence.keys(), urgent)
        self._go_towards(prompt[:-1] if urgent else prompt)
        return len(self.runner.tokens)

    def prefill(
        self,
        tokens: Sequence[int],
        boundaries: Sequence[int],
        cancel: threading.Event | None,
        urgent: bool = True,
    ) -> Generator[Progress, None, Floats | None]:
        """Prefills the tokens that `resume` left, in chunks. Returns the last logits; None if cancelled."""
        runner, logits, tokens = self.runner, None, self._sight.keyed(tokens)
        pictures = [(placed.start, placed.stop) for placed in self._sight.pictures]
        stops = self.cache.plan_stops(
            np.array(tokens, np.int32), len(runner.tokens), boundaries, urgent, pictures
        )
        reached = len(runner.tokens)  # progress never goes back, though the runner does if the GPU fails
        for stop in (*stops, len(tokens)):
            while (at := len(runner.tokens)) < stop:
                if cancel and cancel.is_set():
                    return None
                end = min(stop, at + runner.backend.max_rows, at + self._chunking.rows(urgent))
                try:
                    if (chunk := (yield from self._rows(tokens, at, end, cancel, reached))) is None:
                        return None
                    began = time.perf_counter()
                    # Reading a GPU's logits is cheap, and shows a failure before a checkpoint can keep it.
                    if end == len(tokens) or runner.backend.name not in HOST_BACKENDS:
                        logits = self.recovering(partial(runner.extend, chunk), rows=end - at)
                    else:
                        self.recovering(partial(runner.advance, chunk), rows=end - at)
                except StateLost:
                    self._go_towards(np.array(tokens[:at], np.int32))
                    continue
                self._chunking.record(end - at, time.perf_counter() - began)
                if end in stops:
                    self._checkpoints.take(stops[end], in_prompt=urgent)
                yield Progress(reached := max(reached, end), len(tokens))
        return logits

    def score(
        self,
        tokens: Sequence[int],
        alternatives: int,
        vocab: int,
        cancel: threading.Event,
        pictures: Sequence[Placed] = (),
    ) -> Generator[Event, None, Floats | None]:
        """Prefills the prompt from its start, scoring every token. Returns what `prefill` does."""
        self._sight.pictures = pictures
        keys = self._sight.keyed(tokens)
        self.cache.visit(np.array(keys, np.int32), self._checkpoints.sequence.keys(), urgent=True)
        self.runner.reset()
        scores: list[Score] = []
        at = 0
        while at < len(tokens):
            if len(self.runner.tokens) < at:
                yield from self.catch_up(tokens[:at], Progress(at, len(tokens)), cancel)
            if cancel.is_set():
                return None
            end = min(at + VERIFY_ROWS, len(tokens))
            following = tokens[at + 1 : end + 1]
            with suppress(StateLost):
                if (chunk := (yield from self._rows(keys, at, end, cancel, at))) is None:
                    return None
                rows = self.recovering(partial(self.runner.verify, chunk))
                scores += (
                    score(row[:vocab], t, alternatives) for row, t in zip(rows, following, strict=False)
                )
                logits: Floats = rows[-1].copy()
                at += len(chunk)
                self.commit(chunk)
            yield Progress(at, len(tokens))
        yield PromptScored(tuple(scores))
        return logits

    def catch_up(self, tokens: Sequence[int], shown: Progress, cancel: threading.Event) -> Iterator[Progress]:
        """Rebuilds a state lost with the GPU. Repeats `shown` after each chunk, as a sign of life."""
        self._go_towards(np.array(self._sight.keyed(tokens), np.int32))
        for _ in self.prefill(tokens, (), cancel):
            yield shown

    def recovering(
        self, call: Callable[[], T], again: Callable[[], T] | None = None, rows: int = STEP_ROWS
    ) -> T:
        """Makes a call on the runner that writes at most `rows` KV slots past its tokens.

        It survives running out of memory while the cache holds some, which empties the runner. Its state is
        rebuilt from the nearest checkpoint, and `again` is called, or else `call`. The GPU's failure raises
        `StateLost`: so much may be left to prefill that the caller must `catch_up`.
        """
        held, count = self.runner.tokens, len(self.runner.tokens)
        lost = False
        while True:
            try:
                if lost:
                    self._rebuild(held[:count])
                with self._checkpoints.stepping(rows):
                    return (again or call)() if lost else call()
            except MemoryError:
                if not self.cache.shrink():
                    raise
                lost = True

    def commit(self, tokens: Sequence[int]) -> None:
        """Commits the first tokens of the last `verify`. If memory runs out, they are prefilled instead."""
        self.recovering(lambda: self.runner.commit(len(tokens)), lambda: self.runner.advance(tokens))

    def decoded(self, count: int) -> None:
        """Takes a checkpoint if the last `count` tokens of a reply crossed a multiple of the interval."""
        if len(self.runner.tokens) % plan.INTERVAL < count:
            self._checkpoints.take_if_new(plan.UNLIKELY)

    def fork(self) -> Callable[[], None]:
        """Returns a function that brings the runner back to its present state, for the later choices."""
        tokens, snapshot = list(self.runner.tokens), self._checkpoints.share()

        def rewind() -> None:
            if not (snapshot and self._checkpoints.rewind(snapshot)):
                self._go_towards(np.array(tokens, np.int32))  # decoding catches up from there

        return rewind

    def idle(self) -> None:
        """Keeps the state in which a request left the runner, however it ended, and lets the disk write."""
        self._checkpoints.take_if_new(plan.LIKELY)
        self.cache.idle()

    def close(self) -> None:
        """Saves the runner's state and the cache to disk, and frees the cache's memory."""
        try:
            if self.cache.on_disk:
                self._checkpoints.take_if_new(plan.LIKELY)
        finally:
            self._sight.close()
            self.cache.close()

    def _rows(
        self, keys: Sequence[int], start: int, stop: int, cancel: threading.Event | None, reached: int
    ) -> Generator[Progress, None, Sequence[int] | None]:
        """Returns what the runner takes for these rows, running the tower if need be; None if cancelled."""
        while True:
            try:
                shown = partial(Progress, reached, len(keys))
                return (yield from self._sight.rows(keys, start, stop, cancel, self._guard_tower, shown))
            except MemoryError:
                if not self.cache.shrink():
                    raise

    def _guard_tower(self, piece: Callable[[], T]) -> T:
        """Runs a piece of the tower's work, with the writer's thread kept off the back end."""
        runner = self.runner
        with self._checkpoints.sequence.lock:
            return piece() if isinstance(runner, Runner) else runner.attempt("in the vision tower", piece)

    def _go_towards(self, keys: Tokens) -> None:
        """Puts the runner at the longest prefix of the keys that it or the cache holds."""
        if not self._checkpoints.restore(keys, beyond=self._continued(keys)) and not self._continued(keys):
            self.runner.reset()

    def _continued(self, keys: Tokens) -> int:
        """Returns the runner's length if the keys continue it, or else 0."""
        held = self._checkpoints.sequence.keys()
        return len(held) if common_prefix(held, keys) == len(held) else 0

    def _rebuild(self, tokens: Sequence[int]) -> None:
        """Brings the runner to the end of the tokens, from the nearest checkpoint."""
        self._go_towards(np.array(tokens, np.int32))
        if (at := len(self.runner.tokens)) < len(tokens):
            rest = finish(self._rows(tokens, at, len(tokens), None, at))
            assert rest is not None
            self.recovering(partial(self.runner.extend, rest), rows=len(rest))


class Chunking:
    """Sizes prefill chunks by how long the last ones took: a cancellation is noticed only between two."""

    def __init__(self, weight_bytes: int) -> None:
        self._row_seconds = weight_bytes / FIRST_GUESS

    def rows(self, urgent: bool) -> int:
        """Returns the next chunk's size. A read-ahead's is small, so that a request can interrupt it."""
        seconds, step = (1.5, 32) if urgent else (0.1, 8)
        return max(step, int(seconds / self._row_seconds - PASS_ROWS) // step * step)

    def record(self, rows: int, seconds: float) -> None:
        """Learns from a chunk's time. One stall at most halves the next chunk."""
        measured = max(seconds, 1e-6) / (rows + PASS_ROWS)
        self._row_seconds = min(measured, 2 * self._row_seconds)
