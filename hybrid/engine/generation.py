"""Answers a request: resumes from the cache, prefills the rest of the prompt, and decodes each choice."""

import threading
import time
from functools import partial

from hybrid.engine.batch import Work
from hybrid.engine.decode import decode
from hybrid.engine.idle_prefill import History
from hybrid.engine.infill import InfillProcessor
from hybrid.engine.output import OutputProcessor
from hybrid.engine.prefill import Fork
from hybrid.engine.task import Slot, Task
from hybrid.events import Event, Finished, Piece, Started
from hybrid.kernels.tensor import Floats
from hybrid.reply import fold
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.text.infill import InfillRequest


class GenerationTask(Task):
    """Prefills the prompt, and decodes the first choice. Later choices are forked from the prompt's end."""

    def __init__(self, prepared: Prepared, cancel: threading.Event, front_end: FrontEnd) -> None:
        super().__init__(prepared, cancel)
        self.front_end, self.prefilling = front_end, True
        self._reply: list[Event] = []

    def run(self, slot: Slot, slots: list[Slot]) -> Work[None]:
        request, prompt, start = self.prepared.request, self.prepared.prompt, time.perf_counter()
        prefiller, cancel, vocab = slot.prefiller, self.cancel, self.front_end.tokenizer.size
        if request.prompt_logprobs:
            yield Started(len(prompt.tokens), 0)
            logits = yield from prefiller.score(
                prompt.tokens, request.logprobs or 0, vocab, cancel, prompt.images
            )
        else:
            prefiller.resume(prompt.tokens, images=prompt.images)
            cached = yield from prefiller.follow((each.prefiller for each in slots), cancel)
            yield Started(len(prompt.tokens), cached)
            logits = yield from prefiller.prefill(prompt.tokens, prompt.boundaries, cancel)
        prefill_seconds, self.prefilling = time.perf_counter() - start, False
        if logits is None:
            yield Finished("cancelled", prefill_seconds=prefill_seconds)
            return
        if request.n > 1:
            fork = prefiller.fork()
            self.forks += (LaterChoice(self, index, fork, logits) for index in range(1, request.n))
        for item in write_choice(self, self.front_end, slot, 0, logits, prefill_seconds):
            if isinstance(item, Piece | Finished):
                self._reply.append(item)
            yield item

    def end(self, slot: Slot) -> History | None:
        """Keeps the state, and offers the history with this reply if it is a chat's and has finished."""
        slot.prefiller.idle()
        prepared, request = self.prepared, self.prepared.request
        if not request.messages or not prepared.max_tokens:
            return None
        if not slot.prefiller.cache.has_room(len(prepared.prompt.tokens)):
            return None  # with no checkpoint to resume from, the whole history would be prefilled again
        choices = fold(self._reply).choices
        if not choices or choices[0].finished.reason == "cancelled":
            return None
        ahead, reply = self.front_end.prompt_builder.ahead, choices[0].message()
        return partial(ahead, request, prepared.tools, reply, prepared.prompt.attachments)


class LaterChoice(Task):
    forked = True

    def __init__(self, first: GenerationTask, index: int, fork: Fork, logits: Floats) -> None:
        super().__init__(first.prepared, first.cancel)
        self._front_end, self._index, self._fork, self._logits = first.front_end, index, fork, logits

    def run(self, slot: Slot, slots: list[Slot]) -> Work[None]:
        slot.prefiller.branch(self._fork)
        yield from write_choice(self, self._front_end, slot, self._index, self._logits, 0.0)

    def end(self, slot: Slot) -> None:
        slot.prefiller.cache.idle()


def write_choice(
    task: Task, front_end: FrontEnd, slot: Slot, index: int, logits: Floats, prefill_seconds: float
) -> Work[None]:
    """Decodes one choice from the logits after the prompt, and ends it with `Finished`."""
    prepared, prompt, start = task.prepared, task.prepared.prompt, time.perf_counter()
    kind = InfillProcessor if isinstance(prepared.request, InfillRequest) else OutputProcessor
    writer = kind(prepared, index, front_end.tokenizer, front_end.prompt_builder.tool_format)
    slot.drafter.begin(writer.context.tokens, max(prompt.boundaries, default=len(prompt.tokens) - 1))
    accepted, rejected = yield from decode(slot.prefiller, slot.drafter, writer, logits, task.cancel)
    yield Finished(
        writer.reason or "cancelled",
        writer.parser.stop,
        completion_tokens=prepared.max_tokens - writer.room,
        reasoning_tokens=writer.reasoning_tokens,
        accepted_draft_tokens=accepted,
        rejected_draft_tokens=rejected,
        prefill_seconds=prefill_seconds,
        decode_seconds=time.perf_counter() - start,
    )
