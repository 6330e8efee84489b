"""Decodes one choice, a step at a time. With speculative decoding, a step can give several tokens."""

import threading
import time
from collections.abc import Generator
from contextlib import suppress

from hybrid.engine.choice import ChoiceWriter
from hybrid.engine.draft import Drafting
from hybrid.engine.prefill import Prefiller
from hybrid.events import Event, Progress
from hybrid.kernels.tensor import Floats
from hybrid.runtime.fallback import StateLost


def decode(
    prefiller: Prefiller, drafting: Drafting, writer: ChoiceWriter, logits: Floats, cancel: threading.Event
) -> Generator[Event, None, tuple[int, int]]:
    """Writes a choice, from the logits after its prompt. Returns the drafted tokens accepted and rejected.

    Whenever this yields, the runner's state holds the prompt and every emitted token but the last, unless
    it was lost with the GPU and is being rebuilt.
    """
    accepted = rejected = 0
    if writer.reason is None:
        writer.write(logits)
    while True:
        yield from writer.take()
        if writer.reason:
            return accepted, rejected
        if cancel.is_set():
            writer.finish("cancelled")
            continue
        if len(prefiller.runner.tokens) < (held := len(writer.context.tokens) - 1):
            yield from prefiller.catch_up(writer.context.tokens[:held].tolist(), Progress(held, held), cancel)
            continue
        with suppress(StateLost):
            agreed, drafted = decode_step(prefiller, drafting, writer)
            accepted, rejected = accepted + agreed, rejected + drafted - agreed


def decode_step(prefiller: Prefiller, drafting: Drafting, writer: ChoiceWriter) -> tuple[int, int]:
    """Drafts, runs one forward pass, and samples. Returns how many drafted tokens it accepted, of how many.

    The pass gives a row of logits for the last token and for each drafted one. Rows are sampled for as
    long as the samples equal the draft, and only those rows are committed to the state.
    """
    runner, context, forced = prefiller.runner, writer.context.tokens, writer.forced()
    draft = prefiller.recovering(lambda: drafting.propose(context, forced, writer.room - 1))
    tokens = [int(context[-1]), *draft]

    start = time.perf_counter()
    rows = prefiller.recovering(lambda: runner.verify(tokens) if draft else runner.extend(tokens)[None])
    seconds = time.perf_counter() - start

    emitted = []
    for row, drafted in zip(rows, [*draft, None], strict=True):
        emitted.append(writer.write(row))
        if emitted[-1] != drafted or writer.reason:
            break
    if draft:
        start = time.perf_counter()
        prefiller.commit(tokens[: len(emitted)])
        seconds += time.perf_counter() - start

    prefiller.decoded(len(emitted))
    drafting.learn(len(context), draft, emitted, seconds)
    return sum(drafted == token for drafted, token in zip(draft, emitted, strict=False)), len(draft)
