"""The parser never invents a call or changes a value."""

import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hybrid.text.prompt.template import Template
from tests.hybrid.text.test_parse import CALL, JSON, PARIS, STRING, Parsed, hermes, parse, tool, xml
from tests.support.vocabulary import QWEN

TYPES = {"text": "string", "path": "string", "count": "integer", "on": "boolean", "edits": "array"}
TOOLS = [
    tool("write", **{name: {"type": kind} for name, kind in TYPES.items()}),
    tool("weather", city=STRING, days={"type": "integer"}),
    tool("shell", command=STRING),
]
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
FORMS = pytest.mark.parametrize(("form", "call"), [("qwen3_coder", xml), ("hermes", hermes)])
ANY_TOOLS = pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
LONG = "Let me think. " * 170
CLOSE = "\n</parameter>\n</function>\n</tool_call>"


@FORMS
@ANY_TOOLS
def test_a_call_in_reasoning_counts_only_if_nothing_follows(form, call, tools):
    options = {"form": form, "tools": tools, "thinking": True}
    remove, weather = call("shell", command="rm -r build"), call("weather", **PARIS[1])
    for thought in (f"{remove}\nbut no.", f"I could {remove} but no. {LONG}Done.", f"Hm.\n{remove}"):
        for gap in ("\n</think>\n\n", "</think>"):
            assert parse(f"{thought}{gap}I will not.", **options) == Parsed("I will not.", [], thought)
        assert parse(f"{thought}\n</think>\n\n{weather}", **options) == Parsed("", [PARIS], thought)
        assert parse(thought, **options, cut_off=True) == Parsed("", [], thought)
    for ending in ("", "\n</think>\n\n"):
        thought = f"{remove}\nbut no."
        assert parse(thought + ending, **options) == Parsed("", [], thought)
        both = f"{thought}\n{weather}\n{weather}{ending}"
        assert parse(both, **options) == Parsed("", [PARIS, PARIS], thought)
    begun = remove[: remove.index("build")] + "no"
    assert parse(f"{begun}\n</think>\n\n{weather}", **options) == Parsed("", [PARIS], begun)


@FORMS
@ANY_TOOLS
def test_a_call_in_any_kind_of_code_is_text(form, call, tools):
    example = call("shell", command="rm -r build")
    line = example.replace("\n", "")
    for block in (
        *(f"{fence}xml\n{example}\n{fence}" for fence in ("```", "~~~", "~~~~~")),
        f"~~~\n{example}\n{LONG}\n~~~",
        f"````md\n```\n{example}\n```\n{example}\n````",
        f"~~~\n```\n{example}\n~~~",
        f"```\r\n{example}\r\n```\r",
        f"1. ```\n{example}\n   ```",
        f"<pre>\n{example}\n</pre>",
        f"<blockquote>\n{example}\n</blockquote>",
        f"<!--\n{example}\n-->",
        f"Not this: <!-- as in {example} --> or <![CDATA[{line}]]>",
        f"<!-- a\n--> b <!--\n{example}\n-->",
        *(re.sub("(?m)^", prefix, example) for prefix in ("    ", "\t", "> ")),
        f"Write ``a {line}`` or `{example}`.",
    ):
        text = f"For example:\n\n{block}\n\nThat is all."
        assert parse(text, form=form, tools=tools) == Parsed(text)
        assert parse(f"{text}\n{call('weather', **PARIS[1])}", form=form, tools=tools) == Parsed(
            text, [PARIS]
        )


