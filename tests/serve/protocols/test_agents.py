"""What agents and frameworks send at their defaults, against a model that writes given texts."""

import json

import openai
import pytest

import hybrid
from tests.serve.protocols.test_scripted import markup
from tests.support import scripted
from tests.support.protocols import PROTOCOLS, WEATHER, bodies, frames, openai_client, user
from tests.support.servers import local_client, serving

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PATCH = '*** Begin Patch\n+print("a\\n")\n*** End Patch'
REPLIES = {
    "weather": markup("get_weather", city="Oslo") + "\n" + markup("get_weather", city="Rome"),
    "patch": markup("apply_patch", input=PATCH),
    "search": markup("tool_search", query="maps"),
    "visit": markup("maps__visit"),
    "": "Fine.",
}
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
VISIT = {"type": "function", "name": "visit", "parameters": {"type": "object", "properties": {}}}
MAPS = {"type": "namespace", "name": "maps", "tools": [VISIT]}
CUSTOM = {"type": "custom", "name": "apply_patch", "format": {"syntax": "lark", "definition": "start: /.+/"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
YES = {"role": "assistant", "content": "Yes?"}

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Served:
    """A server, and the last request that it prepared."""

    def __init__(self, session, url, client):
        self.session, self.url, self.client, self.api = session, url, client, openai_client(url)
        prepare = session.prepare

        def record(request):
            self.last = prepare(request)
            return self.last

        session.prepare = record

    @property
    def prompt(self):
        return self.session.tokenizer.decode(self.last.prompt.tokens)

    def post(self, path, fields):
        response = self.client.post(path, content=json.dumps(bodies("Hi")[path] | fields))
        assert response.status_code == 200, response.text
        return response

    def respond(self, stream=False, **fields):
        if not stream:
            return self.api.responses.create(model="m", **fields)
        with self.api.responses.stream(model="m", **fields) as events:
            return list(events)[-1].response


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = scripted.build(tmp_path_factory.mktemp("agents") / "model.gguf", REPLIES)
    session = hybrid.load(path, gpu=False, threads=1, cache_disk=0, context_length=4096)
    with serving(lambda: session) as url, local_client(base_url=url) as client:
        yield Served(session, url, client)


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic"])
def test_results_sent_in_another_order_reach_their_own_calls(served, name):
    protocol = PROTOCOLS[name]
    asked = protocol.ask(served.url, user("weather"), [WEATHER])
    oslo = protocol.result(asked, "cold")
    asked.ids.reverse()
    protocol.ask(served.url, [*asked.history, protocol.result(asked, "hot"), oslo], [WEATHER])
    assert served.prompt.index("cold") < served.prompt.index("hot")


@streamed_or_not
@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_every_protocol_answers_a_system_message_alone_in_capitals(served, protocol, stream):
    assert protocol.ask(served.url, [{"role": "SYSTEM", "content": "S"}], stream=stream).content == "Fine."


def turns(*content):
    return [*user(list(content)), YES, *user("Hi")]


SEARCHED = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "X"}]}
NULL_TEXT = [{"type": "text", "text": text} for text in ("A", None, "B")]
SHELL = {"type": "local_shell_call", "call_id": "c", "action": {"command": "ls"}}


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        *((path, bodies("cut \ud83d")[path], "cut \ufffd") for path in bodies("")),
        (CHAT, {"messages": turns({"type": "file", "file": {}})}, "[File left out"),
        (RESPONSES, {"input": turns({"type": "input_image"})}, "[Image left out"),
        (RESPONSES, {"input": [{"type": "compaction"}, SHELL, *user("Hi")]}, "<function=local_shell>"),
        (MESSAGES, {"messages": turns(IMAGE)}, "[Image left out"),
        (
            MESSAGES,
            {"messages": user([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}])},
            "[Image",
        ),
        (MESSAGES, {"messages": user([SEARCHED])}, "T\n\nS\n\nX"),
        (
            MESSAGES,
            {"messages": user([{"type": "document", "source": {"content": SEARCHED["content"]}}])},
            "X",
        ),
        (
            "/api/chat",
            {"messages": [{"role": "user", "images": ["AA=="]}, YES, *user("Hi")]},
            "[Image left out",
        ),
        ("/api/generate", {"raw": True, "think": "low"}, "Hi"),
        (CHAT, {"logit_bias": [], "stop": [""], "samplers": "edskypmxt"}, "Hi"),
        (CHAT, {"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}, "Hi"),
        (MESSAGES, {"stop_sequences": [""], "samplers": []}, "Hi"),
        ("/api/chat", {"options": {"stop": [""], "logit_bias": []}}, "Hi"),
        *((path, {"messages": user(NULL_TEXT)}, "user\nA\nB<") for path in (CHAT, MESSAGES, "/api/chat")),
        (RESPONSES, {"input": user(NULL_TEXT)}, "user\nA\nB<"),
        (MESSAGES, {"system": NULL_TEXT}, "system\nA\nB<"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_old_items_and_neutral_values_are_answered(served, path, fields, shown):
    served.post(path, fields | {"max_tokens": 1, "options": {"num_predict": 1} | fields.get("options", {})})
    assert shown in served.prompt


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", MESSAGES, "/api/chat", "/generate"])
def test_a_null_among_the_stop_strings_is_left_out(served, path):
    stops = [None, "."]
    served.post(path, {"stop": stops, "stop_sequences": stops, "options": {"stop": stops}, "max_tokens": 1})
    assert list(served.last.request.stop) == ["."]


@pytest.mark.parametrize("value", [42, 0, 2.5, False])
def test_a_tool_result_may_be_a_bare_number_or_boolean(served, value):
    history = [*user("Hi"), YES]
    as_message = {"messages": [*history, {"role": "tool", "tool_call_id": "c", "content": value}]}
    as_block = user([{"type": "tool_result", "tool_use_id": "c", "content": value}])
    for path, fields in {
        CHAT: as_message,
        "/api/chat": as_message,
        MESSAGES: {"messages": history + as_block},
        RESPONSES: {"input": [*history, {"type": "function_call_output", "call_id": "c", "output": value}]},
    }.items():
        served.post(path, fields)
        assert f"<tool_response>\n{json.dumps(value)}\n</tool_response>" in served.prompt


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/api/generate", {"system": "S", "images": ["AA=="]}, '"images[0] is image'),
        (
            MESSAGES,
            {"system": "S", "messages": user([{"type": "tool_result", "tool_use_id": "c"}, IMAGE])},
            "messages[0].content[1] is image",
        ),
        (
            CHAT,
            {"messages": [*user("Hi"), YES], "continue_final_message": True, "guided_regex": "a"},
            "continue_final_message asks to continue",
        ),
        (CHAT, {"messages": user(42)}, "messages[0].content must be a string"),
        (
            CHAT,
            {"messages": user([{"type": "text", "content": "Hi"}])},
            "messages[0].content must be a string",
        ),
        (MESSAGES, {"messages": user([{"type": "text"}])}, "content[0].text is required"),
        (RESPONSES, {"input": user([{"type": "input_text"}])}, "content[0].text is required"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0].id is"),
        (RESPONSES, {"input": [*user("Hi"), {"type": "compaction_trigger"}]}, "not supported"),
        (
            RESPONSES,
            {"tools": [MAPS, MAPS | {"name": "b"}], "tool_choice": {"type": "function", "name": "visit"}},
            "several namespaces",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(served, path, fields, words):
    response = served.client.post(path, json=bodies("Hi")[path] | fields)
    assert response.status_code == 400 and words in response.text


@pytest.mark.parametrize(
    ("path", "fields", "budget"),
    [
        (CHAT, {"thinking_budget_tokens": 2}, 2),
        (CHAT, {"reasoning_budget_tokens": 2, "reasoning_effort": "low"}, 2),
        (RESPONSES, {"reasoning": {"effort": "low"}}, 1024),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 1024),
        ("/api/chat", {"think": "low"}, 1024),
        *((path, {"thinking": {"type": "enabled"}}, None) for path in (CHAT, RESPONSES, MESSAGES)),
    ],
)
def test_every_protocols_effort_and_budget_reach_the_engine(served, path, fields, budget):
    served.post(path, fields)
    assert (served.last.request.thinking_budget, served.last.prompt.in_reasoning) == (budget, True)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "visit", "namespace": "maps"},
        {"type": "function", "name": "visit"},
        {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "maps"}, {"type": "web_search"}]},
        {"type": "allowed_tools", "tools": [{"type": "function", "name": "visit", "namespace": "maps"}]},
    ],
)
def test_tool_choice_narrows_the_reply_and_leaves_the_prompt_alone(served, choice):
    asked = {"input": "visit", "tools": [FLAT_WEATHER, MAPS], "max_output_tokens": 0}
    served.post(RESPONSES, asked)
    free = served.prompt
    served.post(RESPONSES, asked | {"tool_choice": choice})
    assert (served.prompt, list(served.last.tools.callable)) == (free, ["maps__visit"])


