import json

import numpy as np
import pytest

import hybrid
from hybrid.engine.output import OutputProcessor
from hybrid.errors import RequestError
from hybrid.events import Finished
from hybrid.reply import fold
from hybrid.request import Constraint, Request

TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def session():
    with hybrid.load("demo", threads=1, gpu=False, cache_disk=0) as session:
        yield session


def written(session, script, after="Done.", **fields):
    """The choice of a model that wants to write `script`, and turns to `after` if it is cut short."""
    tokenizer = session.tokenizer
    prepared = session.prepare(
        Request(messages=[{"role": "user", "content": "Hi"}], max_tokens=200, **fields)
    )
    writer, wanted = OutputProcessor(prepared, 0, tokenizer, "qwen3_coder"), tokenizer.encode(script)
    while writer.reason is None:
        logits = np.zeros(tokenizer.size, np.float32)
        logits[wanted[0] if wanted else tokenizer.eos] = 9
        if [writer.write(logits)] == wanted[:1]:
            wanted.pop(0)
        else:
            wanted = tokenizer.encode(after)
    return fold([*writer.take(), Finished(writer.reason)]).choices[0]


def test_the_answers_tokens_spell_the_answer(session):
    choice = written(session, "Hm.\n</think>\n\nOne.\n\nTwo.")
    answer = [token.id for token in choice.tokens if token.part == "answer"]
    assert session.tokenizer.decode(answer) == choice.text == "One.\n\nTwo."


def test_no_budget_doubles_the_end_of_the_reasoning_or_splits_a_character(session):
    script = "Hm, 語𝄞 fine.\n</think>\n\nDone."
    for budget in range(len(session.tokenizer.encode(script))):
        choice = written(session, script, thinking_budget=budget)
        assert "Hm, 語𝄞 fine.".startswith(choice.reasoning)
        assert choice.text == "Done."
        assert session.tokenizer.decode([token.id for token in choice.tokens]).count("</think>") == 1


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_budget_never_falls_inside_a_call_that_left_the_reasoning_open(session, tool_choice):
    before = len(session.tokenizer.encode("Hm.\n<tool_call>"))
    for budget in range(before, before + len(session.tokenizer.encode(CALL))):
        choice = written(
            session, f"Hm.\n{CALL}", tools=TOOLS, tool_choice=tool_choice, thinking_budget=budget
        )
        assert (choice.reasoning, choice.text, choice.finished.reason) == ("Hm.", "", "tool_calls")
        assert [json.loads(call.arguments) for call in choice.tool_calls] == [{"city": "Oslo"}]


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_the_models_own_end_of_reasoning_is_dropped_after_a_budget(session, tools):
    for after, answer in (
        ("</think>\n\nDone.", "Done."),
        ("So.\n</think>\n\nA `</think>`.", "So.\nA `</think>`."),
    ):
        choice = written(session, "Hm, well.", after="</think>\n\n" + after, thinking_budget=1, tools=tools)
        assert choice.text == answer


def test_a_budget_ends_reasoning_that_is_quoting_a_think_block(session):
    quoted = "```\n<think>\n"
    budget = len(session.tokenizer.encode(quoted))
    choice = written(session, quoted + "and so on " * 9, thinking_budget=budget)
    assert "so on" not in choice.reasoning and choice.text == "Done."


@pytest.mark.parametrize("tools", [(), TOOLS])
@pytest.mark.parametrize(
    "thought",
    [
        "",
        "Hm.",
        f"{CALL}\nbut no.",
        "Use <tool_call> now.",
        "```\n<think>\nHm.",
        "```\n<think>\n</think>\n```",
    ],
)
def test_an_end_token_inside_the_reasoning_closes_it_and_the_model_answers(session, thought, tools):
    choice = written(session, thought, tools=tools)
    assert (choice.reasoning, choice.text, choice.finished.reason) == (thought, "Done.", "stop")


def test_the_reasoning_is_closed_only_once(session):
    choice = written(session, "Hm.", after="")
    assert session.tokenizer.decode(token.id for token in choice.tokens) == "Hm.\n</think>\n\n<|im_end|>"


def test_an_ignored_end_token_is_part_of_the_reply(session):
    choice = written(session, "Hi.", thinking=False, ignore_eos=True)
    assert [token.part for token in choice.tokens] == ["answer"] * 200


def test_without_parallel_calls_the_first_ends_the_reply(session):
    for parallel in (True, False):
        choice = written(
            session, f"{CALL}\n{CALL}", tools=TOOLS, thinking=False, parallel_tool_calls=parallel
        )
        assert (len(choice.tool_calls), choice.finished.reason) == (1 + parallel, "tool_calls")


def test_the_end_of_a_constraint_ends_the_reply_even_with_ignore_eos(session):
    choice = written(session, "Hm.\n</think>\n\nyes", constraint=Constraint("regex", "yes"), ignore_eos=True)
    assert (choice.text, choice.finished.reason) == ("yes", "stop")


STRICT = [{"type": "function", "function": TOOL | {"strict": True}}]
UNFIT = CALL.replace("=city", "=town")


@pytest.mark.parametrize("example", [CALL, UNFIT, CALL.replace("weather", "other")])
def test_a_grammar_leaves_calls_in_reasoning_and_in_code_alone(session, example):
    thought, answer = f"{example}\nbut no.", f"Like this:\n~~~\n{example}\n~~~\nDone."
    choice = written(session, f"{thought}\n</think>\n\nNo.", tools=STRICT)
    assert (choice.reasoning, choice.text, choice.tool_calls) == (thought, "No.", ())
    choice = written(session, answer, tools=STRICT, thinking=False)
    assert (choice.text, choice.tool_calls) == (answer, ())


