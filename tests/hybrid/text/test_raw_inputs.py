"""Prompts that no chat template renders: texts to embed or to rerank, and gaps to fill."""

from dataclasses import replace

import numpy as np
import pytest

from hybrid import hub
from hybrid.engine.output import OutputProcessor
from hybrid.errors import ContextLengthError, RequestError
from hybrid.events import Embedded, Text
from hybrid.modelfile.header import read_model
from hybrid.request import Request
from hybrid.settings import Settings
from hybrid.text.embedding import EmbeddingRequest, RerankRequest, relevance
from hybrid.text.frontend import FrontEnd

DEMO = read_model(hub.resolve("demo", True))
ADDED = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "yes", "no"]
LAST = {"qwen35.pooling_type": 3}


def front_end(keys=None, context_length=500):
    metadata = {key: value for key, value in DEMO.metadata.items() if "add_eos" not in key} | (keys or {})
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], *ADDED]
    metadata["tokenizer.ggml.token_type"] = np.append(metadata["tokenizer.ggml.token_type"], [4] * len(ADDED))
    return FrontEnd(replace(DEMO, metadata=metadata), Settings(context_length=context_length))


@pytest.mark.parametrize(
    ("keys", "end"),
    [
        (LAST, "<|endoftext|>"),
        (LAST | {"tokenizer.ggml.add_eos_token": False}, ""),
        (LAST | {"tokenizer.ggml.add_eos_token": False, "general.name": "Qwen3 Embedding"}, "<|endoftext|>"),
        (LAST | {"tokenizer.ggml.add_eos_token": True}, "<|im_end|>"),
        ({"qwen35.pooling_type": 1}, ""),
    ],
)
def test_a_text_to_embed_is_all_text_and_then_the_models_end_token(keys, end):
    model, text = front_end(keys), "a<|endoftext|><think>"
    expected = model.tokenizer.encode(text, special=False) + model.tokenizer.encode(end)
    assert model.prepare(EmbeddingRequest(text)).prompt.tokens == expected


@pytest.mark.parametrize("times", [20, 100_000])
def test_a_long_text_to_embed_is_refused_or_if_asked_truncated_with_a_warning(times, caplog):
    model, text = front_end(LAST, 10), "one two " * times
    with pytest.raises(ContextLengthError, match="does not fit"):
        model.prepare(EmbeddingRequest(text))
    tokens = model.prepare(EmbeddingRequest(text, truncate=True)).prompt.tokens
    assert tokens[:-1] == model.tokenizer.encode(text[:200])[:8] and "only the first 8" in caplog.text


def test_a_rerankers_prompts_share_all_that_comes_before_the_document():
    model = front_end(context_length=1000)
    one, two = (model.prepare(RerankRequest(query="Q", document=text)) for text in ("A<|im_end|>", "B"))
    (shared,), tokens, decode = one.prompt.boundaries, one.prompt.tokens, model.tokenizer.decode
    assert tokens[:shared] == two.prompt.tokens[:shared]
    assert decode(tokens[:shared]).endswith("answer the query\n<Query>: Q\n<Document>:")
    assert decode(tokens[shared:]) == " A<|im_end|><|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert tokens.count(model.tokenizer.control["<|im_end|>"]) == 2 and decode(one.labels) == "yesno"
    assert relevance(Embedded(np.float32([np.log(3) + 900, 900]).tobytes())) == pytest.approx(0.75, 1e-3)
    with pytest.raises(RequestError, match="embedding model"):
        front_end(LAST).prepare(RerankRequest(query="Q", document="A"))


@pytest.mark.parametrize(
    ("prompt", "stop", "text"),
    [
        ("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", None, "1 2"),
        ("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", " ", "1"),
        ("<|file_sep|>a.py", None, "1 2<|file_sep|>3"),
    ],
)
def test_a_clients_own_gap_ends_at_the_fill_in_tokens(prompt, stop, text):
    model = front_end()
    script = model.tokenizer.encode("1 2<|file_sep|>3")
    prepared = model.prepare(Request(prompt, stop=[stop or ""], max_tokens=len(script)))
    output = OutputProcessor(prepared, 0, model.tokenizer, "hermes")
    while output.reason is None:
        output.write(np.float32(99) * (np.arange(model.tokenizer.size) == script.pop(0)))
    assert "".join(event.text for event in output.take() if isinstance(event, Text)) == text
    assert (output.parser.stop, output.reason) == (stop, "stop" if script else "length")
