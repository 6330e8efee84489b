"""Holds what one conversation has built up on a back end: its tokens, recurrent state and KV cache."""

import threading
from collections import abc
from dataclasses import replace

import numpy as np

from hybrid.errors import UsageError
from hybrid.kernels.ops import Backend, Memory, Span, Step, text_positions
from hybrid.models.config import Config
from hybrid.models.network import BEFORE_START
from hybrid.models.registry import manifest
from hybrid.runtime import kv_ranges
from hybrid.runtime.rows import ImageRows
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix


class Sequence:
    """One conversation's state. Any number of sequences can share a model.

    One thread advances it. Another may call `missing` and `read` while it holds `lock`.
    """

    def __init__(
        self, c: Config, backend: Backend, kv_type: str, mtp: bool, lock: "threading.RLock | None" = None
    ) -> None:
        if kv_type == "q8_0" and c.head_size % 32:
            raise UsageError(f"--kv-type q8_0 needs a head size that 32 divides, not {c.head_size}")
        declared, self._backend = manifest(c, mtp), backend
        self.memory = backend.allocate(declared.states, declared.kvs, kv_type)
        self.capacity = 0  # the KV positions that are reserved
        self.tokens: list[int] = []  # the keys of the rows that the state has taken in
        self.mrope_offset = 0  # by how much the next rotary position is less than the number of tokens
        self.last_ids: Tokens = np.full(c.lookback, BEFORE_START, np.int32)  # which an image's keys hide
        self._stale = False  # whether the states hold something from before a reset
        # What earlier prompts have left at the KV positions past the tokens.
        self._left: list[kv_ranges.Run] = []
        self.lock = lock or threading.RLock()

    def keys(self) -> Tokens:
        """Returns what identifies each row to the cache: the token id of text, or a negative number."""
        return np.array(self.tokens, np.int32)

    def runs(self) -> list[kv_ranges.Run]:
        """Lists what the KV cache holds: this sequence's rows, then those left by earlier prompts."""
        return [kv_ranges.Run(0, self.keys()), *self._left]

    def missing(self, keys: Tokens, start: int = 0) -> list[kv_ranges.Range]:
        """Lists the rows of a prompt, from `start` on, that are not in the KV cache."""
        return kv_ranges.gaps(kv_ranges.holding(self.runs(), keys), start, len(keys))

    def step(self, tokens: abc.Sequence[int], ahead: int = 0, checkpoint: Memory | None = None) -> Step:
        """Makes the step that continues this sequence, `ahead` tokens past its end, and reserves its KV."""
        start = len(self.tokens) + ahead
        self._clear()
        self._claim(start, start + len(tokens))
        span = Span(self.memory, start, range(len(tokens)), checkpoint)
        if isinstance(tokens, ImageRows):
            return Step(
                tokens.ids, tokens.positions, (span,), tokens.embeddings if len(tokens.embeddings) else None
            )
        return Step(
            np.array(tokens, np.int32), text_positions(start - self.mrope_offset, len(tokens)), (span,)
        )

    def with_last_ids(self, tokens: abc.Sequence[int]) -> Tokens:
        """Returns the ids of the rows that are to follow, after `last_ids`."""
        return np.append(
            self.last_ids, tokens.ids if isinstance(tokens, ImageRows) else np.array(tokens, np.int32)
        )

    def append(self, tokens: abc.Sequence[int]) -> None:
        """Notes that the state has taken in these rows."""
        self.tokens += tokens
        if len(self.last_ids):
            self.last_ids = self.with_last_ids(tokens)[len(tokens) :]
        if isinstance(tokens, ImageRows):
            self.mrope_offset = len(self.tokens) - 1 - int(tokens.positions[-1, 0])

    def read(self, start: int, stop: int) -> Segment:
        """Copies the keys and values at these positions."""
        with self.lock:
            return Segment(start, stop, tuple(kv.read(start, stop) for kv in self.memory.kvs))

    def write(self, keys: Tokens, segment: Segment) -> None:
        """Puts rows of the prompt `keys` in the KV cache. Overwriting the sequence's own rows resets it."""
        with self.lock:
            if segment.start < len(self.tokens):
                self.reset()
            self._claim(segment.start, segment.stop)
            for kv, rows in zip(self.memory.kvs, segment.layers, strict=True):
                kv.write(segment.start, rows)
            self._left.append(kv_ranges.Run(segment.start, keys[: segment.stop]))

    def checkpoint(self, memory: Memory | None = None) -> Snapshot:
        """Copies the states alone, or those that a pass left in `memory`. The KV cache keeps its rows."""
        with self.lock:
            self._clear()
            states = self._backend.read_states((memory or self.memory).states)
            ids = (self.last_ids.astype(np.float32),) if len(self.last_ids) else ()  # exact below 2^24
            return Snapshot(self.keys(), states + ids, (), self.mrope_offset)

    def snapshot(self) -> Snapshot:
        """Copies the states, and the keys and values."""
        return replace(self.checkpoint(), segments=(self.read(0, len(self.tokens)),) if self.tokens else ())

    def restore(self, snapshot: Snapshot) -> None:
        """Takes on a snapshot of this model from any back end. Segments already in place are not copied."""
        with self.lock:
            in_place = common_prefix(self.keys(), snapshot.tokens)
            self.reset()
            for segment in snapshot.segments:
                if segment.stop > in_place:
                    self.write(snapshot.tokens, segment)
            if missing := self.missing(snapshot.tokens):
                raise ValueError(f"neither the snapshot nor the sequence has the rows {missing}")
            states = list(snapshot.states)
            if len(self.last_ids):
                self.last_ids = states.pop().astype(np.int32)
            for state, values in zip(self.memory.states, states, strict=True):
                state.write(values)
            self._claim(0, len(snapshot.tokens))
            self.tokens, self.mrope_offset = snapshot.tokens.tolist(), snapshot.mrope_offset
            self._stale = False

    def reset(self) -> None:
        """Goes back to no tokens. The states are zeroed at their next use, and the rows stay until then."""
        with self.lock:
            self._left = [run for run in self.runs() if run.stop]
            self.tokens, self.mrope_offset, self._stale = [], 0, True
            self.last_ids = np.full_like(self.last_ids, BEFORE_START)

    def _claim(self, start: int, stop: int) -> None:
        """Reserves positions that are about to be written, and forgets what they held."""
        with self.lock:
            for kv in self.memory.kvs:
                kv.reserve(stop)
            self.capacity = max(self.capacity, stop)
            self._left = kv_ranges.overwrite(self._left, start, stop)

    def _clear(self) -> None:
        if self._stale:
            for state in self.memory.states:
                state.clear()
            self._stale = False
