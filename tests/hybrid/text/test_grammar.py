import contextlib
import json
import re
from contextvars import Context

import numpy as np
import pytest
from jsonschema import Draft202012Validator

import hybrid
from hybrid.errors import RequestError
from hybrid.events import Text, ToolArguments, ToolEnd, ToolStart
from hybrid.reply import fold
from hybrid.request import Constraint, Request, Sampling
from hybrid.text.grammar import GrammarCompiler
from hybrid.text.meter import Abandoned, meter
from hybrid.text.parse import TOOL_PARSERS, ReplyParser
from hybrid.text.tokenizer import Tokenizer
from hybrid.text.tools import resolve_tools
from tests.support.vocabulary import QWEN, metadata

TOKENIZER = Tokenizer(metadata())
COMPILERS = {form: GrammarCompiler(TOKENIZER, form) for form in TOOL_PARSERS}
END = min(TOKENIZER.end_tokens)
HI = [{"role": "user", "content": "Hi"}]
SHORT = {"type": "string", "minLength": 1, "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SCHEMAS = [
    record(name=SHORT, age=DIGIT, on={"type": "boolean"}),
    record(["unit"], unit={"enum": ["1", "null", 'a "b"']}, note={"anyOf": [SHORT, {"type": "null"}]}),
    record(code={"type": "string", "pattern": "^[A-C]{2}$"}, day={"type": "string", "format": "date"}),
    record(either={"anyOf": [SHORT, DIGIT]}, tags={"type": "array", "items": SHORT, "maxItems": 2}),
    record(a={"$ref": "#/$defs/Point"}, b={"$ref": "#/properties/a"}) | {"$defs": {"Point": record(x=DIGIT)}},
    {"anyOf": [record(a=DIGIT), record(b=SHORT)]},
    record(),
]


def tools_of(*schemas, **more):
    functions = ({"name": f"f{index}", "parameters": schema, **more} for index, schema in enumerate(schemas))
    return [{"type": "function", "function": function} for function in functions]


def grammar_of(request, form):
    return COMPILERS[form].compile(request, resolve_tools(request))


def compiled(form="qwen3_coder", **fields):
    return grammar_of(Request(messages=HI, **fields), form)


def allowed(matcher):
    logits = np.zeros(TOKENIZER.size, np.float32)
    matcher.mask(logits)
    return np.flatnonzero(logits == 0)


def accepts(grammar, text):
    matcher = grammar.fresh()
    for token in TOKENIZER.encode(text):
        if token not in allowed(matcher):
            return False
        matcher.accept(token)
    return END in allowed(matcher)


def xml(name, **arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


WRITERS = pytest.mark.parametrize(("form", "call"), [("qwen3_coder", xml), ("hermes", hermes)])
PAIR = record(["a"], a=DIGIT, b={"type": "string"})


def test_a_free_request_has_no_grammar():
    assert compiled(tools=tools_of(PAIR)) is None
    assert compiled(tools=tools_of(PAIR, strict=True), tool_choice="none") is None


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "object"}, '{"a": [1, "é"]}', "[1]"),
        ("json", json.dumps(DIGIT), "7", "17"),
        ("json", {}, "null", "\nnull"),
        ("regex", "\\d+/é\n", "12/é\n", "12/é"),
        ("regex", "^a|b$", "b", "ab"),
        ("choice", ["yes", "yes.\n", 'a "b" 🦙', "<|im_end|>"], 'a "b" 🦙', "ye"),
        ("choice", ["yes", "yes.\n"], "yes", "no"),
        ("grammar", 'start: "(" start ")" | "x"', "((x))", "((x)"),
        ("grammar", 'root ::= item ("," item)*\nitem ::= [a-c]+', "ab,c", "ab,"),
    ],
)
def test_each_kind_of_constraint(kind, value, good, bad):
    grammar = compiled(constraint=Constraint(kind, value))
    assert accepts(grammar, good) and not accepts(grammar, bad)


def test_control_tokens_are_never_text_to_a_grammar():
    matcher = compiled(constraint=Constraint("regex", ".+")).fresh()
    assert not {*TOKENIZER.control.values(), TOKENIZER.size - 1} & set(allowed(matcher))
    forced = compiled(constraint=Constraint("choice", ["<|im_start|>!"])).fresh().forced()
    assert forced == TOKENIZER.encode("<|im_start|>!", special=False)


@WRITERS
def test_required_and_named_calls(form, call):
    one, other = call("f0", a=1, b="x < y"), call("f1")
    fields = {"tools": tools_of(PAIR, record()), "tool_choice": "required"}
    grammar = compiled(form, **fields)
    assert accepts(grammar, one) and accepts(grammar, f"{one}\n{other}") and accepts(grammar, call("f0", a=1))
    for bad in ("", "Hi", call("f0", b="x"), call("f0", a=10), call("f0", a=1, c=1), call("f2")):
        assert not accepts(grammar, bad)
    for narrower in (
        compiled(form, **fields, tool_name="f0"),
        compiled(form, **fields, parallel_tool_calls=False),
    ):
        assert accepts(narrower, one) and not accepts(narrower, f"{one}\n{other}")
    assert not accepts(compiled(form, **fields, tool_name="f0"), other)


