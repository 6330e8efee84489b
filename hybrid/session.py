"""Keeps a model loaded. Requests are prepared without the mutex, and served in order with it."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal, Self, overload

import numpy as np

from hybrid import host, hub
from hybrid.engine.engine import Engine
from hybrid.errors import RequestError, UsageError, memory_errors
from hybrid.events import Embedded
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.header import read_model
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.modelfile.watch import WatchedFile
from hybrid.modelfile.weights import Weights
from hybrid.reply import Reply, fold
from hybrid.request import Json, Request, Sampling
from hybrid.runtime.offload import Placement
from hybrid.settings import DRAFT_MODES, Settings
from hybrid.stream import Events, Stream
from hybrid.text.embedding import EmbeddingRequest, unit_vector
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.text.messages import with_images
from hybrid.text.preset import Preset
from hybrid.text.prompt import PromptBuilder
from hybrid.text.tokenizer import Tokenizer
from hybrid.validate import check_settings


@dataclass(frozen=True)
class RuntimeInfo:
    """Where a model runs, and what drafts for it."""

    backend: str
    backend_detail: str
    on_gpu: bool
    placement: dict[str, Any]
    fallback_reason: str | None
    fallbacks: int
    drafting: dict[str, Any]


def whereabouts(engine: Engine) -> RuntimeInfo:
    runner, backend = engine.runner, engine.runner.backend
    where = (backend.name, backend.detail, backend.on_gpu, runner.placement.facts())
    return RuntimeInfo(*where, runner.fallback_reason, runner.fallbacks, engine.drafting.describe())


@dataclass(frozen=True)
class Loaded:
    """What a session lets go of when it closes: the memory, and the files' descriptors."""

    weights: Weights
    engine: Engine
    files: list[WatchedFile]
    vision: VisionWeights | None


@dataclass(frozen=True)
class Unloaded:
    """A model of which only the header has been read. It prepares requests, and runs none."""

    weights: Weights
    files: list[WatchedFile]
    vision: VisionWeights | None


def name_of(model: str) -> str:
    return os.path.basename(model.rstrip(os.sep)).removesuffix(".gguf") if os.path.exists(model) else model


