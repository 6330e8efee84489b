"""The decode loop, and the scoring of a prompt."""

import threading
import time
from collections.abc import Generator, Sequence

from hybrid.cache import PromptCache
from hybrid.engine.choice import Writer
from hybrid.engine.draft import Drafting
from hybrid.engine.sampling import score
from hybrid.events import Event, Progress, PromptScored, Score
from hybrid.kernels.tensor import Floats
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.model import VERIFY_ROWS


def decode(
    runner: FallbackRunner,
    cache: PromptCache,
    drafting: Drafting,
    writer: Writer,
    logits: Floats,
    cancel: threading.Event,
) -> Generator[Event, None, tuple[int, int]]:
    """Writes a choice, from the logits after its prompt. Returns the drafted tokens accepted and rejected.

    Whenever this yields, the runner has read exactly what was emitted, less the last token.
    """
    accepted = rejected = 0
    emitted = [writer.write(logits)] if writer.reason is None else []
    while True:
        yield from writer.take()
        if writer.reason:
            return accepted, rejected
        if cancel.is_set():
            writer.finish("cancelled")
            continue
        position, last = len(writer.context.tokens), emitted[-1]
        draft = drafting.propose(writer.context.tokens, writer.forced(), writer.room - 1)

        start = time.perf_counter()
        rows = runner.verify([last, *draft]) if draft else runner.extend([last])[None]
        seconds = time.perf_counter() - start
        emitted = []
        for row, drafted in zip(rows, [*draft, None], strict=True):
            emitted.append(writer.write(row))
            if emitted[-1] != drafted or writer.reason:
                break
        if draft:
            start = time.perf_counter()
            runner.commit(len(emitted))
            seconds += time.perf_counter() - start

        cache.decoded(len(emitted))
        drafting.learn(position, draft, emitted, seconds)
        agreed = sum(drafted == token for drafted, token in zip(draft, emitted, strict=False))
        accepted, rejected = accepted + agreed, rejected + len(draft) - agreed


def score_prompt(
    runner: FallbackRunner, tokens: Sequence[int], alternatives: int, vocab: int, cancel: threading.Event
) -> Generator[Event, None, Floats | None]:
    """Reads the prompt from its start, scoring every row. Returns the last logits, or None if cancelled."""
    runner.reset()
    scores: list[Score] = []
    for at in range(0, len(tokens), VERIFY_ROWS):
        if cancel.is_set():
            return None
        rows = runner.verify(tokens[at : at + VERIFY_ROWS])
        following = tokens[at + 1 : at + 1 + VERIFY_ROWS]
        scores += (score(row[:vocab], t, alternatives) for row, t in zip(rows, following, strict=False))
        logits: Floats = rows[-1].copy()
        runner.commit(len(rows))
        yield Progress(len(runner.tokens), len(tokens))
    yield PromptScored(tuple(scores))
    return logits
