import json
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.events import Reasoning, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Constraint, Request
from hybrid.text.parse import TOOL_PARSERS, ReplyParser
from hybrid.text.tools import resolve_tools


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"Count": {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("weather", city=STRING, days=INTEGER),
    tool("write", text=STRING, path=STRING, edits={"type": "array"}),
    tool("clock"),
]
PARIS = ("weather", {"city": "Paris", "days": 3})


def xml(name, **arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALL = xml("weather", city="Paris", days=3)


@dataclass
class Parsed:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments): parsed if the call ended, else as written
    reasoning: str = ""
    stop: str | None = None


def parser_for(form="qwen3_coder", thinking=False, **fields):
    request = Request(**{"messages": [], "tools": TOOLS} | fields)
    return ReplyParser(request, resolve_tools(request), form, thinking)


def run(chunks, cut_off=False, **options):
    """Folds the pieces, checking that they come in an order that makes sense."""
    parser, result, is_open = parser_for(**options), Parsed(), False
    for piece in [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(cut_off):
        assert getattr(piece, "text", "none").encode()
        assert is_open == isinstance(piece, ToolArguments | ToolEnd)
        match piece:
            case Reasoning(text):
                assert not result.text and not result.calls
                result.reasoning += text
            case Text(text):
                result.text += text
            case ToolStart(index, name):
                assert index == len(result.calls)
                result.calls.append((name, ""))
                is_open = True
            case ToolArguments(index, text):
                result.calls[index] = (result.calls[index][0], result.calls[index][1] + text)
            case ToolEnd(index):
                arguments = json.loads(result.calls[index][1], parse_constant=pytest.fail)
                assert isinstance(arguments, dict)
                result.calls[index], is_open = (result.calls[index][0], arguments), False
    assert cut_off or not is_open
    assert parser.calls == len(result.calls) - is_open
    result.stop = parser.stop
    return result


def parse(text, **options):
    whole = run([text], **options)
    assert run(text, **options) == whole
    return whole


def test_the_oracles_replies_parse_as_it_says(oracle):
    script = json.loads((oracle / "scripted.json").read_bytes())
    for case in script["cases"].values():
        calls = [(call["name"], call["arguments"]) for call in case["calls"]]
        assert parse(case["raw_plain"], tools=script["tools"]) == Parsed(case["content"], calls)
        thought = parse(case["raw_thinking"], tools=script["tools"], thinking=True)
        assert thought == Parsed(case["content"], calls, case["reasoning"])


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("\nHm.\n\nYes.\n</think>\n\n  Hi\n", Parsed("  Hi\n", [], "Hm.\n\nYes.")),
        ("<think>\nHm.</think> Hi", Parsed("Hi", [], "Hm.")),
        ("Hm. </think>\nHi", Parsed("Hi", [], "Hm.")),
        ("</think>\n\nUse </think> or <think>", Parsed("Use </think> or <think>")),
        ("A </think> or `</think>`.\n</think>\n\nHi", Parsed("Hi", [], "A </think> or `</think>`.")),
        ("Use <tool_call> now.\n</think>\n\nHi", Parsed("Hi", [], "Use <tool_call> now.")),
        (f"Like:\n{CALL}\nNo.\n</think>\n\nHi", Parsed("Hi", [], f"Like:\n{CALL}\nNo.")),
        (f"Hm.\n\n{CALL}", Parsed("", [PARIS], "Hm.")),
        (f"Hm.\n{CALL}\n</think>\n\n", Parsed("", [PARIS], "Hm.")),
        ("Hm.\n</thi", Parsed("", [], "Hm.\n</thi")),
    ],
)
def test_reasoning(raw, expected):
    assert parse(raw, thinking=True) == expected


def test_a_model_may_open_its_own_reasoning():
    assert parse("<think>\nHm.\n</think>\n\nHi") == Parsed("Hi", [], "Hm.")


