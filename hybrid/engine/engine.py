"""What the session's mutex guards (runner, cache and drafters), and a request's way through it."""

import atexit
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing

from hybrid.cache import PromptCache
from hybrid.engine.ahead import ReadAhead
from hybrid.engine.choice import Writer
from hybrid.engine.decode import decode, score_prompt
from hybrid.engine.draft import Drafting
from hybrid.engine.mutex import Mutex
from hybrid.events import Event, Finished, Piece, Started
from hybrid.modelfile.weights import Weights
from hybrid.reply import fold
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import Settings
from hybrid.text.frontend import Prepared
from hybrid.text.prompt import Prompter
from hybrid.text.tokenizer import Tokenizer


class Engine:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.mutex, self._closing = Mutex(), threading.Lock()
        self.ahead: ReadAhead | None = None
        self.drafting = Drafting(weights, settings)
        with ExitStack() as opened:
            self.runner = opened.enter_context(closing(FallbackRunner(weights, settings, self.drafting.mtp)))
            self.tokenizer = Tokenizer(weights.file.metadata)  # while other threads repack the weights
            self.prompter = Prompter(weights.file.metadata, self.tokenizer, settings)
            self.runner.backend.wait()  # what follows is sized by the memory that is left
            self.drafting.open(self.runner)
            opened.callback(self.drafting.close)
            self.cache = opened.enter_context(closing(PromptCache(self.runner, weights, settings)))
            self.runner.nearest = self.cache.nearest
            self._opened = opened.pop_all()

    def serve(self, prepared: Prepared, cancel: threading.Event) -> Generator[Event, None, None]:
        """Run it under the mutex. The history is read ahead if the reader got as far as a finished choice."""
        if self.ahead:
            self.ahead.interrupt()
        self.cache.busy()
        request, pieces = prepared.request, list[Event]()
        try:
            self.runner.retry_gpu()
            with closing(self._respond(prepared, cancel)) as events:
                for event in events:
                    if isinstance(event, Piece | Finished):
                        pieces.append(event)
                    yield event
        finally:
            self.cache.idle()
            # With the cache off, reading ahead would mean reading the whole history again.
            wanted = (
                request.messages and prepared.max_tokens and self.cache.holds(len(prepared.prompt.tokens))
            )
            choices = fold(pieces).choices if wanted else ()
            if choices and choices[0].finished.reason != "cancelled" and not self.mutex.closed:
                self.ahead = ReadAhead(self.cache, lambda: self.prompter.ahead(request, choices[0].message()))

    def _respond(self, prepared: Prepared, cancel: threading.Event) -> Generator[Event, None, None]:
        request, prompt, start = prepared.request, prepared.prompt, time.perf_counter()
        if request.prompt_logprobs:
            yield Started(len(prompt.tokens), 0)
            logits = yield from score_prompt(
                self.runner, prompt.tokens, request.logprobs or 0, self.tokenizer.size, cancel
            )
        else:
            yield Started(len(prompt.tokens), self.cache.resume(prompt.tokens))
            logits = yield from self.cache.read(prompt.tokens, prompt.boundaries, cancel)
        prefill_seconds = time.perf_counter() - start
        if logits is None:
            yield Finished("cancelled", prefill_seconds=prefill_seconds)
            return

        logits = logits.copy()
        fork = self.cache.checkpoint() if request.n > 1 else None
        for index in range(request.n):
            start = time.perf_counter()
            if fork and index:
                self.runner.restore(fork)
            writer = Writer(prepared, index, self.tokenizer, self.prompter.tool_format)
            self.drafting.begin(writer.context.tokens, max(prompt.boundaries, default=len(prompt.tokens) - 1))
            accepted, rejected = yield from decode(
                self.runner, self.cache, self.drafting, writer, logits, cancel
            )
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
        """May be called again, and from any thread; every call returns only once the cache is saved."""
        with self._closing:
            if not self.mutex.close():
                return  # the rest is done at exit
            if self.ahead:
                self.ahead.interrupt()
                self.ahead.thread.join()
            self._opened.close()
            atexit.unregister(self.close)
