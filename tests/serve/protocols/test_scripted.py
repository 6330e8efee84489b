"""Replies written out in advance, through every protocol, with the vendors' clients."""

import pytest

import hybrid
from tests.support import scripted
from tests.support.protocols import PROTOCOLS, WEATHER, call, user
from tests.support.scripted import REASONING, Script
from tests.support.servers import serving


def tool(name, **types):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}


def markup(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


TOOLS = [
    WEATHER,
    tool("save", path="string", text="string"),
    tool("book", seats="integer", price="number", window="boolean", names="array", extras="object"),
    tool("ping"),
]
OSLO, IN_OSLO = markup("get_weather", city="Oslo"), call("get_weather", {"city": "Oslo"})
WIDE = 'Žluťoučký 日本語 🦙 "quoted" \\n \u2028 end'
FRAMES = "one\n\ndata: [DONE]\n\nevent: error\r\ntwo"
CODE = 'if a < b and c > d:\n\n    print("<b>\\n</b>")\n'
FENCED = f"A call looks like this:\n```\n{OSLO}\n```\nThat is all."
TILDES = FENCED.replace("```", "~~~")
MANUAL = f"{OSLO}\n{markup('ping')}\n".replace("\n", "\r\n")

# For each message: what the model writes, then the text and the calls that a client must get.
CASES = {
    "words": ("It is mild.", "It is mild.", []),
    "wide characters": (WIDE, WIDE, []),
    "text like a stream's frames": (FRAMES, FRAMES, []),
    "text like the start of a tag": ("a <tool> b <tool_c", "a <tool> b <tool_c", []),
    "a quoted call": (FENCED, FENCED, []),
    "a call between tildes": (TILDES, TILDES, []),
    "a stray end of reasoning": ("</think>\n\nHi", "Hi", []),
    "spare closing tags": (
        OSLO.replace("</parameter>", "</parameter>\n</parameter>") + "\n</tool_call>",
        "",
        [IN_OSLO],
    ),
    "a file of calls": (
        markup("save", text=MANUAL, path="a"),
        "",
        [call("save", {"text": MANUAL, "path": "a"})],
    ),
    "broken JSON": (
        markup("book", names='["f("a", "b")"]'),
        "",
        [call("book", {"names": '["f("a", "b")"]'})],
    ),
    "a call": (OSLO, "", [IN_OSLO]),
    "a call in whole tags": (["<tool_call>", OSLO[11:-12], "</tool_call>"], "", [IN_OSLO]),
    "words and a call": (f"I will look.\n\n{OSLO}", "I will look.", [IN_OSLO]),
    "two calls": (f"{OSLO}\n{markup('ping')}", "", [IN_OSLO, call("ping", {})]),
    "typed values": (
        markup("book", seats=2, price=9.5, window=True, names='["Åsa", "Bo"]', extras='{"bag": null}'),
        "",
        [call("book", dict(seats=2, price=9.5, window=True, names=["Åsa", "Bo"], extras={"bag": None}))],  # noqa: C408
    ),
    "strings like other values": (
        markup("save", path="007", text='{"a": true}'),
        "",
        [call("save", {"path": "007", "text": '{"a": true}'})],
    ),
    "code as a value": (
        markup("save", path=WIDE, text=CODE),
        "",
        [call("save", {"path": WIDE, "text": CODE})],
    ),
}
UNCLOSED = {"a call before the reasoning is closed": Script(OSLO, f"{REASONING}\n\n{OSLO}")}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    replies = {message: written for message, (written, _, _) in CASES.items()} | UNCLOSED
    path = scripted.build(tmp_path_factory.mktemp("scripted") / "model.gguf", replies)
    with serving(lambda: hybrid.load(path, gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("thinking", [False, True], ids=["plain", "thinking"])
def test_a_client_gets_the_reasoning_text_and_calls_that_the_model_wrote(url, protocol, stream, thinking):
    for message, (_, text, calls) in (CASES | dict.fromkeys(UNCLOSED, CASES["a call"])).items():
        answer = protocol.ask(url, user(message), TOOLS, thinking, stream)
        assert (answer.reasoning, answer.content, answer.calls, answer.finish) == (
            REASONING if thinking else "",
            text,
            calls,
            protocol.called if calls else protocol.stop,
        ), message
        assert len(set(answer.ids)) == len(answer.ids)


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_a_strict_tool_leaves_prose_and_quoted_calls_alone(url, protocol):
    tools = [*TOOLS[:1], *({**each, "function": each["function"] | {"strict": True}} for each in TOOLS[1:])]
    # A scripted model cannot write a constrained call: a grammar allows one tokenisation of forced text.
    for message in ("a call between tildes", "a stray end of reasoning"):
        answer = protocol.ask(url, user(message), tools, True, True)
        assert (answer.content, answer.calls) == CASES[message][1:], message


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_a_scripted_model_keeps_to_its_text_when_sampled(tmp_path, backend):
    path = scripted.build(tmp_path / "model.gguf", {"echo": "aaaa aaaa", "": "Pardon?"}, token_bytes=1)
    with hybrid.load(path, gpu=False, backend=backend, cache_disk=0) as session:
        replies = [session.chat(message, temperature=2, seed=1) for message in ("echo", "anything else")]
    assert [(r.reasoning, r.text) for r in replies] == [(REASONING, "aaaa aaaa"), (REASONING, "Pardon?")]
