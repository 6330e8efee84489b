"""Trained weights from the hub: SmolLM2 wherever it can be reached, and a published Qwen3.5 on request."""

import json
import os
from contextlib import closing

import numpy as np
import pytest
import tokenizers

import hybrid
from hybrid import hub
from hybrid.convert import convert
from hybrid.errors import NetworkError
from hybrid.modelfile.header import read_gguf
from hybrid.request import Constraint
from hybrid.text.tokenizer import Tokenizer
from tests.support.models import all_logprobs, open_runner

SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "In 1887, Eiffel's firm began a 330 m tower.\n\n  It's naïve — 東京 has  2 more!"


@pytest.fixture(scope="module")
def smol():
    try:
        return hub.safetensors_folder(SMOL)
    except NetworkError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def session(smol):
    with hybrid.load(SMOL, gpu=False, threads=1, cache_disk=0) as loaded:
        yield loaded


def reference(folder):
    """transformers' tokenizer and model, in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    )


def encode(folder, text):
    """By tokenizer.json itself: transformers drops SmolLM2's splitting of digits."""
    return (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode(text, add_special_tokens=False)
        .ids
    )


def test_smollm_knows_the_capital_of_france(session):
    assert "Paris" in session.chat(QUESTION, temperature=0, max_tokens=10).text


def test_smollm_fills_a_json_schema_sensibly(session):
    schema = {
        "type": "object",
        "properties": {"country": {"type": "string"}, "capital": {"type": "string"}},
        "required": ["country", "capital"],
        "additionalProperties": False,
    }
    reply = session.chat(QUESTION, constraint=Constraint("json", schema), temperature=0, max_tokens=40)
    assert json.loads(reply.text.lower()) == {"country": "france", "capital": "paris"}


def test_smollm_in_f16_decodes_as_transformers_does(smol, tmp_path):
    tokenizer, model = reference(smol)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=24)[0].tolist()

    convert(smol, tmp_path / "f16.gguf", "f16")
    assert Tokenizer(read_gguf(tmp_path / "f16.gguf").metadata).encode(TEXT) == encode(smol, TEXT)
    tokens = prompt["input_ids"][0].tolist()
    with closing(open_runner(tmp_path / "f16.gguf", "cpu")) as runner:
        while len(tokens) < len(expected):
            tokens.append(int(runner.extend(tokens[len(runner.held(0)) :]).argmax()))
    assert tokens == expected


@pytest.mark.skipif("HYBRID_TEST_MODEL" not in os.environ, reason="opt-in: see docs/verification.md")
def test_a_published_model_agrees_with_transformers():
    """A GGUF file needs the safetensors model that it was made from too, in HYBRID_TEST_REFERENCE."""
    import torch

    name, source = os.environ["HYBRID_TEST_MODEL"], os.environ.get("HYBRID_TEST_REFERENCE")
    path, folder = hub.resolve(name), hub.safetensors_folder(source or name)
    _, model = reference(folder)
    text = (
        TEXT
        + " The tower was the tallest structure in the world until 1930, when a skyscraper passed it." * 2
    )
    tokens = Tokenizer(read_gguf(path).metadata).encode(text)
    assert tokens == encode(folder, text)

    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    divergence = (np.exp(expected) * (expected - all_logprobs(path, tokens, "cpu"))).sum(-1).mean()
    print(f"mean KL divergence from transformers: {divergence:.6f}")
    assert divergence < (0.2 if source else 0.001)  # a wrong layout gives several nats
