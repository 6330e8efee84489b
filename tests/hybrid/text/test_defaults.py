"""What a request gets when it states little: sampling by family and mode, and what an effort means."""

from dataclasses import replace
from functools import cache

import pytest

from hybrid import hub
from hybrid.errors import RequestError
from hybrid.modelfile.header import read_model
from hybrid.request import Constraint, Request, Sampling
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd
from hybrid.text.preset import Preset
from tests.support.vocabulary import QWEN

HI = [{"role": "user", "content": "Hi"}]
STRICT = (
    "{% set e = reasoning_effort | default('xhigh') %}"
    "{% if e not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Unknown.') }}{% endif %}{{ e }}." + QWEN
)
OPEN = "{{ reasoning_effort | default('medium') }}." + QWEN


@cache
def front_end(template=QWEN, name="Qwen3.5-4B", **sampling):
    file = read_model(hub.resolve("demo", True))
    keys = {key: value for key, value in file.metadata.items() if not key.startswith("general.sampling.")}
    keys |= {"general.name": name, "tokenizer.chat_template": template}
    keys |= {f"general.sampling.{key}": value for key, value in sampling.items()}
    return FrontEnd(replace(file, metadata=keys), Settings())


def both_modes(front_end):
    return [front_end.prepare(Request(messages=HI, thinking=on)).sampling for on in (True, False)]


@pytest.mark.parametrize(
    ("model", "penalties"),
    [
        ({}, [1.5, 1.5]),
        ({"name": "Qwen3.6 35B A3B"}, [0, 1.5]),
        ({"name": "A fine-tune"}, [1.5, 1.5]),
        ({"name": "A fine-tune", "template": STRICT}, [0, 1.5]),
        ({"temp": 0.0}, [0, 0]),
    ],
)
def test_plain_chat_gets_its_familys_presence_penalty(model, penalties):
    assert [sampling.presence_penalty for sampling in both_modes(front_end(**model))] == penalties
    assert front_end(**model).defaults_under(Preset()).presence_penalty == penalties[0]


@pytest.mark.parametrize(
    ("fields", "penalty"),
    [
        ({"sampling": Sampling(seed=1), "max_tokens": 5}, 1.5),
        ({"sampling": Sampling(presence_penalty=0.5)}, 0.5),
        ({"sampling": Sampling(temperature=0)}, 0),
        ({"sampling": Sampling(top_p=0.9)}, 0),
        ({"tools": [{"name": "f"}]}, 0),
        ({"constraint": Constraint("regex", "a")}, 0),
        ({"messages": None, "prompt": "Hi"}, 0),
    ],
)
def test_only_plain_chat_that_states_no_sampling_is_penalised(fields, penalty):
    assert front_end().prepare(Request(**{"messages": HI} | fields)).sampling.presence_penalty == penalty


@pytest.mark.parametrize(
    ("file", "thinking", "plain"),
    [
        ({"temp": 1.0, "top_p": 0.95}, (1.0, 0.95), (0.7, 0.8)),
        ({"temp": 0.6, "top_p": 0.95}, (0.6, 0.95), (0.7, 0.8)),
        ({"temp": 0.7, "top_p": 0.8}, (1.0, 0.95), (0.7, 0.8)),
        ({"temp": 0.3}, (0.3, 0.95), (0.3, 0.8)),
    ],
)
def test_a_files_recipe_for_one_mode_leaves_the_other_alone(file, thinking, plain):
    assert [(s.temperature, s.top_p) for s in both_modes(front_end(**file))] == [thinking, plain]


@pytest.mark.parametrize(
    ("template", "fields", "start", "budget"),
    [
        (STRICT, {"reasoning_effort": "minimal"}, "low.", None),
        (STRICT, {"reasoning_effort": "low"}, "low.", None),
        (STRICT, {"reasoning_effort": "medium", "thinking_budget": 9}, "medium.", 9),
        (STRICT, {"reasoning_effort": "high"}, "xhigh.", None),
        (STRICT, {"reasoning_effort": "max", "template_kwargs": {"reasoning_effort": "low"}}, "low.", None),
        (OPEN, {"reasoning_effort": "max"}, "high.", None),
        (QWEN, {"reasoning_effort": "low"}, "<|im_start|>", 1024),
        (QWEN, {"reasoning_effort": "low", "thinking_budget": 9}, "<|im_start|>", 9),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_effort_goes_to_a_template_that_reads_it_or_else_sets_a_budget(template, fields, start, budget):
    prepared = front_end(template).prepare(Request(messages=HI, **fields))
    assert front_end(template).tokenizer.decode(prepared.prompt.tokens).startswith(start)
    assert (prepared.request.thinking_budget, prepared.prompt.in_reasoning) == (budget, True)


def test_the_effort_none_turns_thinking_off_and_an_unknown_one_is_refused():
    assert not front_end(STRICT).prepare(Request(messages=HI, reasoning_effort="none")).prompt.in_reasoning
    with pytest.raises(RequestError, match="reasoning_effort must be one of"):
        front_end().prepare(Request(messages=HI, reasoning_effort="some"))


def test_a_grammar_can_force_text_that_is_not_composed():
    tokenizer = front_end().tokenizer
    request = Request(messages=HI, thinking=False, constraint=Constraint("choice", ["Vie\u0323\u0302t!"]))
    forced = front_end().prepare(request).grammar.fresh().forced()
    assert tokenizer.decode(forced).startswith("Vie\u0323\u0302")
