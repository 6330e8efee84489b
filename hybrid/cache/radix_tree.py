"""Keeps checkpoints in memory, in one prefix tree for all conversations, within a hard budget.

A checkpoint owns the recurrent states at its position. Keys and values belong to the edges, so each position
is held once however many checkpoints lie beyond it. An edge lacks those that are in a sequence's KV slots,
and may lack those that are on disk.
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
Read = Callable[[int, int], Segment]  # copies the keys and values from a start to a stop

MAX_CHECKPOINTS = 512  # bounds the time that thinning takes, where states are tiny
ARRAY_BYTES = 256  # what Python and NumPy spend on keeping one array
EDIT_ODDS = 1 / 8  # that a conversation's next prompt differs somewhere in its history
FADING = 1 / 4  # what is left of a checkpoint's odds when its conversation moves past it
REUSED_GAIN, REUSED_AGEING = 2, 1 / 64  # scale the worth and the age of a costly checkpoint that was reused
FEW = 3  # among more checkpoints than this, the end of the running conversation always finds room


class RadixTree:
    """Holds checkpoints, and evicts those worth least. One thread may change it, while any others read it.

    The lock is never held during a copy from a sequence, whose own lock comes first.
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
            return sum(map(self._size, self._root.below()))

    def fits(self, length: int) -> bool:
        """Returns whether one checkpoint after this many tokens fits, with everything else evicted."""
        return self._state_bytes + 4 * length <= self.budget

    def checkpoints(self, tokens: Tokens | None = None) -> list[tuple[Node, Checkpoint]]:
        """Lists the checkpoints along the tokens, in order, or else all of them."""
        with self.lock:
            found = self._root.below() if tokens is None else self._passed(tokens)
            return [(n, n.checkpoint) for n in found if n.checkpoint and n.checkpoint.states is not None]

    def match(self, tokens: Tokens) -> tuple[int, int]:
        """Returns the last checkpoint's position along the tokens, and how many of them the tree has."""
        with self.lock:
            last = max((node.stop for node, _ in self.checkpoints(tokens)), default=0)
            return last, nodes.along(self._root, tokens)[-1][1]

    def segments(self, tokens: Tokens) -> list[Segment]:
        """Lists the keys and values that the tree holds along the tokens, in order."""
        with self.lock:
            path = nodes.along(self._root, tokens)
            return [
                s if s.stop <= at else s.view(0, at) for n, at in path for s in n.segments if s.start < at
            ]

    @contextmanager
    def lend(self, tokens: Tokens) -> Iterator[Snapshot | None]:
        """Lends out the states after the tokens, if there are any. Until they return they are not evicted."""
        with self.lock:
            lent = next((c for node, c in self.checkpoints(tokens) if node.stop == len(tokens)), Checkpoint())
            lent.loans += 1
        try:
            yield None if lent.states is None else Snapshot(tokens, lent.states, (), lent.mrope_offset)
        finally:
            with self.lock:
                lent.loans -= 1

    def visit(self, tokens: Tokens) -> None:
        """Notes a request: the checkpoints along it are in use, and it has moved past them."""
        with self.lock:
            self.requests += 1
            for node in self._passed(tokens):
                node.used, node.length = self.requests, len(tokens)
                if node.checkpoint:
                    node.checkpoint.odds *= FADING

    def add(self, tokens: Tokens, odds: float, source: Source) -> Checkpoint | None:
        """Keeps and returns a checkpoint after the tokens; None, without a copy, if it is not worth the room.

        Room is made before `source` is called, so the budget holds while the copy is taken.
        """
        if not len(tokens) or not self.fits(len(tokens)):
            return None
        with self.lock:
            node = nodes.reach(self._root, tokens)
            for passed in self._passed(tokens):
                passed.used, passed.length = self.requests, max(passed.length, len(tokens))
            checkpoint = node.checkpoint = node.checkpoint or Checkpoint()
            checkpoint.odds = max(checkpoint.odds, odds)
        try:
            if checkpoint.states is None:
                self.thin()
                if not node.checkpoint:
                    return None
                snapshot = source()
                checkpoint.mrope_offset, checkpoint.states = snapshot.mrope_offset, snapshot.states
            return checkpoint
        finally:
            if node.checkpoint and checkpoint.states is None:
                self.drop(node)

    def keep(self, tokens: Tokens, start: int, stop: int, read: Read) -> None:
        """Copies a prompt's rows from `start` to `stop` where a checkpoint needs them, making room first."""
        while gap := self._first_gap(tokens, start, stop):
            _, first, start = gap
            fits = self.thin(self._rows_size(start - first))
            if fits and (gap := self._first_gap(tokens, first, start)):  # else its checkpoints were evicted
                node, first, start = gap
                segments = (*node.segments, read(first, start))
                node.segments = tuple(sorted(segments, key=lambda segment: segment.start))

    def release(self, tokens: Tokens, start: int = 0) -> None:
        """Frees a prompt's rows from `start` on, because a sequence holds them."""
        with self.lock:
            for node, at in nodes.along(self._root, tokens):
                if at > start:
                    node.segments = clip(node.segments, 0, start) + clip(node.segments, at, node.stop)

    def mark_saved(self, tokens: Tokens) -> None:
        """Notes that a prompt's keys and values are on disk. Safe from any thread."""
        with self.lock:
            for node, at in nodes.along(self._root, tokens):
                node.saved = max(node.saved, at)

    def thin(self, extra: int = 0) -> bool:
        """Evicts until the rest and `extra` more bytes fit the budget. Returns False if loans prevent it."""
        with self.lock:
            while self.nbytes + extra > self.budget or self._count() > MAX_CHECKPOINTS:
                if not self._shed():
                    if not (victims := self.ranked()):
                        return False
                    self.drop(victims[0])
            return True

    def crowded(self) -> bool:
        """Returns whether the next checkpoint will evict another."""
        return self.nbytes + self._state_bytes > self.budget

    def ranked(self) -> list[Node]:
        """Lists the checkpoints that may be evicted, the first to go first."""
        with self.lock:
            worth = self._worth()
            return sorted(worth, key=worth.__getitem__)

    def drop(self, node: Node) -> None:
        """Evicts a checkpoint, and the keys and values that only it needed."""
        with self.lock:
            node.checkpoint = None
            nodes.prune(node)

    def clear(self) -> None:
        """Frees the memory now: nodes refer to each other, so they would wait for the garbage collector."""
        with self.lock:
            for node in [self._root, *self._root.below()]:
                node.children = {}

    def _passed(self, tokens: Tokens) -> list[Node]:
        return [node for node, at in nodes.along(self._root, tokens) if at == node.stop]

    def _count(self) -> int:
        return sum(node.checkpoint is not None for node in self._root.below())

    def _first_gap(self, tokens: Tokens, start: int, stop: int) -> tuple[Node, int, int] | None:
        """Finds the first rows from `start` to `stop` that an edge along the tokens lacks: one block."""
        for node, at in nodes.along(self._root, tokens):
            held = ((segment.start, segment.stop) for segment in node.segments)
            for first, last in gaps(held, max(start, node.start), min(stop, at)):
                return node, first, min(last, first + MAX_TOKENS)
        return None

    def _rows_size(self, rows: int) -> int:
        return rows * self._row_bytes + ARRAY_BYTES * (self._layout.kv_layers + 2)

    def _size(self, node: Node) -> int:
        rows = sum(self._rows_size(segment.stop - segment.start) for segment in node.segments)
        return rows + node.tokens.nbytes + (self._state_bytes if node.checkpoint else 0)

    def _shed(self) -> bool:
        """Frees one segment that is also on disk, if such segments fill over half of the budget.

        Reading them again takes little time, whereas a state that is evicted may cost a long prefill.
        """
        spare = [(node, s) for node in self._root.below() for s in node.segments if s.stop <= node.saved]
        if 2 * sum(self._rows_size(s.stop - s.start) for _, s in spare) <= self.budget:
            return False
        node, shed = min(spare, key=lambda pair: (pair[0].used, -pair[1].stop))
        node.segments = tuple(segment for segment in node.segments if segment is not shed)
        return True

    def _worth(self) -> dict[Node, float]:
        """Scores each checkpoint by the prefill tokens that it is expected to save, per byte that it holds.

        A hit saves the tokens back to the checkpoint before. A hit comes if the conversation resumes here, or
        is edited between here and the next checkpoint. So the score grows with the gaps on both sides:
        crowded checkpoints go first, and those that remain are spread out. A leaf has no gap after it, and
        counts the one before it twice. A conversation's end counts a whole interval, so that the stops just
        before it go first.
        """
        serving = {self._root: self._root}  # for each node, the checkpoint at or before it
        saved: dict[Node, int] = {}
        reach = {self._root: 0}
        for node in self._root.below():
            before = serving[node] = serving[node.parent or node]
            reach[before] += len(node.tokens)
            if node.checkpoint:
                serving[node], saved[node], reach[node] = node, node.stop - before.stop, 0
        worth = {}
        for node, tokens in saved.items():
            if not (checkpoint := node.checkpoint) or checkpoint.loans:
                continue
            odds = checkpoint.odds + EDIT_ODDS * min(1, (reach[node] or tokens) / node.length)
            age: float = self.requests - node.used
            if checkpoint.reused and checkpoint.odds >= policy.POSSIBLE and node.stop >= policy.COSTLY:
                odds, age = odds * REUSED_GAIN, age * REUSED_AGEING
            if checkpoint.odds == policy.LIKELY:
                tokens = max(tokens, min(node.stop, policy.INTERVAL))
            freed = self._state_bytes if node.children else self._size(node)
            worth[node] = tokens * odds / (1 + age) / freed
            if checkpoint.states is None and checkpoint.odds == policy.LIKELY and len(saved) > FEW:
                worth[node] = np.inf
        return worth
