"""Gives a request's events to `for` and to `async for`."""

import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing
from typing import Any

from hybrid.engine.handle import Handle
from hybrid.events import Event


class Stream(Generator[Event, None, None]):
    """A request's events. The first read submits it, and closing or dropping the stream cancels it."""

    def __init__(self, handle: Handle, submit: Callable[[Handle], None]) -> None:
        self._handle, self._events = handle, poll(handle, submit)

    def send(self, value: None) -> Event:
        try:
            while not (event := next(self._events)):
                self._handle.wait()
        except BaseException:  # Ctrl-C too
            self.close()
            raise
        return event

    def throw(self, *error: Any) -> Any:
        return self._events.throw(*error)

    def close(self) -> None:
        self._events.close()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        """Yields the events. Leaving the loop, or cancelling its task, cancels the request."""
        with closing(self):
            for event in self._events:
                if event:
                    yield event
                else:
                    await self._handle.wait_async()


def poll(handle: Handle, submit: Callable[[Handle], None]) -> Generator[Event | None, None, None]:
    """Submits a request, and yields its events. It yields None where the reader must wait for the next."""
    try:
        submit(handle)
        while True:
            done, events = handle.done, handle.events  # in this order, so that no event can come between
            handle.read_at = time.monotonic()
            if done and not events:
                break
            yield events.popleft() if events else None
        if handle.error:
            raise handle.error
    finally:
        handle.end()
        handle.error = None  # its traceback holds this frame, and so the session
