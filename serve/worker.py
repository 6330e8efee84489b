"""The one thread that loads and drives the session, and the bounded queue in front of it."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from hybrid.errors import HybridError, ModelChangedError, RequestError
from hybrid.events import Event, Token
from hybrid.request import Constraint, Request
from hybrid.serve import logs
from hybrid.serve.budget import Budget
from hybrid.serve.failure import Failure, failure_of
from hybrid.serve.options import ServeOptions
from hybrid.session import Session
from hybrid.text.frontend import Prepared

log = logging.getLogger("hybrid.serve")

FIRST_RELOAD, LONGEST_RELOAD = 0.5, 30.0  # seconds before a changed file is loaded; doubled at each failure


class Job:
    """One request's prompts, and the hand-over of their events from the worker to the event loop.

    The worker never waits for a client. It appends, and wakes the loop only when there is something to send.
    """

    def __init__(self, session: Session, prompts: Sequence[Prepared], streamed: bool) -> None:
        self.session = session  # that prepared the prompts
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
        self.budget = Budget(options.max_queue_bytes)
        self.stale: str | None = None  # why the model must be loaded again, until it has been
        self.draining = False
        self.progressed = time.monotonic()

    @property
    def status(self) -> str:
        """One of loading, ok, draining and stalled. Reading it takes no lock."""
        if self.running and time.monotonic() - self.progressed > self.options.stall_timeout:
            return "stalled"
        return "draining" if self.draining else "ok" if self.session and not self.stale else "loading"

    @property
    def busy(self) -> bool:
        """Whether a request is running. The probes and the metrics both report this."""
        return self.running is not None

    def loaded(self) -> Session:
        """Returns the session, if it is fit for requests. It looks at files, so call it off the loop."""
        if (session := self.session) and not self.stale:
            try:
                session.check_files()
                return session
            except ModelChangedError as error:
                self.retire(session, error)
        if self.stale:
            raise self.reloading()
        raise Failure(503, "model_loading", "the model is still loading; try again shortly")

    def retire(self, session: Session, error: ModelChangedError) -> None:
        """Has the model loaded again. Waiting jobs fail, since the new file may tokenise differently."""
        with self.changed:
            if session is self.session and not self.stale:
                self.stale = f"{error.path} has been written to"
                log.warning("%s; loading it again", self.stale)
                for job in list(self.waiting):
                    self.abandon(job, self.reloading())
                self.changed.notify()

    def reloading(self) -> Failure:
        why = self.stale or "the model's file has been written to"
        return Failure(503, "model_changed", f"{why}; the model is being loaded again, so try again shortly")

    def submit(self, job: Job) -> None:
        with self.changed:
            if self.draining:
                raise shutting_down()
            if self.stale or job.session is not self.session:
                raise self.reloading()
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
        session: Session | None = self.open_session()
        while session:
            with contextlib.closing(session):
                build_grammar_tables(session)
                with self.changed:
                    self.session, self.stale = session, None
                log.info("%s is ready on %s (%s)", session.name, session.backend, session.backend_detail)
                while self.serve_next(session):
                    pass
            session = self.reload()

    def reload(self) -> Session | None:
        """Loads the model again, for as long as that takes. Returns None if the server is stopping."""
        seconds, changed = FIRST_RELOAD, self.stale
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: self.draining, seconds):
                    return None
                self.session = None
            try:
                return self.open_session()
            except (HybridError, OSError) as error:
                self.stale, seconds = (
                    f"{changed}, and does not load yet ({error})",
                    min(2 * seconds, LONGEST_RELOAD),
                )
                log.error("%s", self.stale)

    def serve_next(self, session: Session) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or self.draining or self.stale)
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
        except ModelChangedError as error:
            self.retire(session, error)
            return self.reloading()
        except BaseException as error:  # a panic in a Rust library is no Exception
            return failure_of(error)
        return None


def build_grammar_tables(session: Session) -> None:
    """Has llguidance index the vocabulary now. It holds the GIL meanwhile, which would stall the probes."""
    with contextlib.suppress(RequestError):  # a model with no end token takes no constraint
        session.prepare(Request(prompt=[0], constraint=Constraint("regex", "a")))


def shutting_down() -> Failure:
    return Failure(503, "shutting_down", "the server is shutting down")
