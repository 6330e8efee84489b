"""Decides which checkpoints in memory are written to disk, and when.

A state is as large as the keys and values of some 1,600 tokens, so most are never written. A conversation
that is going on gets one only when the disk has fallen far behind it. Its last checkpoints are written once
it rests, and the next turn cancels that.
"""

import math
import time
from dataclasses import dataclass
from weakref import WeakSet

from hybrid.cache import policy
from hybrid.cache.nodes import Checkpoint, Node, WritePriority
from hybrid.cache.radix_tree import RadixTree
from hybrid.cache.request_state import RequestCacheState
from hybrid.runtime.snapshot import Tokens

REST_SECONDS = 20.0  # leaves 10 s for the writing, of the 30 after which a kill costs nothing
REPLY_SECONDS = 0.2  # in which reading ahead finds out whether the next turn will hold a reply as it is
ENDANGERED = 2  # the next checkpoints to be evicted, which are written without waiting for a rest


@dataclass(frozen=True, eq=False)
class Offer:
    """A checkpoint for the disk."""

    tokens: Tokens
    likely: bool  # to be resumed from
    reused: bool
    debt: WritePriority  # NONE if it is offered early
    conversation: Tokens  # the latest prompt that passes through it


class WriteBackQueue:
    """Keeps each checkpoint's debt to the disk. `take` and `next_time` are for the writer's thread."""

    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        # A brief request's checkpoints are owed only until the next. Those that are evicted drop out.
        self._provisional: WeakSet[Checkpoint] = WeakSet()

    def begin(self, prompt: Tokens) -> None:
        """Notes a request. The checkpoints along it no longer end their conversation, nor does that rest."""
        with self._tree.lock:
            while self._provisional:
                self.clear_dirty(self._provisional.pop())
            self.rest()
            for _, checkpoint in self._tree.checkpoints(prompt):
                checkpoint.due = math.inf
                if checkpoint.tip:
                    checkpoint.debt = min(checkpoint.debt, WritePriority.OPTIONAL)

    def go_on(self, visit: RequestCacheState, resumed: Tokens) -> None:
        """Notes that the request continues a conversation, which is worth writing however short it is."""
        visit.lasting = visit.continuing = True
        with self._tree.lock:
            for _, checkpoint in self._tree.checkpoints(resumed):
                if not checkpoint.offered:
                    checkpoint.debt = WritePriority.OPTIONAL

    def mark_dirty(
        self, visit: RequestCacheState, checkpoint: Checkpoint, length: int, odds: float, in_prompt: bool
    ) -> None:
        """Notes a checkpoint that a request has taken or renewed, with these odds."""
        if not (checkpoint.reused or visit.wants(length)):
            return
        # The stops near the end of a last message are for another question about the same text. In a
        # conversation that goes on, that is an edit like any other.
        firm = odds == policy.LIKELY or (odds > 0 and (checkpoint.reused or not visit.continuing))
        with self._tree.lock:
            checkpoint.debt = max(checkpoint.debt, WritePriority.FIRM if firm else WritePriority.OPTIONAL)
            if visit.brief and 0 < length - visit.brief < 2 * policy.COSTLY:
                self._provisional.add(checkpoint)
                return
            if in_prompt or odds > 0:
                checkpoint.early = time.monotonic() + (0 if in_prompt else REPLY_SECONDS)
            # Neither a first prompt, often a conversation's longest, nor a shared prefix waits for a rest.
            if in_prompt and not visit.continuing and (odds == policy.LIKELY or checkpoint.reused):
                checkpoint.due = 0

    def clear_dirty(self, checkpoint: Checkpoint) -> None:
        with self._tree.lock:
            checkpoint.debt, checkpoint.early = WritePriority.NONE, math.inf

    def rest(self) -> None:
        """Starts the wait after which the last request's checkpoints are written."""
        with self._tree.lock:
            for _, checkpoint in self._tree.checkpoints():
                checkpoint.due = min(checkpoint.due, time.monotonic() + REST_SECONDS)

    def hasten(self) -> None:
        """Ends the wait of other conversations' checkpoints that are about to be evicted."""
        with self._tree.lock:
            for node in self._tree.ranked()[:ENDANGERED] if self._tree.crowded() else ():
                if (
                    node.checkpoint
                    and node.checkpoint.debt == WritePriority.FIRM
                    and node.used < self._tree.requests
                ):
                    node.checkpoint.due = 0

    def next_time(self) -> float | None:
        """Returns when the next offer is due, which may be never as yet; None if nothing is owed."""
        with self._tree.lock:
            owed = [checkpoint for _, checkpoint in self._tree.checkpoints() if checkpoint.debt]
            return min((min(checkpoint.early, checkpoint.due) for checkpoint in owed), default=None)

    def take(self, everything: bool) -> Offer | None:
        """Returns the next offer that is due, or with `everything`, that is owed at all.

        Early offers come first, then firm debts, the most recently used and then the shortest first. Optional
        ones follow by their worth, so that those which find room are spread over the history.
        """
        now = math.inf if everything else time.monotonic()
        with self._tree.lock:
            owed = [pair for pair in self._tree.checkpoints() if pair[1].debt]
            owed.sort(key=lambda pair: (-pair[0].used, pair[0].stop))
            for node, checkpoint in () if everything else owed:
                if checkpoint.early <= now:
                    checkpoint.early = math.inf
                    return offer(node, checkpoint, WritePriority.NONE)
            if not (due := [pair for pair in owed if pair[1].due <= now]):
                return None
            if not (firm := [pair for pair in due if pair[1].debt == WritePriority.FIRM]):
                places = {node: place for place, node in enumerate(self._tree.ranked())}
                due.sort(key=lambda pair: -places.get(pair[0], 0))
            node, checkpoint = (firm or due)[0]
            taken, checkpoint.offered = offer(node, checkpoint, checkpoint.debt), True
            self.clear_dirty(checkpoint)
            return taken


def offer(node: Node, checkpoint: Checkpoint, debt: WritePriority) -> Offer:
    latest = max([node, *node.below()], key=lambda each: (each.used, each.stop))
    return Offer(node.prefix(), checkpoint.odds > 0, checkpoint.reused, debt, latest.prefix())
