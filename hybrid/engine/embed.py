"""Runs an embedding model over one input, and pools its hidden states. The prefix cache takes no part."""

import time
from collections.abc import Sequence

import numpy as np

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.task import Slot, Task
from hybrid.events import Embedded, Finished, Progress
from hybrid.kernels.tensor import Floats


class EmbeddingTask(Task):
    """Gives the last token's hidden state, or the mean of all."""

    def run(self, slots: Sequence[Slot]) -> Work[None]:
        tokens, runner, slot = self.prompt.tokens, self.slot.prefiller.runner, self.slot.index
        start, total, at = time.perf_counter(), np.zeros(runner.config.hidden), 0
        mean = runner.config.pooling == "mean"

        def pool(hidden: Floats) -> None:
            nonlocal total, at
            # Row by row, so that the sum does not depend on how the rows were cut into chunks.
            total = np.vstack([total * (mean and at > 0), hidden]).cumsum(0)[-1]
            at = len(runner.held(slot))

        yield self.announce(0)
        while at < len(tokens):
            yield None
            if len(runner.held(slot)) != at:  # the state was lost
                runner.reset(slot)
                at = 0
            yield from Chunk(slot, at, tokens[at : at + runner.backend.max_rows], "hidden", pool).run()
            yield Progress(at, len(tokens))
        yield Embedded((total / len(tokens) if mean else total).astype(np.float32).tobytes())
        yield Finished("stop", prefill_seconds=time.perf_counter() - start)

    def end(self) -> None:
        self.slot.prefiller.runner.reset(self.slot.index)
