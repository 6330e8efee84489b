"""The one thread that loads the models and drives their sessions, and the bounded queue in front of it."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence

from hybrid.errors import HybridError, ModelChangedError, OutOfMemoryError, RequestError
from hybrid.events import Event, Token
from hybrid.request import Constraint, Request
from hybrid.serve import logs
from hybrid.serve.budget import Budget
from hybrid.serve.failure import Failure, failure_of
from hybrid.serve.models import Model, Models
from hybrid.serve.options import ServeOptions
from hybrid.serve.residency import Residency
from hybrid.session import Session
from hybrid.text.frontend import Prepared

log = logging.getLogger("hybrid.serve")

FIRST_RELOAD, LONGEST_RELOAD = 0.5, 30.0  # seconds before a changed file is loaded; doubled at each failure
LONGEST_SLEEP = 86_400.0  # seconds; locks refuse much longer time-outs
REPLY_TOKENS = 2048  # the most of a reply that memory is set aside for


class Job:
    """One request's prompts, and the hand-over of their events from the worker to the event loop.

    The worker never waits for a client. It appends, and wakes the loop only when there is something to send.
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
    """Serves jobs in the order they came, whichever model they are for. It alone drives the sessions."""

    def __init__(self, models: Models, options: ServeOptions) -> None:
        self.models = models
        self.options = options
        self.residency = Residency(models, self.wake)
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.changed = threading.Condition()
        self.budget = Budget(options.max_queue_bytes)
        self.started = False  # whether the models have been fetched, or the only one loaded
        self.draining = False
        self.progressed = time.monotonic()

    @property
    def session(self) -> Session | None:
        """The session of the model in use, while it is loaded."""
        return model.session if (model := self.models.in_use) else None

    @property
    def status(self) -> str:
        """One of loading, ok, draining and stalled. Reading it takes no lock."""
        job, only = self.running, self.models.only
        if job and not job.model.loading and time.monotonic() - self.progressed > self.options.stall_timeout:
            return "stalled"
        ready = self.started and not (only and only.stale)
        return "draining" if self.draining else "ok" if ready else "loading"

    @property
    def busy(self) -> bool:
        """Whether a request is running. The probes and the metrics both report this."""
        return self.running is not None

    def wake(self) -> None:
        with self.changed:
            self.changed.notify()

    def check_started(self) -> None:
        if not self.started:
            raise Failure(503, "model_loading", "the model is still loading; try again shortly")

    def session_of(self, model: Model) -> Session:
        """Returns a session that is fit to prepare requests. It looks at files, so call it off the loop."""
        if session := model.held():
            try:
                session.check_files()
            except ModelChangedError as error:
                self.retire(model, session, error)
        if model.stale:
            raise reloading(model)
        return self.residency.open(model)

    def retire(self, model: Model, session: Session, error: ModelChangedError) -> None:
        """Has the model's file read again. Its waiting jobs fail, since it may now tokenise differently."""
        with self.changed:
            if session is model.held() and not model.stale:
                if model.session:
                    model.stale = f"{error.path} has been written to"
                    log.warning("%s; loading it again", model.stale)
                model.forget()
                for job in [job for job in self.waiting if job.session is session]:
                    self.abandon(job, reloading(model))
                self.changed.notify()

    def submit(self, job: Job) -> None:
        with self.changed:
            if self.draining:
                raise shutting_down()
            if job.model.stale:
                raise reloading(job.model)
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
        with contextlib.closing(self.residency):
            if self.models.only:
                self.load_only(self.models.only, download=True)
            else:
                self.models.fetch()
                self.started = True
                log.info("serving %s, each loaded on demand", ", ".join(model.name for model in self.models))
            while self.serve_next():
                self.tidy()

    def load_only(self, model: Model, download: bool) -> None:
        """Loads a server's only model, outside any request."""
        session = model.open(download)
        session.load()
        index_vocabulary(session)
        model.session, self.started = session, True  # before the log says so
        self.residency.adopt(model, session)

    def tidy(self) -> None:
        """Unloads the models whose file has changed, or whose time is up."""
        for model in self.models:
            if model.stale:
                self.residency.unload(model, "its file has changed")
                if model is self.models.only:
                    self.reload(model)
                model.stale = None
        self.expire()

    def expire(self) -> None:
        with self.changed:
            wanted = {job.model for job in self.waiting}
        self.residency.expire(wanted)

    def reload(self, model: Model) -> None:
        """Loads a server's only model again, for as long as that takes, or until the server stops."""
        seconds, changed = FIRST_RELOAD, model.stale
        while True:
            with self.changed:
                if self.changed.wait_for(lambda: self.draining, seconds):
                    return
            try:
                self.load_only(model, download=False)
                return
            except (HybridError, OSError) as error:
                model.stale = f"{changed}, and does not load yet ({error})"
                seconds = min(2 * seconds, LONGEST_RELOAD)
                log.error("%s", model.stale)

    def serve_next(self) -> bool:
        """Serves a job, or sleeps until something may have changed. Returns False once drained."""
        with self.changed:
            if not self.waiting:
                if self.draining:
                    return False
                if not any(model.stale for model in self.models):
                    self.changed.wait(min(self.residency.due() - time.monotonic(), LONGEST_SLEEP))
                if not self.waiting:
                    return True
            self.progressed = time.monotonic()
            job = self.running = self.waiting.popleft()
        failure = job.context.run(self.serve, job)
        self.residency.release(job.model, job.keep)
        if job.keep == 0:  # first, so that a client that has its reply finds the memory free
            self.expire()
        self.running = None  # likewise, and the server idle
        job.end(failure)
        return True

    def serve(self, job: Job) -> Failure | None:
        model, session = job.model, job.session
        job.record.started()
        try:
            if job.prompts or job.keep != 0:
                pictures = any(each.prompt.pictures for each in job.prompts)
                self.residency.admit(model, session, max(map(length, job.prompts), default=0), pictures)
                self.progressed = time.monotonic()
            model.requests += bool(job.prompts)
            for prompt in job.prompts:
                if job.cancel.is_set():
                    break
                with contextlib.closing(session.events(prompt, job.cancel)) as events:
                    for event in events:
                        self.progressed = time.monotonic()
                        job.record.see(event)
                        job.put(event)
        except ModelChangedError as error:
            self.retire(model, session, error)
            return reloading(model)
        except BaseException as error:  # a panic in a Rust library is no Exception
            if isinstance(error, OutOfMemoryError):  # so that the client's next try finds room
                self.residency.give_way(model)
            return failure_of(error).with_traceback(None)  # whose frames would keep the session
        return None


def index_vocabulary(session: Session) -> None:
    """Has llguidance index the vocabulary now. It holds the GIL meanwhile, which would stall the probes."""
    with contextlib.suppress(RequestError):  # an embedder, or a model with no end token, takes no constraint
        session.prepare(Request(prompt=[0], constraint=Constraint("regex", "a")))


def length(prompt: Prepared) -> int:
    return len(prompt.prompt.tokens) + min(prompt.max_tokens, REPLY_TOKENS)


def reloading(model: Model) -> Failure:
    why = model.stale or "the model's file has been written to"
    return Failure(503, "model_changed", f"{why}; the model is being loaded again, so try again shortly")


def shutting_down() -> Failure:
    return Failure(503, "shutting_down", "the server is shutting down")
