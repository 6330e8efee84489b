"""The one thread that loads and drives the session, and the bounded queue in front of it."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from hybrid.events import Event, Token
from hybrid.serve import logs
from hybrid.serve.failure import Failure, failure_of
from hybrid.serve.options import ServeOptions
from hybrid.session import Session
from hybrid.text.frontend import Prepared

log = logging.getLogger("hybrid.serve")


class Job:
    """One request's prompts, and the hand-over of their events from the worker to the event loop.

    The worker never waits for a client. It appends, and wakes the loop only when there is something to send.
    """

    def __init__(self, prompts: Sequence[Prepared], streamed: bool) -> None:
        self.prompts = prompts
        self.streamed = streamed
        self.record = logs.current()
        self.context = contextvars.copy_context()  # gives the worker's log lines this request's id
        self.loop = asyncio.get_running_loop()
        self.events: deque[Event] = deque()
        self.news = asyncio.Event()
        self.waking = False
        self.cancel = threading.Event()
        self.ending = threading.Lock()
        self.done = False
        self.failure: Failure | None = None

    def put(self, event: Event) -> None:
        if self.done:  # abandoned: the client must not take the cancellation for an ending
            return
        self.events.append(event)
        if self.streamed and not self.waking and not isinstance(event, Token):  # a token's text follows it
            self.wake()

    def end(self, failure: Failure | None = None) -> None:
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


class Worker:
    """Serves jobs in the order they came. It alone opens and closes the session's generators."""

    def __init__(self, open_session: Callable[[], Session], options: ServeOptions) -> None:
        self.open_session = open_session
        self.options = options
        self.session: Session | None = None
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.changed = threading.Condition()
        self.draining = False
        self.progressed = time.monotonic()

    @property
    def status(self) -> str:
        """One of loading, ok, draining and stalled. Reading it takes no lock."""
        if self.running and time.monotonic() - self.progressed > self.options.stall_timeout:
            return "stalled"
        return "draining" if self.draining else "ok" if self.session else "loading"

    @property
    def busy(self) -> bool:
        """Whether a request is running. The probes and the metrics both report this."""
        return self.running is not None

    def loaded(self) -> Session:
        if self.session is None:
            raise Failure(503, "model_loading", "the model is still loading; try again shortly")
        return self.session

    def submit(self, job: Job) -> None:
        with self.changed:
            if self.draining:
                raise shutting_down()
            if len(self.waiting) + self.busy > self.options.max_queue:
                message = f"the queue is at its limit of {self.options.max_queue} requests (--max-queue)"
                raise Failure(503, "queue_full", f"{message}; try again shortly")
            for prompt in job.prompts:
                job.record.queued(prompt.request)
            self.waiting.append(job)
            self.changed.notify()

    def abandon(self, job: Job, failure: Failure) -> None:
        """Ends a job at once, wherever it is. A running one frees the session within a step."""
        job.end(failure)
        job.cancel.set()
        with self.changed, contextlib.suppress(ValueError):
            self.waiting.remove(job)

    def drain(self) -> None:
        """Takes no more jobs. `run` returns when those already taken are done."""
        with self.changed:
            self.draining = True
            self.changed.notify()

    def abandon_all(self) -> None:
        with self.changed:
            for job in filter(None, [*self.waiting, self.running]):
                self.abandon(job, shutting_down())

    def run(self) -> None:
        with contextlib.closing(self.open_session()) as session:
            self.session = session
            log.info("%s is ready on %s (%s)", session.name, session.backend, session.backend_detail)
            while self.serve_next(session):
                pass

    def serve_next(self, session: Session) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or self.draining)
            if not self.waiting:
                return False
            self.progressed = time.monotonic()
            job = self.running = self.waiting.popleft()
        failure = job.context.run(self.serve, session, job)
        self.running = None  # first, so that a client that has its reply sees the server idle
        job.end(failure)
        return True

    def serve(self, session: Session, job: Job) -> Failure | None:
        job.record.started()
        try:
            for prompt in job.prompts:
                if job.cancel.is_set():
                    break
                with contextlib.closing(session.events(prompt, job.cancel)) as events:
                    for event in events:
                        self.progressed = time.monotonic()
                        job.record.see(event)
                        job.put(event)
        except BaseException as error:  # a panic in a Rust library is no Exception
            return failure_of(error)
        return None


def shutting_down() -> Failure:
    return Failure(503, "shutting_down", "the server is shutting down")
