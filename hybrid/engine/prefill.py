"""Prefills prompts from the best checkpoint on. This module alone moves state between runner and cache."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from hybrid.cache import PromptCache, cache_key, plan
from hybrid.engine.sampling import score
from hybrid.events import Event, Progress, PromptScored, Score
from hybrid.kernels.kv_types import kv_as
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.weights import Weights
from hybrid.runtime import footprint
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.layout import snapshot_layout
from hybrid.runtime.model import VERIFY_ROWS
from hybrid.runtime.runner import Runner
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix
from hybrid.settings import HOST_BACKENDS, Settings

T = TypeVar("T")

PASS_ROWS = 5  # a chunk of any size streams all the weights, which takes as long as this many more rows
FIRST_GUESS = 2e11  # rows x weight bytes a second, until a chunk has been timed


class Prefiller:
    """Brings the runner to the end of a prompt, and leaves checkpoints in the cache on the way.

    A request's prompt is `urgent`. The next turn's history, which is prefilled while the session is idle,
    is not. One thread at a time may use this.
    """

    def __init__(self, runner: Runner | FallbackRunner, weights: Weights, settings: Settings) -> None:
        self.runner, self._chunking = runner, Chunking(footprint.weights_per_token(weights))
        self._layout = snapshot_layout(weights.config, runner.backend.name, runner.kv_type, runner.mtp)
        key = cache_key(self._layout, runner.backend)
        self.cache = PromptCache(weights.file.paths, self._layout, key, settings)

    def resume(self, tokens: Sequence[int], urgent: bool = True) -> int:
        """Puts the runner at the longest prefix that it or the cache holds, and returns that length.

        A request needs the logits of its last token, so that token is always left to prefill.
        """
        prompt, held = np.array(tokens, np.int32), self._held()
        prefix = prompt[:-1] if urgent else prompt
        continued = len(held) if common_prefix(held, prefix) == len(held) else 0
        self._checkpoint_if_new(plan.LIKELY)
        if urgent:
            self.cache.visit(prompt)
        elif not continued:  # the next turn will not hold the reply as it was written
            self.cache.dismiss(held)
        if snapshot := self.cache.fetch(prefix, beyond=continued):
            self.runner.restore(snapshot)
        elif not continued:
            self.runner.reset()
        return len(self.runner.tokens)

    def prefill(
        self,
        tokens: Sequence[int],
        boundaries: Sequence[int],
        cancel: threading.Event | None,
        urgent: bool = True,
    ) -> Generator[Progress, None, Floats | None]:
        """Prefills the tokens that `resume` left, in chunks. Returns the last logits; None if cancelled."""
        runner, logits = self.runner, None
        stops = self.cache.plan_stops(np.array(tokens, np.int32), len(runner.tokens), boundaries, urgent)
        for stop in (*stops, len(tokens)):
            while (at := len(runner.tokens)) < stop:
                if cancel and cancel.is_set():
                    return None
                end = min(stop, at + runner.backend.max_rows, at + self._chunking.rows(urgent))
                began = time.perf_counter()
                # A GPU's logits are cheap, and reading them shows a failure before a checkpoint can keep it.
                if end == len(tokens) or runner.backend.name not in HOST_BACKENDS:
                    logits = self.recovering(partial(runner.extend, tokens[at:end]))
                else:
                    runner.advance(tokens[at:end])
                self._chunking.record(end - at, time.perf_counter() - began)
                if end in stops:
                    self._checkpoint(stops[end])
                yield Progress(end, len(tokens))
        return logits

    def score(
        self, tokens: Sequence[int], alternatives: int, vocab: int, cancel: threading.Event
    ) -> Generator[Event, None, Floats | None]:
        """Prefills the prompt from its start, scoring every token. Returns what `prefill` does."""
        self.runner.reset()
        scores: list[Score] = []
        for at in range(0, len(tokens), VERIFY_ROWS):
            if cancel.is_set():
                return None
            chunk, following = tokens[at : at + VERIFY_ROWS], tokens[at + 1 : at + 1 + VERIFY_ROWS]
            rows = self.recovering(partial(self.runner.verify, chunk))
            scores += (score(row[:vocab], t, alternatives) for row, t in zip(rows, following, strict=False))
            logits: Floats = rows[-1].copy()
            self.commit(chunk)
            yield Progress(len(self.runner.tokens), len(tokens))
        yield PromptScored(tuple(scores))
        return logits

    def recovering(self, call: Callable[[], T], again: Callable[[], T] | None = None) -> T:
        """Makes a call on the runner, and survives the GPU's failure during it.

        The runner is then on the CPU, and empty. Its state is rebuilt from the nearest checkpoint, and
        `again` is called, or else `call` once more.
        """
        try:
            return call()
        except StateLost as lost:
            tokens = lost.tokens
        if snapshot := self.cache.fetch(np.array(tokens, np.int32), beyond=0):
            self.runner.restore(snapshot)
        if rest := tokens[len(self.runner.tokens) :]:
            self.runner.extend(rest)
        return (again or call)()

    def commit(self, tokens: Sequence[int]) -> None:
        """Commits the first tokens of the last `verify`. If the GPU fails, the CPU prefills them instead."""
        self.recovering(lambda: self.runner.commit(len(tokens)), lambda: self.runner.advance(tokens))

    def decoded(self, count: int) -> None:
        """Takes a checkpoint if the last `count` tokens of a reply crossed a multiple of the interval."""
        if len(self.runner.tokens) % plan.INTERVAL < count:
            self._checkpoint_if_new(plan.UNLIKELY)

    def fork(self) -> Snapshot:
        """Returns the runner's state for later choices to start from, even if the cache has no room."""
        return self.recovering(lambda: self.cache.share(self._held(), self._snapshot))

    def idle(self) -> None:
        """Keeps the state in which a request left the runner, however it ended, and lets the disk write."""
        self._checkpoint_if_new(plan.LIKELY)
        self.cache.idle()

    def close(self) -> None:
        """Saves the runner's state and the cache to disk, and frees the cache's memory."""
        try:
            if self.cache.on_disk:
                self._checkpoint_if_new(plan.LIKELY)
        finally:
            self.cache.close()

    def _held(self) -> Tokens:
        return np.array(self.runner.tokens, np.int32)

    def _checkpoint_if_new(self, odds: float) -> None:
        if not self.cache.covers(self._held()):
            self._checkpoint(odds)

    def _checkpoint(self, odds: float) -> None:
        self.recovering(lambda: self.cache.store(self._held(), odds, self._snapshot))

    def _snapshot(self, shared: tuple[Segment, ...]) -> Snapshot:
        """Copies the runner's state in the cache's layout, though the back end may have changed since."""
        if self.runner.backend.name not in HOST_BACKENDS:
            # Never changed back: a state that builds on a GPU's work is not bit-identical to the CPU's own.
            self.cache.set_key(cache_key(self._layout, self.runner.backend))
        snapshot = self.runner.snapshot(shared)
        for new in snapshot.segments[len(shared) :]:
            layers = tuple(kv_as(layer, self._layout.kv_dtype) for layer in new.layers)
            shared += (replace(new, layers=layers),)
        return replace(snapshot, segments=shared)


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
