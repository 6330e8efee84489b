import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid.engine import sampling
from hybrid.engine.sampling import BLOCK, ROUGH, Sampler, likeliest, rough_exponentials, score
from hybrid.request import Sampling
from hybrid.text.defaults import file_sampling, read_recommended_sampling

NOTHING = np.zeros(0, np.intp)


def wanted_distribution(logits, s):
    """The textbook way, by sorting in float64."""
    order = np.argsort(-logits, kind="stable")[: s.top_k or None]
    p = np.exp((logits[order].astype(float) - logits.max()) / s.temperature)
    p /= p.sum()
    p *= (np.cumsum(p) - p < (s.top_p or 1)) & (p >= (s.min_p or 0) * p[0])
    out = np.zeros(len(logits))
    out[order] = p / p.sum()
    return out


def picks(logits, s, count):
    sampler, context = Sampler(replace(s, seed=7), 0, 0), np.zeros(count, np.intp)
    return [sampler.pick(logits, context[:at]) for at in range(count)]


@pytest.mark.parametrize(
    "s",
    [
        Sampling(temperature=1),
        Sampling(temperature=0.7, top_k=5),
        Sampling(temperature=1.3, top_k=20, top_p=0.8),
        Sampling(temperature=1, top_p=0.6),
        Sampling(temperature=1, top_p=0.2),
        Sampling(temperature=0.8, min_p=0.2),
        Sampling(temperature=1.5, top_p=0.5, min_p=0.3),
    ],
)
def test_tokens_follow_the_distribution(s):
    random, count = np.random.default_rng(0), 3000
    logits = random.normal(-6, 1, 2 * BLOCK + 100).astype(np.float32)
    logits[[*random.choice(2 * BLOCK, 28, replace=False), -1, 0]] = random.normal(1, 1, 30)
    logits[5:50] = -np.inf
    wanted = wanted_distribution(logits, s) * count
    seen = np.bincount(picks(logits, s, count), minlength=len(logits))
    assert not seen[wanted == 0].any()
    common = wanted >= 10
    wanted, seen = (np.append(a[common], a[~common].sum()) for a in (wanted, seen))
    chi_squared, freedom = ((seen - wanted) ** 2 / np.maximum(wanted, 1)).sum(), common.sum()
    assert chi_squared < freedom + 4 * np.sqrt(2 * freedom)


def test_the_error_of_rough_weights_does_not_reach_the_draw(monkeypatch):
    monkeypatch.setattr(sampling, "rough_exponentials", lambda *_: (np.arange(BLOCK) < 2).astype(np.float32))
    drawn = picks(np.log(np.array([1, 0.25], np.float32)), Sampling(temperature=1), 1500)
    assert np.mean(drawn) == pytest.approx(0.2, abs=0.035)


@pytest.mark.parametrize(("top_p", "kept"), [(0.5857, {0}), (0.5859, {0, 1})])
def test_the_edge_of_the_nucleus_is_exact_where_rough_weights_are_furthest_off(top_p, kept):
    logits = np.log(np.array([1, 0.5**0.5], np.float32))  # the first holds 0.58579
    assert set(picks(logits, Sampling(temperature=1, top_p=top_p), 60)) == kept


@pytest.mark.parametrize("temperature", [1e-5, 0.3, 1, 100])
def test_rough_weights_bound_the_true_ones(temperature):
    logits = np.append(np.linspace(-30, 10, 5000), -np.inf).astype(np.float32)
    true = np.exp((logits.astype(float) - 10) / temperature)
    rough = rough_exponentials(logits, 10.0, temperature)[: len(logits)]
    assert (rough >= true * (1 - 1e-5)).all()
    assert (rough <= np.maximum(true, 2.0**-64) * ROUGH).all()


@given(st.integers(0, 99), st.integers(1, 3 * BLOCK), st.integers(1, 700), st.sampled_from([0, 0.5, 0.999]))
def test_the_likeliest_are_those_that_a_sort_finds(seed, size, count, banned):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, size).round(1).astype(np.float32)
    logits[random.random(size) < banned] = -np.inf
    order = np.argsort(-logits, kind="stable")[:count]
    assert likeliest(logits, count).tolist() == order[np.isfinite(logits[order])].tolist()


