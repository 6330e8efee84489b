"""Writes log lines on a thread of their own, so that a full pipe or a hung disk never stops the server."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import Any

STALLED_SECONDS = 0.25  # once a line has waited this long, nobody waits for the writer until it catches up


class LogWriter(QueueHandler):
    """Passes formatted lines to `write`, and counts those that find the backlog full or fail to be written.

    The first line after a gap has their count among its `fields`.
    """

    def __init__(self, write: Callable[[bytes], None], backlog_bytes: int) -> None:
        super().__init__(SimpleQueue())
        self.write, self.backlog_bytes = write, backlog_bytes
        self.size = self.dropped = self.reported = 0
        self.waiting_since: float | None = None  # when the line that is being written was queued
        self.counting = threading.RLock()
        listener = QueueListener(self.queue)
        listener.handle = self.write_next  # type: ignore[method-assign,assignment]
        listener.start()

    def emit(self, record: logging.LogRecord) -> None:
        if gap := self.dropped - self.reported:
            add_field(record, "lines_dropped", gap)
        try:
            text = self.format(record)
        except Exception as error:  # `handleError` would write to stderr, and might block
            text = f"a log line of {record.name} could not be formatted: {error!r}"
        data = f"{text}\n".encode(errors="backslashreplace")
        with self.counting:
            if self.size >= self.backlog_bytes:
                self.dropped += 1
            else:
                self.size, self.reported = self.size + len(data), self.reported + gap
                self.queue.put_nowait((data, time.monotonic()))

    def write_next(self, item: tuple[bytes, float] | futures.Future[None]) -> None:
        if isinstance(item, futures.Future):
            item.set_result(None)
            return
        (data, self.waiting_since), failed = item, False
        try:
            self.write(data)
        except OSError:
            failed = True
        with self.counting:
            self.size, self.dropped, self.waiting_since = self.size - len(data), self.dropped + failed, None

    def written(self) -> futures.Future[None]:
        """Returns a future that is done once the lines so far have been written."""
        self.queue.put_nowait(marker := futures.Future[None]())
        return marker

    async def caught_up(self) -> None:
        """Waits for the lines so far, unless the writer has stalled."""
        now = time.monotonic()
        if self.size and (left := (self.waiting_since or now) + STALLED_SECONDS - now) > 0:
            await asyncio.wait([asyncio.wrap_future(self.written())], timeout=left)

    def flush(self) -> None:
        futures.wait([self.written()] if self.size else [], timeout=1)


def add_field(record: logging.LogRecord, name: str, value: Any) -> None:
    vars(record)["fields"] = getattr(record, "fields", {}) | {name: value}
