"""A resident session: one model, with its recurrent state and KV cache behind one mutex.

    any thread      `prepare` renders and tokenises, and refuses an over-length request before it is queued
                    `submit` queues it, and the caller reads its events
    engine thread   takes the mutex for each step of the requests that run (see `engine/loop.py`)

`context_length`, `on_gpu` and the other attributes are read without the mutex, so they never wait.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from hybrid import host, hub
from hybrid.api import Api
from hybrid.engine.handle import Handle
from hybrid.engine.loop import THREAD_NAME, Engine
from hybrid.engine.scheduler import Scheduler
from hybrid.errors import UsageError, memory_errors
from hybrid.kernels.ops import Streaming
from hybrid.modelfile.header import read_model
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.modelfile.watch import WatchedFile
from hybrid.models.weights import Weights
from hybrid.request import Request, Sampling
from hybrid.runtime.offload import Placement
from hybrid.settings import DRAFT_MODES, Settings
from hybrid.stream import Stream
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.text.preset import Preset
from hybrid.text.prompt import PromptBuilder
from hybrid.text.tokenizer import Tokenizer
from hybrid.validate import check_settings


@dataclass(frozen=True)
class RuntimeInfo:
    """Where a model runs, and what drafts for it."""

    placement: dict[str, Any]
    backend: str = "none"
    backend_detail: str = "not loaded"
    on_gpu: bool = False
    fallback_reason: str | None = None
    fallbacks: int = 0
    drafting: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        runner, backend = scheduler.runner, scheduler.runner.backend
        where = (runner.placement.facts(), backend.name, backend.detail, backend.on_gpu)
        return cls(*where, runner.fallback_reason, runner.fallbacks, scheduler.drafting.describe())


@dataclass(frozen=True)
class ModelFiles:
    """A model's mapped files, which a session lets go of when it closes."""

    weights: Weights
    vision: VisionWeights | None
    watched: dict[Path, WatchedFile] = field(default_factory=dict)

    def watch(self, paths: Sequence[Path]) -> None:
        self.watched.update({path: WatchedFile(path) for path in paths if path not in self.watched})

    def check(self) -> None:
        for file in list(self.watched.values()):
            file.check()


def name_of(model: str) -> str:
    return os.path.basename(model.rstrip(os.sep)).removesuffix(".gguf") if os.path.exists(model) else model


