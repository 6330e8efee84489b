"""Moves checkpoints between the runner's sequences and the cache. No failure here fails a request.

Keys and values stay in a sequence's KV cache until something is about to overwrite them, and only then does
the prefix cache get a copy. They come back a block at a time, from there or from another sequence.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from hybrid.cache import PrefixCache, cache_key, policy
from hybrid.cache.failures import WARN_SECONDS, log_and_ignore
from hybrid.cache.radix_tree import Source
from hybrid.cache.records import MAX_TOKENS
from hybrid.cache.request_state import RequestCacheState
from hybrid.kernels.kv_types import kv_as
from hybrid.models.weights import Weights
from hybrid.runtime import memory
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.kv_ranges import Range, gaps, holding
from hybrid.runtime.layout import layout_on
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix
from hybrid.settings import HOST_BACKENDS, Settings
from hybrid.warn import WarnOnce

COPY_AHEAD = 128  # copied ahead of need, so that decoding does not copy rows one by one


class Checkpoints:
    """Serves all of a runner's slots. One thread at a time may use it."""

    def __init__(self, runner: FallbackRunner, weights: Weights, settings: Settings) -> None:
        self._runner, self._warned = runner, WarnOnce(WARN_SECONDS)
        self._layout = layout = layout_on(runner.backend, weights.config, runner.kv_type, runner.mtp)
        key, ram = cache_key(layout, runner.backend), memory.cache_budget(weights, settings)
        self.cache = PrefixCache(weights.file.paths, layout, key, ram, settings.cache_disk, self._gather)
        # Each slot's running or last request.
        self.requests = defaultdict[int, RequestCacheState](RequestCacheState)
        # How far each slot's rows have been copied out. It holds until the slot has a new list of tokens.
        self._copied: dict[int, tuple[list[int], int]] = {}
        # For the writer's thread. They are weak, so that closing the runner frees the sequences at once.
        self._seen: list[weakref.ref[Sequence]] = []

    def keys(self, slot: int) -> Tokens:
        return np.array(self._runner.held(slot), np.int32)

    def begin_prefill(self, slot: int, prompt: Tokens, is_request: bool) -> None:
        """Tells the cache of the prompt that a slot is about to prefill."""
        self.requests[slot] = self.cache.begin_prefill(
            prompt, self.requests[slot], self.keys(slot), is_request
        )

    def take(self, slot: int, likelihood: float, in_prompt: bool = False, copy: Source | None = None) -> None:
        """Keeps a slot's state as a checkpoint. Inside a pass, the runner gives the function to `copy` it."""
        with self._miss_on_failure():
            sequence, keys, tree = self._sequence(slot), self.keys(slot), self.cache.tree
            if not (mirrored := self._mirrored(len(keys))):
                tree.release(keys)
            self.cache.store(
                self.requests[slot], keys, likelihood, copy or partial(self._states, sequence), in_prompt
            )
            if mirrored:
                tree.keep(keys, 0, len(keys), partial(self._read, sequence))

    def take_if_new(self, slot: int, likelihood: float) -> None:
        if not self.cache.covers(self.keys(slot)):
            self.take(slot, likelihood)

    def share(self, slot: int) -> Snapshot | None:
        """Returns a slot's states for `adopt`: the cache's own if it has room, or else a copy."""
        self.take(slot, policy.UNLIKELY)
        with self._miss_on_failure(), self.cache.tree.pin(self.keys(slot)) as pinned:
            return pinned or self._states(self._sequence(slot))
        return None

    def adopt(self, slot: int, snapshot: Snapshot) -> bool:
        """Gives a slot states that were shared. Returns False if no sequence still has their rows."""
        with self._miss_on_failure():
            blocks, missing = self._borrow(slot, snapshot.tokens)
            if not missing:
                self._restore(slot, snapshot, blocks)
                return True
        return False

    def restore(self, slot: int, keys: Tokens, beyond: int) -> bool:
        """Restores the furthest checkpoint along the keys past `beyond` that can be had, if there is one."""
        with self._miss_on_failure():
            for position in self.cache.positions(keys, beyond):
                with self._miss_on_failure():
                    borrowed, missing = self._borrow(slot, keys[:position])
                    with self.cache.open(self.requests[slot], keys[:position], missing) as (snapshot, blocks):
                        self._restore(slot, snapshot, chain(borrowed, blocks))
                    return True
        return False

    def free_slot(self, slot: int) -> None:
        """Frees a slot's sequence, after the cache has kept what it can of it."""
        if sequence := self._runner.sequences.get(slot):
            self.take_if_new(slot, policy.LIKELY)
            self._copy_out(sequence, 0, sequence.capacity)
            self._runner.free(slot)

    def close(self) -> None:
        """Saves the sequences' states and the cache to disk, and frees the cache's memory."""
        try:
            for slot in [*self._runner.sequences] if self.cache.on_disk else ():
                self.take_if_new(slot, policy.LIKELY)
        finally:
            self.cache.close()

    @contextmanager
    def stepping(self, rows: Mapping[int, int]) -> Iterator[None]:
        """Guards a call on the runner that writes at most so many KV positions past these slots' tokens.

        What checkpoints need of those is copied out first. The writer's thread is kept off the back end.
        """
        for slot, count in rows.items():
            sequence = self._sequence(slot)
            start, (tokens, copied) = len(sequence.tokens), self._copied.get(slot, (None, 0))
            if tokens is not sequence.tokens or start + count > copied:
                self._copy_out(sequence, start, start + count + COPY_AHEAD)
                self._copied[slot] = sequence.tokens, start + count + COPY_AHEAD
        with sequence.lock:
            yield

    def _sequence(self, slot: int) -> Sequence:
        """Returns a slot's sequence, which changes with the back end."""
        sequence = self._runner.sequence_at(slot)
        self._seen = [*map(weakref.ref, self._runner.sequences.values())]
        return sequence

    def _borrow(self, slot: int, keys: Tokens) -> tuple[Iterator[Segment], list[Range]]:
        """Returns the rows that a slot lacks: those that other sequences hold, and where the rest are."""
        own = self._sequence(slot)
        found, missing = locate(self._others(own), keys, own.missing(keys))
        blocks = (
            other.read(at, min(at + MAX_TOKENS, stop))
            for other, start, stop in found
            for at in range(start, stop, MAX_TOKENS)
        )
        return blocks, missing

    def _restore(self, slot: int, snapshot: Snapshot, blocks: Iterable[Segment]) -> None:
        keys, tree = snapshot.tokens, self.cache.tree
        sequence, mirrored = self._sequence(slot), self._mirrored(len(keys))
        for block in blocks:
            self._copy_out(sequence, block.start, block.stop)
            sequence.write(keys, block)
            if not mirrored:
                tree.release(keys[: block.stop], block.start)
        self._runner.restore(snapshot, slot)
        if not mirrored:
            tree.release(keys)

    def _copy_out(self, sequence: Sequence, start: int, stop: int) -> None:
        """Gives the cache the KV rows in this range that its checkpoints need and no other sequence uses."""
        with self._miss_on_failure():
            for run in sequence.runs():
                if (first := max(start, run.start)) < (last := min(stop, run.stop)):
                    in_use = (common_prefix(other.keys(), run.keys) for other in self._others(sequence))
                    self.cache.tree.keep(run.keys, max([first, *in_use]), last, partial(self._read, sequence))

    def _others(self, sequence: Sequence) -> list[Sequence]:
        return [other for other in self._runner.sequences.values() if other is not sequence]

    def _mirrored(self, length: int) -> bool:
        """Returns whether the cache copies rows at once: a GPU may fail, and its rows take no host memory."""
        on_gpu = self._runner.backend.name not in HOST_BACKENDS
        return on_gpu and 2 * length * self._layout.kv_bytes <= self.cache.tree.budget

    def _gather(self, keys: Tokens, start: int, stop: int) -> list[Segment]:
        """Collects a prompt's rows from the cache's memory and the sequences. Safe from any thread."""
        if not (sequences := [sequence for seen in self._seen if (sequence := seen())]):
            raise FileNotFoundError("the sequences have gone with their back end")
        with sequences[0].lock:
            held = [s.view(start, stop) for s in self.cache.tree.segments(keys[:stop]) if s.stop > start]
            found, missing = locate(sequences, keys, gaps([(s.start, s.stop) for s in held], start, stop))
            if missing:
                raise FileNotFoundError("the keys and values have been evicted")
            held += (self._converted(sequence.read(first, last)) for sequence, first, last in found)
        return sorted(held, key=lambda segment: segment.start)

    def _states(self, sequence: Sequence) -> Snapshot:
        self._note_backend()
        return sequence.checkpoint()

    def _read(self, sequence: Sequence, start: int, stop: int) -> Segment:
        return self._converted(sequence.read(start, stop))

    def _converted(self, rows: Segment) -> Segment:
        """Puts rows in the cache's layout: the back end may have changed, or differ from layer to layer."""
        self._note_backend()
        return replace(rows, layers=tuple(map(kv_as, rows.layers, self._layout.kv_dtypes)))

    def _note_backend(self) -> None:
        # Never changed back: a state that builds on a GPU's work is not bit-identical to the CPU's own.
        if (backend := self._runner.backend).name not in HOST_BACKENDS:
            self.cache.set_key(cache_key(self._layout, backend))

    @contextmanager
    def _miss_on_failure(self) -> Iterator[None]:
        """Turns a failure into a miss. If memory ran out, the cache also gives some back."""
        with log_and_ignore("prefix cache", self._warned):
            try:
                yield
            except MemoryError:
                self.cache.shrink()
                raise


def locate(
    sequences: Iterable[Sequence], keys: Tokens, wanted: list[Range]
) -> tuple[list[tuple[Sequence, int, int]], list[Range]]:
    """Finds ranges of a prompt's rows in the sequences' KV caches. Also returns those that none holds."""
    found: list[tuple[Sequence, int, int]] = []
    for sequence in sequences if wanted else ():
        held, left = holding(sequence.runs(), keys), list[Range]()
        for start, stop in wanted:
            left += (lacking := gaps(held, start, stop))
            found += ((sequence, *rows) for rows in gaps(lacking, start, stop))
        wanted = left
    return found, wanted
