"""Stores and finds checkpoints, in memory first and then on disk, and plans where to take new ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hybrid import host
from hybrid.cache import policy
from hybrid.cache.disk import Disk, Edge, rank_now
from hybrid.cache.nodes import Checkpoint
from hybrid.cache.radix_tree import RadixTree, Source
from hybrid.cache.request_state import RequestCacheState
from hybrid.cache.write_back import WriteBackQueue
from hybrid.cache.writer import DiskWriter, Gather
from hybrid.runtime.kv_ranges import Range, gaps
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix

LOAD_TOKENS = 8  # loading a checkpoint from disk takes about as long as prefilling this many tokens


class PrefixCache:
    """Holds one model's checkpoints. One thread at a time may use it.

    It copies no keys and values that a sequence holds. The owner passes them to `tree.keep` before they are
    overwritten, and `gather` fetches them for the disk, on the writer's thread.
    """

    def __init__(
        self, paths: Sequence[Path], layout: Layout, key: str, ram: int, disk: int | None, gather: Gather
    ) -> None:
        self.tree, self._ram, self._gather = RadixTree(layout, ram), ram, gather
        self._backlog = WriteBackQueue(self.tree)
        self._disk: Disk | None = None
        self._writer: DiskWriter | None = None
        if disk != 0:
            self._disk = Disk(paths, layout, key, disk)
            self._writer = DiskWriter(self.tree, self._backlog, self._disk, gather, layout.state_bytes)

    @property
    def nbytes(self) -> int:
        """The bytes of the memory budget that are in use."""
        return self.tree.nbytes

    @property
    def on_disk(self) -> bool:
        """Whether checkpoints outlive the process."""
        return self._disk is not None

    def has_room(self, length: int) -> bool:
        """Returns whether memory or disk could take a checkpoint after this many tokens."""
        return self.on_disk or self.tree.fits(length)

    def covers(self, tokens: Tokens) -> bool:
        """Returns whether a checkpoint in memory is so near the tokens' end that a new one adds little."""
        return len(tokens) - self.tree.match(tokens)[0] <= policy.NEAR

    def positions(self, tokens: Tokens, beyond: int) -> list[int]:
        """Lists the checkpoints along the tokens past `beyond`, the best first."""
        held = [node.stop for node, _ in self.tree.checkpoints(tokens) if node.stop > beyond]
        saved: list[int] = []
        if self._disk and len(tokens) > max([beyond, *held]) + LOAD_TOKENS:
            with self._disk.tolerant():
                saved = self._disk.find(tokens, beyond + LOAD_TOKENS)
        return sorted({*held, *saved}, key=lambda at: (at if at in held else at - LOAD_TOKENS, -at))[::-1]

    @contextmanager
    def open(
        self, visit: RequestCacheState, tokens: Tokens, missing: Sequence[Range]
    ) -> Iterator[tuple[Snapshot, Iterator[Segment]]]:
        """Lends the states after the tokens, and yields the `missing` rows a block at a time.

        States from disk are kept in memory. Raises FileNotFoundError if a part is no longer anywhere.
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
            visit.loaded = len(tokens)
            with disk.tolerant():
                disk.renew(tokens, edges)
        with self.tree.lend(tokens) as lent:
            if not (snapshot := lent or (disk and disk.states(tokens))):
                raise FileNotFoundError("the states have been evicted")
            yield snapshot, (block for rows in missing for block in self._blocks(tokens, *rows, edges))

    def store(
        self, visit: RequestCacheState, tokens: Tokens, odds: float, source: Source, in_prompt: bool = False
    ) -> None:
        """Keeps a checkpoint after the tokens, calling `source` for its states only once there is room.

        If the memory budget is smaller than one state, a likely checkpoint goes straight to disk.
        """
        if checkpoint := self.tree.add(tokens, odds, source):
            checkpoint.reused |= odds == policy.LIKELY and visit.continuing
            self._mark(visit, checkpoint, len(tokens), odds, in_prompt)
            if self._writer:
                self._backlog.hasten()
                self._writer.wake()
        elif self._disk and not self.tree.fits(len(tokens)) and odds and visit.wants(len(tokens)):
            with self._disk.tolerant():
                rank = rank_now(len(tokens), likely=True, reused=False)
                self._disk.save(tokens, rank, partial(self._gather, tokens), source)

    def visit(self, prompt: Tokens, last: RequestCacheState, held: Tokens, urgent: bool) -> RequestCacheState:
        """Notes a request's prompt, which is `urgent`, or the history that is read ahead after a request.

        `held` is where the `last` request in its place ended. If the prompt goes on from that request with
        its reply written differently, no prompt is expected to continue the reply as it was.
        """
        passed = self.tree.checkpoints(prompt)
        if not urgent or any(c.tip and node.stop >= last.length - policy.HEADER for node, c in passed):
            shared = max(last.length, common_prefix(held, prompt))
            for node, checkpoint in self.tree.checkpoints(held):
                if node.stop > shared and node.used >= last.number:
                    checkpoint.odds = 0.0
                    self._backlog.clear_dirty(checkpoint)
        if not urgent:
            return last
        self.tree.visit(prompt)
        self._backlog.begin(prompt)
        if self._writer:
            self._writer.begin()
        return RequestCacheState.of(self.tree.requests, prompt)

    def plan_stops(
        self,
        visit: RequestCacheState,
        prompt: Tokens,
        resumed: int,
        boundaries: Sequence[int],
        urgent: bool,
        images: Sequence[Range] = (),
    ) -> dict[int, float]:
        """Returns the positions past `resumed` at which to take checkpoints, each with its odds of use.

        `boundaries` are the messages' starts. A request's prompt is `urgent`; a read-ahead's is not.
        """
        # The last checkpoint. One lies within NEAR of any state that was resumed from, if only on disk.
        start = max(self.tree.match(prompt[:resumed])[0], resumed - policy.NEAR)
        if urgent:
            known = self.tree.match(prompt)[1]
            if self._disk and len(prompt) - known > policy.NEAR:
                with self._disk.tolerant():
                    known = max(known, self._disk.known(prompt))
            stops = policy.prompt_stops(start, len(prompt), boundaries, known, images)
            # Each request renews the end of the system prompt, and the checkpoint that a retry would need.
            system = min((at for at in boundaries if at > 0), default=len(prompt))
            self._resumed(visit, prompt[:resumed], system)
            if system <= start:
                self._favour(visit, prompt[:system], policy.POSSIBLE)
            if not any(at > resumed and odds == policy.LIKELY for at, odds in stops.items()):
                self._favour(visit, prompt[:start], policy.LIKELY)
        else:
            stops = policy.message_stops(start, len(prompt), boundaries)
        stops = policy.past(images, stops)
        return {at: odds for at, odds in stops.items() if resumed < at <= len(prompt) and self.has_room(at)}

    def set_key(self, key: str) -> None:
        """Reads and writes files under another cache key from now on."""
        if self._disk:
            self._disk.key = key

    def shrink(self) -> bool:
        """Frees half of the memory in use, because the process has run out. Returns whether any was freed."""
        before = self.nbytes
        self.tree.budget = before // 2
        self.tree.thin()
        return self.nbytes < before

    def idle(self) -> None:
        """Notes that a request has ended. A budget that has shrunk grows again into half of what is free."""
        if self.tree.budget < self._ram:
            self.tree.budget = min(self._ram, self.nbytes + host.available() // 2)
        if self._writer:
            self._backlog.rest()
            self._writer.wake()

    def close(self) -> None:
        """Writes what is worth saving, and frees the memory."""
        if self._writer:
            self._writer.flush()
        self.tree.clear()
        self._disk = self._writer = None

    def _blocks(self, tokens: Tokens, start: int, stop: int, edges: Sequence[Edge]) -> Iterator[Segment]:
        """Yields a prompt's rows from `start` to `stop`, each block from memory if it is there."""
        while start < stop:
            block = next((s for s in self.tree.segments(tokens) if s.start <= start < s.stop), None)
            if not block:
                edge = next((edge for edge in edges if start < edge.stop), None)
                if not (self._disk and edge):
                    raise FileNotFoundError("the keys and values have been evicted")
                block = self._disk.rows(tokens, edge)
            yield block.view(start, stop)
            start = block.stop

    def _resumed(self, visit: RequestCacheState, tokens: Tokens, system: int) -> None:
        """Notes whether a request resumed from the end of a conversation, or from a prefix that many share.

        A file does not say which it is, so one past the system prompt is taken to end a conversation.
        """
        passed = self.tree.checkpoints(tokens)
        tip = passed[-1][1].tip if passed else len(tokens) > policy.SHORT and not self.tree.fits(len(tokens))
        if tip or visit.loaded > system:
            self._backlog.go_on(visit, tokens)
        else:
            visit.branch(len(tokens))
            self._favour(visit, tokens, policy.POSSIBLE)

    def _favour(self, visit: RequestCacheState, tokens: Tokens, odds: float) -> None:
        """Raises the odds of the last checkpoint along the tokens, which the request has reused."""
        for node, checkpoint in self.tree.checkpoints(tokens)[-1:]:
            checkpoint.odds, checkpoint.reused = max(checkpoint.odds, odds), True
            self._mark(visit, checkpoint, node.stop, odds, in_prompt=True)

    def _mark(
        self, visit: RequestCacheState, checkpoint: Checkpoint, length: int, odds: float, in_prompt: bool
    ) -> None:
        checkpoint.tip |= odds == policy.LIKELY
        self._backlog.mark_dirty(visit, checkpoint, length, odds, in_prompt)
