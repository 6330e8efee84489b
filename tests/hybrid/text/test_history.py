"""Histories as agents send them: each is answered, and the model is shown what was meant."""

import itertools
import json

import pytest

from hybrid.errors import RequestError
from hybrid.text.prompt.results import NO_RESULT
from tests.hybrid.text.test_prompt import CHATML, HI, MODEL, Model, say
from tests.support.vocabulary import metadata

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def calls(*ids, arguments=None):
    functions = ({"name": f"f{id}", "arguments": arguments or {"city": id}} for id in ids)
    return say(
        "assistant", None, tool_calls=[{"id": i, "function": f} for i, f in zip(ids, functions, strict=True)]
    )


def result(id, text=None):
    return say("tool", text or f"for {id}", tool_call_id=id)


def shown_results(*messages):
    parts = MODEL.text([HI, *messages]).split("<tool_response>\n")[1:]
    return [part.partition("\n</tool_response>")[0] for part in parts]


def test_results_are_shown_in_the_order_of_their_calls():
    for order in itertools.permutations("abc"):
        by_name = [say("tool", f"for {id}", name=f"f{id}") for id in order]
        for results in ([*map(result, order)], by_name, [result(order[0]), HI, *map(result, order[1:])]):
            assert shown_results(calls(*"abc"), *results) == ["for a", "for b", "for c"]


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([calls("a", "b"), result("b")], [NO_RESULT, "for b"]),
        ([calls("a", "b"), result("a")], ["for a"]),
        ([calls("a"), calls("b"), result("b"), result("a")], ["for a", "for b"]),
        ([calls("a", "b"), result("y"), result("x")], ["for y", "for x"]),
        ([calls("a", "b"), say("tool", "bare"), result("a")], ["for a", "bare"]),
        ([calls("a", "a"), result("a", "1"), result("a", "2")], ["1", "2"]),
        (
            [calls("a", "b"), result("a"), calls("b", "a"), result("a"), result("b")],
            ["for a", "for b", "for a"],
        ),
        (
            [calls("a"), HI, calls("b"), result("a"), result("b")],
            ["for b", '[From the earlier call to fa with {"city": "a"}]\nfor a'],
        ),
        *(
            ([calls("a"), result("a", data)], [json.dumps(data)])
            for data in ({"degrees": 3}, {"type": "rain"}, {"text": "a", "page": 2}, ["a", 1])
        ),
    ],
)
def test_no_result_takes_another_calls_place(messages, shown):
    assert shown_results(*messages) == shown


@pytest.mark.parametrize(
    "messages",
    [
        [say("system", "Mark")],
        [say("system", "Mark"), calls("a"), result("a")],
        [calls("a"), result("a", "Mark"), say("system", "Hurry.")],
        [result("a", "Mark")],
        [say("system", "S"), say("assistant", "Mark")],
    ],
)
def test_a_conversation_needs_no_user_message(messages):
    text = MODEL.text(messages)
    assert "Mark" in text and text.startswith("<|im_start|>")
    assert text.count("<|im_start|>") == text.count("<|im_end|>") + 1


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("ls -la", {"arguments": "ls -la"}),
        ("[1]", {"arguments": [1]}),
        ([1], {"arguments": [1]}),
        ("0", {"arguments": 0}),
        (json.dumps(json.dumps({"a": 1})), {"a": 1}),
        ('{"a": "cut \\ud83d"}', {"a": "cut \ufffd"}),
    ],
)
def test_old_arguments_of_any_form_are_shown(arguments, meant):
    given, expected = ([HI, calls("a", arguments=each), result("a")] for each in (arguments, meant))
    assert MODEL.text(given) == MODEL.text(expected)


def test_half_a_character_is_replaced_and_cannot_pose_as_our_own_marks():
    assert MODEL.text([say("user", "a\ud83d \ud800\ud801")]) == MODEL.text(
        [say("user", "a\ufffd \ufffd\ufffd")]
    )


def test_roles_may_be_in_capitals():
    messages = [say("system", "S"), HI, calls("a"), result("a"), say("assistant", "So")]
    assert MODEL.text([m | {"role": m["role"].upper()} for m in messages]) == MODEL.text(messages)


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nHm.\n</think>\n\nSo.",
        "<think>Hm.</think>So.",
        "Hm.\n</think>\n\nSo.",
        [{"type": "reasoning", "text": "Hm."}, "So."],
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
            {"type": "redacted_thinking"},
            "So.",
        ],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, "So."],
    ],
)
def test_reasoning_in_a_past_replys_content_goes_to_the_template_as_reasoning(content):
    for following in (result("a"), HI):
        apart = calls("a") | {"content": "So.", "reasoning_content": "Hm."}
        assert MODEL.text([HI, calls("a") | {"content": content}, following]) == MODEL.text(
            [HI, apart, following]
        )


def test_a_quoted_think_block_and_a_template_without_reasoning_keep_the_text():
    quoted = "It looks like this:\n<think>\nHm.\n</think>\nSee?"
    assert quoted in MODEL.text([HI, say("assistant", quoted), HI])
    inline = "<think>Hm.</think>So."
    assert inline in Model(metadata(CHATML)).text([HI, say("assistant", inline), HI])


@pytest.mark.parametrize(
    "messages",
    [
        [say("user", [IMAGE]), say("assistant", "Yes?"), HI],
        [say("user", [IMAGE]), HI],
        [say("user", "See", images=["AA=="]), calls("a"), result("a")],
        [HI, calls("a"), result("a", [IMAGE])],
    ],
)
def test_an_older_image_becomes_a_note_and_a_warning(messages, caplog):
    assert "[Image left out" in MODEL.text(messages)
    assert caplog.text.count("cannot take") == 1


@pytest.mark.parametrize("after", [[], [say("system", "Hurry.")], [say("assistant", "It is")]])
def test_an_image_that_awaits_its_answer_is_refused(after):
    with pytest.raises(RequestError, match=r"messages\[1].content\[1] is image_url.*text only"):
        MODEL.build([HI, say("user", ["See", IMAGE]), *after])