@pytest.mark.parametrize(
    "text",
    [
        " Wrap it in <tool_call> tags. \n",
        "<think> is a tag",
        "Ends in <tool_c",
        "<tool_call>\n<function=wea",
        "Start with <tool_call><function=weather> and go on.",
        "Write `<function=clock></function>`.",
        "Say <tool_call><function=NAME><parameter=KEY> and so on.",
        f"For example:\n```xml\n{CALL}\n```\n",
        "<function=other></function>",
        "<tool_call>\nweather in Paris\n</tool_call>",
        '<tool_call>{"city": "Paris"}</tool_call>',
    ],
)
@pytest.mark.parametrize("form", TOOL_PARSERS)
def test_a_mention_survives_whole(text, form):
    assert parse(text, form=form) == parse(text, form=form, cut_off=True) == Parsed(text)


def test_text_around_calls():
    expected = Parsed("First.\n\nThen.", [PARIS, ("clock", {}), ("other", {"a": 1})])
    assert parse(f"First.\n\n{CALL}\n{xml('clock')}\nThen.\n{xml('other', a=1)}\n") == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<tool_call>\n", ""),
        ("\n</tool_call>", ""),
        ("\n</function>", ""),
        ("\n</function>\n</tool_call>", ""),
        ("\n</parameter>\n</function>\n</tool_call>", ""),
        ("\n</parameter>", ""),
        ("</tool_call>", "</tool_"),
        ("\n", ""),
        ("\n", "\r\n"),
        ("</function>", "</functon>"),
        ("</parameter>", "</parameters>"),
        ("</parameter>", "</parameter"),
        *(
            (f"{before}</parameter>", f"{before}{tag}")
            for before in ("", "Paris\n", "3\n")
            for tag in (
                "</parameter1>",
                "</parameter/>",
                "</parameter=x>",
                "</Parameter>",
                "</argument>",
                "<parameter/>",
            )
        ),
        ("\n</parameter>", "</parameter_2>"),
        ("Paris\n</parameter>", "Paris\n</city>"),
        ("3\n</parameter>", "3</days>"),
        ("Paris\n</parameter>", "Paris"),
        ("Paris\n</parameter>\n", "Paris"),
        ("</parameter>", "</parmeter>"),
        ("</parameter>", "</parameter1>\n</parameter>"),
        ("</parameter>", "</parameter>\n</other>"),
        ("</function>", "</weather>"),
        ("</function>\n</tool_call>", "</invoke>"),
        ("</function>", "</function_invocation>"),
        ("</parameter>\n</function>", "</function_invocation>"),
        ("</function>\n</tool_call>", "</function_invocation>"),
        ("3\n</parameter>", "3\n</parameter>\n</parameter>"),
        (">\n<", ">\n\n  <"),
        ("<function=", "function="),
        ("=weather>", '="weather">'),
        ("=weather>", ' name="weather">'),
        ("=weather>", "=weather"),
        ("=city>", "=city"),
        ("=days>", " = days >"),
        (CALL[31:-24], '{"city": "Paris", "days": 3}\n'),
        (CALL, hermes("weather", city="Paris", days=3)),
    ],
)
def test_slips_in_the_markup_are_mended(old, new):
    assert old in CALL
    assert parse(CALL.replace(old, new)) == Parsed("", [PARIS])


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"days": 3, "city": "Paris"}, "name": "weather"}\n</tool_call>',
        '{"name":"weather","parameters":{"city":"Paris","days":"3"}}</tool_call>',
        "{'name': 'weather', 'arguments': {'city': 'Paris', days: 3,},}\n</tool_call>",
        '{"name": "weather", "arguments": "{\\"city\\": \\"Paris\\", \\"days\\": 3}"}\n</tool_call>',
        '{"name": "weather", "arguments": {"city": "Paris", "days": 3}\n</tool_call>',
        '{"name": "weather", "arguments": {"city": "Paris", "days": 3}}}\n</tool_call>',
        '{"name": "weather", "arguments": {"city": "Paris", "days": 3}}',
    ],
)
def test_slips_in_json_calls_are_mended(body):
    assert parse(f"<tool_call>\n{body}", form="hermes") == Parsed("", [PARIS])


@pytest.mark.parametrize(
    "text",
    [
        '<parameter name="a">1</parameter>\n<parameter name="b">\n2\n</parameter>\n<parameter name="c"/>',
        "<parameters>\n</parameters>",
        "a\n</think>\n\nb",
    ],
)
def test_markup_in_a_string_survives_after_unclosed_reasoning(text):
    expected = Parsed("", [("write", {"text": text, "path": "a"})], "Hm.")
    assert parse("Hm.\n" + xml("write", text=text, path="a"), thinking=True) == expected


