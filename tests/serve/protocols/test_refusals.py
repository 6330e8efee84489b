"""Bad requests: each is refused by name, in its format's shape, and none gives a 500."""

import copy
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hybrid
from hybrid.errors import RequestError
from hybrid.serve.body import MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS, MAX_VALUES, parse_json
from tests.support.protocols import WEATHER, bodies, frames, user
from tests.support.servers import local_client, serving

CHAT = "/v1/chat/completions"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.fixture(scope="module")
def small():
    """A server with little room, which also bounds what a fuzzed request can generate."""
    session = hybrid.load("demo", gpu=False, threads=1, cache_disk=0, context_length=600)
    with serving(lambda: session, max_body=9_000_000) as url, local_client(base_url=url) as client:
        yield client


def message(path, response):
    """The error's message, given that the error has its format's shape."""
    body = response.json()
    if path.startswith("/v1/messages"):
        assert body.keys() == {"type", "error"} and body["error"].keys() == {"type", "message"}
    elif path.startswith("/v1/"):
        assert body["error"].keys() >= {"message", "type", "param", "code"}
    else:
        return "" + body["error"]
    return body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": None}, "messages is required"),
        (CHAT, {"temperature": "hot"}, 'temperature must be a number, not "hot"'),
        (CHAT, {"max_tokens": True}, "max_tokens must be an integer"),
        (CHAT, {"n": 0}, "n "),
        (CHAT, {"n": 10_000}, "128"),
        (CHAT, {"stop": ["a"] * 999}, "limit"),
        (CHAT, {"logit_bias": {"99999": 1}}, "vocabulary"),
        (CHAT, {"logit_bias": {"word": 1}}, "token ids"),
        (CHAT, {"logit_bias": dict.fromkeys(range(100_001), 1)}, "limit of 100000"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported; leave it out or send 0"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        (CHAT, {"guided_regex": "("}, "regex"),
        (
            CHAT,
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema.schema is required",
        ),
        (CHAT, {"seed": 1, "extra_body": {"seed": 2}}, "seed is given twice"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not in tools"),
        (
            CHAT,
            {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            "content[0] is not a PNG",
        ),
        ("/v1/completions", {"prompt": [5, 99999]}, "vocabulary"),
        ("/v1/completions", {"prompt": [5, "a"]}, "prompt must hold only an integer"),
        ("/v1/completions", {"prompt": ["a"] * 999}, "limit of 256"),
        ("/v1/completions", {"suffix": "end"}, "suffix"),
        ("/v1/completions", {"best_of": 3}, "best_of"),
        (
            "/v1/responses",
            {"previous_response_id": "resp_1"},
            'previous_response_id is "resp_1", which is not',
        ),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation needs"),
        (CHAT, {"samplers": ["temperature", "top_k"]}, "samplers is not supported"),
        ("/v1/responses", {"truncation": "auto"}, "truncation"),
        ("/v1/responses", {"input": user([{"type": "input_image"}])}, "input[0].content[0] is input_image"),
        ("/v1/messages", {"messages": user([IMAGE])}, "messages[0].content[0] is image"),
        ("/v1/messages", {"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AA=="]}]}, "image"),
        ("/api/chat", {"options": {"typical_p": 0.5}}, "options.typical_p"),
        ("/api/generate", {"context": [1, 99999]}, "context holds 99999"),
        ("/api/generate", {"context": [1], "raw": True}, "context is not supported"),
        ("/generate", {"strategy": "beam"}, "strategy must be one of"),
        ("/detokenize", {"token_ids": [-1]}, "vocabulary"),
    ],
)
def test_a_bad_field_is_refused_by_name(small, path, fields, words):
    response = small.post(path, json=bodies("Hello").get(path, {}) | fields)
    assert response.status_code == 400 and words in message(path, response)


@pytest.mark.parametrize("path", bodies(""))
def test_every_format_has_its_own_error_shape(small, path):
    for response, status, words in [
        (small.post(path, content=b"{"), 400, "not valid JSON"),
        (small.post(path, content=b"[]"), 400, "must be an object"),
        (small.post(path, content=bytes(9_000_001)), 413, "limit of 9000000 bytes"),
        (small.post(path, content=b"{}", headers={"content-encoding": "gzip"}), 415, "gzip"),
        (small.get(path), 405, "does not take GET"),
        (small.post(path + "/nothing", json={}), 404, "no route"),
        (small.post(path, json={}, headers={"origin": "https://example.com"}), 403, "--cors-origin"),
    ]:
        assert response.status_code == status and words in message(path, response)


def test_a_body_of_unstated_length_meets_the_limit_too(small):
    assert small.post(CHAT, content=(bytes(1_000_000) for _ in range(10))).status_code == 413


def test_an_8_mb_prompt_is_refused_as_too_long(small):
    error = small.post(CHAT, json={"messages": user("word " * 1_600_000)}).json()["error"]
    assert (error["code"], error["n_ctx"]) == ("context_length_exceeded", 600) and error[
        "n_prompt_tokens"
    ] >= 600


def test_the_last_free_position_is_served_and_max_tokens_is_clamped(small):
    reply = small.post(
        "/v1/completions", json={"prompt": [40] * 599, "max_tokens": 9, "ignore_eos": True}
    ).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "length")
    error = small.post("/v1/completions", json={"prompt": [40] * 600}).json()["error"]
    assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == ("context_length_exceeded", 600, 600)