@FORMS
def test_code_that_is_never_closed_hides_no_final_call(form, call):
    raw = f"So:\n```\nls\n{call('write', text='```' + chr(10))}"
    assert parse(raw, form=form) == Parsed("So:\n```\nls", [("write", {"text": "```\n"})])
    assert parse(f"{raw}\nAnd so on.", form=form) == Parsed(f"{raw}\nAnd so on.")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('[{"old": "x = 1", "new": "log("done")"}]', [{"old": "x = 1", "new": 'log("done")'}]),
        ('["say "hi"", "b"]', ['say "hi"', "b"]),
        ('["\\d+\\.txt"]', ["\\d+\\.txt"]),
        ("[{'a': 'it\\'s', b: (1, None),},]", [{"a": "it's", "b": [1, None]}]),
        (json.dumps(json.dumps([{"a": 'x\n"y"\\'}])), [{"a": 'x\n"y"\\'}]),
        (json.dumps(json.dumps(json.dumps(["\t"]))), ["\t"]),
        ('["print("a", "b")"]', None),
        ('[{"new": "d = {"a": "b", "c": 1}"}]', None),
        ('[{"new": "x["a"]"}, {"new": "y"}]', None),
        ('["a" "b"]', None),
        ('["C:\\new\\dir"]', None),
        ("[1 2]", None),
        ("[1,, 2]", None),
        ("[undefined]", None),
        ("[NaN]", None),
    ],
)
def test_json_is_mended_only_where_it_has_one_reading(written, meant):
    expected = Parsed("", [("write", {"edits": meant or written}), PARIS])
    assert parse(f"{xml('write', edits=written)}\n{CALL}") == expected
    raw = hermes("write", edits="@").replace('"@"', written)
    assert parse(f"{raw}\n{hermes('weather', **PARIS[1])}", form="hermes") == expected


@pytest.mark.parametrize("written", ['"echo "a", "b"", "path": "p"', '"C:\\new\\dir"'])
def test_a_json_string_with_two_readings_is_handed_over_in_a_type_that_is_refused(written):
    raw = hermes("write", text="@").replace('"@"', written)
    assert parse(raw, form="hermes") == Parsed("", [("write", {"text": [written]})])


@pytest.mark.parametrize("newline", ["\n", "\r\n", ""])
@pytest.mark.parametrize("times", [2, 3])
def test_a_closing_tag_that_is_repeated_is_not_part_of_the_value(newline, times):
    raw = CALL.replace("\n</parameter>", "\n</parameter>" * times).replace("\n", newline)
    assert parse(raw + raw) == Parsed("", [PARIS, PARIS])


@pytest.mark.parametrize(
    "spare",
    [
        "\n</tool_call>",
        "</function>\n</tool_call>",
        CLOSE,
        "\n</think>\n\n",
        "\n</function_invocation>",
        "</invoke></tool_calls>",
        "\n</weather>",
    ],
)
@FORMS
def test_spare_closing_tags_are_dropped(form, call, spare):
    raw = call("weather", **PARIS[1])
    assert parse(f"{raw}{spare}\n", form=form) == Parsed("", [PARIS])
    assert parse(f"{raw}{spare}\n{raw}{spare}", form=form) == Parsed("", [PARIS, PARIS])
    assert parse(f"{raw}\n{raw}{spare}\nDone.", form=form) == Parsed("Done.", [PARIS, PARIS])


@pytest.mark.parametrize("tools", [[], TOOLS, STRICT], ids=["none", "free", "strict"])
def test_a_stray_end_of_reasoning_is_dropped_unless_it_is_quoted(tools):
    for raw, text in (("</think>\n\nHi", "Hi"), ("So.\n</think>\n\nHi", "So.\nHi"), ("Hi.</think>", "Hi.")):
        assert parse(raw, tools=tools) == Parsed(text)
    for text in ("Use </think> or `</think>`", "```\n</think>\n```"):
        assert parse(text, tools=tools) == Parsed(text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        f"Call it so:\n{CALL}\n{xml('shell', command='rm -r build')}\n",
        f"A <parameter=x> tag, as in\n{xml('write', path='a', text=CALL)}\nor\n{CALL}",
        f"a{CLOSE}\n{LONG}\n{CALL}\nb",
        "a\n<parameter=path>\nb",
        "a\n<parameter=edits>\nb",
        "a\n<parameter=edits>\n[1]\n</parameter>\nb",
        "<text>\na\n</text>",
        "<parameter1>\na\n</parameter1>",
        "Write <parameter=edits> there.",
        "a\n</parameter>\n<parameter=path>\nb",
        f"a\nb\n</parameter>\n<parameter=path>\n{LONG}",
        "So:\n<parameter=a>\n1\n</parameter>\n<parameter=text>\n2\n</parameter>\nend",
        '<parameter name="a">\n1\n</parameter>',
    ],
    ids=lambda text: repr(text[:40]),
)
def test_a_file_that_holds_markup_stays_exactly_itself(text, newline):
    text = text.replace("\n", newline)
    for arguments in ({"text": text, "path": "p"}, {"path": "p", "text": text}):
        assert parse(f"{xml('write', **arguments)}\n{CALL}") == Parsed("", [("write", arguments), PARIS])