@pytest.mark.parametrize("text", ["", "a", "a\r\nb\r\n", "\r\na\r\r"])
def test_markup_with_crlf_loses_only_its_framing(text):
    raw = xml("write", text="@", path="p").replace("\n", "\r\n").replace("@", text)
    assert parse(f"{raw}\r\n{raw}") == Parsed("", [("write", {"text": text, "path": "p"})] * 2)


def test_json_strings_are_mended():
    raw = (
        '<tool_call>{"name": "write", "arguments": {"text": "a\n"b" \\d\\ud83e\\udd99\\ud800", "path": 007}}'
    )
    assert parse(raw, form="hermes").calls == [("write", {"text": 'a\n"b" \\d🦙\ufffd', "path": "007"})]
    assert parse('<tool_call>{"name": "clock"}</tool_call>', form="hermes") == Parsed("", [("clock", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, " -3 ", -3),
        (INTEGER, '"3"', 3),
        (INTEGER, "3.0", 3),
        (INTEGER, "007", 7),
        (INTEGER, "12345678901234567890123", 12345678901234567890123),
        (INTEGER, "three", "three"),
        ({"type": "int"}, "3", 3),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "FALSE", False),
        ({"$ref": "#/$defs/Count"}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "3", 3),
        ({"$ref": "#/properties/x"}, "3", 3),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"oneOf": [STRING, INTEGER]}, "3", 3),
        ({"oneOf": [STRING, INTEGER]}, "007", "007"),
        ({"enum": ["None", "1", None]}, "None", "None"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array"}, "['a', True, None,]", ["a", True, None]),
        ({"type": "array"}, '"[1]"', [1]),
        ({"type": "array"}, "[1] and [2]", "[1] and [2]"),
        ({"type": "object"}, '{\n  "k": {"a": []}\n}', {"k": {"a": []}}),
        ({"type": "object"}, "{broken", "{broken"),
        ({"type": ["string", "array"]}, "[see above]", "[see above]"),
        ({"type": ["string", "array"]}, "['a']", ["a"]),
        ({}, '{"k": 1}', {"k": 1}),
        ({}, "Paris", "Paris"),
        (True, "1.5", 1.5),
    ],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, value):
    [(_, arguments)] = parse(xml("f", x=text), tools=[tool("f", x=schema)]).calls
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "text",
    [
        *("", "\n", "\n\n a \n\n", "007", "true", "null", '"quoted"', '{"a": 1}', "a\\n\r\n\t\0🦙"),
        *("</parameter>", "a\n</parameter>\nb", "a\n</function>\nb", "</tool_call>", "\n</think>\n"),
        *(
            "a\n<parameter=other>\nb",
            "a\n</function>\n</tool_call>",
            "a\n</parameter>\n</function>\n</tool_call>\nb",
        ),
        f"Call it so:\n{CALL}\n{CALL}",
        f"Or so:\n{xml('clock')}\n{CALL}\n{xml('clock')}",
        *("\r\na\r\n", "a\r"),
    ],
)
def test_a_string_stays_exactly_itself(text):
    for form, write in (("qwen3_coder", xml), ("hermes", hermes)):
        for arguments in ({"text": text, "path": "p"}, {"path": "p", "text": text}):
            parsed = parse(f"{write('write', **arguments)}\n{write('clock')}", form=form)
            assert parsed == Parsed("", [("write", arguments), ("clock", {})])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(max_examples=50)
@given(st.text(), st.lists(JSON, max_size=4))
def test_any_arguments_come_back(text, edits):
    expected = [("write", {"text": text, "edits": edits})]
    assert parse(xml("write", text=text, edits=json.dumps(edits))).calls == expected
    assert parse(hermes("write", text=text, edits=edits), form="hermes").calls == expected


@pytest.mark.parametrize(
    ("form", "raw"),
    [
        ("qwen3_coder", xml("write", text="if a < b:\n" * 900)),
        ("qwen3_coder", xml("write", path="a.py", text="if a < b:\n" * 900)),
        ("hermes", hermes("write", path="a.py", line=3, text='if a < "b":\n' * 900)),
    ],
    ids=["first", "second", "hermes"],
)
def test_a_long_string_streams_and_little_is_held(form, raw):
    parser, streamed = parser_for(form), 0
    for at in range(0, len(raw) - 100, 10):
        streamed += sum(
            len(piece.text) for piece in parser.feed(raw[at : at + 10]) if isinstance(piece, ToolArguments)
        )
        assert streamed > at - 300
    assert not parser.calls


