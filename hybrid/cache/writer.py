"""Writes checkpoints to disk on a thread of its own, while the session is idle."""

import contextlib
import math
import threading
import time

from hybrid.cache.disk import Disk
from hybrid.cache.tree import Tree

QUIET_SECONDS = 0.2  # of idleness before writing: requests come in bursts
OVERDUE_SECONDS = 30.0  # after which a session that is never idle writes all the same


class DiskWriter:
    def __init__(self, tree: Tree, disk: Disk) -> None:
        self._tree, self._disk = tree, disk
        self._changed = threading.Condition()
        self._quiet = math.inf  # when the session will have been idle for long enough
        self._overdue = math.inf  # finite while there may be something to write
        self._thread: threading.Thread | None = None  # ends when nothing is left to write

    def busy(self) -> None:
        with self._changed:
            self._quiet = math.inf

    def idle(self) -> None:
        with self._changed:
            now = time.monotonic()
            self._quiet, self._overdue = now + QUIET_SECONDS, min(self._overdue, now + OVERDUE_SECONDS)
            if self._thread is None or not self._thread.is_alive():
                with contextlib.suppress(RuntimeError):  # no thread starts at exit; `flush` needs none
                    (thread := threading.Thread(target=self._run, name="hybrid-cache")).start()
                    self._thread = thread

    def flush(self) -> None:
        """Writes everything that is waiting, and returns when it is done."""
        with self._changed:
            self._overdue, self._quiet, thread = 0, 0, self._thread
            self._changed.notify_all()
        if thread:
            thread.join()
        self._run()

    def _wait(self) -> None:
        """Blocks until the session has been idle for long enough, or the writing is overdue."""
        with self._changed:
            # A program that ends without closing its session waits for the writing, but for nothing else.
            while time.monotonic() < min(self._quiet, self._overdue) and threading.main_thread().is_alive():
                self._changed.wait(QUIET_SECONDS)

    def _run(self) -> None:
        while self._save_next():
            pass

    def _save_next(self) -> bool:
        self._wait()
        with self._changed:
            if (unsaved := self._tree.take_unsaved()) is None:
                self._overdue, self._thread = math.inf, None
                return False
        tokens, odds = unsaved  # not the snapshot, which must be free to go while this thread waits
        with self._disk.tolerant(), contextlib.ExitStack() as loans:
            self._disk.save(
                tokens, odds > 0, lambda _: loans.enter_context(self._tree.lend(tokens)), self._wait
            )
        return True