class Session:
    """A loaded model that answers requests. Safe to share between threads.

    Only `events`, `generate`, `chat`, `embed` and `close` wait for a request that is running.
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
        self._reloading, self._forking_busy = threading.Lock(), False
        self._state: Loaded | Unloaded | RuntimeInfo  # once closed, only where it last ran
        paths = dict.fromkeys([*weights.file.paths, *(vision.file.paths if vision else ())])
        self._state, self._own_files = Unloaded(weights, [*map(WatchedFile, paths)], vision), len(paths)
        if load:
            self.load()

    def load(self) -> None:
        """Loads the weights, if only the header has been read."""
        if isinstance(state := self._open, Loaded):
            return
        weights, files, settings = state.weights, list(state.files), self.settings
        with memory_errors(), ExitStack() as on_failure:
            engine = Engine(weights, settings, state.vision)
            on_failure.callback(engine.abandon)
            front_end = self.front_end  # built while the weights are repacked
            if settings.draft not in DRAFT_MODES:
                files += map(WatchedFile, read_model(hub.resolve(settings.draft, offline=True)).paths)
            engine.finish_loading(front_end, partial(check_files, files))
            on_failure.pop_all()
        self._adopt(Loaded(weights, engine, files, state.vision))

    def unload(self) -> None:
        """Does as `close`, but keeps the header: requests can still be prepared, and `load` undoes it."""
        if isinstance(state := self._open, Loaded):
            self._state = Unloaded(state.weights, state.files[: self._own_files], state.vision)
            self._close(state)

    def _adopt(self, loaded: Loaded) -> None:
        """Takes an engine that has loaded, and arranges for it to be closed."""
        self._state = loaded
        atexit.register(loaded.engine.close)
        # The garbage collector may run on a thread that `close` waits for, so a new thread closes.
        closer = threading.Thread(target=loaded.engine.close, daemon=False)
        self._dropped = weakref.finalize(self, closer.start)
        self._dropped.atexit = False
        sessions.add(self)

    @classmethod
    def open(cls, model: str, settings: Settings, load: bool = True) -> Self:
        """Checks the settings, finds or downloads the model, and loads it, or reads only its header."""
        check_settings(settings)
        with memory_errors():
            weights, vision = hub.load(model, settings)
            return cls(name_of(model), weights, settings, load=load, vision=vision)

    @cached_property
    def front_end(self) -> FrontEnd:
        file, settings = self.weights.file, self.settings
        return FrontEnd(file, settings, None if self._open.vision else hub.why_no_vision(file, settings))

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
    def _open(self) -> Loaded | Unloaded:
        if isinstance(state := self._state, RuntimeInfo):
            raise UsageError("the session is closed")
        return state

    @property
    def _loaded(self) -> Loaded:
        if isinstance(state := self._open, Unloaded):
            raise UsageError("the model is not loaded")
        return state

    @property
    def _engine(self) -> Engine:
        return self._loaded.engine

    @property
    def _whereabouts(self) -> RuntimeInfo:
        if isinstance(state := self._state, Loaded):
            return whereabouts(state.engine)
        if isinstance(state, Unloaded):
            return RuntimeInfo(
                "none", "not loaded", False, Placement.on_host(self.config).facts(), None, 0, {}
            )
        return state

    @property
    def weights(self) -> Weights:
        return self._open.weights

    @property
    def vision(self) -> VisionWeights | None:
        return self._open.vision

    @property
    def backend(self) -> str:
        return self._whereabouts.backend

    @property
    def backend_detail(self) -> str:
        return self._whereabouts.backend_detail

    @property
    def on_gpu(self) -> bool:
        return self._whereabouts.on_gpu

    @property
    def placement(self) -> dict[str, Any]:
        """Which of the model's parts are on the GPU now."""
        return self._whereabouts.placement

    @property
    def fallback_reason(self) -> str | None:
        return self._whereabouts.fallback_reason

    @property
    def fallbacks(self) -> int:
        return self._whereabouts.fallbacks

    @property
    def drafting(self) -> dict[str, Any]:
        return self._whereabouts.drafting

    @property
    def busy(self) -> bool:
        """Whether a request holds the session. Prefilling the next turn while idle does not count."""
        return isinstance(state := self._state, Loaded) and state.engine.mutex.held

    @property
    def defaults(self) -> Sampling:
        """The sampling settings of a chat that sets none, and leaves thinking to the template."""
        return self.front_end.defaults_under(self.preset)

    def check_files(self) -> None:
        """Raises ModelChangedError if a file of the model or its draft model was written to in place."""
        check_files(self._open.files)

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises a request, without waiting for the mutex. Raises RequestError."""
        with memory_errors():
            return self.preset.apply(request, self.front_end.prepare)

    def events(self, prepared: Prepared, cancel: threading.Event | None = None) -> Events:
        """Yields a request's events, holding a place from the first until the stream ends or is closed.

        Once `cancel` is set, the stream ends within one step, with a `Finished("cancelled")`.
        """
        with memory_errors():
            yield from self._own_engine().serve(prepared, cancel or threading.Event())

    @overload
    def generate(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = ..., **options: Any
    ) -> Reply: ...
    @overload
    def generate(self, prompt: str | Sequence[int], *, stream: Literal[True], **options: Any) -> Stream: ...
    def generate(
        self, prompt: str | Sequence[int], *, stream: bool = False, **options: Any
    ) -> Reply | Stream:
        """Continues text or token ids as they are. Options are the fields of `Request` and `Sampling`."""
        return self._ask(stream, prompt=prompt, **options)

    @overload
    def chat(
        self, messages: str | Sequence[Json], *, stream: Literal[False] = ..., **options: Any
    ) -> Reply: ...
    @overload
    def chat(self, messages: str | Sequence[Json], *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: str | Sequence[Json], *, stream: bool = False, **options: Any) -> Reply | Stream:
        """Answers a conversation, or one user's message. Options are as for `generate`.

        `images` are paths, bytes or Pillow images for the last message.
        """
        options.setdefault("open_paths", True)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if (images := options.pop("images", None)) is not None:
            messages = with_images(messages, images)
        # Copied, since the caller goes on to change the list while the history is being read ahead.
        return self._ask(
            stream, messages=list(messages) if isinstance(messages, list) else messages, **options
        )

    def embed(self, texts: str | Sequence[str], *, dimensions: int | None = None) -> Floats:
        """Returns an embedding model's vectors, each of length 1: [size] for a text, or [texts, size]."""
        if not isinstance(texts, list | tuple):
            return np.asarray(self.embed([texts], dimensions=dimensions)[0])  # type: ignore[list-item]
        self.check_files()
        inputs = [self.prepare(EmbeddingRequest(text, dimensions=dimensions)) for text in texts]

        def vector(prepared: Prepared) -> Floats:
            (embedded,) = (event for event in self.events(prepared) if isinstance(event, Embedded))
            return unit_vector(embedded, dimensions)

        with ThreadPoolExecutor(self.settings.parallel) as pool:
            vectors = list((pool.map if self.settings.parallel > 1 else map)(vector, inputs))
        return np.array(vectors, np.float32).reshape(len(texts), dimensions or self.config.hidden)

    def _ask(self, stream: bool, cancel: threading.Event | None = None, **options: Any) -> Reply | Stream:
        sampling = {
            field.name: options.pop(field.name) for field in fields(Sampling) if field.name in options
        }
        if unknown := options.keys() - ({field.name for field in fields(Request)} - {"sampling"}):
            raise RequestError(f"there is no option {min(unknown)}", min(unknown))
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        options, sampling = (
            {k: v for k, v in given.items() if v is not None} for given in (options, sampling)
        )
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise RequestError(f"cancel is {cancel!a:.40}; it must be a threading.Event", "cancel")
        self.check_files()
        start = partial(self.events, self.prepare(Request(**options, sampling=Sampling(**sampling))))
        with memory_errors():
            return Stream(start, cancel) if stream else fold(start(cancel))

    def close(self) -> None:
        """Stops any request, saves the cache and frees the model. Also done at exit, or once unreferenced."""
        last = self._whereabouts
        if isinstance(state := self._state, Loaded):
            self._close(state)
        self._state = last

    def _close(self, loaded: Loaded) -> None:
        self._dropped.detach()
        with memory_errors():
            if not loaded.engine.mutex.disowned:
                loaded.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _note_fork(self) -> None:
        """Notes, just before a fork, whether a background thread of ours may be changing the engine."""
        self._forking_busy = any(thread.name.startswith("hybrid-") for thread in threading.enumerate())

    def _inherit(self) -> None:
        """Gives the engine up in a forked child, if it was in use: its locks would never be released."""
        self._reloading = threading.Lock()
        if isinstance(self._state, Loaded) and (
            self._forking_busy or self._engine.mutex.in_use or self.on_gpu
        ):
            self._engine.mutex.disown()
            self._dropped.detach()
            atexit.unregister(self._engine.close)

    def _own_engine(self) -> Engine:
        """Returns the engine, first loading a new one if the last was given up at a fork."""
        with self._reloading, ExitStack() as on_failure:
            if (loaded := self._loaded).engine.mutex.disowned:
                self.check_files()
                engine = Engine(loaded.weights, self.settings, loaded.vision)
                on_failure.callback(engine.abandon)
                engine.finish_loading(self.front_end, partial(check_files, loaded.files))
                on_failure.pop_all()
                self._adopt(Loaded(loaded.weights, engine, loaded.files, loaded.vision))
            return self._engine


def check_files(files: Sequence[WatchedFile]) -> None:
    for file in files:
        file.check()


def tell_sessions(method: Callable[[Session], None]) -> None:
    for session in list(sessions):
        method(session)


sessions: weakref.WeakSet[Session] = weakref.WeakSet()
host.at_fork(
    before=partial(tell_sessions, Session._note_fork), after_in_child=partial(tell_sessions, Session._inherit)
)