@streamed_or_not
def test_stored_replies_give_the_prompt_of_the_whole_history(served, stream):
    tools = [FLAT_WEATHER]
    first = served.respond(stream, input="Hi", instructions="Not carried over.")
    second = served.respond(stream, input="weather", previous_response_id=first.id, tools=tools)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "ok"}
        for item in second.output[1:]
    ]
    prompts = set()
    for form in (
        lambda item: item.to_dict(warnings=False),
        lambda item: {"type": "item_reference", "id": item.id},
    ):
        history = [*user("Hi"), *map(form, first.output), *user("weather"), *map(form, second.output)]
        served.respond(stream, input=history + results, tools=tools)
        prompts.add(served.prompt)
    third = served.respond(stream, input=results, previous_response_id=second.id, tools=tools)
    assert prompts == {served.prompt} and "Rome" in served.prompt
    assert (third.previous_response_id, third.output_text) == (second.id, "Fine.")


def test_a_reply_made_with_store_false_is_not_kept(served):
    reply = served.respond(input="Hi", store=False)
    for fields in (
        {"previous_response_id": reply.id, "input": "Hi"},
        {"input": [{"id": reply.output[0].id}]},
    ):
        with pytest.raises(openai.BadRequestError, match="not stored"):
            served.respond(**fields)


