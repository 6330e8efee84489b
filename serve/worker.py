"""Loads the models and starts their requests, in the order of a bounded queue."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator

from hybrid import host
from hybrid.engine.admission import MARGIN, REPLY_TOKENS
from hybrid.errors import HybridError, ModelChangedError, OutOfMemoryError, RequestError
from hybrid.request import Constraint, Request
from hybrid.serve.api_error import ApiError, api_error_of
from hybrid.serve.job import Job
from hybrid.serve.limits import Budget
from hybrid.serve.model_pool import ModelPool
from hybrid.serve.models import Model, Models
from hybrid.serve.options import ServeOptions
from hybrid.session import Session
from hybrid.text.frontend import Prepared

log = logging.getLogger("hybrid.serve")

FIRST_RELOAD, LONGEST_RELOAD = 0.5, 30.0  # seconds before a changed file is loaded; doubled at each failure
LONGEST_SLEEP = 86_400.0  # seconds; locks refuse much longer time-outs


class Worker:
    """Starts jobs in the order they came, whichever model they are for.

    One model runs at a time, with up to `--parallel` prompts. Each prompt has a thread that reads its events.
    """

    def __init__(self, models: Models, options: ServeOptions) -> None:
        self.models = models
        self.options = options
        self.pool = ModelPool(models, self.wake)
        self.waiting: deque[Job] = deque()
        self.running: tuple[Job, ...] = ()  # all for one session
        self.changed = threading.Condition()  # the event loop takes it, so nothing slow may be done under it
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
        job, only = next(iter(self.running), None), self.models.only
        if job and not job.model.loading and time.monotonic() - self.progressed > self.options.stall_timeout:
            return "stalled"
        ready = self.started and not (only and only.stale)
        return "draining" if self.draining else "ok" if ready else "loading"

    @property
    def busy(self) -> bool:
        """Whether a request is running. The probes and the metrics both report this."""
        return bool(self.running)

    @property
    def load(self) -> tuple[int, int]:
        """The requests that are running, and those that wait: in the queue, or in the session for a place."""
        jobs = self.running
        running = sum(job.heard or job is jobs[0] for job in jobs)
        return running, len(self.waiting) + len(jobs) - running

    def wake(self) -> None:
        with self.changed:
            self.changed.notify()

    def check_started(self) -> None:
        if not self.started:
            raise ApiError(503, "model_loading", "the model is still loading; try again shortly")

    def session_of(self, model: Model) -> Session:
        """Returns a session that is fit to prepare requests. It looks at files, so call it off the loop."""
        if session := model.held():
            try:
                session.check_files()
            except ModelChangedError as error:
                self.retire(model, session, error)
        if model.stale:
            raise reloading(model)
        return self.pool.open(model)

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
            if (
                len(self.waiting) + len(self.running)
                >= self.options.max_queue + job.session.settings.parallel
            ):
                message = f"the queue is at its limit of {self.options.max_queue} requests (--max-queue)"
                raise ApiError(503, "queue_full", f"{message}; try again shortly")
            for prompt in job.prompts:
                job.record.queued(prompt.request)
            self.waiting.append(job)
            self.changed.notify()

    def abandon(self, job: Job, failure: ApiError) -> None:
        """Ends a job at once, wherever it is. A running one frees the session within a step."""
        job.end(failure)
        job.cancel.set()
        with self.changed, contextlib.suppress(ValueError):
            self.waiting.remove(job)
            self.changed.notify()  # those behind it may be able to start

    def drain(self) -> None:
        """Takes no more jobs. `run` returns when those already taken are done."""
        with self.changed:
            self.draining = True
            self.changed.notify()

    def abandon_all(self) -> None:
        with self.changed:
            for job in [*self.waiting, *self.running]:
                self.abandon(job, shutting_down())

    def run(self) -> None:
        with contextlib.closing(self.pool):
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
        self.pool.adopt(model, session)

    def tidy(self) -> None:
        """Unloads the models whose file has changed, or whose time is up."""
        for model in self.models:
            if model.stale and not any(job.model is model for job in self.running):
                self.pool.unload(model, "its file has changed")
                if model is self.models.only:
                    self.reload(model)
                model.stale = None
        self.expire()

    def expire(self, ended: Job | None = None) -> None:
        with self.changed:
            wanted = {job.model for job in (*self.waiting, *self.running) if job is not ended}
        self.pool.expire(wanted)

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
        """Ends a job, starts a prompt, or sleeps until there may be work. Returns False once drained."""
        parallel = any(job.session.settings.parallel > 1 for job in self.running)
        memory_short = parallel and host.available() < MARGIN
        with self.changed:
            ended = next((job for job in self.running if not (job.unfinished or job.has_more)), None)
            job = None if ended else self.next_job(memory_short)
            if not (ended or job):
                if self.running:
                    self.changed.wait()
                elif self.draining:
                    return False
                elif not any(model.stale for model in self.models):
                    self.changed.wait(min(self.pool.due() - time.monotonic(), LONGEST_SLEEP))
        if ended:
            self.finish(ended)
        elif job:
            job.context.run(self.start, job)
        return True

    def next_job(self, memory_short: bool) -> Job | None:
        """Returns the job whose prompt is to begin, if there is a place for it, and counts it as running."""
        job = next((job for job in self.running if job.has_more), None) or next(iter(self.waiting), None)
        if not job or any(each.session is not job.session for each in self.running):
            return None
        if (prompts := sum(each.unfinished for each in self.running)) >= job.session.settings.parallel:
            return None
        if prompts and memory_short:  # its thread's stack would come out of the others' memory
            log.warning("memory is short, so a request waits for one of the %d that have begun", prompts)
            return None
        if not self.running:
            self.progressed = time.monotonic()
        if job not in self.running:
            self.running += (self.waiting.popleft(),)
        return job

    def start(self, job: Job) -> None:
        """Starts a job's next prompt. For its first, it readies the model."""
        with self.failing(job):
            if not job.begun:
                job.record.started()
                if job.prompts or job.keep != 0:
                    tokens = sum(max(map(length, each.prompts), default=0) for each in self.running)
                    images = any(each.prompt.images for each in job.prompts)
                    self.pool.admit(job.model, job.session, tokens, images)
                    if len(self.running) == 1:  # loading is no stall, but an arrival ends none
                        self.progressed = time.monotonic()
                job.model.requests += bool(job.prompts)
            if job.has_more:
                reading = (self.read, job, job.begun)
                threading.Thread(target=job.context.copy().run, args=reading, daemon=True).start()
                with self.changed:  # the prompt may have ended already, but only this thread reads the count
                    job.begun, job.unfinished = job.begun + 1, job.unfinished + 1

    def read(self, job: Job, index: int) -> None:
        """Runs one prompt."""
        try:
            with (
                self.failing(job),
                contextlib.closing(job.session.events(job.prompts[index], job.cancel)) as events,
            ):
                for event in events:
                    if not job.cancel.is_set():  # giving up the wait for a place is no progress
                        self.progressed = time.monotonic()
                    job.report(index, event)
            job.report(index, None)
        finally:
            with self.changed:
                job.unfinished -= 1
                self.changed.notify()

    def finish(self, job: Job) -> None:
        others = tuple(each for each in self.running if each is not job)
        self.pool.release(job.model, job.keep, idle=not others)
        if job.keep == 0:  # first, so that a client that has its reply finds the memory free
            self.expire(ended=job)
        self.running = others  # likewise, and the server idle
        job.end(job.fault)

    @contextlib.contextmanager
    def failing(self, job: Job) -> Iterator[None]:
        """Turns an error into the job's failure."""
        try:
            yield
        except ModelChangedError as error:
            self.retire(job.model, job.session, error)
            job.fail(reloading(job.model))
        except BaseException as error:  # a panic in a Rust library is no Exception
            if isinstance(error, OutOfMemoryError):  # so that the client's next try finds room
                self.pool.give_way(job.model)
            job.fail(api_error_of(error).with_traceback(None))  # whose frames would keep the session


def index_vocabulary(session: Session) -> None:
    """Has llguidance index the vocabulary now. It holds the GIL meanwhile, which would stall the probes."""
    with contextlib.suppress(RequestError):  # an embedder, or a model with no end token, takes no constraint
        session.prepare(Request(prompt=[0], constraint=Constraint("regex", "a")))


def length(prompt: Prepared) -> int:
    return len(prompt.prompt.tokens) + min(prompt.max_tokens, REPLY_TOKENS)


def reloading(model: Model) -> ApiError:
    why = model.stale or "the model's file has been written to"
    return ApiError(503, "model_changed", f"{why}; the model is being loaded again, so try again shortly")


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "the server is shutting down")