def test_tags_that_different_values_mention_do_not_pair_up():
    first = {"text": "a\nthe <parameter=x> tag", "path": "and </parameter> too", "count": 1}
    second = {"text": "a\n</function>\n</tool_call>\nb"}
    raw = f"{xml('write', **first)}\n{xml('write', **second)}"
    assert parse(raw, tools=TOOLS) == Parsed("", [("write", first), ("write", second)])


def test_a_missing_closing_tag_is_mended_where_the_call_would_otherwise_be_invalid():
    weather = tool("weather", city=STRING, days={"type": "integer"})
    weather["function"]["parameters"]["required"] = ["city", "days"]
    assert parse(CALL.replace("\n</parameter>", "", 1), tools=[weather]) == Parsed("", [PARIS])
    assert parse(CALL.replace("3\n</parameter>", "3") * 2) == Parsed("", [PARIS, PARIS])


@pytest.mark.parametrize(
    "arguments", [{"text": "a\nb", "path": "p", "count": 1, "edits": [1]}, {"path": "p", "text": "a"}]
)
def test_a_declared_parameter_that_is_not_given_elsewhere_ends_the_value_before_it(arguments):
    parts = xml("write", **arguments).split("\n</parameter>")
    for at in range(1, len(arguments)):
        raw = "\n</parameter>".join(parts[:at]) + "\n</parameter>".join(parts[at:])
        assert parse(f"{raw}\n{CALL}", tools=TOOLS) == Parsed("", [("write", arguments), PARIS])


@pytest.mark.parametrize("text", ["<text>a</text>", "a\n</div>"])
def test_a_value_with_no_closing_tag_keeps_a_tag_of_its_own(text):
    assert parse(xml("write", text=text).replace("\n</parameter>", "")).calls == [("write", {"text": text})]


def test_a_comment_that_is_closed_or_only_mentioned_hides_no_call():
    for text in ("<!-- a -->", "Open one with `<!--`."):
        assert parse(f"{text}\n{CALL}\nDone.").calls == [PARIS]


@ANY_TOOLS
@pytest.mark.parametrize(
    "answer", ["So.", "So:\n```\nls\n```", "```sh\nls\n```\nUse `</think>`.", "```\n<think>\n</think>\n```"]
)
def test_a_fence_that_is_never_closed_does_not_hide_the_end_of_reasoning(tools, answer):
    for thought in ("```\n<think>\nHm.", "```\n<think>\na\n</think>\nb"):
        raw = f"{thought}\n</think>\n\n{answer}"
        assert parse(raw, tools=tools, thinking=True) == Parsed(answer, [], thought)
        assert parse(f"{raw}\n{CALL}", tools=tools, thinking=True) == Parsed(answer, [PARIS], thought)


TEMPLATE = Template(QWEN)
QUOTED = [
    CALL,
    CALL.replace("\n", "\r\n"),
    xml("clock"),
    xml("write", text=CALL),
    hermes("shell", command="ls"),
]
MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=write>", "</function>", "</parameter>", "<parameter=path>"),
    *("<parameter=x>", "<think>", "</think>", "```", "\n", "\n", "\r\n", " ", "a", '"', "\\", "<", CLOSE),
]
TEXT = st.lists(st.sampled_from(QUOTED + MARKUP) | st.text(max_size=5), max_size=6).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXT,
        "path": TEXT,
        "count": st.integers(),
        "on": st.booleans(),
        "edits": st.lists(JSON | TEXT, max_size=2),
    },
).flatmap(lambda arguments: st.permutations(list(arguments.items())).map(dict))


