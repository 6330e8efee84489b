"""Any schema that pydantic or zod writes is served."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from hybrid.errors import RequestError
from hybrid.request import Constraint
from hybrid.text.schema.reduce import Budget, enforceable
from tests.hybrid.text.test_grammar import DIGIT, PAIR, WRITERS, accepts, compiled, record, tools_of, xml
from tests.hybrid.text.test_parse import CALL, Parsed, run


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9
    name: str = ""


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    label: str = ""
    children: list["Tree"] = []


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


# A type, a value that fits it, and one that does not (or ... if no wrong value can be kept out).
TYPES = [
    (pathlib.Path, "/tmp/a b", ...),
    (set[str], ["a", "b"], [1]),
    (frozenset[int], [1], ["a"]),
    (tuple[int, Cat], [1, {"name": "a", "kind": "cat"}], [1]),
    (collections.deque[float], [1.5], {}),
    (dict[str, Cat], {"a": {"kind": "cat", "name": "a", "lives": 1}}, {"a": {}}),
    (dict[Colour, int], {"blue": 1, "red": 2}, {"green": 1}),
    (dict[Annotated[str, Field(pattern="^a+$")], int], {"aa": 1}, {"aa": "b"}),
    (Annotated[dict[str, int], Field(min_length=1)], {"a": 1}, {}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, {"kind": "cow"}),
    (list[Cat | Dog | None], [{"kind": "cat", "name": "a", "lives": 2}, {"kind": "dog"}, None], [{}]),
    (Tree, {"children": [{"children": [], "label": "b"}], "label": "a"}, {"children": 1}),
    (Colour | None, "red", "green"),
    (Literal["a", 1, None], 1, 2),
    (bool, True, "maybe"),
    (int | None, None, 1.5),
    (str | int, "abc", ...),
    (Any, {"a": [1]}, ...),
    (bytes, "abc", ...),
    (Annotated[str, Field(min_length=1)], "a", ""),
    (Annotated[str, Field(min_length=20, max_length=500)], "a <p> b </p> " * 30, "a"),
    (complex, "1+2j", ...),
    (fractions.Fraction, "1/2", ...),
    (decimal.Decimal, 1.5, ...),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2, gt=0)], 1.5, []),
    (datetime.datetime, "2024-02-29T10:00:00Z", "soon"),
    (datetime.date | None, "2024-01-31", "2024-04-31"),
    (datetime.time, "10:00:00Z", "25:00:00Z"),
    (datetime.timedelta, "P1DT2H", "1 day"),
    (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), "1"),
    (pydantic.HttpUrl, "https://example.com/a?b=1", "no url"),
    (pydantic.SecretStr, "abc", ...),
    (pydantic.Json[list[int]], "[1]", ...),
    (pydantic.ByteSize, 10, -1),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    (ipaddress.IPv6Network, "::/0", ...),
    (re.Pattern, "a+", ...),
    (Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)(?!x)[a-z\d]{4,}$"))], "abc1", "ABC1"),
    (Annotated[str, Field(pattern=r"\bb+\b|^c", max_length=5)], "a b c", "a c"),
    (Annotated[int, Field(gt=0, le=2**64, multiple_of=5)], 10, 11),
    (Annotated[float, Field(ge=-1e308, lt=1)], 0.5, 2),
]


def parsed(text, form, tools):
    return run([text], form=form, tools=tools, tool_choice="required")


@WRITERS
@pytest.mark.parametrize(("kind", "good", "bad"), TYPES, ids=lambda value: str(value)[:25])
def test_a_type_of_pydantic_is_enforced_as_the_template_writes_it(form, call, kind, good, bad):
    def written(value):
        return call("f0", x=json.dumps(value) if call is xml and isinstance(value, list | dict) else value)

    tools = tools_of(pydantic.create_model("Arguments", x=kind).model_json_schema(), strict=True)
    grammar = compiled(form, tools=tools, tool_choice="required")
    assert accepts(grammar, written(good))
    assert parsed(written(good), form, tools) == Parsed("", [("f0", {"x": good})])
    assert bad is ... or not accepts(grammar, written(bad))


@WRITERS
def test_a_recursive_model_can_be_a_tools_parameters(form, call):
    grammar = compiled(form, tools=tools_of(Tree.model_json_schema()), tool_choice="required")
    assert accepts(grammar, call("f0", children=[], label="a"))


def test_a_keyword_that_cannot_be_enforced_is_warned_of_once(caplog):
    pet = Annotated[Cat | Dog, Field(discriminator="kind")]
    model = pydantic.create_model("A", a=set[str], b=set[int], c=pathlib.Path, d=pet, e=dict[Colour, int])
    for _ in range(2):
        compiled(tools=[{"name": "once", "parameters": model.model_json_schema(), "strict": True}])
    warnings = [re.search(r"tool '(\w+)' has the keyword (\w+)", text).groups() for text in caplog.messages]
    assert warnings == [("once", "format"), ("once", "uniqueItems")]


@pytest.mark.parametrize("option", [lambda n: {"const": n}, lambda n: {"properties": {"kind": {"const": n}}}])
def test_a_large_one_of_is_known_to_be_exclusive_unless_an_option_comes_twice(option, caplog):
    options = [*map(option, range(4000))]
    enforceable({"oneOf": options}, "a union", "tools", Budget())
    assert not caplog.messages
    enforceable({"oneOf": [*options, option(7)]}, f"the union of {option(7)}", "tools", Budget())
    assert "oneOf" in caplog.text


def test_oversized_tools_are_refused_before_all_are_looked_at():
    big = record(**{f"p{n}": DIGIT for n in range(2000)})
    with pytest.raises(RequestError, match="1025 schemas to enforce"):
        compiled(tools=tools_of(*[{"$ref": "#/nowhere"}] * 1025, strict=True))
    with pytest.raises(RequestError, match="schema size limit"):
        compiled(tools=tools_of(*[big] * 9, {"$ref": "#/nowhere"}, strict=True))


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {f"^a{n}$": {} for n in range(200)}},
        {
            "anyOf": [record([], a={"maxItems": n, "items": {"$ref": "#/big"}}, b={}) for n in range(200)],
            "big": {"const": "a" * 50_000},
        },
    ],
    ids=["pairs of patterns", "references"],
)
def test_a_small_schema_that_would_take_quadratic_work_is_refused(schema):
    with pytest.raises(RequestError, match="limit of"):
        compiled(constraint=Constraint("json", schema))


def test_a_part_may_be_referred_to_by_its_anchor_its_id_or_its_index():
    parts = [{"$anchor": "one", "const": 1}, {"$id": "two", "const": 2}, {"const": 3}]
    schema = record(a={"$ref": "#one"}, b={"$ref": "two"}, c={"$ref": "#/parts/2"}) | {"parts": parts}
    grammar = compiled(constraint=Constraint("json", schema))
    assert accepts(grammar, '{"a": 1, "b": 2, "c": 3}') and not accepts(grammar, '{"a": 1, "b": 1, "c": 3}')


def test_a_record_of_zod_is_enforced_without_a_warning(caplog):
    schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": DIGIT}
    grammar = compiled(constraint=Constraint("json", schema))
    assert accepts(grammar, '{"a": 1}') and not accepts(grammar, '{"a": 10}') and not caplog.messages


@WRITERS
def test_optional_properties_come_in_any_order_but_once(form, call):
    schema = record(["id"], end=DIGIT, id=DIGIT, start=DIGIT)
    answer = compiled(constraint=Constraint("json", {"type": "array", "items": schema}))
    calls = compiled(form, tools=tools_of(schema), tool_choice="required")
    for keys in itertools.chain(*(itertools.permutations(schema["properties"], size) for size in range(4))):
        value = dict.fromkeys(keys, 1)
        assert accepts(answer, json.dumps([value])) == accepts(calls, call("f0", **value)) == ("id" in keys)
    assert not accepts(answer, '[{"id": 1, "end": 1, "end": 1}]')


def test_an_answers_required_properties_keep_their_order():
    grammar = compiled(constraint=Constraint("json", record(["why", "so"], why=DIGIT, so=DIGIT, more=DIGIT)))
    assert accepts(grammar, '{"why": 1, "more": 1, "so": 1}') and not accepts(grammar, '{"so": 1, "why": 1}')


@WRITERS
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_200_tools_are_served(form, call, choice):
    def schema(n):
        texts = {f"p{n}_{k}": {"type": "string", "description": "Words. " * 30} for k in range(8)}
        return record([], **texts, n={"type": "integer", "maximum": n}, pair=PAIR)

    tools = tools_of(*map(schema, range(200)))
    tools[7]["function"]["strict"] = True
    grammar = compiled(form, tools=tools, tool_choice=choice)
    assert accepts(grammar, call("f199", n=1, p199_3="a")) and not accepts(grammar, call("f7", n=8))


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": "string", "maxLength": 500}])
def test_under_a_grammar_a_closing_tag_may_end_the_values_line(schema):
    tools = tools_of(record(city=schema, days=DIGIT))
    grammar = compiled(tools=tools, tool_choice="required")
    for city in ("Oslo", "Oslo\nNorway", ""):
        raw = xml("f0", city=city, days=1).replace("\n</parameter>", "</parameter>", 1)
        assert accepts(grammar, raw)
        assert parsed(raw, "qwen3_coder", tools) == Parsed("", [("f0", {"city": city, "days": 1})])
    assert not accepts(grammar, xml("f0", city="Oslo</parameter></function>", days=1))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        f"So:\n{CALL}\n{xml('clock')}\n{CALL}",
        f"So:\n{CALL}\n{CALL}\n".replace("\n", "\r\n"),
        '<parameter name="a">1</parameter>\n<parameter>\n  </parameter>\n',
        'a = "</parameter>"\n<parameter=b>\n',
    ],
    ids=["calls", "crlf", "xml", "mentions"],
)
def test_under_a_grammar_a_file_may_hold_markup(text, strict):
    tools = [*tools_of(PAIR, strict=strict), {"name": "other", "strict": True}]
    raw = xml("f0", b=text, a=1)
    assert accepts(compiled(tools=tools), raw)
    assert run(raw, tools=tools) == Parsed("", [("f0", {"b": text, "a": 1})])


@pytest.mark.parametrize(("least", "most"), [(0, 9), (1, 1), (2, 2), (3, 3)])
def test_a_set_of_an_enums_members_holds_each_once(least, most):
    Letter = enum.Enum("Letter", {"A": "a", "B": "ab", "C": "é"})
    kind = Annotated[set[Letter], Field(min_length=least, max_length=most)] | None
    schema = pydantic.create_model("A", x=kind).model_json_schema()
    answer = compiled(constraint=Constraint("json", schema))
    calls = compiled(tools=tools_of(schema), tool_choice="required")
    for size in range(4):
        for value in itertools.product(["a", "ab", "é"], repeat=size):
            fits, text = least <= len(set(value)) == size <= most, json.dumps(value, ensure_ascii=False)
            assert accepts(answer, f'{{"x": {text}}}') == accepts(calls, xml("f0", x=text)) == fits, value


def test_escaped_question_marks_are_not_counted_as_optional_parts():
    grammar = compiled(constraint=Constraint("regex", "|".join(rf"q{n}\?" for n in range(4200))))
    assert accepts(grammar, "q4199?")
