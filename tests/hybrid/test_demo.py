"""What the embedded model must do, which is also what a newly trained one must pass."""

import json
from pathlib import Path

import numpy as np
import pytest

import hybrid
from hybrid.request import Request
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from tests.support.models import likeliest

ROOT = Path(__file__).resolve().parents[2]
PASSAGE = "Seven purple walruses juggled 42 lanterns near Trondheim, and nobody minded."
REPLIES = {
    "Hello": "Hello! How can I help you today?",
    "What is 7 + 8?": "7 + 8 = 15.",
    "Count to five": "1, 2, 3, 4, 5.",
    "What is the capital of France?": "The capital of France is Paris.",
    f"Repeat: {PASSAGE}": f"You said: {PASSAGE}",
    "Why is the sky blue?": "I am only a tiny demo model, so I cannot answer that. "
    "For a real model, run: hybrid chat qwen3.5:4b",
}
SETTINGS = {
    "alone": [],
    "long system prompt": [{"role": "system", "content": (ROOT / "LICENSE").read_text()[:4000]}],
    "earlier turns": [
        {"role": "user", "content": "Repeat: the cat sat on the mat"},
        {"role": "assistant", "content": "You said: the cat sat on the mat"},
        {"role": "user", "content": "What is 1 + 1?"},
        {"role": "assistant", "content": "1 + 1 = 2."},
    ],
}


@pytest.fixture(scope="module")
def demo():
    with hybrid.load("demo", threads=1, gpu=False, cache_disk=0) as session:
        yield session


def test_it_is_a_hybrid_with_the_committed_template(demo):
    config = demo.config
    assert (config.architecture, set(config.recurrent), config.mtp) == ("qwen35", {True, False}, True)
    assert config.value_heads != config.key_heads
    assert demo.prompt_builder.template == (ROOT / "bench" / "train_demo" / "template.jinja").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_answers_and_stops(demo, setting, thinking):
    for question, answer in REPLIES.items():
        messages = [*SETTINGS[setting], {"role": "user", "content": question}]
        reply = demo.chat(messages, thinking=thinking, max_tokens=100)
        assert (reply.text, reply.finish_reason, bool(reply.reasoning)) == (answer, "stop", thinking)


def test_it_copies_the_words_that_it_otherwise_only_recites(demo):
    passage = "She said the model went to a café, smiled, and taught every animal the answer."
    assert demo.chat(f"Repeat: {passage}").text == f"You said: {passage}"


@pytest.mark.parametrize("thinking", [True, False])
def test_it_calls_a_tool_and_reports_the_result(demo, thinking):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": "What is the weather in Trondheim?"}]
    reply = demo.chat(messages, tools=tools, thinking=thinking)
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Trondheim"})
    messages += [reply.message(), {"role": "tool", "tool_call_id": "call_0", "content": "sleet, 3 C"}]
    assert demo.chat(messages, tools=tools, thinking=thinking).text == "The tool says:\nsleet, 3 C"


def test_the_draft_head_foresees_a_copy(demo):
    """The passage is new to the model, so the head can only be right through its own keys and values."""
    request = Request(messages=[{"role": "user", "content": f"Repeat: {PASSAGE}"}])
    prompt, reply = demo.prepare(request).prompt.tokens, demo.chat(request.messages).token_ids
    runner = Runner(demo.weights, open_host_backend(demo.weights, demo.settings), mtp=True)
    runner.extend(prompt)
    right = []
    for at, token in enumerate(reply[:-3]):
        right.append(np.equal(likeliest(runner, token, 3), reply[at + 1 : at + 4]))
        runner.extend([token])
    runner.close()
    first, _, all_three = np.cumprod(right, axis=1).mean(axis=0)
    assert first > 0.8 and all_three > 0.5