def is_ambiguous(value):
    """The cases that docs/tools.md lists, all of which need a tag outside any whole quoted call."""
    text = value if isinstance(value, str) else json.dumps(value)
    for call in sorted(QUOTED, key=len, reverse=True):
        text = text.replace(call, "<tool_call>whole")
    closes = r"</parameter>\s*(<parameter=|</function>|</tool_call>|<tool_call>|\Z)"
    return re.search(
        rf"{closes}|<function=\w+>\s*(<parameter|\Z)|(\A|\n)<parameter=path>|<parameter=path>(\r?\n|\Z)", text
    )


@settings(max_examples=100)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.sampled_from(["", "Writing."]))
def test_any_call_that_the_template_renders_parses_back_to_itself(calls, text):
    functions = [{"function": {"name": "write", "arguments": arguments}} for arguments in calls]
    reply = {"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": functions}
    expected = Parsed(text, [("write", arguments) for arguments in calls], "Hm.")
    as_json = "\n".join([f"Hm.\n</think>\n\n{text}", *(hermes("write", **each) for each in calls)])
    assert parse(as_json, tools=TOOLS, thinking=True, form="hermes") == expected
    assume(not any(is_ambiguous(value) for arguments in calls for value in arguments.values()))
    rendered = TEMPLATE.render({"messages": [{"role": "user", "content": "Go"}, reply]})
    assert (
        parse(rendered.partition("<think>\n")[2].removesuffix("<|im_end|>\n"), tools=TOOLS, thinking=True)
        == expected
    )


@FORMS
@ANY_TOOLS
def test_reasoning_is_found_however_its_tags_are_placed(form, call, tools):
    thought = f"Maybe {call('shell', command='rm -r build')} but no."
    expected, options = Parsed("I will not.", [], thought), {"form": form, "tools": tools}
    for ending in (" </think>\n\n", "\r\n</think>\r\n\r\n"):
        assert parse(f"{thought}{ending}I will not.", **options, thinking=True) == expected
    for opening in ("<think>", "<think>\n"):
        assert parse(f"{opening}{thought}\n</think>\n\nI will not.", **options) == expected


def test_a_tag_that_the_answer_mentions_does_not_finish_a_call_in_reasoning():
    begun, answer = "<tool_call>\n<function=shell>\n<parameter=command>\nrm\nNo.", "End with `</function>`."
    assert parse(f"{begun}\n</think>\n\n{answer}", tools=TOOLS, thinking=True) == Parsed(answer, [], begun)


@FORMS
@ANY_TOOLS
@pytest.mark.parametrize("block", ["So: ```xml\n@\n```", "See <code>@</code>", "See <pre>\n@\n</pre>"])
def test_a_block_may_open_at_the_end_of_a_sentence(form, call, tools, block):
    text = block.replace("@", call("shell", command="rm")) + "\nThat is all."
    assert parse(f"{text}\n{call('weather', **PARIS[1])}", form=form, tools=tools) == Parsed(text, [PARIS])


@pytest.mark.parametrize(
    "text",
    [
        "Qwen writes <think>...</think> first.",
        "So:\n<think>\nHm.\n</think>\nYes.",
        "The tag **</think>** or “</think>” ends it.",
        "I wrote <parameter=days>3</parameter> there.",
    ],
)
def test_a_closing_tag_that_is_shown_is_not_spare(text):
    assert parse(f"{CALL}\n{text}") == Parsed(text, [PARIS])


def test_a_stray_tag_after_a_sentence_is_dropped():
    assert parse("Done. </think>").text == "Done. "
    assert parse(f"{CALL}\nDone. </tool_call>") == Parsed("Done. ", [PARIS])


