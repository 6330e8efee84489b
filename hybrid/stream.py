"""Gives a request's events to `for` and to `async for`."""

import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hybrid.events import Event

Events = Generator[Event, None, None]


class Cancellation(threading.Event):
    """An event that also counts as set once the caller's is. The caller's may be shared, so is never set."""

    def __init__(self, callers: threading.Event | None) -> None:
        super().__init__()
        self._callers = callers

    def is_set(self) -> bool:
        return super().is_set() or (self._callers is not None and self._callers.is_set())


class Stream(Generator[Event, None, None]):
    """A generator of events that `async for` can read too, without blocking the event loop."""

    def __init__(self, start: Callable[[threading.Event], Events], cancel: threading.Event | None) -> None:
        self._cancel = Cancellation(cancel)
        self._events = start(self._cancel)

    def send(self, value: None) -> Event:
        return self._events.send(value)

    def throw(self, *error: Any) -> Event:
        return self._events.throw(*error)

    def close(self) -> None:
        self._events.close()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        """Yields the events. Leaving the loop, or cancelling its task, cancels the request."""
        import asyncio  # here, so that `hybrid run` does not wait for it

        # A thread of its own: in a shared pool, waiting streams could leave no thread for the running one.
        reader, loop = ThreadPoolExecutor(1, "stream"), asyncio.get_running_loop()
        try:
            while event := await loop.run_in_executor(reader, next, self._events, None):
                yield event
        finally:
            self._cancel.set()
            reader.submit(self.close)
            reader.shutdown(wait=False)
