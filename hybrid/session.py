"""Keeps a model loaded. Requests are prepared without the mutex, and served one at a time with it."""

import atexit
import os
import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, Literal, Self, overload

from hybrid import hub
from hybrid.engine.engine import Engine
from hybrid.errors import RequestError, UsageError, memory_errors
from hybrid.events import Event
from hybrid.modelfile.weights import Weights, load_weights
from hybrid.reply import Reply, fold
from hybrid.request import Json, Request, Sampling
from hybrid.runtime import footprint
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.validate import check_settings

Events = Generator[Event, None, None]


class Session:
    """A loaded model that answers requests. Safe to share between threads.

    Only `events`, `generate`, `chat` and `close` wait for a request that is running.
    """

    def __init__(self, name: str, weights: Weights, settings: Settings) -> None:
        self.name, self.weights, self.config, self.settings = name, weights, weights.config, settings
        with memory_errors(), ExitStack() as on_failure:
            footprint.check_fit(weights, settings)
            self._engine = engine = Engine(weights, settings)
            on_failure.callback(engine.close)
            self.front_end = front_end = FrontEnd(weights.file, settings)  # while the weights are repacked
            engine.finish_loading(front_end)
            on_failure.pop_all()
        self.context_length = front_end.context_length
        self.tokenizer, self.prompter = front_end.tokenizer, front_end.prompter
        atexit.register(engine.close)
        # The garbage collector may run on a thread that `close` waits for, so a new thread closes.
        self._dropped = weakref.finalize(self, threading.Thread(target=engine.close, daemon=False).start)
        self._dropped.atexit = False

    @classmethod
    def open(cls, model: str, settings: Settings) -> Self:
        """Checks the settings, finds or downloads the model, and loads it."""
        check_settings(settings)
        name = (
            os.path.basename(model.rstrip(os.sep)).removesuffix(".gguf") if os.path.exists(model) else model
        )
        with memory_errors():
            return cls(name, load_weights(hub.resolve(model, settings.offline)), settings)

    @property
    def backend(self) -> str:
        return self._engine.runner.backend.name

    @property
    def backend_detail(self) -> str:
        return self._engine.runner.backend.detail

    @property
    def on_gpu(self) -> bool:
        return self._engine.runner.backend.on_gpu

    @property
    def fallback_reason(self) -> str | None:
        return self._engine.runner.fallback_reason

    @property
    def fallbacks(self) -> int:
        return self._engine.runner.fallbacks

    @property
    def busy(self) -> bool:
        """Whether a request holds the session. Prefilling the next turn while idle does not count."""
        return self._engine.mutex.held

    @property
    def drafting(self) -> dict[str, Any]:
        return self._engine.drafting.describe()

    @property
    def defaults(self) -> Sampling:
        """The sampling settings of a chat that sets none, and leaves thinking to the template."""
        return self.front_end.defaults

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises a request, without waiting for the mutex. Raises RequestError."""
        with memory_errors():
            return self.front_end.prepare(request)

    def events(self, prepared: Prepared, cancel: threading.Event | None = None) -> Events:
        """Yields a request's events, holding the session from the first until the stream ends or is closed.

        Once `cancel` is set, the stream ends within one step, with a `Finished("cancelled")`.
        """
        cancel = cancel or threading.Event()
        work = self._engine.serve(prepared, cancel)
        with memory_errors():
            yield from self._engine.mutex.hold(work, cancel, len(prepared.prompt.tokens))

    @overload
    def generate(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = ..., **options: Any
    ) -> Reply: ...
    @overload
    def generate(self, prompt: str | Sequence[int], *, stream: Literal[True], **options: Any) -> Events: ...
    def generate(
        self, prompt: str | Sequence[int], *, stream: bool = False, **options: Any
    ) -> Reply | Events:
        """Continues text or token ids as they are. Options are the fields of `Request` and `Sampling`."""
        return self._ask(stream, prompt=prompt, **options)

    @overload
    def chat(
        self, messages: str | Sequence[Json], *, stream: Literal[False] = ..., **options: Any
    ) -> Reply: ...
    @overload
    def chat(self, messages: str | Sequence[Json], *, stream: Literal[True], **options: Any) -> Events: ...
    def chat(self, messages: str | Sequence[Json], *, stream: bool = False, **options: Any) -> Reply | Events:
        """Answers a conversation, or one user's message. Options are as for `generate`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        # Copied, since the caller goes on to change the list while the history is being read ahead.
        return self._ask(
            stream, messages=list(messages) if isinstance(messages, list) else messages, **options
        )

    def _ask(self, stream: bool, cancel: threading.Event | None = None, **options: Any) -> Reply | Events:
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
        if self._engine.mutex.closed:
            raise UsageError("the session is closed")
        events = self.events(self.prepare(Request(**options, sampling=Sampling(**sampling))), cancel)
        with memory_errors():
            return events if stream else fold(events)

    def close(self) -> None:
        """Stops any request, saves the cache and frees the model. Also done at exit, or once unreferenced."""
        self._dropped.detach()
        with memory_errors():
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