class Session(Api):
    """A model that answers requests; `Api` has the ways to ask. Safe to share between threads.

    It can prepare requests from the file's header alone, and run them between `load` and `unload`.
    """

    def __init__(
        self,
        name: str,
        weights: Weights,
        settings: Settings,
        *,
        load: bool = True,
        vision: VisionWeights | None = None,
    ) -> None:
        self.name, self.config, self.settings = name, weights.config, settings
        self.context_length = settings.context_length or self.config.context_length
        self.preset = Preset()
        self.mutex = threading.Lock()  # guards the recurrent state and the KV cache
        self._engine: Engine | None = None
        self._files: ModelFiles | None = ModelFiles(weights, vision)
        self._files.watch([*weights.file.paths, *(vision.file.paths if vision else ())])
        self._unloaded = RuntimeInfo(Placement.on_host(self.config).facts())
        self._reloading, self._reusable = threading.Lock(), False  # for a forked child
        if load:
            self.load()

    @classmethod
    def open(cls, model: str, settings: Settings, load: bool = True) -> Self:
        """Checks the settings, finds or downloads the model, and loads it, or reads only its header."""
        check_settings(settings)
        with memory_errors():
            weights, vision = hub.load(model, settings)
            return cls(name_of(model), weights, settings, load=load, vision=vision)

    def load(self) -> None:
        """Loads the weights and starts the engine thread, unless that has been done."""
        if not self._engine:
            self._start(self._load_scheduler())

    def finish_loading(self) -> None:
        """Waits until the weights have taken all their memory. The model answers before that."""
        if engine := self._engine:
            engine.scheduler.runner.backend.wait()

    @property
    def streaming(self) -> Streaming | None:
        """The cache of experts and its counters, if the model is too large for memory."""
        return engine.scheduler.runner.backend.streaming if (engine := self._engine) else None

    def unload(self) -> None:
        """Stops any request, saves the cache and frees the model's memory. `load` undoes it."""
        engine, self._engine = self._engine, None
        if engine and not engine.orphaned:
            self._on_drop.detach()
            engine.close()

    def close(self) -> None:
        """Unloads the model for good, and closes its files. Also done at exit, or once unreferenced."""
        self._unloaded, self._files = self.info, None
        self.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises a request, without the mutex. Raises RequestError."""
        self.check_files()
        with memory_errors():
            return self.front_end.prepare(self.preset.fill(request))

    def submit(self, handle: Handle) -> None:
        """Queues a request's prompts for the engine thread, which puts their events in the handle."""
        self.check_files()
        with self._reloading:
            if self._engine and self._engine.orphaned:
                self._start(self._engine.scheduler if self._reusable else self._load_scheduler())
            if not (engine := self._engine):
                raise UsageError("the model is not loaded")
        engine.submit(handle)

    def events(self, prepared: Prepared, cancel: threading.Event | None = None) -> Stream:
        """Streams a request's events, as fast as they are read.

        Once `cancel` is set, the stream ends within one step, with a `Finished("cancelled")`.
        """
        return Stream(Handle([prepared], cancel, streamed=True, paced=True), self.submit)

    def run(self, prompts: Sequence[Prepared], cancel: threading.Event | None = None) -> Stream:
        """Runs requests to their end, and then gives their events, one request after another."""
        return Stream(Handle(prompts, cancel), self.submit)

    @cached_property
    def front_end(self) -> FrontEnd:
        file, settings = self.weights.file, self.settings
        return FrontEnd(file, settings, None if self.vision else hub.why_no_vision(file, settings))

    @property
    def has_front_end(self) -> bool:
        return "front_end" in vars(self)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.front_end.tokenizer

    @property
    def prompt_builder(self) -> PromptBuilder:
        return self.front_end.prompt_builder

    @property
    def weights(self) -> Weights:
        return self._open_files().weights

    @property
    def vision(self) -> VisionWeights | None:
        return self._open_files().vision

    @property
    def info(self) -> RuntimeInfo:
        """Where the model runs now, or once the session is closed, where it last ran."""
        return RuntimeInfo.of(engine.scheduler) if (engine := self._engine) else self._unloaded

    @property
    def backend(self) -> str:
        return self.info.backend

    @property
    def backend_detail(self) -> str:
        return self.info.backend_detail

    @property
    def on_gpu(self) -> bool:
        return self.info.on_gpu

    @property
    def placement(self) -> dict[str, Any]:
        """Which of the model's parts are on the GPU now."""
        return self.info.placement

    @property
    def fallback_reason(self) -> str | None:
        return self.info.fallback_reason

    @property
    def fallbacks(self) -> int:
        return self.info.fallbacks

    @property
    def drafting(self) -> dict[str, Any]:
        return self.info.drafting

    @property
    def busy(self) -> bool:
        """Whether a request holds the session. Prefilling the next turn while idle does not count."""
        return (engine := self._engine) is not None and engine.busy

    @property
    def defaults(self) -> Sampling:
        """The sampling settings of a chat that sets none, and leaves thinking to the template."""
        return self.front_end.defaults_under(self.preset)

    def check_files(self) -> None:
        """Raises ModelChangedError if a file of the model or its draft model was written to in place."""
        self._open_files().check()

    def _open_files(self) -> ModelFiles:
        if not (files := self._files):
            raise UsageError("the session is closed")
        return files

    def _load_scheduler(self) -> Scheduler:
        files, settings = self._open_files(), self.settings
        with memory_errors(), ExitStack() as on_failure:
            scheduler = Scheduler(files.weights, files.vision, settings, files.check, lambda: self.front_end)
            on_failure.callback(scheduler.close)
            if settings.draft not in DRAFT_MODES:
                files.watch(read_model(hub.resolve(settings.draft, offline=True)).paths)
            on_failure.pop_all()
        return scheduler

    def _start(self, scheduler: Scheduler) -> None:
        self._engine = Engine(scheduler, self.front_end, self.mutex)
        self._on_drop = weakref.finalize(self, self._engine.stop)
        loaded_sessions.add(self)

    def _before_fork(self) -> None:
        """Notes whether a thread of ours besides the engine's, such as the cache's, may be holding a lock."""
        names = {thread.name for thread in threading.enumerate()} - {THREAD_NAME}
        self._reusable = not any(name.startswith("hybrid-") for name in names) and not self.on_gpu

    def _after_fork(self) -> None:
        """Has a child start its own engine at its first request, and load anew if the model was in use."""
        self.mutex, self._reloading = threading.Lock(), threading.Lock()
        if self._engine:
            self._reusable &= self._engine.orphan()
            self._on_drop.detach()


def tell_sessions(method: Callable[[Session], None]) -> None:
    for session in list(loaded_sessions):
        method(session)


loaded_sessions = weakref.WeakSet[Session]()
host.at_fork(
    before=partial(tell_sessions, Session._before_fork),
    after_in_child=partial(tell_sessions, Session._after_fork),
)
