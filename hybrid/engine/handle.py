"""Connects a submitted request to its reader: the engine thread puts events in, and the reader takes them."""

import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from hybrid.events import Event
from hybrid.text.frontend import Prepared

POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not interrupt a wait that has no time-out


class Handle:
    """One request's prompts, and their events in order. It takes no lock, so a signal handler may end it.

    The reader of a `streamed` request is woken for each step's events, and any other only at the end. The
    engine runs a `paced` request only while its reader waits, or while another request needs a step.
    """

    def __init__(
        self,
        prompts: Sequence[Prepared],
        cancel: threading.Event | None = None,
        *,
        streamed: bool = False,
        paced: bool = False,
    ) -> None:
        self.prompts, self.streamed, self.paced, self._cancel = prompts, streamed, paced, cancel
        self.context = contextvars.copy_context()  # so that a line logged for it names its own request
        self.events = deque[Event]()
        self.error: BaseException | None = None
        self.started = self.done = False
        self.reader: threading.Thread | None = None  # the last to call `wait`
        self.read_at = time.monotonic()  # when the reader last took an event, or last had none to take
        self.wake_engine: Callable[[], None] = lambda: None
        self._wake_reader: Callable[[], object] | None = None  # set while the reader waits

    @property
    def cancelled(self) -> bool:
        return self.done or self.error is not None or (self._cancel is not None and self._cancel.is_set())

    @property
    def wants_step(self) -> bool:
        return not self.paced or (self._wake_reader is not None and not self.events)

    def start(self) -> None:
        """Notes that the engine has given one of the prompts a slot."""
        self.started = True

    def put(self, events: Sequence[Event]) -> None:
        if not (self.done or self.error):  # or the reader would take a cancellation for the reply's end
            self.read_at = self.read_at if self.events else time.monotonic()
            self.events += events
            self._notify()

    def fail(self, error: BaseException) -> None:
        """Cancels the request. Its reader gets the events so far, and then the first error."""
        if not (self.done or self.error):
            self.error = error

    def release(self) -> None:
        """Notes that the engine has finished with the request."""
        self.end()

    def end(self) -> None:
        """Tells the reader that no more events will come, and cancels whatever is still running."""
        self.done = True
        self._notify()
        self.wake_engine()

    def abort(self, error: BaseException) -> None:
        """Ends the request with an error, which the reader gets in place of the unread events."""
        self.fail(error)
        self.events = deque()
        self.end()

    def wait(self) -> None:
        """Blocks until there is something to read."""
        wakeups = SimpleQueue[None]()
        self.reader, self._wake_reader = threading.current_thread(), lambda: wakeups.put(None)
        try:
            self.wake_engine()
            while not self._readable:
                with contextlib.suppress(Empty):
                    wakeups.get(timeout=POLL_SECONDS)
        finally:
            self._wake_reader = None

    async def wait_async(self, timeout: float | None = None) -> None:
        """Does as `wait` on an event loop, for at most `timeout` seconds."""
        import asyncio  # here, so that `hybrid run` does not wait for it

        loop, news = asyncio.get_running_loop(), asyncio.Event()
        self.reader, self._wake_reader = None, lambda: loop.call_soon_threadsafe(news.set)
        try:
            self.wake_engine()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not self._readable:
                        await news.wait()
                        news.clear()
        finally:
            self._wake_reader = None

    @property
    def _readable(self) -> bool:
        return self.done or (self.streamed and bool(self.events))

    def _notify(self) -> None:
        if (wake := self._wake_reader) and self._readable:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake()
