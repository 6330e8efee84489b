"""Decides which checkpoints in memory are written to disk, and when.

One checkpoint's states are as large as the KV of some 1,600 tokens, so most are never written. A checkpoint
is first marked dirty, and written once its conversation has paused; the next turn cancels that. While a
conversation is active, it is written only when the disk has fallen far behind it: a *catch-up* write.

A run of one-off prompts with no pause between them is a *batch*, to which nobody is expected to return. Only
the last prompt of a batch is written, and any prefix that many of its prompts share.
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

PAUSE_SECONDS = 20.0  # a kill 30 s after a reply must lose nothing, which leaves 10 s for the writing
REPLY_SECONDS = 0.2  # lets idle prefill find out whether the template rewrites a reply, before it is written
NEXT_EVICTIONS = 2  # so many checkpoints that are next to be evicted are written without waiting for a pause
BATCH = 6  # the fewest one-off prompts that make a batch


@dataclass(frozen=True, eq=False)
class PendingWrite:
    tokens: Tokens  # up to the checkpoint
    likely: bool  # to be resumed from
    reused: bool
    priority: WritePriority  # NONE for a catch-up write
    conversation: Tokens  # the latest prompt that includes the checkpoint

    @classmethod
    def of(cls, node: Node, checkpoint: Checkpoint, priority: WritePriority) -> "PendingWrite":
        latest = max([node, *node.descendants()], key=lambda each: (each.last_request, each.stop))
        return cls(node.prefix(), checkpoint.likelihood > 0, checkpoint.reused, priority, latest.prefix())


class WriteBackQueue:
    """Tracks the dirty checkpoints and their deadlines. The writer's thread calls `take` and `next_time`."""

    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self._run: set[int] = set()  # the numbers of the one-off requests since the last pause, up to BATCH
        self._run_ends = 0.0  # unless another one-off request has begun by then
        self._one_offs: WeakSet[Checkpoint] = WeakSet()  # dirty only on account of that run

    def begin(self, prompt: Tokens) -> None:
        """Notes a new request: its own conversation is active again, and all others have paused.

        The prompt's checkpoints lose their deadline, and those that end earlier turns become optional.
        """
        with self._tree.lock:
            self.start_pause()
            for _, checkpoint in self._tree.checkpoints(prompt):
                checkpoint.write_at = math.inf
                if checkpoint.ends_turn:
                    checkpoint.priority = min(checkpoint.priority, WritePriority.OPTIONAL)

    def begin_one_off(self) -> None:
        """Starts a run of one-off requests, or extends it. Its writes wait, as it may become a batch."""
        with self._tree.lock:
            if time.monotonic() > self._run_ends:
                self._run.clear()
                self._one_offs.clear()
            for checkpoint in self._one_offs:
                checkpoint.write_at = math.inf

    def continue_conversation(self, resumed: Tokens) -> None:
        """Marks the checkpoints of a conversation's earlier turns as optional writes, however short it is."""
        with self._tree.lock:
            for _, checkpoint in self._tree.checkpoints(resumed):
                self._one_offs.discard(checkpoint)
                if not checkpoint.flushed:
                    checkpoint.priority = WritePriority.OPTIONAL

    def in_batch(self, request: RequestCacheState) -> bool:
        """Counts a request that has a checkpoint worth writing, and returns whether it is part of a batch.

        The request that makes a run a batch cancels the writes of those before it.
        """
        if request.one_off:
            self._run_ends = time.monotonic() + PAUSE_SECONDS
            if len(self._run) < BATCH:
                self._run.add(request.number)
                if len(self._run) == BATCH:
                    self._cancel_one_offs()
        return request.one_off and len(self._run) == BATCH

    def mark_dirty(
        self, request: RequestCacheState, checkpoint: Checkpoint, at: int, likelihood: float, in_prompt: bool
    ) -> None:
        """Schedules the write of a checkpoint that a request has taken or reused, if it is worth one."""
        if not (checkpoint.reused or request.worth_writing(at)):
            return
        with self._tree.lock:
            batch, first_turn = self.in_batch(request), not request.continuing
            shared = checkpoint.hits >= BATCH if batch else checkpoint.reused
            if request.one_off and not shared and (checkpoint in self._one_offs or not checkpoint.priority):
                if batch:
                    if not (in_prompt and likelihood):
                        return
                    self._cancel_one_offs()
                self._one_offs.add(checkpoint)
            else:
                self._one_offs.discard(checkpoint)
                if in_prompt or likelihood:
                    checkpoint.catch_up_at = time.monotonic() + (0 if in_prompt else REPLY_SECONDS)
                if in_prompt and first_turn and (likelihood == policy.LIKELY or checkpoint.reused):
                    checkpoint.write_at = 0  # a long first prompt or a shared prefix is written at once
            # A checkpoint near the end of the last message serves another question about the same text. That
            # is common in a first turn. In a later turn it is an edit like any other.
            required = likelihood == policy.LIKELY or (likelihood and (checkpoint.reused or first_turn))
            priority = WritePriority.REQUIRED if required else WritePriority.OPTIONAL
            checkpoint.priority = max(checkpoint.priority, priority)

    def clear_dirty(self, checkpoint: Checkpoint) -> None:
        with self._tree.lock:
            checkpoint.priority, checkpoint.catch_up_at = WritePriority.NONE, math.inf

    def start_pause(self) -> None:
        """Gives every checkpoint a deadline of at most PAUSE_SECONDS from now."""
        with self._tree.lock:
            for _, checkpoint in self._tree.checkpoints():
                checkpoint.write_at = min(checkpoint.write_at, time.monotonic() + PAUSE_SECONDS)

    def write_before_eviction(self) -> None:
        """Makes other conversations' required writes due now, if memory is about to evict them."""
        with self._tree.lock:
            for node in self._tree.eviction_order()[:NEXT_EVICTIONS] if self._tree.full() else ():
                checkpoint, paused = node.checkpoint, node.last_request < self._tree.requests
                if paused and checkpoint and checkpoint.priority == WritePriority.REQUIRED:
                    checkpoint.write_at = 0

    def next_time(self) -> float | None:
        """Returns the earliest deadline, which is infinite if none is set yet; None if nothing is dirty."""
        with self._tree.lock:
            return min((min(c.catch_up_at, c.write_at) for _, c in self._dirty()), default=None)

    def take(self, everything: bool) -> PendingWrite | None:
        """Returns the next write that is due. With `everything`, every dirty checkpoint is due.

        Catch-up writes come first. Required ones follow, the most recently used and then the shortest first.
        Optional ones come in reverse order of eviction, so that the few written are spread over the history.
        """
        now = math.inf if everything else time.monotonic()
        with self._tree.lock:
            dirty = sorted(self._dirty(), key=lambda pair: (-pair[0].last_request, pair[0].stop))
            for node, checkpoint in () if everything else dirty:
                if checkpoint.catch_up_at <= now:
                    checkpoint.catch_up_at = math.inf
                    return PendingWrite.of(node, checkpoint, WritePriority.NONE)
            if not (due := [pair for pair in dirty if pair[1].write_at <= now]):
                return None
            if not (required := [pair for pair in due if pair[1].priority == WritePriority.REQUIRED]):
                order = {node: index for index, node in enumerate(self._tree.eviction_order())}
                due.sort(key=lambda pair: -order.get(pair[0], 0))
            node, checkpoint = (required or due)[0]
            write, checkpoint.flushed = PendingWrite.of(node, checkpoint, checkpoint.priority), True
            self.clear_dirty(checkpoint)
            return write

    def _cancel_one_offs(self) -> None:
        with self._tree.lock:
            while self._one_offs:
                self.clear_dirty(self._one_offs.pop())

    def _dirty(self) -> list[tuple[Node, Checkpoint]]:
        return [pair for pair in self._tree.checkpoints() if pair[1].priority]
