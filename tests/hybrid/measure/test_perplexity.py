import numpy as np
import pytest
from tokenizers import Tokenizer

from hybrid.errors import RequestError
from hybrid.measure.perplexity import perplexity
from hybrid.settings import Settings

TEXT = "In the beginning there was a window, and then there was another one, rather shorter."


@pytest.mark.parametrize("window", [40, 512])
def test_perplexity_is_transformers_over_the_same_windows(dense_model, window):
    tokens, scores = Tokenizer.from_file(str(dense_model.folder / "tokenizer.json")).encode(TEXT).ids, []
    for at in range(0, len(tokens) - 1, window):
        part = tokens[at : at + window + 1]
        scores += [row[target] for row, target in zip(dense_model.logprobs(part[:-1]), part[1:], strict=True)]
    result = perplexity(str(dense_model.path), TEXT, Settings(backend="numpy"), window)
    assert result["tokens"] == len(tokens) - 1 > 64
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


def test_too_little_text_and_too_long_a_window_are_refused(dense_model):
    with pytest.raises(RequestError, match="at least 2 tokens"):
        perplexity(str(dense_model.path), "a", Settings(backend="numpy"))
    with pytest.raises(RequestError, match="context length of 8"):
        perplexity(str(dense_model.path), TEXT, Settings(backend="numpy", context_length=8))
