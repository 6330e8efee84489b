"""The Python API beyond one chat: batches, typed answers, the tool loop, scoring and reranking."""

import dataclasses
import functools
import json
import threading
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, field_validator

import hybrid
from hybrid.request import Request, Sampling
from hybrid.settings import Settings
from tests.hybrid.test_session import GREETING, load
from tests.support import scripted
from tests.support.protocols import user
from tests.support.replies import xml_call
from tests.support.spies import rows_in, runner_of, spy_on_passes


@pytest.fixture(scope="module")
def session():
    with load(parallel=2) as session:
        yield session


def test_the_typed_options_are_the_fields_that_they_stand_for():
    def names(*kinds):
        return {field.name for kind in kinds for field in dataclasses.fields(kind)}

    assert set(hybrid.LoadOptions.__annotations__) == names(Settings)
    internal = {"prompt", "messages", "sampling", "default_system", "context", "examples"}
    assert set(hybrid.ChatOptions.__annotations__) == names(Request, Sampling) - internal | {
        "system",
        "images",
        "cancel",
    }


def test_a_list_of_conversations_or_prompts_is_answered_in_order(session):
    asked = ["Count to 9.", user("Hello"), "Count to 3."]
    assert [r.text for r in session.chat(asked)] == ["1, 2, 3, 4, 5, 6, 7, 8, 9.", GREETING, "1, 2, 3."]
    prompts, options = ["Hello", [5, 6]], {"max_tokens": 5, "n": 2, "seed": 1, "temperature": 2}
    tokens = [[c.tokens for c in reply.choices] for reply in session.generate(prompts, **options)]
    assert tokens == [[c.tokens for c in session.generate(p, **options).choices] for p in prompts]


def test_a_batch_names_its_bad_input_and_a_cancelled_one_still_has_every_reply(session):
    with pytest.raises(hybrid.ContextLengthError, match=r"prompt\[1\]"):
        session.generate([[5], [5] * 20_000])
    with pytest.raises(hybrid.RequestError, match="stream"):
        session.chat(["Hello", "Hello"], stream=True)
    (cancel := threading.Event()).set()
    assert [reply.finish_reason for reply in session.chat(["a", "b", "c"], cancel=cancel)] == [
        "cancelled"
    ] * 3


def test_a_system_prompt_comes_first_and_stays_in_the_conversation(session):
    messages = [{"role": "system", "content": "Be kind."}, *user("Hello")]
    reply = session.chat("Hello", system="Be kind.")
    assert reply.prompt_tokens == session.chat(messages).prompt_tokens
    assert reply.messages == [*messages, reply.message()]
    with pytest.raises(hybrid.RequestError, match="system message already"):
        session.chat(messages, system="Be brief.")


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


class Refusing(Capital):
    @field_validator("city")
    @classmethod
    def refuse(cls, city):
        raise ValueError("not that one")


def test_an_answer_is_parsed_into_its_type_or_says_why_not(session):
    reply = session.chat("What is the capital of France?", response_format=Capital, max_tokens=99)
    assert reply.parsed == Capital(**json.loads(reply.text))
    assert {r.parsed for r in session.chat(["a", "b"], response_format=Literal["yes"])} == {"yes"}
    with pytest.raises(hybrid.ReplyError, match="length"):
        _ = session.chat("Hello", response_format=Capital, max_tokens=3).parsed
    with pytest.raises(hybrid.ReplyError, match=r"city: .*not that one"):
        _ = session.chat("Hello", response_format=Refusing).parsed
    with pytest.raises(hybrid.RequestError, match="response_format has no JSON schema"):
        session.chat("Hello", response_format=threading.Event)


def divide(top: float, bottom: int = 1) -> dict[str, float]:
    """Divides two numbers.

    Args:
        top: The numerator.
    """
    return {"result": top / bottom}


