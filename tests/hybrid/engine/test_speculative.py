import importlib.util
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hybrid
from hybrid import hub
from hybrid.engine.context import Context
from hybrid.engine.sampling import Sampler
from hybrid.engine.speculative import Drafter, Drafting
from hybrid.engine.speculative.cost_model import DraftCostModel, Measure
from hybrid.engine.speculative.networks import CATCH_UP
from hybrid.engine.speculative.ngram import LONGEST, SHORTEST, Ngram
from hybrid.errors import BackendError, InferenceError, ModelError, UsageError
from hybrid.request import Constraint, Request, Sampling
from hybrid.settings import Settings
from tests.support import models
from tests.support.spies import runner_of, scheduler_of

REPEAT = "Repeat: the small llama walked to the market and the small llama walked home"
SCHEMA = {
    "type": "object",
    "properties": {"the_capital_city": {"enum": ["Paris", "Rome"]}, "is_it_large": {"type": "boolean"}},
    "required": ["the_capital_city", "is_it_large"],
    "additionalProperties": False,
}
OPTIONS = {
    "greedy": {},
    "seeded": {"temperature": 1.5, "seed": 1, "n": 2},
    "no top-k": {"temperature": 1.2, "top_k": 0, "seed": 2},
    "penalties": {
        "repeat_penalty": 1.5,
        "presence_penalty": 1,
        "frequency_penalty": 0.5,
        "repeat_slope": 0.5,
    },
    "grammar": {"constraint": Constraint("json", SCHEMA), "temperature": 1, "seed": 3},
    "stop": {"stop": ["walked to"]},
    "budget": {"thinking_budget": 4},
    "length": {"max_tokens": 23},
}


def load(**settings):
    return hybrid.load("demo", **{"backend": "cpu", "threads": 1, "cache_disk": 0} | settings)


def ask(session, message=REPEAT, **options):
    return session.chat(message, **{"logprobs": 3, "max_tokens": 70} | options)


def outcome(reply):
    """Tokens with their log-probabilities, to the bit."""
    return [(c.tokens, c.message(), c.finished.reason, c.finished.stop) for c in reply.choices]


def counts(reply):
    return reply.choices[0].finished.accepted_draft_tokens, reply.choices[0].finished.rejected_draft_tokens


@pytest.fixture(scope="module")
def plain():
    with load(draft="off", cache_ram=0) as session:
        yield session


@pytest.fixture
def eager(monkeypatch):
    """Drafts four tokens wherever it can, whatever this machine's timings say."""
    monkeypatch.setattr(
        DraftCostModel, "best", lambda self, odds, *_: (count := min(4, len(list(odds))), 2 * count)
    )


@pytest.mark.parametrize("draft", ["ngram", "mtp", "auto", "demo"])
def test_drafting_changes_no_token_and_no_log_probability(plain, eager, draft):
    with load(draft=draft) as session:
        replies = {name: ask(session, **options) for name, options in OPTIONS.items()}
    for name, reply in replies.items():
        assert outcome(reply) == outcome(ask(plain, **OPTIONS[name])), name
    assert counts(replies["greedy"])[0] > 10
    assert sum(counts(reply)[1] for reply in replies.values()) > 0
    assert replies["length"].cached_tokens > 0


def drafter_of(session):
    return scheduler_of(session).slots[0].drafter


def script_drafts(session, monkeypatch, reply, length, wrong=None):
    """Drafts what `reply` said, then padding, with a mistake at `wrong`."""
    future = [*reply.token_ids, *[5] * length]

    def propose(tokens, sampler, forced, room):
        draft = future[len(tokens) - reply.prompt_tokens :][: min(length, room)]
        return [(token + (at == wrong)) % session.config.vocab for at, token in enumerate(draft)]

    monkeypatch.setattr(drafter_of(session), "propose", propose)


@pytest.mark.parametrize("name", ["greedy", "penalties", "grammar"])
def test_a_rejection_at_every_position(plain, monkeypatch, name):
    wanted = ask(plain, **OPTIONS[name])
    with load() as session:
        for wrong in range(7):
            script_drafts(session, monkeypatch, wanted, 7, wrong)
            reply = ask(session, **OPTIONS[name])
            assert outcome(reply) == outcome(wanted)
            steps, rest = divmod(len(reply.token_ids) - 1, wrong + 1)
            assert counts(reply)[0] in (steps * wrong + rest, steps * wrong + rest - 1)