@pytest.mark.parametrize("written", ['["f("a") + ", " + g("b")"]', '[{"old": "x" new: "y"}]'])
def test_bare_quotes_neither_split_nor_join_strings(written):
    assert parse(xml("write", edits=written)).calls == [("write", {"edits": written})]


def test_json_that_quotes_many_calls_is_read_at_its_own_end():
    edits = [hermes("shell", command="rm")] * 20
    assert parse(hermes("write", edits=edits), form="hermes") == Parsed("", [("write", {"edits": edits})])


def test_each_of_many_calls_keeps_its_own_text():
    texts = ["a\nb", f"a\n{CALL}\nb", "a\n</parameter>\n<parameter=path>\nb", "c\nd"]
    raw = "\n".join(xml("write", text=text, path="p") for text in texts)
    assert parse(raw) == Parsed("", [("write", {"text": text, "path": "p"}) for text in texts])


@FORMS
@ANY_TOOLS
@pytest.mark.parametrize(
    "block",
    [
        "```md\n> ```\n@\n```",
        "~~~\n- ~~~\n@\n~~~",
        "It looks like ```xml\n@\n```",
        "Here it is. ```\n@\n```",
        'See <pre><code class="xml">\n@\n</code></pre>',
        "Hi.\n<think>\n@\nbut no.\n</think>",
        "<think> I could\n@\nbut no.\n</think>",
    ],
)
def test_a_block_opens_and_closes_only_where_a_reader_sees_it(form, call, tools, block):
    text = block.replace("@", call("shell", command="rm")) + "\nThat is all."
    assert parse(f"{text}\n{call('weather', **PARIS[1])}", form=form, tools=tools) == Parsed(text, [PARIS])


def test_a_call_may_follow_a_block_on_its_last_line():
    assert parse(f"Hi.\n<think>\nHm.</think>{CALL}\nDone.").calls == [PARIS]


@FORMS
@ANY_TOOLS
def test_a_whole_reply_that_reasoning_quotes_does_not_end_it(form, call, tools):
    thought = f"It goes:\n```\n<think>\nHm.\n</think>\n\n{call('shell', command='rm')}\n```\nYes."
    options = {"form": form, "tools": tools, "thinking": True}
    assert parse(f"{thought}\n</think>\n\nSo.", **options) == Parsed("So.", [], thought)
    for thought in ("```\nls", "```\n<think>\n```\n```\nls"):
        assert parse(f"{thought}\n</think>\n\nSo.", **options) == Parsed("So.", [], thought)


@pytest.mark.parametrize(
    "text",
    [
        '<parameter name="a">x</parameter>\n<parameter name="count">3</parameter>\n',
        '<a>\n  <parameter name="a">\n    x\n  </parameter>\n  <parameter name="on">1</parameter>\n</a>',
        "<parameter=a>x</parameter>\n<parameter=b>y</parameter>\nend",
        "<function>\n<parameter>\nx\n</parameter>\n</function>",
        '<function name="f">\n  <parameter name="x">1</parameter>\n</function>\n',
        '<function name="f">\n  <parameter name="x"/>\n</function>\n' * 2,
        "<parameter>\n<param>\nx\n</param>\n</parameter>",
        "<function>\n<param>\nx\n</param>\n</function>",
    ],
    ids=lambda text: repr(text[:40]),
)
def test_xml_whose_elements_have_the_markups_names_stays_exactly_itself(text):
    for arguments in ({"text": text, "path": "p"}, {"path": "p", "text": text}):
        raw = f"{xml('write', **arguments)}\n{CALL}"
        assert parse(raw, tools=TOOLS) == Parsed("", [("write", arguments), PARIS])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('[("a")]', None),
        ("[(1), 2]", None),
        ("[([1, 2])]", None),
        ("[(1,), (), ((1, 2),)]", [[1], [], [[1, 2]]]),
    ],
)
def test_round_brackets_make_a_list_only_where_they_make_a_tuple(written, meant):
    assert parse(xml("write", edits=written)).calls == [("write", {"edits": meant or written})]
