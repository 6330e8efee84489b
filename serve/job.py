"""Carries one HTTP request's prompts through the server's queue and the engine, and its events back."""

import asyncio
import time
from collections.abc import Callable, Sequence

from hybrid.engine.handle import Handle
from hybrid.events import Event
from hybrid.serve import logs
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import ServedModel
from hybrid.session import Session
from hybrid.text.frontend import Prepared


class Job(Handle):
    """A handle whose work goes into the request's record. The engine never waits for its client."""

    def __init__(
        self,
        model: ServedModel,
        session: Session,
        prompts: Sequence[Prepared],
        streamed: bool,
        keep: float | None,
    ) -> None:
        """With no prompts, it only loads the model, or unloads it if `keep` is 0."""
        super().__init__(prompts, streamed=streamed)
        self.model, self.session = model, session  # the session prepared the prompts
        self.embeds = session.config.pooling is not None  # or reranks
        self.keep = keep  # seconds that the model should stay loaded afterwards
        self.record, self.loop = logs.current(), asyncio.get_running_loop()
        self.failure: ApiError | None = None
        self.progressed = 0.0  # when it last had an event, on the monotonic clock
        self.released = False  # whether it only remains for the worker to close it
        self.on_release: Callable[[], None] = lambda: None

    def start(self) -> None:
        super().start()
        self.record.started()

    def put(self, events: Sequence[Event]) -> None:
        self.progressed = time.monotonic()
        for event in events if self.started else ():
            self.record.see(event)
        super().put(events)

    def release(self) -> None:
        self.released = True
        self.on_release()

    def close(self, failure: ApiError | None) -> None:
        """Ends the job for its client. Only the first call counts."""
        if not self.done:
            self.failure = self.failure or failure
            self.end()

    async def take(self, timeout: float | None) -> tuple[list[Event], bool]:
        """Waits for news. Returns the events so far, and whether they are the last."""
        await self.wait_async(timeout)
        done, events = self.done, self.events  # in this order, so that no event can come between
        return [events.popleft() for _ in range(len(events))], done
