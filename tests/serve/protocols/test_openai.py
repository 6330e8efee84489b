"""The parts of OpenAI's formats that the other protocols lack."""

import json
import math

import openai
import pytest

from tests.support.protocols import WEATHER, frames, openai_client, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of text completions

PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def api(demo_url):
    return openai_client(demo_url)


def chat(client, text, **fields):
    response = client.post("/v1/chat/completions", json={"messages": user(text), **PLAIN, **fields})
    assert response.status_code == 200, response.text
    return frames(response.text) if fields.get("stream") else response.json()


def test_the_model_is_listed(api):
    assert [model.id for model in api.models.list()] == ["demo"]
    assert api.models.retrieve("demo").max_model_len == 16384
    with pytest.raises(openai.NotFoundError, match="this server has demo"):
        api.models.retrieve("org/other")


def test_choices_stream_in_turn_and_the_last_chunk_sums_their_usage(client):
    one = chat(client, "Hello")["usage"]
    *chunks, last = chat(client, "Hello", n=3, stream=True, stream_options={"include_usage": True})
    for index in range(3):
        mine = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert mine[0]["delta"]["role"] == "assistant"
        assert "".join(choice["delta"].get("content", "") for choice in mine).startswith("Hello! How")
        assert [choice["finish_reason"] for choice in mine] == [None] * (len(mine) - 1) + ["stop"]
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert last["choices"] == [] and last["usage"]["prompt_tokens"] == one["prompt_tokens"]
    assert (
        last["usage"]["completion_tokens"] == 3 * one["completion_tokens"] == last["timings"]["predicted_n"]
    )
    assert 0 < last["usage"]["prompt_tokens_details"]["cached_tokens"] == last["timings"]["cache_n"]


def test_a_stream_can_carry_progress_and_running_usage(client):
    options = {"continuous_usage_stats": True}
    chunks = chat(client, "2 " * 300, max_tokens=5, stream=True, stream_options=options, return_progress=True)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["processed"] == progress[-1]["total"] == chunks[-1]["usage"]["prompt_tokens"]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 5)
    assert chunks[-1]["timings"]["predicted_per_second"] > 0


def test_accepted_drafts_are_reported(client):
    passage = "the cat sat on the mat and the dog sat on the log"
    assert chat(client, f"Repeat: {passage}")["usage"]["completion_tokens_details"][
        "accepted_prediction_tokens"
    ]


def test_logprob_bytes_join_up_to_the_text_streamed_or_not(client):
    asked = {"logprobs": True, "top_logprobs": 2, "guided_choice": ["naïve 日本語 🦀"]}
    whole = chat(client, "Hello", **asked)["choices"][0]
    entries = whole["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == whole["message"]["content"]
    assert any(entry["token"].startswith("bytes:\\x") for entry in entries)
    for entry in entries:
        first, second = entry["top_logprobs"]
        assert max(entry["logprob"], second["logprob"]) <= first["logprob"] <= 0
    chunks = chat(client, "Hello", **asked, stream=True)
    streamed = [
        e for chunk in chunks for e in (chunk["choices"][0]["logprobs"] or {"content": []})["content"]
    ]
    assert [entry["id"] for entry in streamed] == [entry["id"] for entry in entries]


def test_a_stop_string_ends_only_the_answer(client):
    choice = chat(client, "Hello", stop=["greets", "can"], chat_template_kwargs={})["choices"][0]
    assert "greets" in choice["message"]["reasoning_content"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("Hello! How", "stop")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning_effort": "low", "reasoning": None}, True),
        ({"enable_thinking": False}, False),
        ({"extra_body": PLAIN, "chat_template_kwargs": None}, False),
        ({"reasoning_effort": "high", **PLAIN}, False),
    ],
    ids=str,
)
def test_each_way_to_switch_thinking(client, fields, thinks):
    reply = chat(client, "Hello", **{"chat_template_kwargs": {}} | fields)
    assert ("reasoning_content" in reply["choices"][0]["message"]) == thinks
    assert bool(reply["usage"]["completion_tokens_details"]["reasoning_tokens"]) == thinks


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}},
            '{"city":"Oslo"}',
        ),
        ({"guided_json": CITY}, '{"city":"Oslo"}'),
        ({"extra_body": {"guided_json": json.dumps(CITY)}}, '{"city":"Oslo"}'),
        ({"guided_regex": "x{3}"}, "xxx"),
        ({"guided_choice": ["maybe"]}, "maybe"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_way_to_constrain_the_answer(client, fields, text):
    chunks = chat(client, "Hello", stream=True, max_tokens=100, **fields)
    assert "".join("".join(c["choices"][0]["delta"].get("content", "") for c in chunks).split()) == text


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "visit"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": "required",
                "tools": [{"type": "function", "function": {"name": "visit"}}],
            },
        },
    ],
    ids=["named", "allowed"],
)
def test_tool_choice_forces_that_call(client, choice):
    tools = [
        WEATHER,
        {"type": "function", "function": {"name": "visit", "parameters": CITY}},
        {"type": "web_search"},
    ]
    reply = chat(client, "Hello", tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=200)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "visit",
        {"city": "Oslo"},
    )


