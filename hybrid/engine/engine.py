"""Runs a request: resumes from the cache, prefills the rest of the prompt, and decodes each choice."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from hybrid.engine.ahead import ReadAhead
from hybrid.engine.choice import ChoiceWriter
from hybrid.engine.decode import decode
from hybrid.engine.draft import Drafting
from hybrid.engine.embed import embed
from hybrid.engine.lines import LinesWriter
from hybrid.engine.mutex import Mutex
from hybrid.engine.prefill import Prefiller
from hybrid.events import Event, Finished, Piece, Started
from hybrid.modelfile.tower import TowerWeights
from hybrid.modelfile.weights import Weights
from hybrid.reply import fold
from hybrid.runtime import footprint
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.text.infill import LinesRequest


class Engine:
    """Owns the runner, the cache and the drafters, and the mutex that guards them.

    Loading has two halves, so that the caller can build the front end while other threads repack the weights.
    """

    def __init__(self, weights: Weights, settings: Settings, tower: TowerWeights | None = None) -> None:
        """Starts loading the weights. Follow it with `finish_loading`, or with `close`."""
        self.mutex, self._closing = Mutex(), threading.Lock()
        self.ahead: ReadAhead | None = None
        settings = replace(settings, cache_ram=footprint.cache_budget(weights, settings))
        self._weights, self._settings, self._opened = weights, settings, ExitStack()
        self.drafting = Drafting(weights, settings)
        self._tower, room = tower, footprint.tower_bytes(tower, settings)
        self.runner = FallbackRunner(weights, settings, self.drafting.mtp, replay=False, tower_bytes=room)
        self._opened.callback(self.runner.close)

    def finish_loading(self, front_end: FrontEnd) -> None:
        """Waits for the weights, then opens the drafters and the cache."""
        self._front_end = front_end
        self.runner.backend.wait()
        self._opened.callback(self.drafting.close)
        self.drafting.open(self.runner)
        # Weak, because the cache and its checkpoints refer to each other, and would keep the weights alive.
        self.prefiller = Prefiller(weakref.proxy(self.runner), self._weights, self._settings, self._tower)
        self._opened.callback(self.prefiller.close)

    def serve(
        self, prepared: Prepared, cancel: threading.Event, check_files: Callable[[], None]
    ) -> Generator[Event, None, None]:
        """Yields a request's events, then starts to prefill its next turn. Run it under the mutex.

        `check_files` raises if the weights are no longer safe to read, and is called between steps.
        """
        if self.ahead:
            self.ahead.interrupt()
        check_files()
        pieces: list[Event] = []
        try:
            self.runner.retry_gpu()
            self.runner.make_room(len(prepared.prompt.tokens))
            embeds = self._weights.config.pooling
            work = (
                embed(self.runner, prepared.prompt.tokens, cancel)
                if embeds
                else self._respond(prepared, cancel)
            )
            with closing(work) as events:
                for event in events:
                    if isinstance(event, Finished):
                        check_files()  # the last step may have read a file that was changing
                    if isinstance(event, Piece | Finished):
                        pieces.append(event)
                    yield event
                    check_files()
        finally:
            if not self.mutex.disowned:
                self.prefiller.idle()
                self._read_ahead(prepared, pieces, check_files)

    def _read_ahead(self, prepared: Prepared, pieces: list[Event], check_files: Callable[[], None]) -> None:
        """Starts to prefill the history with this reply, if it is a chat's and its first choice finished."""
        request = prepared.request
        if not request.messages or not prepared.max_tokens or self.mutex.closed:
            return
        if not self.prefiller.cache.has_room(len(prepared.prompt.tokens)):
            return  # with no checkpoint to resume from, the whole history would be prefilled again
        choices = fold(pieces).choices
        if choices and choices[0].finished.reason != "cancelled":
            prompter, tools, reply = self._front_end.prompter, prepared.tools, choices[0].message()
            render = partial(prompter.ahead, request, tools, reply, prepared.prompt.album)
            self.ahead = ReadAhead(self.prefiller, render, check_files)

    def _respond(self, prepared: Prepared, cancel: threading.Event) -> Generator[Event, None, None]:
        """Prefills the prompt once, then decodes each choice from the state after it."""
        request, prompt, start = prepared.request, prepared.prompt, time.perf_counter()
        prefiller, tokenizer = self.prefiller, self._front_end.tokenizer
        if request.prompt_logprobs:
            yield Started(len(prompt.tokens), 0)
            logits = yield from prefiller.score(
                prompt.tokens, request.logprobs or 0, tokenizer.size, cancel, prompt.pictures
            )
        else:
            yield Started(len(prompt.tokens), prefiller.resume(prompt.tokens, pictures=prompt.pictures))
            logits = yield from prefiller.prefill(prompt.tokens, prompt.boundaries, cancel)
        prefill_seconds = time.perf_counter() - start
        if logits is None:
            yield Finished("cancelled", prefill_seconds=prefill_seconds)
            return

        logits = logits.copy()
        rewind = prefiller.fork() if request.n > 1 else None
        for index in range(request.n):
            start = time.perf_counter()
            if rewind and index:
                rewind()
            kind = LinesWriter if isinstance(request, LinesRequest) else ChoiceWriter
            writer = kind(prepared, index, tokenizer, self._front_end.prompter.tool_format)
            self.drafting.begin(writer.context.tokens, max(prompt.boundaries, default=len(prompt.tokens) - 1))
            accepted, rejected = yield from decode(prefiller, self.drafting, writer, logits, cancel)
            decode_seconds = time.perf_counter() - start
            yield Finished(
                writer.reason or "cancelled",
                writer.parser.stop,
                completion_tokens=prepared.max_tokens - writer.room,
                reasoning_tokens=writer.reasoning_tokens,
                accepted_draft_tokens=accepted,
                rejected_draft_tokens=rejected,
                prefill_seconds=0.0 if index else prefill_seconds,
                decode_seconds=decode_seconds,
            )
            if writer.reason == "cancelled":
                return

    def close(self) -> None:
        """Stops any request, saves the cache and frees the model. Any thread may call it, more than once.

        Every call returns only once the cache is saved, except from a signal handler that interrupted a
        request.
        """
        with self._closing:
            if not self.mutex.close():
                return  # the rest is done at exit
            if self.ahead:
                self.ahead.interrupt()
                self.ahead.thread.join()
                self.ahead = None
            self._opened.close()
            atexit.unregister(self.close)
