"""Writes checkpoints to disk on a background thread, so that no request waits for the disk."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from hybrid.cache import policy
from hybrid.cache.disk import Disk, rank_now
from hybrid.cache.nodes import WritePriority
from hybrid.cache.radix_tree import RadixTree
from hybrid.cache.write_back import PendingWrite, WriteBackQueue
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens

Gather = Callable[[Tokens, int, int], list[Segment]]  # returns a prompt's KV from a start to a stop

# The tokens by which the disk may fall behind an active conversation. A kill must lose at most 2,048, and
# the difference allows for those that arrive during a write.
MAX_BEHIND = 1792
PREFILL_SECONDS = 30.0  # between the states that are written in the middle of a long prefill
STATES_BYTES = 448 << 20  # a conversation whose states on disk take this much gets no optional writes
POLL_SECONDS = 0.2  # between checks of whether the main thread has ended


class DiskWriter:
    def __init__(
        self, tree: RadixTree, queue: WriteBackQueue, disk: Disk, gather: Gather, state_bytes: int
    ) -> None:
        self._tree, self._queue, self._disk, self._gather = tree, queue, disk, gather
        self._most_states = STATES_BYTES // max(state_bytes, 1)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None  # ends when nothing is dirty
        self._flushing = False
        self._progress = time.monotonic()  # when the request began, or last had a state written

    def begin(self) -> None:
        """Notes that a request has begun."""
        self._progress = time.monotonic()

    def wake(self) -> None:
        """Tells the thread that the queue has changed, and starts it if need be."""
        with self._changed:
            if self._thread and self._thread.is_alive():
                self._changed.notify_all()
            elif self._queue.next_time() is not None:
                with contextlib.suppress(RuntimeError):  # no thread starts at exit; `flush` needs none
                    (thread := threading.Thread(target=self._run, name="hybrid-cache")).start()
                    self._thread = thread

    def flush(self) -> None:
        """Writes every dirty checkpoint, and returns when that is done."""
        with self._changed:
            self._flushing, thread = True, self._thread
            self._changed.notify_all()
        if thread:
            thread.join()
        self._run()

    def _run(self) -> None:
        while write := self._wait():
            with self._disk.ignoring_errors():
                self._save(write)

    def _wait(self) -> PendingWrite | None:
        """Blocks until a write is due. Returns None when nothing is dirty."""
        with self._changed:
            while (due := self._queue.next_time()) is not None:
                # If the program ends without closing its session, everything is written at once.
                if write := self._queue.take(self._flushing or not threading.main_thread().is_alive()):
                    return write
                self._changed.wait(min(POLL_SECONDS, due - time.monotonic()))
            self._thread = None
            return None

    def _save(self, write: PendingWrite) -> None:
        tokens, disk, optional = write.tokens, self._disk, write.priority == WritePriority.OPTIONAL
        if optional and len(disk.find(write.conversation, 0)) >= self._most_states:
            return
        with contextlib.ExitStack() as pins:

            def states() -> Snapshot | None:
                self._progress = time.monotonic()
                return pins.enter_context(self._tree.pin(tokens))

            with_states = (
                write.priority or write.likely or time.monotonic() > self._progress + PREFILL_SECONDS
            )
            rank, rows = rank_now(len(tokens), write.likely, write.reused), partial(self._gather, tokens)
            gap = policy.NEAR if write.priority else MAX_BEHIND
            saved = disk.save(tokens, rank, rows, states if with_states else None, gap)
        self._tree.mark_saved(tokens[:saved])
