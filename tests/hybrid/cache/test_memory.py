"""The prefill loop, and checkpoints in memory."""

import gc
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from hybrid.cache import identity, policy
from hybrid.cache.radix_tree import MAX_CHECKPOINTS, RadixTree
from hybrid.engine.batch import ALONE_SECONDS, IDLE_SECONDS, Chunking
from hybrid.runtime.layout import snapshot_layout
from hybrid.runtime.snapshot import Segment, Snapshot
from tests.support.cache import text

STATE = 1 << 20
LAYOUT = SimpleNamespace(states=[(STATE // 4,)], state_bytes=STATE, kv_layers=1, kv_bytes=8)


def add(tree, tokens, likelihood=0.0, layout=LAYOUT):
    """The keys and values are the tokens themselves, so that a mix-up shows."""
    tokens = np.array(tokens, np.int32)

    def states():
        return Snapshot(tokens, tuple(np.empty(shape, np.float32) for shape in layout.states), ())

    def rows(start, stop):
        return Segment(
            start, stop, (np.repeat(tokens[start:stop], 2).astype(np.float32).reshape(-1, 2, 1, 1),)
        )

    checkpoint = tree.add(tokens, likelihood, states)
    tree.keep(tokens, 0, len(tokens), rows)
    return checkpoint


def kept(tree, tokens):
    positions = [len(tokens) + 1]
    while positions[-1]:
        positions.append(tree.match(np.array(tokens[: positions[-1] - 1], np.int32))[0])
    return positions[:0:-1]


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(("kv_type", "mtp"), [("f16", False), ("q8_0", True)])
def test_the_layout_is_that_of_real_snapshots(rig, weights, backend, kv_type, mtp):
    runner = rig(backend=backend, kv_type=kv_type, mtp=mtp).runner
    runner.extend([1, 2, 3])
    snapshot, layout = runner.snapshot(), snapshot_layout(weights.config, backend, kv_type, mtp)
    assert tuple(state.shape for state in snapshot.states) == layout.states
    rows = [(layer.shape, layer.dtype) for layer in snapshot.segments[0].layers]
    assert rows == [((3, *row), dtype) for row, dtype in zip(layout.kv_rows, layout.kv_dtypes, strict=True)]


def test_each_position_is_held_once_also_where_prompts_fork_inside_a_segment():
    tree, first = RadixTree(LAYOUT, 100 * STATE), text(0, 900)
    second = [*first[:500], 300, *text(1, 99)]
    prompts = [first, first[:300], second, first[:700]]
    for tokens in prompts:
        add(tree, tokens)
    held = [tree.segments(np.array(tokens, np.int32)) for tokens in prompts]
    for tokens, segments in zip(prompts, held, strict=True):
        assert np.concatenate([s.layers[0][:, 0, 0, 0] for s in segments]).tolist() == tokens
    assert sum(s.stop - s.start for s in {s for segments in held for s in segments}) == 1000


def test_eviction_leaves_the_checkpoints_spread_over_the_history():
    tree, tokens = RadixTree(LAYOUT, 9 * STATE), text(0, 10_000)
    tree.touch(np.array(tokens, np.int32))
    for at in range(100, 10_001, 100):
        add(tree, tokens[:at], policy.LIKELY if at == 10_000 else policy.UNLIKELY)
        assert tree.nbytes <= 9 * STATE
    positions = kept(tree, tokens)
    assert len(positions) == 9 and positions[-1] == 10_000
    assert max(right - left for left, right in pairwise(positions)) <= 2 * 10_000 / 8


def test_a_long_conversation_outlasts_many_short_ones():
    tree, long = RadixTree(LAYOUT, 4 * STATE), text(0, 8000)
    for tokens in [long, *([256 + n, *text(n, 100)] for n in range(30))]:
        tree.touch(np.array(tokens, np.int32))
        assert add(tree, tokens, policy.LIKELY)
    assert kept(tree, long) == [0, 8000]


def test_an_abandoned_conversation_gives_way_in_the_end():
    tree, old, new = RadixTree(LAYOUT, 2 * STATE), text(0, 2000), [256, *text(1, 499)]
    add(tree, old, policy.LIKELY)
    for _ in range(10):
        tree.touch(np.array(new, np.int32))
        add(tree, new, policy.LIKELY)
    assert (kept(tree, old), kept(tree, new)) == ([0], [0, 500])


def test_tiny_checkpoints_are_limited_in_number():
    layout = SimpleNamespace(states=[], state_bytes=0, kv_layers=1, kv_bytes=8)
    tree = RadixTree(layout, 1 << 40)
    for token in range(MAX_CHECKPOINTS + 20):
        add(tree, [token], layout=layout)
    assert sum(tree.match(np.array([t], np.int32))[0] for t in range(MAX_CHECKPOINTS + 20)) == MAX_CHECKPOINTS


def test_a_failed_snapshot_leaves_no_trace():
    tree, tokens = RadixTree(LAYOUT, 9 * STATE), np.array(text(0, 200), np.int32)
    add(tree, tokens[:100])
    before = tree.nbytes

    def source():
        assert tree.match(tokens)[0] == 100
        raise MemoryError

    with pytest.raises(MemoryError):
        tree.add(tokens, policy.LIKELY, source)
    assert (tree.nbytes, tree.match(tokens)) == (before, (100, 100))


def test_a_pinned_checkpoint_counts_against_the_budget_and_makes_nobody_wait():
    tree, old, new = RadixTree(LAYOUT, 3 * STATE // 2), text(0, 100), [256, *text(1, 999)]
    add(tree, old)
    with tree.pin(np.array(old, np.int32)) as pinned:
        assert pinned.tokens.tolist() == old
        assert not add(tree, new, policy.LIKELY)
    assert add(tree, new, policy.LIKELY)
    assert (kept(tree, old), kept(tree, new)) == ([0], [0, 1000])
    with tree.pin(np.array(old, np.int32)) as pinned:
        assert pinned is None


def test_a_pin_does_not_hold_up_checkpoints_that_have_room():
    tree, tokens = RadixTree(LAYOUT, 9 * STATE), text(0, 200)
    add(tree, tokens[:100])
    with tree.pin(np.array(tokens[:100], np.int32)):
        assert add(tree, tokens)


def test_the_budget_holds_in_real_memory_without_the_garbage_collector(rig):
    budget, system = 600_000, text(0, 100)
    one = rig(ram=budget, disk=0)
    one.cold(text(1, 400))
    gc.disable()
    tracemalloc.start()
    try:
        for seed in range(40):
            one.ask(system + text(seed % 13, 100) + text(seed, 60), [100, 200, 255])
        with_cache = tracemalloc.get_traced_memory()[0]
        one.prefiller.checkpoints.close()
        held = with_cache - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert 0.5 * budget < held <= budget
    assert with_cache < 1.1 * budget


def test_the_held_tokens_are_resumed_with_no_budget_at_all(rig, folder):
    one, prompt = rig(ram=0, disk=0), text(0, 200)
    one.ask(prompt, [100, 195], reply=[1, 2])
    assert one.ask([*prompt, 1, 2, 3]) == 202
    assert one.ask(prompt) == 0
    one.close()
    assert not folder.exists()


def test_a_prefill_that_was_left_is_resumed_even_after_another_request(rig):
    one, prompt = rig(disk=0), text(0, 1500)
    one.ask(prompt, leave_at=700)
    reached = len(one.runner.held(0))
    assert one.logits is None and 700 <= reached < 1400
    one.ask(text(1, 50))
    assert reached - policy.NEAR <= one.ask(prompt) <= reached


@pytest.mark.parametrize("left", [0, 10])
def test_a_message_that_follows_an_interrupted_idle_prefill_can_be_edited(rig, left):
    one, history = rig(disk=0), text(0, 400)
    one.runner.extend(history[: 400 - left])
    assert one.ask(history + text(1, 100), [400, 495]) == 400 - left
    assert one.ask(history + text(2, 100), [400, 495]) >= 400 - left


def test_a_history_is_prefilled_in_idle_time_only_once(rig):
    one, history = rig(disk=0), text(0, 200)
    one.ask(history, urgent=False)
    one.ask(text(1, 50))
    assert one.ask(history, urgent=False) == 200


@pytest.mark.parametrize("shared", range(200, 300, 10))
def test_a_raw_prompt_is_regenerated_from_near_its_end_wherever_it_left_another(rig, shared):
    one, prompt = rig(disk=0), text(0, 300)
    one.ask([*prompt[:shared], 256, *text(1, 300)])
    one.ask(prompt, reply=[1])
    assert one.ask(prompt) >= 300 - 64


def test_a_long_system_prompt_may_change_at_its_end(rig):
    one, system = rig(disk=0), text(0, 900)
    one.ask(system + text(1, 20), [900, 915])
    assert one.ask([*system[:880], 256, *text(2, 39)], [900, 915]) >= 880 - 64


@pytest.mark.parametrize(("length", "question"), [(200, 5), (200, 60), (1000, 30), (1000, 120), (4000, 250)])
def test_another_question_about_a_raw_text_reads_little_of_the_text(rig, length, question):
    one, document = rig(disk=0), text(0, length)
    one.ask([*document, 256, *text(1, question - 1)])
    assert length - 64 <= one.ask([*document, 257, *text(2, 20)]) <= length


@pytest.mark.parametrize("restart", [False, True])
def test_the_point_where_prompts_diverged_is_kept_for_the_third(rig, restart, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_NS", 0)  # the model may have been written a moment ago
    one, document = rig(), text(0, 400)
    for question in (256, 257, 258):
        cached = one.ask([*document, question, *text(question, 400)])
        if restart:
            one.close()
            one = rig()
    assert cached == 400


def test_a_plain_request_takes_few_checkpoints():
    assert list(policy.plan_prompt(0, 512, [505], 0)) == [452, 505]
    assert list(policy.plan_prompt(0, 512, [], 0)) == [452]
    assert (policy.plan_prompt(0, 8, [], 0), policy.plan_prompt(0, 9, [], 0)) == ({}, {8: policy.LIKELY})
    assert len(policy.plan_prompt(0, 200_000, [], 0)) <= policy.MAX_INTERVALS + len(policy.TAILS)


@pytest.mark.parametrize("seed", range(20))
def test_every_message_starts_near_a_checkpoint_and_the_header_at_one(seed):
    boundaries = np.cumsum(np.random.default_rng(seed).choice([3, 20, 40, 200, 3000], 12)).tolist()
    length = boundaries[-1] + 6
    stops = [0, *policy.plan_prompt(0, length, boundaries, 0)]
    assert stops == sorted(stops) and stops[-1] == boundaries[-1]
    assert all(any(0 <= at - stop <= policy.NEAR for stop in stops) for at in boundaries)
    assert max(np.diff(stops)) <= 1.5 * max(policy.INTERVAL, 2 * length / policy.MAX_INTERVALS)


def test_chunks_shrink_on_a_slow_model_and_more_in_idle_prefill():
    chunking = Chunking(1 << 20)
    for _ in range(20):
        chunking.record(95, 1.0)
    assert (chunking.rows(ALONE_SECONDS), chunking.rows(IDLE_SECONDS)) == (128, 8)
    chunking.record(95, 60.0)
    assert chunking.rows(ALONE_SECONDS) == 64


@pytest.mark.parametrize(("source", "target"), [("cpu", "numpy"), ("numpy", "cpu")])
def test_a_checkpoint_from_one_back_end_restores_on_another(rig, source, target):
    one, other, prompt = rig(backend=source, disk=0), rig(backend=target, disk=0), text(0, 150)
    one.ask(prompt, [70, 145])
    one.prefiller.resume(prompt[:100])
    other.runner.restore(one.runner.snapshot())
    assert other.runner.held(0) == prompt[: len(other.runner.held(0))] and len(other.runner.held(0)) >= 70
    logits = other.runner.extend(prompt[len(other.runner.held(0)) :])
    np.testing.assert_allclose(logits, one.logits, atol=0.05)