def test_a_function_is_described_by_its_signature_and_docstring(session, monkeypatch):
    seen, prepare = [], session.prepare
    monkeypatch.setattr(session, "prepare", lambda request: seen.append(request) or prepare(request))
    session.chat("Hello", tools=[divide], max_tokens=0)
    properties = {
        "top": {"type": "number", "description": "The numerator."},
        "bottom": {"type": "integer", "default": 1},
    }
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["top"],
        "additionalProperties": False,
    }
    assert seen[0].tools[0]["function"] == {
        "name": "divide",
        "description": "Divides two numbers.",
        "parameters": parameters,
    }


def test_act_runs_calls_until_the_model_answers(session):
    def get_weather(city: str) -> str:
        if city == "Paris":
            raise LookupError("no station")
        return f"sunny in {city}"

    reply = session.act("What is the weather in Oslo?", tools=[get_weather], system="Be kind.")
    assert (reply.text, reply.finish_reason) == ("The tool says:\nsunny in Oslo", "stop")
    assert [message["role"] for message in reply.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    failed = session.act("What is the weather in Paris?", tools=[get_weather], max_tokens=200)
    assert failed.messages[2]["content"] == "Error: LookupError: no station"
    unrun = session.act("What is the weather in Oslo?", tools=[get_weather], max_rounds=0)
    assert (unrun.finish_reason, len(unrun.messages)) == ("tool_calls", 2)


def test_act_gives_the_model_each_result_or_mistake(tmp_path):
    calls = [
        xml_call("divide", top="6", bottom="4"),
        xml_call("divide", top="1", bottom="0"),
        xml_call("divide"),
    ]
    scripted.build(path := tmp_path / "scripted.gguf", {"Go": "\n".join(calls)})
    with hybrid.load(path, gpu=False, threads=1, cache_disk=0) as session:
        reply = session.act("Go", tools=[divide], thinking=False, max_rounds=1, max_tokens=400)
    good, raised, invalid = (message["content"] for message in reply.messages[2:5])
    assert good == '{"result":1.5}' and "ZeroDivisionError" in raised and "top: Missing" in invalid


async def later():
    pass


@pytest.mark.parametrize("tool", [later, lambda: 1, {"type": "function"}])
def test_act_refuses_what_it_cannot_call(session, tool):
    with pytest.raises(hybrid.RequestError, match="tools"):
        session.act("Hello", tools=[tool])


@pytest.mark.parametrize("parallel", [1, 4])
def test_choices_are_scored_from_one_prefill_of_their_context(monkeypatch, parallel):
    context, choices = "one two three " * 60 + "four:\n", ["Paris", "Rome and more", "x", "Paris, France"]
    with load(cache_ram=0) as plain:
        size = len(plain.tokenizer.encode(context))
        whole = [plain.generate(context + each, max_tokens=0, prompt_logprobs=True) for each in choices]
    with load(parallel=parallel) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        assert session.score(context, choices) == [
            sum(s.logprob for s in r.prompt_scores[size - 1 :]) for r in whole
        ]
    assert size < rows_in(passes) < size + 60


def test_a_conversations_answers_are_scored_and_a_choice_may_split_a_token(session):
    paris, rome = session.score(
        user("What is the capital of France?"), ["The capital of France is Paris.", "Rome"]
    )
    assert -0.1 < paris < 0 and rome < -5
    assert session.score("Hello t", ["!", "he"])[0] == pytest.approx(session.score("Hello t", ["!"])[0])
    joined = session.generate("Hello the", max_tokens=0, prompt_logprobs=True).prompt_scores
    assert (
        session.score("Hello t", ["he"])[0] in np.cumsum([score.logprob for score in joined[::-1]]).tolist()
    )


@pytest.mark.parametrize(("parallel", "batch"), [(1, False), (1, True), (4, True)])
def test_echo_scores_a_shared_prefix_once_and_to_the_same_bits(monkeypatch, parallel, batch):
    prompts = [[*range(10, 300), *range(10, 200), *[ending] * 5] for ending in range(4)]
    options = {"max_tokens": 2, "prompt_logprobs": True, "logprobs": 2, "ignore_eos": True}
    with load(parallel=parallel, draft="off") as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        replies = (
            session.generate(prompts, **options)
            if batch
            else [session.generate(p, **options) for p in prompts]
        )
        assert rows_in(passes) < 485 + 3 * 20
        fewer = session.generate(prompts[0], **options | {"logprobs": 1})
        more = session.generate(prompts[0], **options | {"logprobs": 3})
    with load(draft="off") as cold:
        wanted = cold.generate(prompts[3], **options)
    assert (replies[3].prompt_scores, replies[3].choices[0].tokens) == (
        wanted.prompt_scores,
        wanted.choices[0].tokens,
    )
    assert [{len(score.top) for score in reply.prompt_scores} for reply in (fewer, more)] == [{1}, {3}]


def test_a_short_turn_is_one_pass_with_its_checkpoints_inside(monkeypatch):
    messages = [{"role": "system", "content": "Be kind. " * 12}, *user("Hello")]
    with load(draft="off") as session:
        session.finish_loading()
        passes = spy_on_passes(monkeypatch, runner_of(session))
        first = session.chat(messages, max_tokens=1, logprobs=2)
        assert [len(chunks[0]) for chunks in passes][:1] == [first.prompt_tokens]
        again = session.chat(messages, max_tokens=1, logprobs=2)
    assert (
        again.cached_tokens > first.prompt_tokens - 16 and again.choices[0].tokens == first.choices[0].tokens
    )


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_short_texts_are_embedded_in_one_pass_to_the_same_bits(monkeypatch, pooling):
    texts = [f"note {n}" for n in range(12)] + ["a long one " * 90, "short"]
    with load(pooling=pooling) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        together = session.embed(texts)
        assert len(passes[0]) == 12
        np.testing.assert_array_equal(together, [session.embed(text) for text in texts])


def test_reranking_prefills_the_query_once(monkeypatch):
    query, documents = "Which city is the largest? " * 10, ["Paris is.", "Rome has hills.", "Bread."]
    with load(cache_ram=0) as cold:
        wanted = [cold.rerank(query, [each])[0] for each in documents]
    with load() as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        assert session.rerank(query, documents) == wanted and len(set(wanted)) == 3
        size = len(runner_of(session).held(0))
    assert rows_in(passes) < 1.3 * size


def test_a_begun_answer_is_continued_in_scores_and_in_the_conversation(session):
    begun = [
        *user("What is the capital of France?"),
        {"role": "assistant", "content": "The capital of France is"},
    ]
    paris, markup = session.score(begun, [" Paris.", "<think>"])
    assert -0.1 < paris < 0 and markup < -5
    assert session.chat(begun, thinking=False).messages[1:] == [
        {"role": "assistant", "content": "The capital of France is Paris."}
    ]


def test_a_cancelled_batch_keeps_what_every_prompt_has_written(session, monkeypatch):
    cancel, runner = threading.Event(), runner_of(session)
    passes, forward = spy_on_passes(monkeypatch, runner), runner.forward
    monkeypatch.setattr(runner, "forward", lambda *a: (len(passes) == 5 and cancel.set()) or forward(*a))
    replies = session.generate([[5], [6]], ignore_eos=True, cancel=cancel)
    assert [(reply.finish_reason, len(reply.token_ids) > 3) for reply in replies] == [("cancelled", True)] * 2


def test_a_cached_function_is_a_tool_and_an_array_goes_as_a_list(session):
    @functools.lru_cache
    def get_weather(city: str):
        return np.arange(3)

    reply = session.act("What is the weather in Oslo?", tools=[get_weather], max_rounds=1, max_tokens=150)
    assert reply.messages[2]["content"] == "[0,1,2]"
