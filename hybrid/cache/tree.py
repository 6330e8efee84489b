"""Keeps checkpoints in memory, in one prefix tree for all conversations, within a hard budget.

An edge owns the keys and values of its tokens, so each position is held once however many checkpoints
lie beyond it. A node is a checkpoint, which also owns the recurrent states there, or a fork.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from hybrid.kernels.tensor import Floats
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, clip, common_prefix

Source = Callable[[tuple[Segment, ...]], Snapshot]  # makes a snapshot that begins with these segments

MAX_CHECKPOINTS = 512  # bounds the time that thinning takes, where states are tiny
ARRAY_BYTES = 256  # what Python and NumPy spend on keeping one array
LOAN_SECONDS = 0.002  # between looks at whether a checkpoint has come back
EDIT_ODDS = 1 / 8  # that a conversation's next prompt differs somewhere in its history
FADING = 1 / 4  # what is left of a checkpoint's odds when its conversation moves past it


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    stop: int
    tokens: Tokens  # the edge, which ends at position `stop`
    segments: tuple[Segment, ...] = ()
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    states: tuple[Floats, ...] | None = None
    odds: float = 0.0  # that the conversation's next prompt resumes here
    used: int = 0  # the last request that passed through
    length: int = 1  # that request's tokens
    unsaved: float | None = None  # its odds when last added, until the disk has been offered it

    @property
    def start(self) -> int:
        return self.stop - len(self.tokens)


class Tree:
    """Holds checkpoints, and evicts those worth least. Every method may be called from any thread."""

    def __init__(self, layout: Layout, budget: int) -> None:
        self._layout, self._budget = layout, budget
        self._state_bytes = layout.state_bytes + ARRAY_BYTES * (len(layout.states) + 4)
        self._token_bytes = layout.token_bytes
        self._root = Node(None, 0, np.zeros(0, np.int32))
        self._reserved: Node | None = None  # counts as a checkpoint while room is made for it
        self._requests = 0
        self._lock = threading.RLock()  # `add` reads `nbytes`, which locks too
        self._loan: tuple[Node, threading.Thread] | None = None

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(map(self._size, self._nodes()))

    def fits(self, length: int) -> bool:
        """Returns whether one checkpoint after this many tokens fits, with everything else evicted."""
        return self._state_bytes + self._edge_bytes(length, 1) <= self._budget

    def match(self, tokens: Tokens) -> tuple[int, int]:
        """Returns the last checkpoint's position along the tokens, and how many of them the tree has."""
        with self._lock:
            path, known = self._descend(tokens)
            return max((node.stop for node in path if node.states is not None), default=0), known

    def nearest(self, tokens: Tokens) -> Snapshot | None:
        """Returns the last checkpoint along the tokens, if there is one."""
        with self._lock:
            kept = [node for node in self._descend(tokens)[0] if node.states is not None]
            return self._snapshot(kept[-1]) if kept else None

    @contextmanager
    def lend(self, tokens: Tokens) -> Iterator[Snapshot | None]:
        """Lends out the checkpoint after the tokens, if there is one, to one borrower at a time.

        Evicting it would free nothing while the borrower holds it, so its eviction waits for the loan to end.
        """
        with self._lock:
            node = self._descend(tokens)[0][-1]
            snapshot = self._snapshot(node) if node.stop == len(tokens) and node.states is not None else None
            self._loan = node, threading.current_thread()
        try:
            yield snapshot
        finally:
            del snapshot
            self._loan = None

    def visit(self, tokens: Tokens) -> None:
        """Notes a request: the checkpoints along it are in use, and it has moved past them."""
        with self._lock:
            self._requests += 1
            for node in self._descend(tokens)[0]:
                node.odds, node.used, node.length = node.odds * FADING, self._requests, len(tokens)

    def favour(self, tokens: Tokens, odds: float) -> None:
        """Raises the odds of the last checkpoint along the tokens."""
        with self._lock:
            if kept := [node for node in self._descend(tokens)[0] if node.states is not None]:
                self._mark(kept[-1], odds)

    def dismiss(self, tokens: Tokens) -> None:
        """Marks the checkpoint that ends the tokens as one that no prompt will continue, nor the disk get."""
        with self._lock:
            node = self._descend(tokens)[0][-1]
            if node.stop == len(tokens) and not node.children:
                node.odds, node.unsaved = 0.0, None

    def add(self, tokens: Tokens, odds: float, source: Source) -> Snapshot | None:
        """Keeps and returns a checkpoint after the tokens; None, without a copy, if it is not worth the room.

        Room is made before `source` is called, so the budget holds while the copy is taken.
        """
        if not len(tokens) or not self.fits(len(tokens)):
            return None
        with self._lock:
            for passed in self._descend(tokens)[0]:
                passed.used, passed.length = self._requests, max(passed.length, len(tokens))
            node = self._reach(tokens)
            self._mark(node, odds)
            if node.states is None:
                self._reserved = node
                try:
                    self._thin()
                    if self._reserved is None:
                        return None
                    snapshot = source(self._segments(node))
                    node.segments = clip(snapshot.segments, node.start, node.stop)
                    node.states = snapshot.states
                finally:
                    if self._reserved and node.states is None:
                        self._drop(node)
                    self._reserved = None
            return self._snapshot(node)

    def take_unsaved(self) -> tuple[Tokens, float] | None:
        """Returns the tokens and odds of the next checkpoint to offer the disk.

        Those likely to be resumed from come first, then the most recently used, then the shortest.
        """
        with self._lock:
            waiting = [n for n in self._nodes() if n.unsaved is not None and n.states is not None]
            if not waiting:
                return None
            node = min(waiting, key=lambda n: (not n.unsaved, -n.used, n.stop))
            odds, node.unsaved = node.unsaved or 0.0, None
            return self._snapshot(node).tokens, odds

    def clear(self) -> None:
        """Frees the memory now: nodes refer to each other, so they would wait for the garbage collector."""
        with self._lock:
            for node in list(self._nodes()):
                node.children = {}

    def _mark(self, node: Node, odds: float) -> None:
        node.odds, node.unsaved = max(node.odds, odds), max(node.unsaved or 0.0, odds)

    def _nodes(self) -> Iterator[Node]:
        """Yields every node but the root, each before its children."""
        stack = list(self._root.children.values())
        while stack:
            yield (node := stack.pop())
            stack += node.children.values()

    def _descend(self, tokens: Tokens) -> tuple[list[Node], int]:
        """Returns the nodes along the tokens, and how many tokens match, which may end inside an edge."""
        path = [node := self._root]
        while node.stop < len(tokens) and (child := node.children.get(int(tokens[node.stop]))):
            known = node.stop + common_prefix(child.tokens, tokens[node.stop :])
            if known < child.stop:
                return path, known
            path.append(node := child)
        return path, node.stop

    def _reach(self, tokens: Tokens) -> Node:
        """Returns the node after the tokens, making it if need be. A new edge has no keys and values yet."""
        path, known = self._descend(tokens)
        node = path[-1]
        if known > node.stop:
            lower = node.children[int(tokens[node.stop])]
            node = self._attach(node, tokens[:known])
            node.segments = clip(lower.segments, node.start, known)
            lower.segments = clip(lower.segments, known, lower.stop)
            lower.parent, lower.tokens = node, lower.tokens[known - lower.start :].copy()
            node.children[int(lower.tokens[0])] = lower
        return node if known == len(tokens) else self._attach(node, tokens)

    def _attach(self, parent: Node, tokens: Tokens) -> Node:
        node = Node(
            parent, len(tokens), tokens[parent.stop :].copy(), used=self._requests, length=len(tokens)
        )
        parent.children[int(node.tokens[0])] = node
        return node

    def _lineage(self, node: Node) -> list[Node]:
        nodes = [node]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]

    def _segments(self, node: Node) -> tuple[Segment, ...]:
        return tuple(segment for each in self._lineage(node) for segment in each.segments)

    def _snapshot(self, node: Node) -> Snapshot:
        tokens = np.concatenate([each.tokens for each in self._lineage(node)])
        return Snapshot(tokens, node.states or (), self._segments(node))

    def _is_checkpoint(self, node: Node) -> bool:
        return node.states is not None or node is self._reserved

    def _edge_bytes(self, tokens: int, segments: int) -> int:
        return tokens * self._token_bytes + segments * ARRAY_BYTES * (self._layout.kv_layers + 2)

    def _size(self, node: Node) -> int:
        edge = self._edge_bytes(len(node.tokens), len(node.segments) + (node is self._reserved))
        return edge + self._state_bytes * self._is_checkpoint(node)

    def _thin(self) -> None:
        """Evicts the checkpoints worth least until the rest fit the budget."""
        while self.nbytes > self._budget or sum(map(self._is_checkpoint, self._nodes())) > MAX_CHECKPOINTS:
            worth = self._worth()
            node = min(worth, key=worth.__getitem__)
            while self._lent_elsewhere(node):
                time.sleep(LOAN_SECONDS)
            self._drop(node)

    def _lent_elsewhere(self, node: Node) -> bool:
        """Returns whether another live thread has borrowed the node.

        A lock would not do: in a forked child the borrower's thread is gone, and the lock would stay held.
        """
        lent, borrower = self._loan or (None, threading.current_thread())
        return lent is node and borrower is not threading.current_thread() and borrower.is_alive()

    def _worth(self) -> dict[Node, float]:
        """Scores each checkpoint by the prefill tokens that it is expected to save, per byte that it holds.

        A hit saves the tokens back to the checkpoint before. A hit comes if the conversation resumes here, or
        is edited between here and the next checkpoint. So the score grows with the gaps on both sides:
        crowded checkpoints go first, and those that remain are spread out. A leaf has no gap after it, and
        counts the one before it twice.
        """
        serving = {self._root: self._root}  # for each node, the checkpoint at or before it
        saved: dict[Node, int] = {}
        reach = {self._root: 0}
        for node in self._nodes():
            before = serving[node] = serving[node.parent or node]
            reach[before] += len(node.tokens)
            if self._is_checkpoint(node):
                serving[node], saved[node], reach[node] = node, node.stop - before.stop, 0
        worth = {}
        for node, tokens in saved.items():
            odds = node.odds + EDIT_ODDS * min(1, (reach[node] or tokens) / node.length)
            freed = self._state_bytes if node.children else self._size(node)
            worth[node] = tokens * odds / (1 + self._requests - node.used) / freed
        return worth

    def _drop(self, node: Node) -> None:
        """Drops the states, then the nodes that are left as neither checkpoint nor fork."""
        node.states, node.odds, node.unsaved = None, 0.0, None
        if node is self._reserved:
            self._reserved = None
        while node.parent and not self._is_checkpoint(node) and len(node.children) < 2:
            parent, first = node.parent, int(node.tokens[0])
            del parent.children[first]
            for child in node.children.values():
                child.parent, child.segments = parent, node.segments + child.segments
                child.tokens = np.concatenate([node.tokens, child.tokens])
                parent.children[first] = child
            node.segments, node = (), parent
