import numpy as np
import pytest
from tokenizers import Tokenizer

from hybrid.errors import RequestError
from hybrid.measure.perplexity import perplexity
from hybrid.settings import Settings
from tests.support.models import build

TEXT = "In the beginning there was a window, and then there was another one, rather shorter."


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("window", [40, 512])
def test_perplexity_is_transformers_over_the_same_windows(built, window):
    tokens, scores = Tokenizer.from_file(str(built.folder / "tokenizer.json")).encode(TEXT).ids, []
    for at in range(0, len(tokens) - 1, window):
        part = tokens[at : at + window + 1]
        scores += [row[target] for row, target in zip(built.logprobs(part[:-1]), part[1:], strict=True)]
    result = perplexity(str(built.path), TEXT, Settings(backend="numpy"), window)
    assert result["tokens"] == len(tokens) - 1 > 64
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


def test_too_little_text_and_too_long_a_window_are_refused(built):
    with pytest.raises(RequestError, match="at least 2 tokens"):
        perplexity(str(built.path), "a", Settings(backend="numpy"))
    with pytest.raises(RequestError, match="context length of 8"):
        perplexity(str(built.path), TEXT, Settings(backend="numpy", context_length=8))
