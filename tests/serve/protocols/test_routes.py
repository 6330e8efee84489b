"""The routes and fields that only Anthropic, Ollama or apr have."""

import json

import pytest
from anthropic.types import ModelInfo

from tests.support.protocols import WEATHER, anthropic_client, frames, ollama_client, streamed_bodies, user

HELLO = "Hello! How can I help you today?"


def test_count_tokens_agrees_with_usage_and_counts_past_the_context(demo_url):
    messages, asked = anthropic_client(demo_url).messages, {"model": "m", "system": "Be brief."}
    usage = messages.create(messages=user("Hello"), max_tokens=1, **asked).usage
    counted = messages.count_tokens(messages=user("Hello"), **asked).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    assert messages.count_tokens(messages=user("1 " * 17_000), **asked).input_tokens > 17_000


def test_claude_codes_request_works_and_its_billing_line_spares_the_cache(client):
    def usage(stamp):
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};"},
                {"type": "text", "text": "You are an agent. " * 40, **cached},
            ],
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello", **cached}]}],
            "tools": [{"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "someone"},
            "max_tokens": 128_000,
        }
        reply = client.post("/v1/messages?beta=true", json=body).json()
        assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
        return reply["usage"]

    assert usage(111)["input_tokens"] > 200
    assert usage(222)["input_tokens"] <= 64


def test_a_tool_added_in_mid_conversation_can_be_called(client):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": schema}}
    history = [*user("Hello"), {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = client.post("/v1/messages", json={"messages": history, "tool_choice": choice}).json()
    assert [(block["name"], block["input"]) for block in reply["content"]] == [("clock", {})]


def test_anthropic_names_the_stop_sequence_and_honours_a_budget(demo_url):
    create, asked = anthropic_client(demo_url).messages.create, {"model": "m", "messages": user("Hello")}
    reply = create(**asked, max_tokens=99, stop_sequences=["How"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "How")
    short, full = (
        create(**asked, max_tokens=60, thinking={"type": "enabled", "budget_tokens": n}) for n in (3, 99)
    )
    assert len(short.content[0].thinking) < len(full.content[0].thinking) and short.content[1].text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_a_call_cut_off_by_the_limit_is_never_passed_off_as_whole(client, path):
    function, question = WEATHER["function"], "What is the weather in Paris?"
    flat = {"type": "function", **function}
    tools = {
        "/v1/responses": flat,
        "/v1/messages": {"name": function["name"], "input_schema": function["parameters"]},
    }
    body = streamed_bodies(question)[path] | {
        "tools": [tools.get(path, WEATHER)],
        "enable_thinking": False,
        "think": False,
    }
    asked = {"messages": user(question), "tools": [WEATHER], "enable_thinking": False, "logprobs": True}
    entries = client.post("/v1/chat/completions", json=asked).json()["choices"][0]["logprobs"]["content"]
    limit = next(
        n for n in range(len(entries)) if "Paris" in "".join(entry["token"] for entry in entries[:n])
    )
    body |= {"max_tokens": limit, "max_output_tokens": limit, "options": {"num_predict": limit}}
    events = frames(client.post(path, json=body).text)
    if path == "/v1/chat/completions":
        assert events[-1]["choices"][0]["finish_reason"] == "length"
    elif path == "/v1/responses":
        assert (events[-1]["type"], events[-1]["response"]["output"][0]["status"]) == (
            "response.incomplete",
            "incomplete",
        )
    elif path == "/v1/messages":
        assert (events[-3]["type"], events[-2]["delta"]["stop_reason"]) == (
            "content_block_stop",
            "max_tokens",
        )
    else:
        assert events[-1]["done_reason"] == "length" and "tool_calls" not in str(events)


def test_ollama_describes_the_model(demo_url, client):
    ollama = ollama_client(demo_url)
    [listed], [running], shown = ollama.list().models, ollama.ps().models, ollama.show("demo")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (
        "demo",
        "qwen35",
        "F16",
    )
    assert (running.digest, running.size_vram, running.context_length) == (listed.digest, 0, 16384)
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert shown.modelinfo["qwen35.context_length"] == 16384
    assert shown.template == client.get("/props").json()["chat_template"] != ""
    assert all(part.isdigit() for part in client.get("/api/version").json()["version"].split("."))


def test_ollama_generates_with_the_template_or_raw(demo_url, client):
    generate = ollama_client(demo_url).generate
    reply = generate("demo", "Hello", think="low", keep_alive="5m", options={"num_ctx": 2048}, logprobs=True)
    assert reply.response == HELLO and reply.thinking and len(reply.logprobs) == reply.eval_count - 1
    assert "".join(part.response for part in generate("demo", "Hello", think=False, stream=True)) == HELLO
    raw = generate("demo", "Once upon", raw=True, options={"num_predict": 5})
    assert (
        raw.response == client.post("/generate", json={"prompt": "Once upon", "max_tokens": 5}).json()["text"]
    )
    assert generate("demo").done_reason == "load"
    schema = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert json.loads(generate("demo", "Hello", format=schema).response) == {"a": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_context_carries_a_conversation_on(demo_url, client, stream):
    def generate(prompt, **fields):
        reply = ollama_client(demo_url).generate("demo", prompt, think=False, stream=stream, **fields)
        return list(reply)[-1] if stream else reply

    first = generate("Hello", system="Be kind.")
    second = generate("What is 2 + 3?", context=first.context)
    assert second.context[: len(first.context)] == first.context
    text = client.post("/detokenize", json={"token_ids": second.context}).json()["text"]
    assert (
        text.count("Be kind.") == 1
        and f"{HELLO}<|im_end|>\n<|im_start|>user\nWhat is 2 + 3?<|im_end|>" in text
    )
    assert generate("Hello", raw=True, options={"num_predict": 1}).context is None


def test_llama_cpps_clients_find_the_context_length(client):
    assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == 16384
    meta = client.get("/v1/models").json()["data"][0]["meta"]
    assert meta["n_ctx"] == meta["n_ctx_train"] == 16384


def test_ollama_streams_unless_told_not_to(client):
    assert (
        client.post("/api/chat", json={"messages": user("Hello")}).headers["content-type"]
        == "application/x-ndjson"
    )


def test_apr_streams_the_tokens_that_it_generates(client):
    body = {"prompt": "<|im_start|>user\nTell me a story.<|im_end|>\n<|im_start|>assistant\n<think>\n"}
    assert client.post("/generate", json=body).json()["num_generated"] == 50
    whole = client.post("/generate", json=body | {"max_tokens": 200}).json()
    *tokens, done = frames(client.post("/stream/generate", json=body | {"max_tokens": 200}).text)
    assert [token["token_id"] for token in tokens] == whole["token_ids"]
    assert "".join(token["text"] for token in tokens) == whole["text"] and "🦙" in whole["text"]
    assert done == {"num_generated": len(tokens)} and whole["num_generated"] == len(tokens) < 200
    assert client.post("/detokenize", json={"token_ids": whole["token_ids"]}).json() == {
        "text": whole["text"]
    }


def test_tokenize_and_detokenize_are_inverses(client):
    text = "naïve 日本語 🦙\u2028<|im_end|>"
    reply = client.post("/tokenize", json={"text": text}).json()
    assert reply["num_tokens"] == len(reply["token_ids"])
    assert client.post("/detokenize", json={"token_ids": reply["token_ids"]}).json()["text"] == text


def test_props_gives_the_defaults_in_force(client):
    props = client.get("/props").json()
    assert (props["context_length"], props["tool_format"], props["defaults"]["temperature"]) == (
        16384,
        "qwen3_coder",
        0,
    )


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"think": False}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, True),
        ({"reasoning": {"max_tokens": 2}}, True),
    ],
)
def test_chat_takes_other_vendors_spellings_of_thinking(client, fields, thinks):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12} | fields
    reasoning = (
        client.post("/v1/chat/completions", json=body)
        .json()["choices"][0]["message"]
        .get("reasoning_content")
    )
    assert bool(reasoning) == thinks and len(reasoning or "") < len("The user greets me")


def test_a_vendors_web_search_in_the_history_is_left_out(client):
    hello, said = {"role": "user", "content": "Hello"}, {"type": "text", "text": "Hi"}
    search = [{"type": "server_tool_use", "name": "web_search"}, {"type": "web_search_tool_result"}]

    def count(content):
        body = {"messages": [hello, {"role": "assistant", "content": content}, hello]}
        return client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count([*search, said]) == count("Hi") > count(None)
    body = {"input": [{"type": "web_search_call"}, hello], "max_tokens": 2}
    assert client.post("/v1/responses", json=body).json()["usage"]["output_tokens"] == 2


def test_generate_counts_the_end_tokens_that_it_ignores(client):
    (end,) = client.post("/tokenize", json={"text": "<|im_end|>"}).json()["token_ids"]
    body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "logit_bias": {end: 100}}
    assert client.post("/generate", json=body).json() == {
        "token_ids": [end] * 3,
        "text": "",
        "num_generated": 3,
    }


def test_a_model_card_has_every_field_that_anthropics_client_requires(client):
    (card,) = client.get("/v1/models").json()["data"]
    assert ModelInfo.model_validate(card).max_input_tokens == client.get("/health").json()["context_length"]
