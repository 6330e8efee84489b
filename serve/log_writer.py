"""Writes log lines on a thread of their own, so that a full pipe or a hung disk never stops the server."""

import asyncio
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from hybrid import host

BACKLOG_BYTES = 4 << 20
STALLED_SECONDS = 0.25  # a line has waited this long: nobody waits for the writer until it catches up
REPEAT_SECONDS = 60
REMEMBERED = 256  # different warnings


class Line(NamedTuple):
    data: bytes
    queued: float
    waiters: list[futures.Future[None]]  # made on demand, since each is ten times the size of a line


class LineWriter:
    """Passes lines to `write` in order. Counts those that find the backlog full, or fail to be written."""

    def __init__(self, write: Callable[[bytes], None], backlog_bytes: int = BACKLOG_BYTES) -> None:
        self.write, self.backlog_bytes = write, backlog_bytes
        self.lines: deque[Line] = deque()  # the first is being written
        self.size = self.dropped = 0
        self.changed = threading.Condition()
        threading.Thread(target=self.run, name="log", daemon=True).start()

    def put(self, data: bytes) -> bool:
        """Queues a line, and returns whether there was room for it."""
        with self.changed:
            if self.size >= self.backlog_bytes:
                self.dropped += 1
                return False
            self.lines.append(Line(data, time.monotonic(), []))
            self.size += len(data)
            self.changed.notify_all()
            return True

    async def caught_up(self) -> None:
        """Waits for the lines so far, unless the writer has stalled."""
        with self.changed:
            if not self.lines or (left := self.lines[0].queued + STALLED_SECONDS - time.monotonic()) <= 0:
                return
            self.lines[-1].waiters.append(written := futures.Future[None]())
        await asyncio.wait([asyncio.wrap_future(written)], timeout=left)

    def flush(self, seconds: float) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not self.lines, seconds)

    def run(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.lines)
            self.write_next()

    def write_next(self) -> None:
        line, failed = self.lines[0], False
        try:
            self.write(line.data)
        except OSError:
            failed = True
        with self.changed:
            self.lines.popleft()
            self.size -= len(line.data)
            self.dropped += failed
            self.changed.notify_all()
        for waiter in line.waiters:
            waiter.set_result(None)


class StderrHandler(logging.Handler):
    """Logs to stderr without blocking. The first line after a gap says how many were dropped."""

    def __init__(self, descriptor: int = 2, backlog_bytes: int = BACKLOG_BYTES) -> None:
        super().__init__()
        self.descriptor, self.reported = descriptor, 0
        self.writer = LineWriter(self.write, backlog_bytes)
        self.addFilter(Repeats())

    def emit(self, entry: logging.LogRecord) -> None:
        dropped = self.writer.dropped
        if dropped > self.reported:
            vars(entry)["facts"] = getattr(entry, "facts", {}) | {"lines_dropped": dropped - self.reported}
        try:
            text = self.format(entry)
        except Exception as error:  # `handleError` would write to stderr, and might block
            text = f"a log line of {entry.name} could not be formatted: {error!r}"
        if self.writer.put(f"{text}\n".encode(errors="backslashreplace")):
            self.reported = dropped

    def write(self, data: bytes) -> None:
        # Not through `sys.stderr`: a thread stuck there holds a lock that the interpreter needs to exit.
        while data:
            data = data[host.write_bytes(self.descriptor, data) :]

    def flush(self) -> None:
        self.writer.flush(seconds=1)


class Repeats(logging.Filter):
    """Lets a warning or an error through once a minute, and then with a count of its repeats."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: OrderedDict[int, tuple[float, int]] = OrderedDict()  # when logged, and repeats since
        self.lock = threading.RLock()

    def filter(self, entry: logging.LogRecord) -> bool:
        if entry.levelno < logging.WARNING:
            return True
        cause = entry.exc_info[1] if entry.exc_info else None
        key, now = hash((entry.name, str(entry.msg), repr(entry.args), repr(cause))), time.monotonic()
        with self.lock:
            logged, repeats = self.seen.pop(key, (now - 2 * REPEAT_SECONDS, 0))
            due = now - logged >= REPEAT_SECONDS
            self.seen[key] = (now, 0) if due else (logged, repeats + 1)
            if len(self.seen) > REMEMBERED:
                self.seen.popitem(last=False)
        if due and repeats:
            vars(entry)["facts"] = getattr(entry, "facts", {}) | {"repeats": repeats}
        return due