def test_a_list_of_prompts_gives_n_choices_for_each_in_order(api, client):
    prompts, asked = (
        ["Once upon", "1, 2, 3"],
        {"model": "m", "max_tokens": 4, "extra_body": {"ignore_eos": True}},
    )
    alone = [api.completions.create(prompt=prompt, **asked) for prompt in prompts]
    ids = [client.post("/tokenize", json={"text": prompt}).json()["token_ids"] for prompt in prompts]
    expected = [
        prompt + reply.choices[0].text for prompt, reply in zip(prompts, alone, strict=True) for _ in range(2)
    ]
    for given in (prompts, ids):
        reply = api.completions.create(prompt=given, n=2, echo=True, **asked)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 16)
    streamed = [""] * 4
    for chunk in api.completions.create(prompt=prompts, n=2, echo=True, stream=True, **asked):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_echo_scores_a_prompt_as_generating_it_did(api):
    asked = {"model": "m", "logprobs": 3, "echo": True, "extra_body": {"ignore_eos": True}}
    made = api.completions.create(prompt="Once upon a", max_tokens=4, **asked).choices[0]
    scored = api.completions.create(prompt=made.logprobs.token_ids, max_tokens=0, **asked).choices[0]
    table = scored.logprobs
    assert scored.text == made.text == "".join(table.tokens) and scored.finish_reason == "length"
    assert table.token_logprobs[0] is None and table.top_logprobs[0] is None
    assert table.token_logprobs[1:] == pytest.approx(made.logprobs.token_logprobs[1:], abs=0.01)
    assert all(
        scored.text.startswith(token, at) for token, at in zip(table.tokens, table.text_offset, strict=True)
    )
    assert all(len(top) == 3 and sum(map(math.exp, top.values())) < 1.001 for top in table.top_logprobs[1:])
    chunks = api.completions.create(prompt="Once upon a", max_tokens=4, stream=True, **asked)
    tables = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert [at for each in tables for at in each.text_offset] == table.text_offset


def test_responses_takes_a_request_as_codex_sends_it(client):
    body = {
        "instructions": "Be brief.",
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "No network."}],
            },
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "maps",
                "tools": [{"type": "function", "name": "visit", "parameters": CITY}],
            },
            {"type": "web_search"},
            {"type": "custom", "name": "apply_patch"},
        ],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "abc",
    }
    item = client.post("/v1/responses", json=body).json()["output"][-1]
    assert (item["namespace"], item["name"], json.loads(item["arguments"])) == (
        "maps",
        "visit",
        {"city": "Oslo"},
    )


def test_responses_gives_logprobs_and_takes_a_schema(api):
    shape = {"format": {"type": "json_schema", "name": "c", "schema": CITY, "strict": True}}
    reply = api.responses.create(
        model="m",
        input="Hello",
        text=shape,
        include=["message.output_text.logprobs"],
        reasoning={"effort": "none"},
    )
    assert json.loads(reply.output_text) == {"city": "Oslo"}
    assert "".join(entry.token for entry in reply.output[0].content[0].logprobs) == reply.output_text
