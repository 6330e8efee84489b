"""Moves checkpoints between the runner's sequence and the cache. No failure here fails a request.

Keys and values are held once. They stay in the sequence's slots until something is about to overwrite them,
and only then does the cache get a copy. They come back a block at a time.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hybrid.cache import PromptCache, cache_key, plan
from hybrid.cache.tolerance import Tolerance
from hybrid.kernels.kv_types import kv_as
from hybrid.modelfile.weights import Weights
from hybrid.runtime import footprint
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.layout import layout_on
from hybrid.runtime.runner import Runner
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.slots import gaps
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens
from hybrid.settings import HOST_BACKENDS, Settings

RESCUE_ROWS = 128  # copied ahead of need, so that decoding does not copy rows one by one


class Checkpoints:
    def __init__(self, runner: Runner | FallbackRunner, weights: Weights, settings: Settings) -> None:
        self._runner, self._tolerance = runner, Tolerance("prompt cache")
        self._layout = layout = layout_on(runner.backend, weights.config, runner.kv_type, runner.mtp)
        key, ram = cache_key(layout, runner.backend), footprint.cache_budget(weights, settings)
        self.cache = PromptCache(weights.file.paths, layout, key, ram, settings.cache_disk, self._gather)
        # The slot up to which rows have been rescued. It holds until the sequence gets a new list of tokens.
        self._rescued: tuple[list[int], int] = [], 0
        # For the writer's thread. It is weak, so that closing the runner frees the keys and values at once.
        self._latest = weakref.ref(self.sequence)

    @property
    def sequence(self) -> Sequence:
        """The runner's sequence, which changes with its back end."""
        sequence = self._runner.sequence
        self._latest = weakref.ref(sequence)
        return sequence

    def take(self, odds: float, in_prompt: bool = False) -> None:
        """Keeps the sequence's state as a checkpoint, which a prompt will resume from with these odds."""
        with self._tolerant():
            keys, tree = self.sequence.keys(), self.cache.tree
            if not (mirrored := self._mirrored(len(keys))):
                tree.release(keys)
            self.cache.store(keys, odds, self._states, in_prompt)
            if mirrored:
                tree.keep(keys, 0, len(keys), self._read)

    def take_if_new(self, odds: float) -> None:
        if not self.cache.covers(self.sequence.keys()):
            self.take(odds)

    def share(self) -> Snapshot | None:
        """Returns the sequence's states for `rewind`: the cache's own if it has room, or else a copy."""
        self.take(plan.UNLIKELY)
        with self._tolerant(), self.cache.tree.lend(self.sequence.keys()) as lent:
            return lent or self._states()
        return None

    def rewind(self, snapshot: Snapshot) -> bool:
        """Goes back to earlier states of the sequence. Returns False if their rows have left the slots."""
        with self._tolerant():
            if not self.sequence.missing(snapshot.tokens):
                self._runner.restore(snapshot)
                return True
        return False

    def restore(self, keys: Tokens, beyond: int) -> bool:
        """Restores the furthest checkpoint along the keys past `beyond` that can be had, if there is one."""
        with self._tolerant():
            for position in self.cache.positions(keys, beyond):
                with self._tolerant():
                    self._restore(keys[:position])
                    return True
        return False

    @contextmanager
    def stepping(self, rows: int) -> Iterator[None]:
        """Guards a call on the runner that writes at most `rows` slots past its tokens.

        What checkpoints need of those slots is copied first. The writer's thread is kept off the back end.
        """
        sequence = self.sequence
        start, (tokens, rescued) = len(sequence.tokens), self._rescued
        if tokens is not sequence.tokens or start + rows > rescued:
            self._rescue(start, start + rows + RESCUE_ROWS)
            self._rescued = sequence.tokens, start + rows + RESCUE_ROWS
        with sequence.lock:
            yield

    def _restore(self, keys: Tokens) -> None:
        sequence, tree = self.sequence, self.cache.tree
        with self.cache.open(keys, sequence.missing(keys)) as (snapshot, blocks):
            for block in blocks:
                self._rescue(block.start, block.stop)
                sequence.write(keys, block)
                if not self._mirrored(len(keys)):
                    tree.release(keys[: block.stop], block.start)
            self._runner.restore(snapshot)
        if not self._mirrored(len(keys)):
            tree.release(keys)

    def _rescue(self, start: int, stop: int) -> None:
        """Gives the cache the rows in these slots that its checkpoints need."""
        with self._tolerant():
            for run in self.sequence.runs():
                if (first := max(start, run.start)) < (last := min(stop, run.stop)):
                    self.cache.tree.keep(run.keys, first, last, self._read)

    def _mirrored(self, length: int) -> bool:
        """Returns whether the cache copies rows at once: a GPU may fail, and its rows take no host memory."""
        on_gpu = self._runner.backend.name not in HOST_BACKENDS
        return on_gpu and 2 * length * self._layout.kv_bytes <= self.cache.tree.budget

    def _gather(self, keys: Tokens, start: int, stop: int) -> list[Segment]:
        """Collects a prompt's rows from the cache's memory and the sequence. Safe from any thread."""
        if not (sequence := self._latest()):
            raise FileNotFoundError("the sequence has gone with its back end")
        with sequence.lock:
            held = [s.view(start, stop) for s in self.cache.tree.segments(keys[:stop]) if s.stop > start]
            for first, last in gaps([(s.start, s.stop) for s in held], start, stop):
                if sequence.missing(keys[:last], first):
                    raise FileNotFoundError("the keys and values have been evicted")
                held.append(self._converted(sequence.read(first, last)))
        return sorted(held, key=lambda segment: segment.start)

    def _states(self) -> Snapshot:
        self._note_backend()
        return self.sequence.checkpoint()

    def _read(self, start: int, stop: int) -> Segment:
        return self._converted(self.sequence.read(start, stop))

    def _converted(self, rows: Segment) -> Segment:
        """Puts rows in the cache's layout: the back end may have changed, or differ from layer to layer."""
        self._note_backend()
        return replace(rows, layers=tuple(map(kv_as, rows.layers, self._layout.kv_dtypes)))

    def _note_backend(self) -> None:
        # Never changed back: a state that builds on a GPU's work is not bit-identical to the CPU's own.
        if (backend := self._runner.backend).name not in HOST_BACKENDS:
            self.cache.set_key(cache_key(self._layout, backend))

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        """Turns a failure into a miss. If memory ran out, the cache also gives some back."""
        with self._tolerance():
            try:
                yield
            except MemoryError:
                self.cache.shrink()
                raise