def test_parameters_may_come_in_any_order_but_once():
    grammar = compiled(tools=tools_of(PAIR), tool_choice="required")
    assert accepts(grammar, xml("f0", b="x", a=1))
    assert not accepts(grammar, xml("f0", a=1, b="x").replace("=b>\nx", "=a>\n1"))


@WRITERS
def test_strict_tools_leave_the_text_free(form, call):
    loose = {"function": {"name": "g", "parameters": record(a={"type": "array", "uniqueItems": True})}}
    grammar = compiled(form, tools=[*tools_of(PAIR, strict=True), loose])
    for good in ("", "Use <tool_call> tags.", f"So.\n\n{call('f0', a=1)}\n{call('g', a=[])}\nDone."):
        assert accepts(grammar, good)
    assert not accepts(grammar, f"So.\n\n{call('f0', a='x')}")


@WRITERS
def test_with_tools_and_a_constraint_the_reply_is_one_or_the_other(form, call):
    grammar = compiled(form, tools=tools_of(PAIR), constraint=Constraint("json", record(z=DIGIT)))
    assert accepts(grammar, call("f0", a=1)) and accepts(grammar, '{"z": 1}') and not accepts(grammar, "Hi")


@pytest.mark.parametrize("form", TOOL_PARSERS)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_a_grammar_allows_parses_into_valid_arguments(form, schema):
    request = Request(messages=HI, tools=tools_of(schema), tool_choice="required", tool_name="f0")
    grammar, random = grammar_of(request, form), np.random.default_rng(0)
    for _ in range(10):
        matcher, parser, ids = (
            grammar.fresh(),
            ReplyParser(request, resolve_tools(request), form, False),
            [],
        )
        while (token := int(random.choice(allowed(matcher)))) not in TOKENIZER.end_tokens:
            matcher.accept(token)
            ids.append(token)
        start, *middle, end = parser.feed(TOKENIZER.decode(ids)) + parser.finish(False)
        assert (start, end) == (ToolStart(0, "f0"), ToolEnd(0))
        assert all(isinstance(piece, ToolArguments) for piece in middle)
        Draft202012Validator(schema).validate(json.loads("".join(piece.text for piece in middle)))


@pytest.mark.parametrize(
    ("thought", "owed"), [("</think>", "\n\n"), ("</think>\n", "\n"), ("</think>\n\n", "")]
)
def test_the_answer_starts_after_the_blank_line_that_follows_the_reasoning(thought, owed):
    request = Request(messages=HI, constraint=Constraint("regex", "\na"))
    matcher, parser = (
        grammar_of(request, "hermes").fresh(),
        ReplyParser(request, resolve_tools(request), "hermes", True),
    )
    parser.feed(f"Hm.\n{thought}")
    assert TOKENIZER.decode(matcher.enter(parser.closed_by)) == owed
    assert parser.feed(owed + TOKENIZER.decode(matcher.forced())) == [Text("\na")]