def test_randomness_is_keyed_by_seed_choice_and_position():
    logits, context = np.zeros(5000, np.float32), np.zeros(20, np.intp)

    def run(seed, choice, positions=range(20)):
        sampler = Sampler(Sampling(temperature=1, seed=seed), choice, 0)
        return [sampler.pick(logits, context[:at]) for at in positions]

    assert run(1, 0) == run(1, 0, range(19, -1, -1))[::-1]
    runs = [run(1, 0), run(1, 1), run(2, 0), run(0, 1), run(None, 0), run(None, 0), run(-1, 0), run(-1, 0)]
    assert len({tuple(tokens) for tokens in runs}) == len(runs)


def adjusted(prompt, reply, **fields):
    """The logits [2, 2, -2, 2, 2] as the grammar would be shown them."""
    logits, seen = np.array([2, 2, -2, 2, 2], np.float32), []
    Sampler(Sampling(temperature=0, **fields), 0, len(prompt)).pick(
        logits, np.array(prompt + reply), seen.append
    )
    assert logits.tolist() == [2, 2, -2, 2, 2]
    return pytest.approx(seen[0].tolist())


def test_the_repetition_penalty_counts_the_prompt_from_the_first_token_and_each_token_once():
    assert adjusted([0, 0, 2], [], repeat_penalty=2) == [1, 2, -4, 2, 2]


def test_presence_and_frequency_count_the_reply_alone():
    assert adjusted([0], [], presence_penalty=1, frequency_penalty=1) == [2, 2, -2, 2, 2]
    assert adjusted([0], [1, 1, 2], presence_penalty=1, frequency_penalty=0.25) == [2, 0.5, -3.25, 2, 2]


def test_the_range_bounds_every_penalty():
    everything = {"repeat_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    assert adjusted([0], [1, 3, 4], repeat_last_n=2, **everything) == [2, 2, -2, 0.25, 0.25]
    assert adjusted([0], [1, 3, 4], repeat_last_n=0, **everything) == [2, 2, -2, 2, 2]
    assert adjusted([0] + [1] * 64, [], repeat_penalty=2) == [2, 1, -2, 2, 2]
    assert adjusted([0] + [1] * 64, [], repeat_penalty=2, repeat_last_n=-1) == [1, 1, -2, 2, 2]


def test_the_slope_weighs_older_tokens_less():
    slope = {"repeat_last_n": 4, "repeat_slope": 1}
    assert adjusted([4], [3, 0, 1, 3], presence_penalty=1, **slope) == [1.5, 1.25, -2, 1, 2]
    assert adjusted([4], [3, 0, 1, 3], frequency_penalty=1, **slope) == [1.5, 1.25, -2, 0.75, 2]
    assert adjusted([4], [3, 0, 1, 3], repeat_penalty=3, **slope) == [1, 0.8, -2, 2 / 3, 2]


def test_a_bias_is_added_after_the_penalties():
    assert adjusted([0], [], repeat_penalty=2, logit_bias={0: 4, 3: -100}) == [5, 2, -2, -98, 2]


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(fields):
    logits = np.array([0, 0.2, 0.1], np.float32)
    assert set(picks(logits, Sampling(**{"temperature": 1} | fields), 30)) == {1}


def test_scores_are_the_log_softmax():
    found = score(np.log(np.array([1, 4, 2, 1], np.float32)) + 50, 3, 2)
    assert (found.token, [token for token, _ in found.top]) == (3, [1, 2])
    assert np.exp([found.logprob, *(p for _, p in found.top)]) == pytest.approx(
        [1 / 8, 1 / 2, 1 / 4], rel=1e-5
    )


def test_the_request_comes_before_the_file_and_the_file_before_the_advice():
    file = {"general.sampling.temp": float(np.float32(0.6)), "general.sampling.top_k": 40}
    chosen = read_recommended_sampling(file, "", True)[True].in_force(Sampling(top_k=0), plain_chat=True)
    assert (chosen.temperature, chosen.top_k, chosen.top_p) == (0.6, 0, 0.95)
    plain = read_recommended_sampling({}, "", True)[False].in_force(Sampling(), plain_chat=True)
    assert (plain.temperature, plain.top_k, plain.top_p) == (0.7, 20, 0.8)
    assert (plain.presence_penalty, plain.frequency_penalty, plain.repeat_penalty) == (0, 0, 1)


def test_advice_that_cannot_be_followed_is_named(caplog):
    with caplog.at_level(logging.WARNING):
        file = file_sampling({"general.sampling.temp": float("nan"), "general.sampling.mirostat": 2})
    assert file == Sampling()
    assert "general.sampling.temp" in caplog.text
    assert "general.sampling.mirostat" in caplog.text
