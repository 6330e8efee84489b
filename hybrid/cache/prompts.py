"""Stores and finds checkpoints, in memory first and then on disk, and plans where to take new ones."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hybrid.cache import plan
from hybrid.cache.disk import Disk
from hybrid.cache.tree import Source, Tree
from hybrid.cache.writer import DiskWriter
from hybrid.runtime import footprint
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens
from hybrid.settings import Settings

LOAD_TOKENS = 8  # loading a checkpoint from disk takes about as long as prefilling this many tokens


class PromptCache:
    """Holds one model's checkpoints. One thread at a time may use it; `busy` is safe from any thread."""

    def __init__(self, model_paths: Sequence[Path], layout: Layout, key: str, settings: Settings) -> None:
        self._tree = Tree(
            layout, footprint.default_ram_budget() if settings.cache_ram is None else settings.cache_ram
        )
        self._disk: Disk | None = None
        self._writer: DiskWriter | None = None
        if settings.cache_disk != 0:
            self._disk = Disk(model_paths, layout, key, settings.cache_disk)
            self._writer = DiskWriter(self._tree, self._disk)

    @property
    def nbytes(self) -> int:
        """The bytes of the memory budget that are in use."""
        return self._tree.nbytes

    @property
    def on_disk(self) -> bool:
        """Whether checkpoints outlive the process."""
        return self._disk is not None

    def has_room(self, length: int) -> bool:
        """Returns whether memory or disk could take a checkpoint after this many tokens."""
        return self.on_disk or self._tree.fits(length)

    def covers(self, tokens: Tokens) -> bool:
        """Returns whether a checkpoint in memory is so near the tokens' end that a new one adds little."""
        return len(tokens) - self._tree.match(tokens)[0] <= plan.NEAR

    def fetch(self, tokens: Tokens, beyond: int) -> Snapshot | None:
        """Finds the furthest checkpoint along the tokens past `beyond`. One from disk is kept in memory."""
        if disk := self._disk:
            for position in self._disk_positions(tokens, max(beyond, self._tree.match(tokens)[0])):
                prefix = tokens[:position]
                with disk.tolerant(), contextlib.suppress(FileNotFoundError):
                    load = partial(disk.load, prefix)
                    return self._tree.add(prefix, plan.POSSIBLE, load) or load()
        snapshot = self._tree.nearest(tokens)
        return snapshot if snapshot and len(snapshot.tokens) > beyond else None

    def store(self, tokens: Tokens, odds: float, source: Source) -> None:
        """Keeps a checkpoint after the tokens, calling `source` for it only once there is room.

        One that is larger than the whole memory budget goes straight to disk, or nowhere.
        """
        if self._tree.fits(len(tokens)):
            self._tree.add(tokens, odds, source)
        elif self._disk:
            with self._disk.tolerant():
                self._disk.save(tokens, odds > 0, lambda start: source((Segment(0, start, ()),)))

    def share(self, tokens: Tokens, source: Source) -> Snapshot:
        """Returns a checkpoint after the tokens: the cache's own if it has room, else a separate copy."""
        return self._tree.add(tokens, plan.POSSIBLE, source) or source(())

    def visit(self, prompt: Tokens) -> None:
        """Notes a request, so that the checkpoints along its prompt count as recently used."""
        self._tree.visit(prompt)

    def dismiss(self, tokens: Tokens) -> None:
        """Notes that no prompt is expected to continue the tokens."""
        self._tree.dismiss(tokens)

    def plan_stops(
        self, prompt: Tokens, resumed: int, boundaries: Sequence[int], urgent: bool
    ) -> dict[int, float]:
        """Returns the positions past `resumed` at which to take checkpoints, each with its odds of use.

        `boundaries` are the messages' starts. A request's prompt is `urgent`; a read-ahead's is not.
        """
        # The last checkpoint. One lies within NEAR of any state that was resumed from, if only on disk.
        start = max(self._tree.match(prompt[:resumed])[0], resumed - plan.NEAR)
        if urgent:
            known = self._tree.match(prompt)[1]
            if self._disk and len(prompt) - known > plan.NEAR:
                known = max(known, self._disk.known(prompt))
            stops = plan.prompt_stops(start, len(prompt), boundaries, known)
            # Each request renews the end of the system prompt, and the checkpoint that a retry would need.
            system = min((at for at in boundaries if at > 0), default=start + 1)
            if system <= start:
                self._tree.favour(prompt[:system], plan.POSSIBLE)
            if not any(at > resumed and odds == plan.LIKELY for at, odds in stops.items()):
                self._tree.favour(prompt[:start], plan.LIKELY)
        else:
            stops = plan.message_stops(start, len(prompt), boundaries)
        return {at: odds for at, odds in stops.items() if at > resumed and self.has_room(at)}

    def set_key(self, key: str) -> None:
        """Reads and writes files under another cache key from now on."""
        if self._disk:
            self._disk.key = key

    def busy(self) -> None:
        """Pauses writing to disk, because a request has arrived."""
        if self._writer:
            self._writer.busy()

    def idle(self) -> None:
        """Lets writing to disk go on, because a request has ended."""
        if self._writer:
            self._writer.idle()

    def close(self) -> None:
        """Writes what is worth saving, and frees the memory."""
        if self._writer:
            self._writer.flush()
        self._tree.clear()
        self._disk = self._writer = None

    def _disk_positions(self, tokens: Tokens, beyond: int) -> list[int]:
        """Lists the checkpoints on disk that lie far enough past `beyond` to repay loading them."""
        if self._disk and len(tokens) > beyond + LOAD_TOKENS:
            with self._disk.tolerant():
                return self._disk.find(tokens, beyond + LOAD_TOKENS)
        return []
