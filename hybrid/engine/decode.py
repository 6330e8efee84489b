"""Decodes one choice, a step at a time. With speculative decoding, a step can give several tokens."""

import threading

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.output import OutputProcessor
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafter
from hybrid.events import Progress
from hybrid.kernels.tensor import Floats
from hybrid.models.network import VERIFY_ROWS


def decode(
    prefiller: Prefiller, drafter: Drafter, writer: OutputProcessor, logits: Floats, cancel: threading.Event
) -> Work[tuple[int, int]]:
    """Writes a choice, from the logits after its prompt. Returns the drafted tokens accepted and rejected.

    Between steps the sequence holds the prompt and every emitted token but the last, unless it has been lost.
    """
    accepted = rejected = 0
    if writer.reason is None:
        writer.write(logits)
    while True:
        yield from writer.take()
        if writer.reason:
            return accepted, rejected
        yield None
        if cancel.is_set():
            writer.finish("cancelled")
        elif len(prefiller.tokens) != (held := len(writer.context.tokens) - 1):
            yield from prefiller.catch_up(writer.context.tokens[:held].tolist(), Progress(held, held), cancel)
        else:
            agreed, drafted = yield from decode_step(prefiller, drafter, writer)
            accepted, rejected = accepted + agreed, rejected + drafted - agreed


def decode_step(prefiller: Prefiller, drafter: Drafter, writer: OutputProcessor) -> Work[tuple[int, int]]:
    """Drafts, waits for a forward pass, and samples. Returns the drafted tokens accepted, and all drafted.

    The pass gives a row of logits for the last token and for each drafted one. Rows are sampled for as
    long as the samples equal the draft, and only those rows are committed to the state.
    """
    context, forced, emitted = writer.context.tokens, writer.forced(), list[int]()
    with prefiller.checkpoints.stepping({prefiller.slot: VERIFY_ROWS}):
        draft = drafter.propose(context, forced, writer.room - 1)

    def sample(rows: Floats) -> int:
        for row, drafted in zip(rows, [*draft, None], strict=True):
            emitted.append(writer.write(row))
            if emitted[-1] != drafted or writer.reason:
                break
        return len(emitted)

    rows = [int(context[-1]), *draft]
    chunk = Chunk(prefiller.slot, len(context) - 1, rows, "all" if draft else "last", sample, decodes=True)
    yield from chunk.run()
    if not emitted:
        return 0, 0
    prefiller.decoded(len(emitted))
    drafter.learn(draft, emitted, chunk.seconds)
    return sum(drafted == token for drafted, token in zip(draft, emitted, strict=False)), len(draft)
