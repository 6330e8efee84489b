from itertools import count

import numpy as np
import pytest
from tokenizers import Tokenizer

from hybrid.errors import RequestError, UsageError
from hybrid.measure.perplexity import perplexity, report
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.settings import Settings

NUMPY = Settings(backend="numpy")
TEXT = "In the beginning there was a window, and then there was another one, rather shorter."


@pytest.mark.parametrize("window", [40, 512])
def test_perplexity_is_transformers_over_the_same_windows(dense_model, window):
    tokens, scores = Tokenizer.from_file(str(dense_model.folder / "tokenizer.json")).encode(TEXT).ids, []
    for at in range(0, len(tokens) - 1, window):
        part = tokens[at : at + window + 1]
        scores += [row[target] for row, target in zip(dense_model.logprobs(part[:-1]), part[1:], strict=True)]
    result = perplexity(str(dense_model.path), TEXT, NUMPY, window)
    assert result["tokens"] == len(tokens) - 1 > 64
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


def test_too_little_text_and_too_long_a_window_are_refused(dense_model):
    with pytest.raises(RequestError, match="at least 2 tokens"):
        perplexity(str(dense_model.path), "a", NUMPY)
    with pytest.raises(RequestError, match="context length of 8"):
        perplexity(str(dense_model.path), TEXT, Settings(backend="numpy", context_length=8))


def test_a_comparison_gives_the_kl_divergence_from_the_reference(dense_model, moe_model):
    tokens = Tokenizer.from_file(str(dense_model.folder / "tokenizer.json")).encode(TEXT).ids
    ours, theirs = dense_model.logprobs(tokens[:-1]), moe_model.logprobs(tokens[:-1])
    result = perplexity(str(dense_model.path), TEXT, NUMPY, against=str(moe_model.path))
    assert result["kl_divergence"] == pytest.approx(
        (np.exp(theirs) * (theirs - ours)).sum(1).mean(), rel=1e-4
    )
    assert result["same_top"] == (ours.argmax(1) == theirs.argmax(1)).mean()
    assert result["against_perplexity"] == perplexity(str(moe_model.path), TEXT, NUMPY)["perplexity"]
    same = perplexity(str(dense_model.path), TEXT, NUMPY, 40, against=str(dense_model.path))
    assert "KL divergence 0.000000 ± 0.000000, same top token 100.00%" in report(same)


def test_models_with_different_vocabularies_are_not_compared(dense_model):
    with pytest.raises(UsageError, match="different vocabularies"):
        perplexity(str(dense_model.path), TEXT, NUMPY, against="demo")


def test_a_window_that_a_failing_gpu_loses_is_scored_again(monkeypatch):
    expected, calls, verify = perplexity("demo", TEXT * 4, NUMPY, 40), count(), FallbackRunner.verify

    def failing(runner, tokens):
        if next(calls) == 1:
            raise StateLost("the GPU failed")
        return verify(runner, tokens)

    monkeypatch.setattr(FallbackRunner, "verify", failing)
    assert perplexity("demo", TEXT * 4, NUMPY, 40) == expected and next(calls) > 2
