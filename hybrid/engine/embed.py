"""Runs an embedding model over one input, and pools its hidden states. The prefix cache takes no part."""

import time

import numpy as np

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.task import Slot, Task
from hybrid.events import Embedded, Finished, Progress, Started
from hybrid.kernels.tensor import Floats


class Embedding(Task):
    """Gives the last token's hidden state, or the mean of all."""

    def run(self, slot: Slot, slots: list[Slot]) -> Work[None]:
        tokens, runner = self.prepared.prompt.tokens, slot.prefiller.runner
        start, total, at = time.perf_counter(), np.zeros(runner.config.hidden), 0
        mean = runner.config.pooling == "mean"

        def pool(hidden: Floats) -> None:
            nonlocal total, at
            # Row by row, so that the sum does not depend on how the rows were cut into chunks.
            total = np.vstack([total * (mean and at > 0), hidden]).cumsum(0)[-1]
            at = len(runner.held(slot.index))

        yield Started(len(tokens), 0)
        while at < len(tokens):
            yield None
            if self.cancel.is_set():
                yield Finished("cancelled", prefill_seconds=time.perf_counter() - start)
                return
            if len(runner.held(slot.index)) != at:  # the state was lost
                runner.reset(slot.index)
                at = 0
            yield from Chunk(slot.index, at, tokens[at : at + runner.backend.max_rows], "hidden", pool).run()
            yield Progress(at, len(tokens))
        yield Embedded((total / len(tokens) if mean else total).astype(np.float32).tobytes())
        yield Finished("stop", prefill_seconds=time.perf_counter() - start)

    def end(self, slot: Slot) -> None:
        slot.prefiller.runner.reset(slot.index)
