"""Runs an embedding model over one input, and pools its hidden states. The prompt cache takes no part."""

import threading
import time
from collections.abc import Generator, Sequence

import numpy as np

from hybrid.events import Embedded, Event, Finished, Progress, Started
from hybrid.runtime.fallback import FallbackRunner, StateLost


def embed(
    runner: FallbackRunner, tokens: Sequence[int], cancel: threading.Event
) -> Generator[Event, None, None]:
    """Yields the events of an embedding: the last token's hidden state, or the mean of all."""
    yield Started(len(tokens), 0)
    start, total = time.perf_counter(), np.zeros(runner.config.hidden)
    try:
        while (at := len(runner.tokens)) < len(tokens):
            if cancel.is_set():
                yield Finished("cancelled", prefill_seconds=time.perf_counter() - start)
                return
            chunk = tokens[at : at + runner.backend.max_rows]
            try:
                hidden = runner.hidden_states(chunk)
            except StateLost:  # the runner is now empty, and on the CPU
                continue
            total = hidden.sum(0, np.float64) + (total if at and runner.config.pooling == "mean" else 0)
            yield Progress(len(runner.tokens), len(tokens))
    finally:
        runner.reset()
    pooled = total / len(tokens) if runner.config.pooling == "mean" else total
    yield Embedded(pooled.astype(np.float32).tobytes())
    yield Finished("stop", prefill_seconds=time.perf_counter() - start)