@pytest.mark.parametrize(("form", "raw"), [("qwen3_coder", CALL), ("hermes", hermes("weather", **PARIS[1]))])
def test_a_call_that_is_cut_off_has_no_end_and_invents_nothing(form, raw):
    for end in range(len(raw) + 1):
        parsed = parse(raw[:end], form=form, cut_off=True)
        if not parsed.calls:
            assert parsed.text == raw[:end]
        elif isinstance(arguments := parsed.calls[0][1], str):
            assert json.dumps(PARIS[1]).startswith(arguments.partition("\\n")[0])
        else:
            assert end >= len(raw) - len("\n</tool_call>") and parsed == Parsed("", [PARIS])


def test_stop_strings_match_only_in_the_answer():
    raw = f"END\n</think>\n\na EN{xml('write', text='END')} b END c"
    expected = Parsed("a EN b ", [("write", {"text": "END"})], "END", "END")
    assert parse(raw, thinking=True, stop=["END"]) == expected
    assert parse(f"a END\n{CALL}", stop=["END"]) == Parsed("a ", stop="END")
    assert parse("a\nb", stop=["\n"]) == Parsed("a", stop="\n")


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string(text, stops):
    parsed = parse(text, stop=stops)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    assert parsed.text + (parsed.stop or "") == (text[: ends[0]] if ends else text)


@pytest.mark.parametrize(
    "fields", [{"messages": None, "prompt": "a"}, {"tools": []}, {"tool_choice": "none"}], ids=str
)
def test_calls_are_text_where_none_can_be_made(fields):
    assert parse(f" {CALL}\n", **fields) == Parsed(f" {CALL}\n")


def test_raw_and_constrained_output_is_left_as_it_is():
    raw = "<think>\na\n</think>\n\nb "
    assert (
        parse(raw, messages=None, prompt="a")
        == parse(raw, constraint=Constraint("regex", ".*"))
        == Parsed(raw)
    )
    assert parse("a\n</think>\n\n\nb", thinking=True, constraint=Constraint("regex", ".*")).text == "\nb"


def test_without_parallel_calls_the_first_ends_the_reply():
    assert parse(f"{CALL}\n{xml('clock')}", parallel_tool_calls=False) == Parsed("", [PARIS])


FRAGMENTS = [
    *("<think>", "</think>", "\n</think>\n\n", "<tool_call>", "</tool_call>", "</function>", "</parameter>"),
    *(
        "<function=write>",
        "<function=x>",
        "<parameter=text>",
        "<parameter=edits>",
        "<parameter=days>",
        "<",
        "</",
    ),
    *(
        "<tool_call>\n<function=write>\n<parameter=text>\n",
        "\n</parameter>\n",
        "<parameter=edits>\n[" + "1, " * 70,
    ),
    *(
        '<tool_call>\n{"name": "write", "arguments": {',
        '"name"',
        '"arguments"',
        '"text": ',
        '"edits": ',
        CALL,
    ),
    *(
        "{",
        "}",
        "[",
        "]",
        '"',
        "'",
        ":",
        ",",
        "\\",
        "\\ud83e",
        "\n",
        "\n",
        " ",
        " " * 70,
        "`",
        "```\n",
        "a",
        "1",
    ),
    "END",
]
OPTIONS = st.fixed_dictionaries(
    {
        "form": st.sampled_from(list(TOOL_PARSERS)),
        "thinking": st.booleans(),
        "cut_off": st.booleans(),
        "stop": st.sampled_from([(), ("END", "\n\n")]),
        "tool_choice": st.sampled_from(["auto", "auto", "required"]),
    }
)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.integers(2, 9), OPTIONS)
def test_any_output_parses_alike_however_it_is_chunked(fragments, size, options):
    text = "".join(fragments)
    parsed = parse(text, **options)
    assert run(fragments, **options) == parsed
    assert run([text[at : at + size] for at in range(0, len(text), size)], **options) == parsed
    if not (parsed.calls or parsed.stop or "think>" in text or options["thinking"]):
        assert parsed.text == text