def test_a_grammar_binds_again_after_code(session):
    choice = written(session, f"```\nls\n```\n{UNFIT}", tools=STRICT, thinking=False)
    assert choice.tool_calls and "town" not in choice.tool_calls[0].arguments


def test_a_call_in_unclosed_reasoning_counts_only_if_it_fits_a_strict_tool(session):
    choice = written(session, f"Hm.\n{UNFIT}", tools=STRICT)
    assert (choice.reasoning, choice.text, choice.tool_calls) == (f"Hm.\n{UNFIT}", "Done.", ())
    choice = written(session, f"Hm.\n{CALL}", tools=STRICT)
    assert (choice.reasoning, choice.tool_calls[0].arguments) == ("Hm.", '{"city": "Oslo"}')


def test_a_budget_ends_reasoning_that_goes_on_after_a_call(session):
    choice = written(session, f"{CALL}\nbut no, since there is more to say", tools=TOOLS, thinking_budget=5)
    assert "more" not in choice.reasoning and (choice.text, choice.tool_calls) == ("Done.", ())


@pytest.mark.parametrize(
    "quoted", [CALL.replace("\n", ""), CALL.replace("\n", "\n    "), CALL.replace("\n", "\n> ")]
)
def test_a_constrained_string_may_quote_a_call_in_any_layout(session, quoted):
    script = CALL.replace("Oslo", f"{quoted}\nand more")
    [call] = written(session, script, tools=TOOLS, tool_choice="required", thinking=False).tool_calls
    assert json.loads(call.arguments) == {"city": f"{quoted}\nand more"}


def test_without_parallel_calls_a_finished_call_is_not_cut_off_by_those_after_it(session):
    script = "\n".join([CALL.replace("Oslo", "Oslo\nNorway")] * 20)
    choice = written(session, script, tools=TOOLS, parallel_tool_calls=False, thinking=False)
    assert [json.loads(call.arguments) for call in choice.tool_calls] == [{"city": "Oslo\nNorway"}]
    assert choice.finished.reason == "tool_calls"


@pytest.mark.parametrize("seed", range(5))
def test_any_tokens_stream_as_whole_characters_that_join_into_their_text(session, seed):
    tokenizer = session.tokenizer
    noise = np.random.default_rng(seed).integers(tokenizer.size, size=60).tolist()
    tokens = [token for token in (*tokenizer.encode("🦙"), *noise) if token not in tokenizer.end_tokens]
    output = OutputProcessor(session.prepare(Request("a", max_tokens=len(tokens))), 0, tokenizer, "hermes")
    for token in tokens:
        output.write(np.float32(99) * (np.arange(tokenizer.size) == token))
    texts = [event.text for event in output.take() if isinstance(event, hybrid.Text)]
    assert texts[0] == "🦙" and "".join(texts) == tokenizer.decode(tokens)


TEXT = {"type": "string"}
CHECKED = [  # a keyword that no grammar enforces, a schema with it, a value that fits and one that does not
    ("uniqueItems", {"type": "array", "items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    ("uniqueItems", {"anyOf": [{"type": "null"}, {"type": "array", "uniqueItems": True}]}, None, [1, 1]),
    ("uniqueItems", {"type": "array", "uniqueItems": True, "nullable": True}, None, [{}, {}]),
    ("not", {"type": "integer", "not": {"const": 3}}, 4, 3),
    ("contains", {"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
    ("then", {"type": "integer", "if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}, 1, 6),
    ("dependencies", {"type": "object", "dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
    ("pattern", {"type": "array", "items": TEXT | {"pattern": r"^(?=.*\d)\p{L}"}}, ["a1"], ["ab"]),
]


def holding(schema):
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return dialect | {"type": "object", "properties": {"city": schema}, "required": ["city"]}


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), CHECKED, ids=[row[0] for row in CHECKED])
def test_no_answer_or_strict_call_finishes_that_breaks_its_schema(session, keyword, schema, good, bad):
    def answer(value):
        constraint = Constraint("json", holding(schema))
        return written(session, json.dumps({"city": value}), constraint=constraint, thinking=False).text

    def call(value, strict=True):
        tools = [{"name": "weather", "parameters": holding(schema), "strict": strict}]
        script = CALL.replace("Oslo", json.dumps(value))
        choice = written(session, script, tools=tools, tool_choice="required", thinking=False)
        return choice.tool_calls[0].arguments

    for write in (answer, call):
        assert json.loads(write(good)) == {"city": good}
        with pytest.raises(RequestError, match=rf"breaks `{keyword}` .* at \$\.city"):
            write(bad)
    assert json.loads(call(bad, strict=False)) == {"city": bad}  # for the client to tell the model


def test_a_check_that_would_never_end_is_cut_short(session, monkeypatch):
    monkeypatch.setattr("hybrid.text.schema.check.MAX_SECONDS", 0.05)
    constraint = Constraint("json", TEXT | {"pattern": r"^(?!(a|aa)+\1$)"})
    with pytest.raises(RequestError, match="could not be checked"):
        written(session, json.dumps("a" * 80 + "b"), constraint=constraint, thinking=False)