@pytest.mark.parametrize("name", ["greedy", "stop"])
@pytest.mark.parametrize("length", [5, 6, 31])
def test_after_an_end_in_mid_draft_the_runner_holds_only_what_was_emitted(plain, monkeypatch, name, length):
    prompt = plain.prepare(Request(messages=[{"role": "user", "content": REPEAT}])).prompt.tokens
    options = {"logprobs": 3, "stop": OPTIONS[name].get("stop")}
    wanted = plain.generate(prompt, **options)
    following = [*prompt, *wanted.token_ids, 9, 10]
    with load() as session:
        script_drafts(session, monkeypatch, plain.generate(prompt, ignore_eos=True, max_tokens=120), length)
        reply = session.generate(prompt, **options)
        assert outcome(reply) == outcome(wanted)
        assert runner_of(session).held(0) == prompt + reply.token_ids[:-1]
        after = session.generate(following, max_tokens=1, logprobs=3)
    assert after.cached_tokens == len(following) - 3
    assert outcome(after) == outcome(plain.generate(following, max_tokens=1, logprobs=3))


ON_TRITON = """
import hybrid
from hybrid.engine.speculative.cost_model import DraftCostModel

DraftCostModel.best = lambda self, odds, *_: (count := min(3, len(list(odds))), 2 * count)
with hybrid.load("demo", backend="cuda", draft="mtp", cache_disk=0) as session:
    reply = session.chat("Hello", thinking=False, max_tokens=7)
    print([session.backend == "triton-interpreter", reply.choices[0].finished.accepted_draft_tokens > 0])
    print(reply.token_ids)
"""


@pytest.mark.slow
def test_drafting_works_on_the_triton_kernels(plain, monkeypatch):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    done = subprocess.run([sys.executable, "-c", ON_TRITON], capture_output=True, text=True, timeout=900)
    wanted = plain.chat("Hello", thinking=False, max_tokens=7).token_ids
    assert done.stdout.splitlines() == ["[True, True]", str(wanted)], done.stderr


def test_tokens_that_a_grammar_forces_take_no_step(monkeypatch):
    sentence = "Every word of this sentence is known before the model is asked."
    with load(draft="ngram") as session:
        steps, drafting = [], scheduler_of(session).drafting
        monkeypatch.setattr(drafter_of(session), "learn", lambda *step: steps.append(step))
        reply = ask(session, thinking=False, constraint=Constraint("choice", [sentence]))
    assert reply.text == sentence
    assert len(steps) <= 2 + len(reply.token_ids) // drafting.most


def test_draft_max_bounds_every_draft(eager, monkeypatch):
    with load(draft_max=2) as session:
        rows, runner = [], runner_of(session)

        def forward(chunks, output, *more, real=runner.forward):
            rows.append(len(chunks[0]) * (output == "all"))
            return real(chunks, output, *more)

        monkeypatch.setattr(runner, "forward", forward)
        ask(session)
        ask(session, **OPTIONS["grammar"])
    assert max(rows) == 3


def test_the_mtp_head_is_loaded_only_where_it_is_used():
    for settings, drafters in [
        ({}, ["mtp", "ngram"]),
        ({"draft": "ngram"}, ["ngram"]),
        ({"draft_max": 0}, []),
    ]:
        with load(**settings) as session:
            assert session.drafting["drafters"] == drafters
            assert runner_of(session).mtp == ("mtp" in drafters)


def edited_demo(tmp_path, edit):
    return str(models.rewrite(hub.resolve("demo", True), tmp_path / "edited.gguf", edit))