@streamed_or_not
def test_a_custom_tool_gets_its_text_whole_or_not_at_all(served, stream):
    asked = {"input": "patch", "tools": [CUSTOM], "reasoning": {"effort": "none"}}
    reply = served.respond(stream, **asked)
    (call,) = reply.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    served.respond(input=[output], tools=[CUSTOM], previous_response_id=reply.id)
    assert REPLIES["patch"] in served.prompt and "start: /.+/" in served.prompt
    cut = served.respond(stream, **asked, max_output_tokens=25)
    assert (cut.status, cut.output) == ("incomplete", [])


def test_a_tool_that_the_clients_search_found_can_be_called(served):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    call = served.respond(input="search", tools=tools).output[-1]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "maps"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [MAPS]}
    reply = served.respond(input=[*user("search"), call.to_dict(), found, *user("visit")], tools=tools)
    assert (reply.output[-1].namespace, reply.output[-1].name) == ("maps", "visit")
    assert "<function=tool_search>" in served.prompt and "Tools found: maps__visit" in served.prompt


@pytest.mark.parametrize(
    ("headers", "stream", "status"),
    [
        ({"originator": "codex_exec"}, True, 200),
        ({"user-agent": "codex_cli_rs/0.177.3"}, True, 200),
        ({"originator": "codex_exec"}, False, 400),
        ({}, True, 400),
    ],
)
def test_only_codex_is_told_of_an_overlong_prompt_in_a_stream(served, headers, stream, status):
    response = served.client.post(RESPONSES, json={"input": "x" * 5000, "stream": stream}, headers=headers)
    last = frames(response.text)[-1]
    assert (response.status_code, last.get("type", "response.failed")) == (status, "response.failed")
    assert last.get("response", last)["error"]["code"] == "context_length_exceeded"
