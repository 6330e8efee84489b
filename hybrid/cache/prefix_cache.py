"""Stores and finds checkpoints, in memory first and then on disk, and plans where to take new ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hybrid import host
from hybrid.cache import policy
from hybrid.cache.disk import Disk, Edge, rank_now
from hybrid.cache.radix_tree import RadixTree, Source
from hybrid.cache.request_state import RequestCacheState
from hybrid.cache.write_back import BATCH, WriteBackQueue
from hybrid.cache.writer import DiskWriter, Gather
from hybrid.runtime.kv_ranges import Range, gaps
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix

LOAD_TOKENS = 8  # loading a checkpoint from disk takes about as long as prefilling this many tokens
ONE_OFF = 2048  # a first prompt with fewer new tokens is a one-off until a request continues it


class PrefixCache:
    """Holds one model's checkpoints. One thread at a time may use it.

    The cache keeps no copy of KV that a running sequence holds. The caller must pass such KV to `tree.keep`
    before it is overwritten, and supplies `gather`, with which the disk writer's thread reads it.
    """

    def __init__(
        self, paths: Sequence[Path], layout: Layout, key: str, ram: int, disk: int | None, gather: Gather
    ) -> None:
        self.tree, self._ram, self._gather = RadixTree(layout, ram), ram, gather
        self._queue = WriteBackQueue(self.tree)
        self._disk: Disk | None = None
        self._writer: DiskWriter | None = None
        if disk != 0:
            self._disk = Disk(paths, layout, key, disk)
            self._writer = DiskWriter(self.tree, self._queue, self._disk, gather, layout.state_bytes)

    @property
    def nbytes(self) -> int:
        """The bytes of the memory budget that are in use."""
        return self.tree.nbytes

    @property
    def on_disk(self) -> bool:
        """Whether checkpoints outlive the process."""
        return self._disk is not None

    def can_store(self, position: int) -> bool:
        """Returns whether memory or disk could hold a checkpoint at this position."""
        return self.on_disk or self.tree.fits(position)

    def covers(self, tokens: Tokens) -> bool:
        """Returns whether a checkpoint in memory is so near the tokens' end that a new one adds little."""
        return len(tokens) - self.tree.match(tokens)[0] <= policy.NEAR

    def positions(self, tokens: Tokens, beyond: int) -> list[int]:
        """Lists the positions past `beyond` at which the tokens could resume, the cheapest first."""
        held = [node.stop for node, _ in self.tree.checkpoints(tokens) if node.stop > beyond]
        saved: list[int] = []
        if self._disk and len(tokens) > max([beyond, *held]) + LOAD_TOKENS:
            with self._disk.ignoring_errors():
                saved = self._disk.find(tokens, beyond + LOAD_TOKENS)
        return sorted({*held, *saved}, key=lambda at: (at if at in held else at - LOAD_TOKENS, -at))[::-1]

    @contextmanager
    def open(
        self, request: RequestCacheState, tokens: Tokens, missing: Sequence[Range]
    ) -> Iterator[tuple[Snapshot, Iterator[Segment]]]:
        """Yields the states after the tokens, and the KV of the `missing` positions a block at a time.

        States from disk stay cached in memory. Raises FileNotFoundError if any part has been evicted.
        """
        disk, held = self._disk, [(segment.start, segment.stop) for segment in self.tree.segments(tokens)]
        needed = max((stop for rows in missing for _, stop in gaps(held, *rows)), default=0)
        in_memory = self.tree.match(tokens)[0] == len(tokens)
        edges = disk.edges(tokens) if disk and (missing or not in_memory) else []
        if needed > (saved := edges[-1].stop if edges else 0):
            if in_memory:
                self.tree.drop(self.tree.checkpoints(tokens)[-1][0])
            raise FileNotFoundError("the keys and values have been evicted")
        if disk and not in_memory:
            self.tree.add(tokens, policy.POSSIBLE, partial(disk.states, tokens))
            self.tree.mark_saved(tokens[:saved])
            request.loaded = len(tokens)
            with disk.ignoring_errors():
                disk.renew(tokens, edges)
        with self.tree.pin(tokens) as pinned:
            if not (snapshot := pinned or (disk and disk.states(tokens))):
                raise FileNotFoundError("the states have been evicted")
            yield snapshot, (block for rows in missing for block in self._blocks(tokens, *rows, edges))

    def store(
        self, request: RequestCacheState, tokens: Tokens, likelihood: float, source: Source, in_prompt: bool
    ) -> None:
        """Keeps a checkpoint after the tokens. It calls `source` for the states only if they will be kept.

        If the memory budget is smaller than one state, a likely checkpoint goes straight to disk.
        """
        at, likely = len(tokens), likelihood == policy.LIKELY
        if checkpoint := self.tree.add(tokens, likelihood, source):
            checkpoint.ends_turn |= likely
            checkpoint.reused |= likely and request.continuing
            self._queue.mark_dirty(request, checkpoint, at, likelihood, in_prompt)
            if self._writer:
                self._queue.write_before_eviction()
                self._writer.wake()
        elif self._disk and not self.tree.fits(at) and likelihood and request.worth_writing(at):
            with self._disk.ignoring_errors():
                if not self._queue.in_batch(request):
                    rank = rank_now(at, likely=True, reused=False)
                    self._disk.save(tokens, rank, partial(self._gather, tokens), source)

    def begin_prefill(
        self, prompt: Tokens, last: RequestCacheState, held: Tokens, is_request: bool
    ) -> RequestCacheState:
        """Notes that a slot starts on a request's prompt, or else on an idle prefill after its `last` one.

        `held` is the slot's last prompt with its reply. If the new prompt continues that conversation but
        renders the reply differently, nothing will resume from the reply's checkpoints, so they are demoted.
        """
        passed = self.tree.checkpoints(prompt)
        if not is_request or any(c.ends_turn and n.stop >= last.length - policy.HEADER for n, c in passed):
            shared = max(last.length, common_prefix(held, prompt))
            for node, checkpoint in self.tree.checkpoints(held):
                if node.stop > shared and node.last_request >= last.number:
                    checkpoint.likelihood = policy.UNLIKELY
                    self._queue.clear_dirty(checkpoint)
        if not is_request:
            return last
        self.tree.touch(prompt)
        self._queue.begin(prompt)
        if self._writer:
            self._writer.begin()
        return RequestCacheState(self.tree.requests, len(prompt), has_images=bool((prompt < 0).any()))

    def plan_checkpoints(
        self,
        request: RequestCacheState,
        prompt: Tokens,
        resumed: int,
        boundaries: Sequence[int],
        is_request: bool,
        images: Sequence[Range] = (),
    ) -> policy.Plan:
        """Plans the checkpoints past `resumed`, where the prefill starts. `boundaries` start the messages."""
        # The last checkpoint. One lies within NEAR of any state that was resumed from, if only on disk.
        start = max(self.tree.match(prompt[:resumed])[0], resumed - policy.NEAR)
        if is_request:
            known = self.tree.match(prompt)[1]
            if self._disk and len(prompt) - known > policy.NEAR:
                known = max([known, *(edge.stop for edge in self._disk.edges(prompt))])
            plan = policy.plan_prompt(start, len(prompt), boundaries, known, images)
            # Each request reuses the end of the system prompt, and the checkpoint that a retry would need.
            system = min((at for at in boundaries if at > 0), default=len(prompt))
            self._classify(request, prompt[:resumed], system)
            if system <= start:
                self._mark_reused(request, prompt[:system], policy.POSSIBLE)
            if not any(at > resumed and likelihood == policy.LIKELY for at, likelihood in plan.items()):
                self._mark_reused(request, prompt[:start], policy.LIKELY)
        else:
            plan = policy.plan_history(start, len(prompt), boundaries)
        plan = policy.move_past(images, plan)
        return {at: plan[at] for at in plan if resumed < at <= len(prompt) and self.can_store(at)}

    def set_key(self, key: str) -> None:
        """Reads and writes files under another cache key from now on."""
        if self._disk:
            self._disk.key = key

    def shrink(self) -> bool:
        """Frees half of the memory in use, because the process has run out. Returns whether any was freed."""
        before = self.nbytes
        self.tree.budget = before // 2
        self.tree.evict_to_fit()
        return self.nbytes < before

    def idle(self) -> None:
        """Notes that a request has ended. A budget that `shrink` cut regains half of the free memory."""
        if self.tree.budget < self._ram:
            self.tree.budget = min(self._ram, self.nbytes + host.available() // 2)
        if self._writer:
            self._queue.start_pause()
            self._writer.wake()

    def close(self) -> None:
        """Writes the dirty checkpoints to disk, and frees the memory."""
        if self._writer:
            self._writer.flush()
        self.tree.clear()
        self._disk = self._writer = None

    def _blocks(self, tokens: Tokens, start: int, stop: int, edges: Sequence[Edge]) -> Iterator[Segment]:
        """Yields a prompt's KV from `start` to `stop`, each block from memory if it is there."""
        while start < stop:
            block = next((s for s in self.tree.segments(tokens) if s.start <= start < s.stop), None)
            if not block:
                edge = next((edge for edge in edges if start < edge.stop), None)
                if not (self._disk and edge):
                    raise FileNotFoundError("the keys and values have been evicted")
                block = self._disk.rows(tokens, edge)
            yield block.view(start, stop)
            start = block.stop

    def _classify(self, request: RequestCacheState, resumed: Tokens, system: int) -> None:
        """Decides whether a request continues a conversation, or starts one after a shared prefix.

        A file does not record which it holds, so one past the `system` prompt is taken to end a turn.
        """
        ends_turn = len(resumed) > policy.SHORT and not self.tree.fits(len(resumed))
        for _, checkpoint in self.tree.checkpoints(resumed)[-1:]:
            checkpoint.hits += 1
            ends_turn = checkpoint.ends_turn and checkpoint.hits < BATCH  # beyond that it is a shared prefix
        if ends_turn or request.loaded > system:
            request.continuing, request.one_off = True, False
            self._queue.continue_conversation(resumed)
            return
        request.one_off = request.length - len(resumed) < ONE_OFF
        if request.one_off:
            self._queue.begin_one_off()
        self._mark_reused(request, resumed, policy.POSSIBLE)

    def _mark_reused(self, request: RequestCacheState, tokens: Tokens, likelihood: float) -> None:
        """Raises the likelihood of the last checkpoint along the tokens, and schedules its write."""
        for node, checkpoint in self.tree.checkpoints(tokens)[-1:]:
            checkpoint.likelihood, checkpoint.reused = max(checkpoint.likelihood, likelihood), True
            self._queue.mark_dirty(request, checkpoint, node.stop, likelihood, in_prompt=True)