def test_mtp_is_refused_for_a_file_without_the_block(tmp_path):
    def drop(metadata, tensors):
        for name in [name for name in tensors if name.startswith("blk.4.")]:
            del tensors[name]

    with pytest.raises(UsageError, match="MTP block"):
        hybrid.load(edited_demo(tmp_path, drop), draft="mtp")


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    def swap(metadata, tensors):
        tokens = metadata["tokenizer.ggml.tokens"] = list(metadata["tokenizer.ggml.tokens"])
        tokens[300], tokens[301] = tokens[301], tokens[300]

    with pytest.raises(ModelError, match=r"vocabulary .* token 300"):
        load(draft=edited_demo(tmp_path, swap))


def test_a_draft_model_runs_on_its_own_back_end(eager):
    with load(draft="demo", draft_backend="numpy") as session:
        assert (session.backend, json.loads(json.dumps(session.drafting))["backend"]) == ("cpu", "numpy")
        accepted, rejected = counts(ask(session, "Tell me a story."))
    assert accepted > 40
    assert rejected == 0  # a model agrees with itself, unless its state has kept a draft


def test_a_draft_device_that_is_not_there_is_refused(monkeypatch):
    def open_gpu(weights, settings, *needs):
        raise BackendError(f"no GPU {settings.device}")

    monkeypatch.setattr("hybrid.runtime.fallback.open_gpu", open_gpu)
    with pytest.raises(BackendError, match="no GPU 3"):
        load(draft="demo", draft_backend="cuda", draft_device=3)


def test_a_draft_model_reads_a_history_once_and_in_pieces(eager, monkeypatch):
    with load(draft="demo") as session:
        reads, runner = [], scheduler_of(session).drafting.model
        monkeypatch.setattr(
            runner, "extend", lambda t, at, real=runner.extend: reads.append(len(t)) or real(t, at)
        )
        messages = [{"role": "system", "content": "Be kind. " * 150}, {"role": "user", "content": "Hello"}]
        first = ask(session, messages)
        assert max(reads) <= CATCH_UP < first.prompt_tokens < sum(reads)
        reads.clear()
        second = ask(session, [*messages, first.message(), {"role": "user", "content": "Count to 5."}])
    assert 0 < sum(reads) < second.prompt_tokens - first.prompt_tokens + len(second.token_ids) + 16
    assert counts(second)[1] <= 4  # only what lay past the end token


def test_a_draft_model_that_fails_costs_only_its_drafts(plain, eager, monkeypatch, caplog):
    def fail(tokens, slot):
        raise InferenceError("injected")

    with load(draft="demo") as session:
        monkeypatch.setattr(scheduler_of(session).drafting.model, "extend", fail)
        assert outcome(ask(session)) == outcome(ask(plain))
    assert caplog.text.count("injected") == 1


@given(st.lists(st.integers(0, 2), min_size=1, max_size=80), st.integers(1, 80))
def test_the_index_finds_the_longest_match_as_the_context_grows(tokens, start):
    ngram, context = Ngram(), Context(tokens[:start])
    for length in range(min(start, len(tokens)), len(tokens) + 1):
        seen = tokens[:length]
        matches = [
            (size, end)
            for size in range(SHORTEST, LONGEST + 1)
            for end in range(size, length)
            if seen[end - size : end] == seen[-size:]
        ]
        wanted = list(itertools.islice(itertools.cycle(seen[max(matches)[1] :]), 5)) if matches else []
        assert ngram.guess(context.tokens, 5) == wanted
        ngram.learn([-1])  # a miss, so that it searches afresh
        context.append((*tokens, 0)[length])


class Guesser:
    """A network that takes a fifth of a step for each token, and is right when `right()` says so."""

    def __init__(self, text, right, lead):
        self.lead = lead  # of its guess's logit over another's
        self.text, self.right, self.token, self.seconds = text, right, Measure(0.2), 0.0

    def begin(self, tokens, header):
        pass

    def backlog(self, tokens):
        return 0, 0.0

    def propose(self, tokens, pick):
        draft, more = [], True
        while more:
            wanted = self.text[len(tokens) + len(draft)] if self.right(len(tokens) + len(draft)) else 10**6
            token, more = pick(
                np.array([wanted, 10**6 + 1]), np.float32([self.lead(len(tokens) + len(draft)), 0])
            )
            draft.append(token)
        self.seconds += 0.2 * len(draft)
        return draft


