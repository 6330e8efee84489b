"""Writes checkpoints to disk on a thread of its own, for which no request waits."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from hybrid.cache import policy
from hybrid.cache.disk import Disk, rank_now
from hybrid.cache.nodes import WritePriority
from hybrid.cache.radix_tree import RadixTree
from hybrid.cache.write_back import Offer, WriteBackQueue
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens

Gather = Callable[[Tokens, int, int], list[Segment]]  # gives a prompt's rows from a start to a stop

# How far the disk may fall behind a conversation. A kill may cost 2,048 tokens, and the rest of those allows
# for the ones that arrive during a write.
STRIDE = 1792
PREFILL_SECONDS = 30.0  # between the states that are written in the middle of a long prefill
STATES_BYTES = 448 << 20  # a conversation with this much of states on disk gets no optional ones
POLL_SECONDS = 0.2  # between looks at whether the program has ended


class DiskWriter:
    def __init__(
        self, tree: RadixTree, backlog: WriteBackQueue, disk: Disk, gather: Gather, state_bytes: int
    ) -> None:
        self._tree, self._backlog, self._disk, self._gather = tree, backlog, disk, gather
        self._most_states = STATES_BYTES // max(state_bytes, 1)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None  # ends when nothing is owed
        self._flushing = False
        self._progress = time.monotonic()  # when the request began, or last had a state written

    def begin(self) -> None:
        """Notes that a request has begun."""
        self._progress = time.monotonic()

    def wake(self) -> None:
        """Makes the thread look at the backlog."""
        with self._changed:
            if self._thread and self._thread.is_alive():
                self._changed.notify_all()
            elif self._backlog.next_time() is not None:
                with contextlib.suppress(RuntimeError):  # no thread starts at exit; `flush` needs none
                    (thread := threading.Thread(target=self._run, name="hybrid-cache")).start()
                    self._thread = thread

    def flush(self) -> None:
        """Writes everything that is owed, and returns when it is done."""
        with self._changed:
            self._flushing, thread = True, self._thread
            self._changed.notify_all()
        if thread:
            thread.join()
        self._run()

    def _run(self) -> None:
        while offer := self._wait():
            with self._disk.tolerant():
                self._save(offer)

    def _wait(self) -> Offer | None:
        """Blocks until an offer is due. Returns None when nothing is owed."""
        with self._changed:
            while (due := self._backlog.next_time()) is not None:
                # A program that ends without closing its session waits for the writing, but for no rest.
                if offer := self._backlog.take(self._flushing or not threading.main_thread().is_alive()):
                    return offer
                self._changed.wait(min(POLL_SECONDS, due - time.monotonic()))
            self._thread = None
            return None

    def _save(self, offer: Offer) -> None:
        tokens, disk = offer.tokens, self._disk
        if (
            offer.debt == WritePriority.OPTIONAL
            and len(disk.find(offer.conversation, 0)) >= self._most_states
        ):
            return
        with contextlib.ExitStack() as loans:

            def states() -> Snapshot | None:
                self._progress = time.monotonic()
                return loans.enter_context(self._tree.lend(tokens))

            whole = offer.debt or offer.likely or time.monotonic() > self._progress + PREFILL_SECONDS
            rank, rows = rank_now(len(tokens), offer.likely, offer.reused), partial(self._gather, tokens)
            saved = disk.save(
                tokens, rank, rows, states if whole else None, policy.NEAR if offer.debt else STRIDE
            )
        self._tree.mark_saved(tokens[:saved])
