"""Measures how well a model predicts a text, and how far its predictions are from another model's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid import hub
from hybrid.display import progress
from hybrid.errors import RequestError, UsageError
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS
from hybrid.models.weights import Weights, load_weights
from hybrid.runtime.fallback import FallbackRunner, StateLost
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


def perplexity(
    model: str, text: str, settings: Settings, window: int = 512, against: str | None = None
) -> dict[str, Any]:
    """Scores every token but the first, `window` at a time. Each window starts from an empty state.

    The model `against` scores the same windows, as the reference for the KL divergence.
    """
    check_settings(settings)
    if window < 2:
        raise UsageError(f"the window is {window}; it must be at least 2 tokens")
    models = [load_weights(hub.resolve(model, settings.offline, settings=settings))]
    if against is not None:
        reference = hub.resolve(against, settings.offline, settings=replace(settings, base=None))
        models.append(load_weights(reference))
        if vocabulary(models[0]) != vocabulary(models[1]):
            raise UsageError(f"{model} and {against} have different vocabularies, and cannot be compared")
    tokenizer = Tokenizer(models[0].file.metadata)
    start = list(tokenizer.start_tokens)
    tokens = start + tokenizer.encode(text)
    if len(tokens) < 2:
        raise RequestError(f"perplexity needs a text of at least 2 tokens; this one has {len(tokens)}")
    window = min(window, len(tokens) - 1)
    if window > (context := settings.context_length or min(each.config.context_length for each in models)):
        raise RequestError(f"a window of {window} tokens exceeds the context length of {context}")

    scores: list[tuple[float, ...]] = []
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(FallbackRunner(each, settings))) for each in models]
        advance = stack.enter_context(progress("scoring", len(tokens) - 1, unit="tok"))
        while (at := len(scores)) < len(tokens) - 1:
            targets, done = tokens[at + 1 : at + 1 + window], []
            try:
                for runner in runners:
                    runner.reset()
                rows = (logprobs(runner, (start or [tokens[at]]) + targets[:-1]) for runner in runners)
                for target, *each in zip(targets, *rows, strict=True):
                    done.append(score(target, *each))
                    advance(1)
                scores += done
            except StateLost:  # the GPU failed, and the CPU scores the window again
                advance(-len(done))
        backend = runners[0].backend.name
    losses, *paired = np.array(scores, np.float64).T
    value = float(np.exp(losses.mean()))
    result = {"perplexity": value, "error": value * standard_error(losses)}
    if paired:
        their_losses, divergences, same = paired
        result |= {"against_perplexity": float(np.exp(their_losses.mean())), "same_top": float(same.mean())}
        result |= {"kl_divergence": float(divergences.mean()), "kl_error": standard_error(divergences)}
    return result | {"tokens": len(losses), "window": window, "backend": backend}


def score(target: int, ours: Floats, reference: Floats | None = None) -> tuple[float, ...]:
    """Returns our loss on the target token.

    With a reference, it adds that model's loss, KL(reference ‖ ours), and 1 if both have the same top token.
    """
    if reference is None:
        return (-ours[target],)
    divergence = (np.exp(reference) * (reference - ours)).sum(dtype=np.float64)
    return -ours[target], -reference[target], divergence, float(ours.argmax() == reference.argmax())


def standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std()) / math.sqrt(len(values))


def vocabulary(weights: Weights) -> tuple[int, list[str]]:
    return weights.config.vocab, list(weights.file.metadata.get("tokenizer.ggml.tokens", ()))


def report(result: dict[str, Any]) -> str:
    lines = ["perplexity {perplexity:.4f} ± {error:.4f} ({tokens} tokens, windows of {window}, {backend})"]
    if "kl_divergence" in result:
        lines.append(
            "against perplexity {against_perplexity:.4f}: KL divergence {kl_divergence:.6f} ± {kl_error:.6f}"
            ", same top token {same_top:.2%}"
        )
    return "\n".join(lines).format_map(result)