def simulated_cost(text, prompt, row_cost, right=None, lead=lambda at: 1):
    """The time to write `text[prompt:]`, as a share of plain decoding's, where a step takes one second."""
    weights = SimpleNamespace(config=SimpleNamespace(mtp=False), head_file=None)
    drafting = Drafting(weights, Settings(draft="ngram"))
    drafter = Drafter(drafting, network := right and Guesser(text, right, lead))
    context, seconds = Context(text[:prompt]), 0.0
    drafter.begin(context.tokens, 0)
    while (at := len(context.tokens)) < len(text):
        drafting.plan(1)
        draft = drafter.propose(context.tokens, Sampler(Sampling(), 0, prompt), [], len(text) - at - 1)
        agreed = next((i for i, token in enumerate(draft) if token != text[at + i]), len(draft))
        for token in (emitted := text[at : at + agreed + 1]):
            context.append(token)
        drafting.timed(len(draft), 1 + row_cost * len(draft))
        drafter.learn(draft, emitted, 1 + row_cost * len(draft))
        seconds += 1 + row_cost * len(draft)
    return (seconds + (network.seconds if network else 0)) / (len(text) - prompt)


NOVEL = np.random.default_rng(0).integers(0, 10**6, 1000).tolist()


@pytest.mark.parametrize("row_cost", [0.05, 0.13, 0.5, 1])
def test_a_useless_drafter_costs_under_3_percent(row_cost):
    misleading = [token for new in NOVEL[:400] for token in (1, 2, new)]
    assert simulated_cost(NOVEL, 500, row_cost, right=lambda at: False) < 1.03
    assert simulated_cost(misleading, 600, row_cost) < 1.03


def test_a_copy_with_edits_takes_long_drafts():
    edited = [token + (at % 40 == 0) for at, token in enumerate(NOVEL[:400])]
    assert simulated_cost(NOVEL + edited, len(NOVEL), 0.13) < 0.4


@pytest.mark.parametrize("tile", [4, 8])
def test_a_draft_stops_where_one_more_row_would_cost_a_second_pass(tile):
    cost_model, lengths = DraftCostModel(), []
    cost_model.record(0, 1.0)
    for _ in range(40):
        lengths.append(count := cost_model.best([0.9] * 15)[0])
        cost_model.record(count, 1 + 0.04 * count + count // tile)
    assert set(lengths[20:]) == {tile - 1}


def test_a_network_that_becomes_right_is_taken_up_again():
    assert simulated_cost(NOVEL, 1, 0.1, right=lambda at: at > 200) < 0.8


def test_a_draft_ends_where_the_network_is_unsure_unless_its_confidence_means_nothing():
    right = (np.random.default_rng(0).random(len(NOVEL)) < 0.75).__getitem__
    blind = simulated_cost(NOVEL, 1, 0.1, right)
    assert simulated_cost(NOVEL, 1, 0.1, right, lead=lambda at: 9 if right(at) else 0.01) < 0.9 * blind
    assert simulated_cost(NOVEL, 1, 0.1, right, lead=lambda at: 9) < 1.03 * blind


@pytest.mark.parametrize("options", [{}, {"presence_penalty": 1.5, "top_p": 0.8, "logit_bias": {50: 3}}])
def test_a_draft_model_samples_as_the_model_does(eager, options):
    with load(draft="demo") as session:
        reply = session.generate(
            [5], temperature=5, top_k=20, seed=1, max_tokens=60, ignore_eos=True, **options
        )
    accepted, rejected = counts(reply)
    assert len(set(reply.token_ids)) > 20 and accepted > 40 and rejected <= 4


def test_a_slow_spell_of_the_machine_is_not_taken_for_the_cost_of_a_length():
    cost_model, lengths = DraftCostModel(), []
    for step in range(120):
        count = 0 if cost_model.wants_plain_step else cost_model.best([0.7] * 15, 0.08)[0]
        cost_model.record(count, (1 + 0.04 * count) * (1.6 if 20 <= step < 40 else 1))
        lengths.append(count)
    assert set(lengths[50:]) == set(lengths[10:20]) and lengths[-1] >= 3
