"""Embedders and rerankers are told from chat models by their keys, their names or the user's word."""

from contextlib import closing

import numpy as np
import pytest

from hybrid.errors import ModelError
from hybrid.models.weights import load_weights, read_weights
from tests.support.models import changed, log_softmax, open_runner, rewrite

YES, NO = 300, 310


@pytest.fixture(scope="module")
def qwen3(tiny_model):
    return tiny_model("qwen3")


@pytest.mark.parametrize(
    ("keys", "pooling"),
    [
        ({}, None),
        ({"general.name": "Qwen3 Embedding 0.6b"}, "last"),
        ({"general.basename": "qwen3-embedding"}, "last"),
        ({"general.name": "Qwen3-Embedding-4B", "qwen3.pooling_type": 1}, "mean"),
        ({"general.name": "Qwen3 for embedded systems"}, None),
    ],
)
def test_a_file_with_no_pooling_type_is_known_by_its_name(qwen3, keys, pooling):
    assert read_weights(changed(qwen3, keys)).config.pooling == pooling


def test_the_users_pooling_holds_for_whoever_reads_the_file_next(qwen3):
    assert read_weights(load_weights(qwen3.path, pooling="mean").file).config.pooling == "mean"


@pytest.mark.parametrize("own_head", [False, True])
def test_a_rerankers_logits_are_those_of_yes_and_no(qwen3, tmp_path, own_head):
    def edit(metadata, tensors):
        tokens = metadata["tokenizer.ggml.tokens"] = list(metadata["tokenizer.ggml.tokens"])
        if own_head:
            tensors["cls.output.weight"] = tensors["token_embd.weight"].rows(np.array([YES, NO]))
            metadata |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
        else:
            tokens[YES], tokens[NO], metadata["general.name"] = "yes", "no", "Qwen3 Reranker 0.6B"

    with closing(open_runner(rewrite(qwen3.path, tmp_path / "m", edit))) as runner:
        assert runner.config.pooling == "rank"
        wanted = log_softmax(qwen3.logprobs([4, 5, 6])[-1, [YES, NO]])
        np.testing.assert_allclose(log_softmax(runner.extend([4, 5, 6])), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pooling_type": 2}, "pooling_type"),
        ({"pooling_type": 4}, "cls.output.weight"),
        ({"pooling_type": 4, "classifier.output_labels": ["no", "yes"]}, "output_labels"),
    ],
)
def test_another_kind_of_pooling_or_classifier_is_refused_by_name(qwen3, keys, cause):
    with pytest.raises(ModelError, match=cause):
        read_weights(changed(qwen3, {f"qwen3.{key}": value for key, value in keys.items()}))