@WRITERS
def test_allowed_tools_are_the_only_ones_that_can_be_called(form, call):
    fields = {"tools": tools_of(PAIR, PAIR), "allowed_tools": ["f1"]}
    for choice in ("auto", "required"):
        grammar = compiled(form, **fields, tool_choice=choice)
        assert accepts(grammar, call("f1", a=1)) and not accepts(grammar, call("f0", a=1))
        assert accepts(grammar, "Hi") == (choice == "auto")
    assert list(resolve_tools(Request(messages=HI, **fields)).shown) == fields["tools"]
    with pytest.raises(RequestError, match="allowed_tools names 'f2'"):
        compiled(form, tools=tools_of(PAIR), allowed_tools=["f2"])


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"type": "nothing"}, "nothing"),
        ("json", {"$ref": "#/$defs/Gone"}, "Gone"),
        ("json", {"type": "string", "pattern": "(a"}, "unclosed group"),
        ("json", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json", {"const": float("nan")}, "not plain JSON"),
        ("json", {"const": "\ud800"}, "surrogate"),
        ("json", {"description": "a" * 300_000}, "schema size limit"),
        ("json", nested(300), "recursion"),
        ("json", record(a={"$ref": "#"}), "no value fits"),
        (
            "json",
            record(a=SHORT, b={"type": "array", "items": {"$ref": "#"}, "minItems": 1}),
            "no value fits",
        ),
        ("json", record([], **{f"k{index}": DIGIT for index in range(501)}), "501 optional properties"),
        ("grammar", 'start: "a" start', "cannot be enforced"),
        ("regex", r"[^\s\S]", "no text matches"),
        ("json", "{", "not valid JSON"),
        ("json", [], "must be an object"),
        ("regex", "(", "cannot be enforced"),
        ("regex", "a?" * 5000, "limit of 4096 optional parts"),
        ("json", {"pattern": "a*" * 5000}, "limit of 4096 optional parts"),
        ("grammar", "root ::= a\n" * 1001, "limit of 1000 rules"),
        ("regex", 5, "must be a string"),
        ("choice", [], "at least one"),
        ("choice", "ab", "list"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: " + "(" * 50_000, "cannot be enforced"),
        ("grammar", "root ::= (", "GBNF"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_constraint_is_refused_with_its_cause(kind, value, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(constraint=Constraint(kind, value))


@pytest.mark.parametrize("form", TOOL_PARSERS)
@pytest.mark.parametrize(
    "schema",
    [
        record(a={"type": "nothing"}),
        record(a={"$ref": "#/nowhere"}),
        record(a={"type": "string", "minLength": 3, "maxLength": 2}),
        record(a={"type": "string", "maxLength": "many"}),
        record(a={"enum": []}),
        record(a={"$ref": "#"}),
        {"properties": 5},
        {"type": "string"},
    ],
    ids=str,
)
def test_a_bad_schema_of_a_strict_tool_is_refused(form, schema):
    with pytest.raises(RequestError, match="the tool 'f1'") as refusal:
        compiled(form, tools=tools_of(PAIR, schema, strict=True))
    assert not re.search(r"%json|rule\d|x-guidance|\d \|", str(refusal.value))


def test_a_meter_can_end_a_compilation_at_any_of_its_calls():
    def compile_until(calls):
        def leave(size):
            if next(calls, None) is None:
                raise Abandoned

        meter.set(leave)
        with contextlib.suppress(Abandoned):
            return compiled(constraint=Constraint("json", PAIR))

    first, *_, last = (Context().run(compile_until, iter(range(count))) for count in range(40))
    assert first is None and accepts(last, '{"a": 1}')


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"3000": {}}}
    assert accepts(compiled(constraint=Constraint("json", schema)), "[[1]]")
    rules = "".join(f'a{n}: "x" a{n + 1}?\n' for n in range(4000))
    assert accepts(compiled(constraint=Constraint("grammar", f'start: a0\n{rules}a4000: "y"')), "xxx")


def test_a_recursive_schema_with_a_way_out_is_followed():
    tree = {"$ref": "#"}
    for child, last in (
        ({"anyOf": [tree, {"type": "null"}]}, "null"),
        ({"type": "array", "items": tree}, "[]"),
        ({**record(a={"$ref": "#/properties/a"}), "type": ["object", "null"]}, "null"),
    ):
        assert accepts(compiled(constraint=Constraint("json", record(a=child))), f'{{"a": {last}}}')
    assert accepts(compiled(constraint=Constraint("json", record([], a=tree))), '{"a": {}}')


@WRITERS
def test_a_forced_call_has_only_declared_parameters(form, call):
    grammar = compiled(form, tools=tools_of({"properties": {"a": DIGIT}}), tool_choice="required")
    assert accepts(grammar, call("f0", a=1)) and not accepts(grammar, call("f0", a=1, b=2))


def test_digits_and_word_characters_in_a_regex_are_ascii():
    grammar = compiled(constraint=Constraint("regex", r"\d\w"))
    assert [accepts(grammar, text) for text in ("3e", "\u0663e", "3é")] == [True, False, False]


@pytest.fixture(scope="module")
def session(dense_model):
    with hybrid.load(dense_model.path, threads=1, gpu=False, cache_disk=0, chat_template=QWEN) as loaded:
        yield loaded


def generate(session, seed, **fields):
    sampling = Sampling(temperature=1.0, top_k=0, top_p=1.0, seed=seed)
    request = Request(messages=HI, sampling=sampling, max_tokens=200, **fields)
    return fold(session.events(session.prepare(request))).choices[0]


def test_200_generations_from_random_weights_fit_their_schemas(session):
    answers = set()
    for seed in range(200):
        schema = SCHEMAS[seed % 6]
        thinking = {"thinking_budget": 3} if seed % 5 == 0 else {"thinking": False}
        choice = generate(session, seed, constraint=Constraint("json", schema), **thinking)
        assert choice.finished.reason == "stop"
        Draft202012Validator(schema).validate(json.loads(choice.text))
        answers.add(choice.text)
    assert len(answers) > 100


def test_random_weights_make_a_required_call_after_their_reasoning(session):
    for seed, schema in enumerate(SCHEMAS):
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_budget": 4}
        choice = generate(session, seed, tools=tools_of(schema), **fields)
        assert (choice.finished.reason, choice.text, len(choice.tool_calls)) == ("tool_calls", "", 1)
        Draft202012Validator(schema).validate(json.loads(choice.tool_calls[0].arguments))
        assert re.fullmatch(
            "[ab]{3}",
            generate(session, seed, constraint=Constraint("regex", "[ab]{3}"), thinking_budget=4).text,
        )


def test_a_doubled_closing_tag_cannot_become_part_of_a_value():
    grammar, call = compiled(tools=tools_of(PAIR), tool_choice="required"), xml("f0", a=1, b="ls")
    assert accepts(grammar, call.replace("ls\n", "ls"))
    assert not accepts(grammar, call.replace("ls\n", "ls</parameter>"))
