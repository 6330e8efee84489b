"""A resident model. Requests are prepared without the mutex, and served one at a time with it."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Generator, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, Literal, Self, overload

from hybrid import hub
from hybrid.engine.engine import Engine
from hybrid.errors import RequestError, UsageError
from hybrid.events import Event
from hybrid.modelfile.weights import Weights, load_weights
from hybrid.reply import Reply, fold
from hybrid.request import Json, Request, Sampling
from hybrid.runtime import footprint
from hybrid.settings import Settings
from hybrid.text.defaults import file_sampling, in_force
from hybrid.text.frontend import Prepared
from hybrid.text.grammar import compile_grammar
from hybrid.validate import check_request, check_settings

log = logging.getLogger(__name__)

Events = Generator[Event, None, None]


class Session:
    """Safe to share between threads. Only `events`, `generate`, `chat` and `close` wait for a request."""

    def __init__(self, name: str, weights: Weights, settings: Settings) -> None:
        self.name, self.weights, self.config, self.settings = name, weights, weights.config, settings
        self.context_length = settings.context_length or self.config.context_length
        if self.context_length > self.config.context_length:
            log.warning(
                "--context-length %d is above the %d tokens that the model was made for; "
                "expect poor replies past that point",
                self.context_length,
                self.config.context_length,
            )
        self._advice = file_sampling(weights.file.metadata)
        footprint.check_fit(weights, settings)

        self._engine = engine = Engine(weights, settings)
        self.tokenizer, self.prompter = engine.tokenizer, engine.prompter
        atexit.register(engine.close)
        # The collector may run on one of the threads that closing waits for, so another does the closing.
        self._dropped = weakref.finalize(self, threading.Thread(target=engine.close, daemon=False).start)
        self._dropped.atexit = False

    @classmethod
    def open(cls, model: str, settings: Settings) -> Self:
        check_settings(settings)
        name = (
            os.path.basename(model.rstrip(os.sep)).removesuffix(".gguf") if os.path.exists(model) else model
        )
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
        """Whether a request holds the session. Reading ahead does not count."""
        return self._engine.mutex.held

    @property
    def drafting(self) -> dict[str, Any]:
        return self._engine.drafting.describe()

    @cached_property
    def defaults(self) -> Sampling:
        """The sampling of a chat that asks for nothing, not even for thinking on or off."""
        try:
            greeting = Request(messages=[{"role": "user", "content": "Hello"}])
            thinking = self.prompter.build(greeting, self.config.context_length).in_reasoning
        except RequestError:  # a base model has no template
            thinking = False
        return in_force(Sampling(), self._advice, thinking)

    def prepare(self, request: Request) -> Prepared:
        """Checks, renders and tokenises. Every refusal is made here."""
        check_request(request, min(self.config.vocab, self.tokenizer.size))
        prompt = self.prompter.build(request, self.context_length)
        room = self.context_length - len(prompt.tokens)
        return Prepared(
            request,
            prompt,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            sampling=in_force(request.sampling, self._advice, prompt.in_reasoning),
            grammar=compile_grammar(request, self.tokenizer, self.prompter.tool_format),
        )

    def events(self, prepared: Prepared, cancel: threading.Event | None = None) -> Events:
        """Holds the session from the first event until the stream ends or is closed.

        Once `cancel` is set, the stream ends within one step, with a `Finished("cancelled")`.
        """
        cancel = cancel or threading.Event()
        work = self._engine.serve(prepared, cancel)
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
        if self._engine.mutex.closed:
            raise UsageError("the session is closed")
        events = self.events(self.prepare(Request(**options, sampling=Sampling(**sampling))), cancel)
        return events if stream else fold(events)

    def close(self) -> None:
        """Stops any request, saves the cache and frees the model. Also done at exit, or once unreferenced."""
        self._dropped.detach()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
