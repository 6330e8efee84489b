"""The server's bounded queue. It picks the model that runs next, and submits that model's requests to it."""

import contextlib
import logging
import math
import threading
import time
from collections import deque

from hybrid.errors import HybridError, ModelChangedError, OutOfMemoryError
from hybrid.serve.api_error import ApiError, api_error_of
from hybrid.serve.job import Job
from hybrid.serve.limits import Budget
from hybrid.serve.model_pool import ModelPool
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ServeOptions
from hybrid.session import Session

log = logging.getLogger("hybrid.serve")

FIRST_RELOAD, LONGEST_RELOAD = 0.5, 30.0  # seconds before a changed file is loaded; doubled at each failure
INDEX_SECONDS = 1.0  # after loading; a request that is already waiting gets its answer first
LONGEST_SLEEP = 86_400.0  # seconds; locks refuse much longer time-outs


class Worker:
    """Takes jobs in the order they came, on a thread of its own.

    Two lanes each run one model at a time: one for models that write, and one for embedders and rerankers.
    A job waits here only for its model. The wait for a slot is in that model's engine.
    """

    def __init__(self, models: ServedModels, options: ServeOptions) -> None:
        self.models = models
        self.options = options
        self.pool = ModelPool(models, self.wake)
        self.waiting: deque[Job] = deque()
        self.submitted: tuple[Job, ...] = ()
        self._lock = threading.RLock()  # the event loop takes it, so nothing slow may be done under it
        self._news = threading.Event()  # wakes the worker
        self.budget = Budget(options.max_queue_bytes)
        self.started = False  # whether the models have been fetched, or the only one loaded
        self._draining = threading.Event()
        self._index_at = math.inf  # when the only model's vocabulary is to be indexed

    @property
    def session(self) -> Session | None:
        """The session of the model in use, while it is loaded."""
        return model.session if (model := self.models.in_use) else None

    @property
    def status(self) -> str:
        """One of loading, ok, draining and stalled. Reading it takes no lock."""
        only, long_ago = self.models.only, time.monotonic() - self.options.stall_timeout
        if any(
            not jobs[0].model.loading and all(job.progressed < long_ago for job in jobs)
            for jobs in self.lanes()
        ):
            return "stalled"
        ready = self.started and not (only and only.stale)
        return "draining" if self._draining.is_set() else "ok" if ready else "loading"

    @property
    def busy(self) -> bool:
        """Whether a request is running. The probes and the metrics both report this."""
        return bool(self.submitted)

    @property
    def load(self) -> tuple[int, int]:
        """The requests that are running, and those that wait: in the queue, or in the session for a slot."""
        lanes = self.lanes()
        later = [job for jobs in lanes for job in jobs[1:]]
        queued = sum(not (job.started or job.done) for job in later)
        return len(lanes) + sum(job.started for job in later), len(self.waiting) + queued

    def lanes(self) -> list[list[Job]]:
        """Returns the submitted jobs of each lane that has any."""
        return [lane for embeds in (False, True) if (lane := self.lane(embeds))]

    def lane(self, embeds: bool) -> list[Job]:
        return [job for job in self.submitted if job.embeds == embeds]

    def wanted(self, ended: Job | None = None) -> set[ServedModel]:
        """Returns the models of the jobs that wait or run, other than one that has `ended`."""
        with self._lock:
            return {job.model for job in (*self.waiting, *self.submitted) if job is not ended}

    def wake(self) -> None:
        self._news.set()

    def check_started(self) -> None:
        if not self.started:
            raise ApiError(503, "model_loading", "the model is still loading; try again shortly")

    def session_of(self, model: ServedModel) -> Session:
        """Returns a session that is fit to prepare requests. It looks at files, so call it off the loop."""
        if session := model.held():
            try:
                session.check_files()
            except ModelChangedError as error:
                self.retire(model, session, error)
        if model.stale:
            raise reloading(model)
        return self.pool.open(model)

    def retire(self, model: ServedModel, session: Session, error: ModelChangedError) -> None:
        """Has the model's file read again. Its waiting jobs fail, since it may now tokenise differently."""
        with self._lock:
            if session is model.held() and not model.stale:
                if model.session:
                    model.stale = f"{error.path} has been written to"
                    log.warning("%s; loading it again", model.stale)
                model.forget()
                for job in [job for job in self.waiting if job.session is session]:
                    self.abandon(job, reloading(model))
                self.wake()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._draining.is_set():
                raise shutting_down()
            if job.model.stale:
                raise reloading(job.model)
            if (
                len(self.waiting) + len(self.submitted)
                >= self.options.max_queue + job.session.settings.parallel
            ):
                message = f"the queue is at its limit of {self.options.max_queue} requests (--max-queue)"
                raise ApiError(503, "queue_full", f"{message}; try again shortly")
            for prompt in job.prompts:
                job.record.queued(prompt.request)
            self.waiting.append(job)
            self.wake()

    def abandon(self, job: Job, failure: ApiError) -> None:
        """Ends a job at once, wherever it is. A running one frees the session within a step."""
        job.close(failure)
        with self._lock, contextlib.suppress(ValueError):
            self.waiting.remove(job)
            self.wake()  # those behind it may be able to start

    def drain(self) -> None:
        """Takes no more jobs. `run` returns when those already taken are done."""
        with self._lock:
            self._draining.set()
            self.wake()

    def abandon_all(self) -> None:
        with self._lock:
            for job in [*self.waiting, *self.submitted]:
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

    def load_only(self, model: ServedModel, download: bool) -> None:
        """Loads a server's only model, outside any request."""
        session = model.open(download)
        session.load()
        self._index_at = time.monotonic() + INDEX_SECONDS
        model.session, self.started = session, True  # before the log says so
        self.pool.adopt(model, session)

    def tidy(self) -> None:
        """Unloads the models whose file has changed, or whose time is up, and indexes a vocabulary."""
        for model in self.models:
            if model.stale and not any(job.model is model for job in self.submitted):
                self.pool.unload(model, "its file has changed")
                if model is self.models.only:
                    self.reload(model)
                model.stale = None
        self.pool.expire(self.wanted())
        if time.monotonic() >= self._index_at and not (self.waiting or self.submitted):
            self._index_at = math.inf
            if session := self.session:
                index_vocabulary(session)

    def reload(self, model: ServedModel) -> None:
        """Loads a server's only model again, for as long as that takes, or until the server stops."""
        seconds, changed = FIRST_RELOAD, model.stale
        while not self._draining.wait(seconds):
            try:
                self.load_only(model, download=False)
                return
            except (HybridError, OSError) as error:
                model.stale = f"{changed}, and does not load yet ({error})"
                seconds = min(2 * seconds, LONGEST_RELOAD)
                log.error("%s", model.stale)

    def serve_next(self) -> bool:
        """Ends a job, submits one, or sleeps until there may be work. Returns False once drained."""
        self._news.clear()
        if ended := next((job for job in self.submitted if job.released), None):
            ended.context.copy().run(self.finish, ended)
        elif job := self.next_job():
            job.context.copy().run(self.start, job)
        elif self._draining.is_set() and not self.wanted():
            return False
        elif self.submitted or not any(model.stale for model in self.models):
            due = min(self.pool.due(self.wanted()), math.inf if self.submitted else self._index_at)
            self._news.wait(min(due - time.monotonic(), LONGEST_SLEEP))
        return True

    def next_job(self) -> Job | None:
        """Takes the first job that is next in its lane, unless it needs the running ones to end first."""
        firsts: dict[bool, Job] = {}
        with self._lock:
            for job in self.waiting:
                firsts.setdefault(job.embeds, job)
        for job in firsts.values():
            lane = self.lane(job.embeds)
            if any(each.session is not job.session or not job.prompts for each in lane):
                continue
            if self.lane(not job.embeds) and not self.pool.fits(job.model, job.session, job.prompts):
                return None  # it waits for the other lane to empty, so no job may overtake it
            with self._lock:
                if job not in self.waiting:  # abandoned meanwhile, which has woken the worker
                    return None
                job.progressed = 0.0 if lane else time.monotonic()  # an arrival ends no stall
                self.waiting.remove(job)
                self.submitted += (job,)
            return job
        return None

    def start(self, job: Job) -> None:
        """Readies a job's model, and submits the job to it."""
        job.on_release = self.wake
        try:
            if job.prompts or job.keep != 0:
                jobs = [each for each in self.submitted if each.model is job.model]
                self.pool.admit(job.model, job.session, [prompt for each in jobs for prompt in each.prompts])
                if len(jobs) == 1:  # loading is no stall
                    job.progressed = time.monotonic()
            if job.prompts:
                job.model.requests += 1
                return job.session.submit(job)
        except BaseException as error:  # a panic in a Rust library is no Exception
            job.fail(error)
        return job.release()

    def finish(self, job: Job) -> None:
        error, job.error = job.error, None  # its traceback would keep the session
        if isinstance(error, ModelChangedError):
            self.retire(job.model, job.session, error)
            error = reloading(job.model)
        elif isinstance(error, OutOfMemoryError):  # so that the client's next try has the memory
            self.pool.unload_other(job.model)
        others = tuple(each for each in self.submitted if each is not job)
        behind = [each for each in others if each.model is job.model]
        self.pool.release(job.model, job.keep, idle=not behind)
        if behind:
            behind[0].progressed = time.monotonic()
        if job.keep == 0:  # first, so that a client that has its reply finds the memory free
            self.pool.expire(self.wanted(ended=job))
        self.submitted = others  # before the reply too, so that its client finds the server idle
        job.close(api_error_of(error).with_traceback(None) if error else None)


def index_vocabulary(session: Session) -> None:
    """Has llguidance index the vocabulary now. It holds the GIL meanwhile, which would stall a stream."""
    if session.config.pooling is None:
        with contextlib.suppress(HybridError, MemoryError, ValueError):  # a request that needs it is told
            session.check_files()
            session.front_end.grammars.vocabulary()


def reloading(model: ServedModel) -> ApiError:
    why = model.stale or "the model's file has been written to"
    return ApiError(503, "model_changed", f"{why}; the model is being loaded again, so try again shortly")


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "the server is shutting down")
