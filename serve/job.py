"""Hands one request's events from the threads that run its prompts to the event loop."""

import asyncio
import contextlib
import contextvars
import threading
from collections import defaultdict, deque
from collections.abc import Sequence

from hybrid.events import Event, Token
from hybrid.serve import logs
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import Model
from hybrid.session import Session
from hybrid.text.frontend import Prepared


class Job:
    """One request's prompts. They may run together, but their events come prompt after prompt.

    No prompt waits for its client. It appends, and wakes the loop only when there is something to send.
    """

    def __init__(
        self, model: Model, session: Session, prompts: Sequence[Prepared], streamed: bool, keep: float | None
    ) -> None:
        self.model = model
        self.session = session  # that prepared the prompts
        self.prompts = prompts  # none: only load the model, or unload it if `keep` is 0
        self.keep = keep  # seconds that the model should stay loaded afterwards
        self.streamed = streamed
        self.record = logs.current()
        self.context = contextvars.copy_context()  # gives other threads' log lines this request's id
        self.loop = asyncio.get_running_loop()
        self.events: deque[Event] = deque()
        self.news = asyncio.Event()
        self.waking = False
        self.cancel = threading.Event()
        self.ending = threading.Lock()
        self.done = False
        self.failure: ApiError | None = None
        self.begun = self.unfinished = 0  # prompts
        self.heard = False  # whether any has given an event
        self.fault: ApiError | None = None  # the first prompt's to fail, with which the job is to end
        self._order = threading.Lock()
        self._current = 0  # the prompt whose events are due
        self._early = defaultdict[int, deque[Event | None]](deque)

    @property
    def has_more(self) -> bool:
        """Whether a prompt is still to begin."""
        return self.begun < len(self.prompts) and not self.cancel.is_set()

    def fail(self, failure: ApiError) -> None:
        """Stops the job's other prompts."""
        self.fault = self.fault or failure
        self.cancel.set()

    def report(self, prompt: int, event: Event | None) -> None:
        """Takes a prompt's next event, or None after its last."""
        with self._order:
            self.heard = True
            self._early[prompt].append(event)
            while due := self._early[self._current]:
                if event := due.popleft():
                    self.record.see(event)
                    self.put(event)
                else:
                    del self._early[self._current]
                    self._current += 1

    def put(self, event: Event) -> None:
        if self.done or self.fault:  # the client must not take the cancellation for an ending
            return
        self.events.append(event)
        if self.streamed and not self.waking and not isinstance(event, Token):  # a token's text follows it
            self.wake()

    def end(self, failure: ApiError | None = None) -> None:
        """Ends the job, from either thread. Only the first call counts."""
        with self.ending:
            if not self.done:
                self.failure, self.done = failure, True
                self.wake()

    def wake(self) -> None:
        self.waking = True
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self.loop.call_soon_threadsafe(self.news.set)

    async def take(self, timeout: float | None) -> tuple[list[Event], bool]:
        """Waits for news. Returns the events so far, and whether they are the last."""
        timer = self.loop.call_later(timeout, self.news.set) if timeout is not None else None
        await self.news.wait()
        if timer:
            timer.cancel()
        self.news.clear()
        self.waking = False
        done = self.done  # read before the events, so that none can come between
        return [self.events.popleft() for _ in range(len(self.events))], done
