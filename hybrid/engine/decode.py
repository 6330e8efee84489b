"""Decodes one choice, a step at a time. With speculative decoding, a step can give several tokens."""

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.output import OutputProcessor
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafter
from hybrid.events import Progress
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS


class Decoder:
    """Between steps the sequence holds the prompt and every sampled token but the last, unless it is lost."""

    def __init__(self, prefiller: Prefiller, drafter: Drafter, output: OutputProcessor) -> None:
        self._prefiller, self._drafter, self.output = prefiller, drafter, output
        self.accepted = self.rejected = 0  # drafted tokens

    def run(self, logits: Floats) -> Work[None]:
        """Decodes until the choice ends, from the logits after its prompt."""
        prefiller, output = self._prefiller, self.output
        if not output.reason:
            output.write(logits)
        yield from output.take()
        while not output.reason:
            held = output.context.tokens[:-1]
            yield from prefiller.next_step(held, Progress(len(held), len(held)))
            yield from self._step()
            yield from output.take()

    def _step(self) -> Work[None]:
        """Drafts, waits for a forward pass, and samples.

        The pass gives a row of logits for the last token and for each drafted one. Rows are sampled for as
        long as the samples equal the draft, and only those rows are committed to the state.
        """
        prefiller, output = self._prefiller, self.output
        context, sampled = output.context.tokens, list[int]()
        with prefiller.checkpoints.stepping({prefiller.slot: VERIFY_ROWS}):
            draft = self._drafter.propose(context, output.sampler, output.forced(), output.tokens_left - 1)

        def sample(rows: Floats) -> int:
            for row, drafted in zip(rows, [*draft, None], strict=True):
                sampled.append(output.write(row))
                if sampled[-1] != drafted or output.reason:
                    break
            return len(sampled)

        rows = [int(context[-1]), *draft]
        chunk = Chunk(
            prefiller.slot, len(context) - 1, rows, "all" if draft else "last", sample, decodes=True
        )
        yield from chunk.run()
        if sampled:
            prefiller.decoded(len(sampled))
            self._drafter.learn(draft, sampled, chunk.seconds)
            accepted = sum(drafted == token for drafted, token in zip(draft, sampled, strict=False))
            self.accepted, self.rejected = self.accepted + accepted, self.rejected + len(draft) - accepted
