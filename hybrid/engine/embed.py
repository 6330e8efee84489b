"""The tasks that give numbers in place of text: an input's embedding, and a document's relevance."""

import time
from collections.abc import Sequence

import numpy as np

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.handle import Handle
from hybrid.engine.task import Slot, Task
from hybrid.events import Embedded, Finished, Progress
from hybrid.kernels.tensor import Floats
from hybrid.text.frontend import Prepared


class EmbeddingTask(Task):
    """Gives the last token's hidden state, or the mean of all. The prefix cache takes no part."""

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


class RerankTask(Task):
    """Gives the logits of a reranker's labels. Later documents find the query in the prefix cache."""

    def __init__(self, prepared: Prepared, handle: Handle) -> None:
        super().__init__(handle, prepared.prompt)
        self._labels = list(prepared.labels)

    def run(self, slots: Sequence[Slot]) -> Work[None]:
        start = time.perf_counter()
        logits = yield from self.prefill(slots)
        assert logits is not None
        yield Embedded(logits[self._labels].tobytes())
        yield Finished("stop", prefill_seconds=time.perf_counter() - start)

    def end(self) -> None:
        self.slot.prefiller.idle()
