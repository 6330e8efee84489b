"""Keeps checkpoints in memory, in one radix tree for all conversations, within a hard budget.

A checkpoint owns the recurrent states at its position. KV belongs to the edges, so each position is held once
however many checkpoints lie beyond it. An edge omits KV that a running sequence holds, and may omit KV that
is on disk.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from hybrid.cache import nodes, policy
from hybrid.cache.nodes import Checkpoint, Node
from hybrid.cache.records import MAX_TOKENS
from hybrid.runtime.kv_ranges import gaps
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, clip

Source = Callable[[], Snapshot]  # copies a checkpoint's states
Read = Callable[[int, int], Segment]  # copies the KV from a start to a stop

MAX_CHECKPOINTS = 512  # bounds the time that eviction takes, where states are tiny
ARRAY_BYTES = 256  # what Python and NumPy spend on keeping one array
EDIT_LIKELIHOOD = 1 / 8  # that a conversation's next prompt differs somewhere in its history
DECAY = 1 / 4  # multiplies a checkpoint's likelihood each time that a prompt goes past it
REUSED_GAIN, REUSED_AGEING = 2, 1 / 64  # scale the score and the age of a costly checkpoint that was reused
FEW = 3  # with more checkpoints than this in the tree, a new end of a turn is never the one evicted


class RadixTree:
    """Holds checkpoints, and evicts the least useful. One thread may change it, while any others read it.

    To avoid deadlock, `lock` is never held during a copy from a sequence, whose own lock is taken first.
    """

    def __init__(self, layout: Layout, budget: int) -> None:
        self.budget, self.lock = budget, threading.RLock()
        self.requests = 0
        self._layout, self._row_bytes = layout, layout.kv_bytes
        self._state_bytes = layout.state_bytes + ARRAY_BYTES * (len(layout.states) + 6)
        self._root = Node(None, 0, np.zeros(0, np.int32))

    @property
    def nbytes(self) -> int:
        with self.lock:
            return sum(map(self._size, self._root.descendants()))

    def fits(self, length: int) -> bool:
        """Returns whether one checkpoint after this many tokens fits, with everything else evicted."""
        return self._state_bytes + 4 * length <= self.budget

    def checkpoints(self, tokens: Tokens | None = None) -> list[tuple[Node, Checkpoint]]:
        """Lists the checkpoints at prefixes of the tokens, in order. Without tokens, lists them all."""
        with self.lock:
            found = self._root.descendants() if tokens is None else self._passed(tokens)
            return [(n, n.checkpoint) for n in found if n.checkpoint and n.checkpoint.states is not None]

    def match(self, tokens: Tokens) -> tuple[int, int]:
        """Returns the position of the tokens' last checkpoint, and the length of their longest match."""
        with self.lock:
            last = max((node.stop for node, _ in self.checkpoints(tokens)), default=0)
            return last, nodes.walk(self._root, tokens)[-1][1]

    def segments(self, tokens: Tokens) -> list[Segment]:
        """Lists the KV that the tree holds for the tokens, in order."""
        with self.lock:
            path = nodes.walk(self._root, tokens)
            return [
                s if s.stop <= at else s.view(0, at) for n, at in path for s in n.segments if s.start < at
            ]

    @contextmanager
    def pin(self, tokens: Tokens) -> Iterator[Snapshot | None]:
        """Yields the states after the tokens, if there are any, and protects them from eviction."""
        with self.lock:
            pinned = next(
                (c for node, c in self.checkpoints(tokens) if node.stop == len(tokens)), Checkpoint()
            )
            pinned.pins += 1
        try:
            yield None if pinned.states is None else Snapshot(tokens, pinned.states, (), pinned.mrope_offset)
        finally:
            with self.lock:
                pinned.pins -= 1

    def touch(self, tokens: Tokens) -> None:
        """Counts a request. Its prompt's checkpoints become recently used, but less likely to be resumed."""
        with self.lock:
            self.requests += 1
            for node in self._passed(tokens):
                node.last_request, node.last_length = self.requests, len(tokens)
                if node.checkpoint:
                    node.checkpoint.likelihood *= DECAY

    def add(self, tokens: Tokens, likelihood: float, source: Source) -> Checkpoint | None:
        """Adds and returns a checkpoint after the tokens. Returns None if it would be the next evicted.

        Eviction comes before the call to `source`, so the budget holds while the copy is taken.
        """
        if not len(tokens) or not self.fits(len(tokens)):
            return None
        with self.lock:
            node = nodes.insert(self._root, tokens)
            for passed in self._passed(tokens):
                passed.last_request, passed.last_length = self.requests, max(passed.last_length, len(tokens))
            checkpoint = node.checkpoint = node.checkpoint or Checkpoint()
            checkpoint.likelihood = max(checkpoint.likelihood, likelihood)
        try:
            if checkpoint.states is None:
                self.evict_to_fit()
                if not node.checkpoint:
                    return None
                snapshot = source()
                checkpoint.mrope_offset, checkpoint.states = snapshot.mrope_offset, snapshot.states
            return checkpoint
        finally:
            if node.checkpoint and checkpoint.states is None:
                self.drop(node)

    def keep(self, tokens: Tokens, start: int, stop: int, read: Read) -> None:
        """Copies a prompt's KV from `start` to `stop` into the edges that lack it, evicting first."""
        while gap := self._first_gap(tokens, start, stop):
            _, first, start = gap
            fits = self.evict_to_fit(self._rows_size(start - first))
            if fits and (gap := self._first_gap(tokens, first, start)):  # else its checkpoints were evicted
                node, first, start = gap
                segments = (*node.segments, read(first, start))
                node.segments = tuple(sorted(segments, key=lambda segment: segment.start))

    def release(self, tokens: Tokens, start: int = 0) -> None:
        """Frees a prompt's KV from `start` on, because a running sequence now holds it."""
        with self.lock:
            for node, at in nodes.walk(self._root, tokens):
                if at > start:
                    node.segments = clip(node.segments, 0, start) + clip(node.segments, at, node.stop)

    def mark_saved(self, tokens: Tokens) -> None:
        """Notes that a prompt's KV is on disk. Safe from any thread."""
        with self.lock:
            for node, at in nodes.walk(self._root, tokens):
                node.saved = max(node.saved, at)

    def evict_to_fit(self, extra: int = 0) -> bool:
        """Evicts until the rest and `extra` more bytes fit the budget. Returns False if pins prevent it."""
        with self.lock:
            while self.nbytes + extra > self.budget or self._count() > MAX_CHECKPOINTS:
                if not self._free_saved_kv():
                    if not (victims := self.eviction_order()):
                        return False
                    self.drop(victims[0])
            return True

    def full(self) -> bool:
        """Returns whether adding a checkpoint would evict another."""
        return self.nbytes + self._state_bytes > self.budget

    def eviction_order(self) -> list[Node]:
        """Lists the checkpoints that may be evicted, the first to go first."""
        with self.lock:
            scores = self._scores()
            return sorted(scores, key=scores.__getitem__)

    def drop(self, node: Node) -> None:
        """Evicts a checkpoint, and the KV that only it needed."""
        with self.lock:
            node.checkpoint = None
            nodes.prune(node)

    def clear(self) -> None:
        """Frees the memory now: nodes refer to each other, so they would wait for the garbage collector."""
        with self.lock:
            for node in [self._root, *self._root.descendants()]:
                node.children = {}

    def _passed(self, tokens: Tokens) -> list[Node]:
        return [node for node, at in nodes.walk(self._root, tokens) if at == node.stop]

    def _count(self) -> int:
        return sum(node.checkpoint is not None for node in self._root.descendants())

    def _first_gap(self, tokens: Tokens, start: int, stop: int) -> tuple[Node, int, int] | None:
        """Finds the first block of the tokens' KV from `start` to `stop` that is missing from its edge."""
        for node, at in nodes.walk(self._root, tokens):
            held = ((segment.start, segment.stop) for segment in node.segments)
            for first, last in gaps(held, max(start, node.start), min(stop, at)):
                return node, first, min(last, first + MAX_TOKENS)
        return None

    def _rows_size(self, rows: int) -> int:
        return rows * self._row_bytes + ARRAY_BYTES * (self._layout.kv_layers + 2)

    def _size(self, node: Node) -> int:
        rows = sum(self._rows_size(segment.stop - segment.start) for segment in node.segments)
        return rows + node.tokens.nbytes + (self._state_bytes if node.checkpoint else 0)

    def _free_saved_kv(self) -> bool:
        """Frees one segment of KV that is also on disk, if such segments fill over half of the budget.

        Reading them again takes little time, whereas a state that is evicted may cost a long prefill.
        """
        spare = [
            (node, s) for node in self._root.descendants() for s in node.segments if s.stop <= node.saved
        ]
        if 2 * sum(self._rows_size(s.stop - s.start) for _, s in spare) <= self.budget:
            return False
        node, freed = min(spare, key=lambda pair: (pair[0].last_request, -pair[1].stop))
        node.segments = tuple(segment for segment in node.segments if segment is not freed)
        return True

    def _scores(self) -> dict[Node, float]:
        """Scores each checkpoint by the prefill tokens that it is expected to save, per byte that it holds.

        A hit saves the tokens since the previous checkpoint. It happens if the conversation resumes here, or
        is edited between here and the next checkpoint. So the score grows with the gaps on both sides, and
        the survivors are spread out. A leaf, with no gap after it, uses the gap before it for both. The end
        of a turn is credited with a whole interval, so that the checkpoints just before it are evicted first.
        """
        previous = {self._root: self._root}  # for each node, the checkpoint at or before it
        saved: dict[Node, int] = {}
        gap_after = {self._root: 0}
        for node in self._root.descendants():
            before = previous[node] = previous[node.parent or node]
            gap_after[before] += len(node.tokens)
            if node.checkpoint:
                previous[node], saved[node], gap_after[node] = node, node.stop - before.stop, 0
        scores = {}
        for node, tokens in saved.items():
            if not (checkpoint := node.checkpoint) or checkpoint.pins:
                continue
            likelihood = checkpoint.likelihood + EDIT_LIKELIHOOD * min(
                1, (gap_after[node] or tokens) / node.last_length
            )
            age: float = self.requests - node.last_request
            if checkpoint.reused and checkpoint.likelihood >= policy.POSSIBLE and node.stop >= policy.COSTLY:
                likelihood, age = likelihood * REUSED_GAIN, age * REUSED_AGEING
            if checkpoint.likelihood == policy.LIKELY:
                tokens = max(tokens, min(node.stop, policy.INTERVAL))
            freed = self._state_bytes if node.children else self._size(node)
            scores[node] = tokens * likelihood / (1 + age) / freed
            if checkpoint.states is None and checkpoint.likelihood == policy.LIKELY and len(saved) > FEW:
                scores[node] = np.inf
        return scores
