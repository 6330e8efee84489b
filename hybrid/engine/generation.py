"""Generates a reply: resumes from the prefix cache, prefills the rest, and decodes each choice."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from hybrid.engine.batch import Work
from hybrid.engine.decode import Decoder
from hybrid.engine.handle import Handle
from hybrid.engine.infill import InfillProcessor
from hybrid.engine.output import OutputProcessor
from hybrid.engine.prefill import Fork
from hybrid.engine.scoring import PromptScorer, ScoreCache
from hybrid.engine.task import Slot, Task
from hybrid.events import Event, Finished, Piece, PromptScored
from hybrid.kernels.tensor import Floats
from hybrid.reply import fold_choice
from hybrid.text.frontend import FrontEnd, Prepared
from hybrid.text.infill import InfillRequest


class GenerationTask(Task):
    """Prefills the prompt, and decodes the first choice. Later choices are forked from the prompt's end."""

    def __init__(self, prepared: Prepared, handle: Handle, front_end: FrontEnd, scores: ScoreCache) -> None:
        super().__init__(handle, prepared.prompt, prepared.max_tokens)
        self.prepared, self.front_end, self.scores = prepared, front_end, scores
        self._decoder: Decoder | None = None
        self._pieces: list[Event] = []  # of the reply
        self._finished: Finished | None = None
        self._began = self._prefill_seconds = 0.0

    def run(self, slots: Sequence[Slot]) -> Work[None]:
        request, self._began = self.prepared.request, time.perf_counter()
        logits = yield from self._score(slots) if request.prompt_logprobs else self.prefill(slots)
        assert logits is not None
        self._prefill_seconds = time.perf_counter() - self._began
        if request.n > 1:
            fork = self.slot.prefiller.fork()
            self.forks += (LaterChoice(self, index, fork, logits) for index in range(1, request.n))
        yield from self.decode(0, logits)

    def _score(self, slots: Sequence[Slot]) -> Work[Floats | None]:
        prefiller, prompt = self.slot.prefiller, self.prompt
        scorer = PromptScorer(prefiller, prompt, self.prepared.request, self.front_end.tokenizer.size)
        try:
            yield from self.scores.begin(scorer.result)
            yield from self.resume(slots, scorer.next_row)
            yield from prefiller.prefill(prompt.tokens, (), read=scorer.read, plan=scorer.plan())
        finally:
            self.scores.end(scorer.result)
        yield PromptScored(tuple(scorer.result.scores))
        return scorer.logits

    def decode(self, index: int, logits: Floats) -> Work[None]:
        """Decodes the choice of this index, from the logits after the prompt."""
        front_end, prompt, slot = self.front_end, self.prompt, self.slot
        self.prefilling, self._began = False, time.perf_counter()
        kind = InfillProcessor if isinstance(self.prepared.request, InfillRequest) else OutputProcessor
        output = kind(self.prepared, index, front_end.tokenizer, front_end.prompt_builder.tool_format)
        slot.drafter.begin(output.context.tokens, max(prompt.boundaries, default=len(prompt.tokens) - 1))
        self._decoder = Decoder(slot.prefiller, slot.drafter, output)
        for item in self._decoder.run(logits):
            if isinstance(item, Piece):
                self._pieces.append(item)
            yield item
        yield from self.finish()

    def finish(self) -> Iterator[Event]:
        seconds = time.perf_counter() - self._began if self.begun else 0.0
        if not (decoder := self._decoder):
            yield Finished("cancelled", prefill_seconds=seconds)
            return
        if not (output := decoder.output).reason:
            output.finish("cancelled")
            yield from output.take()
        self._finished = Finished(
            output.reason or "cancelled",
            output.parser.stop,
            completion_tokens=len(output.context.tokens) - len(self.prompt.tokens),
            reasoning_tokens=output.reasoning_tokens,
            accepted_draft_tokens=decoder.accepted,
            rejected_draft_tokens=decoder.rejected,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=seconds,
        )
        yield self._finished

    def end(self) -> None:
        """Keeps the state. If a chat's reply is complete, it leaves the next turn for the idle prefill."""
        prepared, prefiller, finished = self.prepared, self.slot.prefiller, self._finished
        prefiller.idle()
        if not (prepared.request.messages and self.max_tokens and finished) or self.handle.cancelled:
            return
        # With no checkpoint, the whole history would be prefilled again. Where experts are streamed, the next
        # turn has to read them all anyway.
        if prefiller.cache.can_store(len(self.prompt.tokens)) and not prefiller.runner.backend.streaming:
            reply = fold_choice(self._pieces, finished).message()
            turn = (prepared.request, prepared.tools, reply, self.prompt.attachments)
            self.slot.next_turn = partial(self.front_end.prompt_builder.next_turn, *turn)


class LaterChoice(GenerationTask):
    """Decodes one of a request's `n` choices from the state that the first has forked."""

    def __init__(self, first: GenerationTask, index: int, fork: Fork, logits: Floats) -> None:
        super().__init__(first.prepared, first.handle, first.front_end, first.scores)
        self._index, self._fork, self._logits = index, fork, logits
        self.announced, self.prefilling = True, False

    def run(self, slots: Sequence[Slot]) -> Work[None]:
        self.slot.prefiller.branch(self._fork)
        yield from self.decode(self._index, self._logits)

    def end(self) -> None:
        self.slot.prefiller.cache.idle()