def test_a_field_without_effect_is_logged_once(small, caplog):
    body = {
        "messages": user("Hello"),
        "max_tokens": 1,
        "mirostat": 0,
        "user": None,
        "stream_options": {"novelty": 1},
    }
    assert [small.post(CHAT, json=body | {"store": False}).status_code for _ in range(2)] == [200, 200]
    assert [record.getMessage() for record in caplog.records if record.name.endswith("validation")] == [
        f"{CHAT}: {name} is accepted, but has no effect" for name in ("store", "stream_options.novelty")
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"a": NaN}', "NaN, which is not a finite number"),
        (b"[1E+400]", "1E\\+400, which is not a finite number"),
        (b'{"a": -1e999}', "not a finite number"),
        (b'{"a": ' + b"9" * 999 + b"}", "limit of 40 digits"),
        (b'"\xed\xa0\x80"', "UTF-8"),
        (b"[" * 5_000_000, f"limit of {MAX_NESTING} levels"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, f"limit of {MAX_NESTING} levels"),
        (b"[" + b"[]," * MAX_CONTAINERS + b"0]", f"limit of {MAX_CONTAINERS} JSON objects and lists"),
        (b"[" + b"0," * (MAX_VALUES + 1) + b"0]", f"limit of {MAX_VALUES} JSON values"),
        (b"[" + b'"",' * (MAX_STRINGS + 1) + b"0]", f"limit of {MAX_STRINGS} JSON strings"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_json_past_a_limit_names_it(body, words):
    with pytest.raises(RequestError, match=words):
        parse_json(body)


def test_json_within_the_limits_is_read_with_or_without_a_byte_order_mark():
    body = b'["NaN 1e999", 1e-999, 1e100, true, 0.' + b"1" * 60 + b", -" + b"9" * 40 + b"]"
    assert parse_json(b"\xef\xbb\xbf" + body) == parse_json(body) == json.loads(body)


@given(
    st.lists(st.sampled_from(["\\", '"', "u", "d800", "[" * 101, "\ud83e", "\udd99", "a"]), max_size=8).map(
        "".join
    )
)
def test_only_a_lone_surrogate_in_a_string_is_replaced(text):
    body = json.dumps([text]).encode()
    assert parse_json(body) == [re.sub("[\ud800-\udfff]", "\ufffd", json.loads(body)[0])]


SAMPLING = {
    "temperature": 1,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "repeat_penalty": 1.1,
    "repeat_last_n": 9,
}
SAMPLING |= {
    "repeat_slope": 1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {"5": 1},
    "stop": ["x"],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
TURNS = [
    *user([{"type": "text", "text": "Hi"}]),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "r"},
]
RICH = {
    CHAT: SAMPLING
    | {
        "messages": TURNS,
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": True},
        "reasoning_effort": "low",
        "thinking_budget": 1,
        "top_logprobs": 2,
        "n": 2,
        "extra_body": {"ignore_eos": False},
    },
    "/v1/completions": SAMPLING
    | {
        "prompt": [[40, 41], [42]],
        "echo": True,
        "logprobs": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "guided_json": None,
        "guided_choice": None,
    },
    "/v1/responses": {
        "instructions": "i",
        "input": [
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "n__f"}],
        },
        "include": ["message.output_text.logprobs"],
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            *user([{"type": "document", "title": "t", "source": {"type": "text", "data": "d"}}]),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "c", "content": "r", "is_error": True}]),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "stop_sequences": ["x"],
    },
    "/api/chat": {
        "messages": TURNS,
        "tools": [WEATHER],
        "think": "low",
        "logprobs": True,
        "options": SAMPLING,
    },
    "/api/generate": {"prompt": "Hi", "system": "s", "raw": False, "format": SCHEMA, "think": True},
    "/generate": SAMPLING | {"prompt": [40, 41], "strategy": "top_k"},
    "/detokenize": {"token_ids": [40, 41]},
    "/tokenize": {"text": "Hi"},
    "/api/show": {"model": "m"},
}
RICH["/v1/messages/count_tokens"] = RICH["/v1/messages"]
ODD = [
    None,
    True,
    0,
    -1,
    2**64,
    -(10**30),
    0.5,
    1e-320,
    1e308,
    "",
    " ",
    "\0",
    "<|im_end|>",
    '{"a": "\\ud800"}',
    "user",
]
ODD += [[], [None], [[]], [{}], ["a", 1], {}, {"type": []}, {"$ref": "#"}, {"": None}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutants(path, each):
    """The rich request with one value replaced: `each` odd values in every place."""
    rng, body = random.Random(path), json.loads(json.dumps(RICH[path]))
    for holder, key in list(places(body)):
        kept = holder[key]
        for odd in rng.sample(ODD, each):
            holder[key] = odd
            yield copy.deepcopy(body) | {"stream": rng.random() < 0.5 and path != "/generate"}
        holder[key] = kept


def bounded(body):
    options = body.get("options") or {}
    options = options | {"num_predict": 2} if isinstance(options, dict) else options
    return body | {"max_tokens": 2, "max_output_tokens": 2, "options": options}


@pytest.mark.parametrize("path", RICH)
def test_no_value_anywhere_in_a_request_gives_a_500(client, path):
    assert client.post(path, json=bounded(RICH[path])).status_code == 200
    for body in map(bounded, mutants(path, each=3)):
        response = client.post(path, json=body)
        if response.status_code == 200:
            last = frames(response.text)[-1]
            assert not last.get("error") and last.get("type") != "response.failed", body
        else:
            assert response.status_code == 400 and message(path, response), body
