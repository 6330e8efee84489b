"""Measures how well a model predicts a text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from hybrid import hub
from hybrid.display import progress
from hybrid.errors import RequestError, UsageError
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS
from hybrid.models.weights import load_weights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from hybrid.text.tokenizer import Tokenizer
from hybrid.validate import check_settings


def logprobs(runner: Runner | FallbackRunner, tokens: Sequence[int]) -> Iterator[Floats]:
    """Prefills the tokens, and yields the log-probabilities after each, [vocab]."""
    for at in range(0, len(tokens), VERIFY_ROWS):
        logits = runner.verify(tokens[at : at + VERIFY_ROWS])
        runner.keep({0: len(logits)})
        for row in logits:
            shifted = row - row.max()
            yield shifted - np.log(np.exp(shifted).sum())


def perplexity(model: str, text: str, settings: Settings, window: int = 512) -> dict[str, Any]:
    """Scores every token but the first, `window` at a time. Each window starts from an empty state."""
    check_settings(settings)
    if window < 2:
        raise UsageError(f"the window is {window}; it must be at least 2 tokens")
    weights = load_weights(hub.resolve(model, settings.offline))
    tokenizer = Tokenizer(weights.file.metadata)
    start = list(tokenizer.start_tokens)
    tokens = start + tokenizer.encode(text)
    if len(tokens) < 2:
        raise RequestError(f"perplexity needs a text of at least 2 tokens; this one has {len(tokens)}")
    window, context = min(window, len(tokens) - 1), settings.context_length or weights.config.context_length
    if window > context:
        raise RequestError(f"a window of {window} tokens exceeds the context length of {context}")

    losses: list[float] = []
    with (
        closing(FallbackRunner(weights, settings)) as runner,
        progress("scoring", len(tokens) - 1, unit="tok") as advance,
    ):
        for at in range(0, len(tokens) - 1, window):
            targets = tokens[at + 1 : at + 1 + window]
            runner.reset()
            inputs = (start or [tokens[at]]) + targets[:-1]
            for row, target in zip(logprobs(runner, inputs), targets, strict=True):
                losses.append(-float(row[target]))
                advance(1)
        backend = runner.backend.name
    value = float(np.exp(np.mean(losses)))
    error = value * float(np.std(losses)) / math.sqrt(len(losses))
    return {"perplexity": value, "error": error, "tokens": len(losses), "window": window, "backend": backend}
