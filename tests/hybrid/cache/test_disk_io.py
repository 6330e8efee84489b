"""What the cache copies, reads and writes, and that nothing in it can fail or hold up a request."""

import itertools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from hybrid.cache import disk_info, identity, policy, prefix_cache, write_back, writer
from hybrid.cache.disk import Disk
from hybrid.cache.folder import PROTECTED, REUSED_NS, STATE, Folder
from hybrid.cache.radix_tree import RadixTree
from hybrid.runtime.layout import snapshot_layout
from hybrid.runtime.sequence import Sequence
from tests.support.cache import eventually, run_alone, text

HEADER = [257, 10, 11]


@pytest.fixture(autouse=True)
def scaled(monkeypatch):
    """Makes the lengths that the cache goes by about an eighth of what they are."""
    monkeypatch.setattr(policy, "COSTLY", 100)
    monkeypatch.setattr(writer, "MAX_BEHIND", 224)
    monkeypatch.setattr(prefix_cache, "ONE_OFF", 256)


@pytest.fixture(scope="module")
def layout(weights):
    return snapshot_layout(weights.config, "cpu", "auto", False)


def ask(process, *messages, reply=()):
    boundaries = np.cumsum([len(message) for message in messages]).tolist()
    return process.ask([*itertools.chain(*messages), *HEADER], boundaries, reply)


def states_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("*.state"))


def calls(monkeypatch, owner, name):
    seen, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(args) or method(*args))
    return seen


def test_the_live_conversation_is_held_once_and_a_title_displaces_only_its_own_length(rig, monkeypatch):
    one, chat = rig(), [text(0, 600), text(1, 40)]
    ask(one, *chat)
    first, prompt = one.logits, np.array(chat[0] + chat[1], np.int32)
    assert not one.cache.tree.segments(prompt)
    ask(one, [256, *text(2, 40)])
    assert 44 <= sum(s.stop - s.start for s in one.cache.tree.segments(prompt)) < 300
    loads = calls(monkeypatch, Disk, "rows")
    assert ask(one, *chat) == 640 and np.array_equal(one.logits, first)
    assert not loads and not one.cache.tree.segments(prompt)


def test_turns_with_more_kv_than_the_budget_open_no_file(rig, layout, folder, monkeypatch):
    one, chat = rig(ram=4 * layout.state_bytes), [text(0, 4 * layout.state_bytes // layout.kv_bytes)]
    ask(one, *chat)
    eventually(lambda: len(chat[0]) in states_in(folder))
    opened = calls(monkeypatch, Disk, "_open")
    for turn in range(4):
        length = sum(map(len, chat))
        chat.append([256, *text(turn, 99)])
        assert ask(one, *chat) == length
    assert not opened


def test_rows_that_memory_cannot_hold_come_back_from_disk_a_block_at_a_time(rig, layout, folder, monkeypatch):
    budget = 5 * layout.state_bytes
    length = 2 * budget // layout.kv_bytes
    one, chat = rig(ram=budget), [text(0, length)]
    ask(one, *chat)
    eventually(lambda: length in states_in(folder))
    chat.append(text(1, 40))
    ask(one, *chat)
    first = one.logits
    ask(one, [256, *text(2, length)])
    writes = calls(monkeypatch, Sequence, "write")
    assert ask(one, *chat) >= length and np.array_equal(one.logits, first)
    assert max(segment.stop - segment.start for *_, segment in writes) <= 512
    assert one.cache.nbytes <= budget


def test_a_conversation_writes_a_state_for_each_stride_and_its_end_when_it_stops(
    rig, layout, folder, monkeypatch
):
    monkeypatch.setattr(writer, "STATES_BYTES", 4 * layout.state_bytes)
    one, chat = rig(), []
    for turn in range(15):
        chat.append([256, *text(turn, 59)])
        ask(one, *chat, reply=text(99, 40))  # which no later turn holds as it was written
        eventually(lambda: 60 * len(chat) - max(states_in(folder), default=0) <= writer.MAX_BEHIND)
    assert len(states_in(folder)) <= 900 // writer.MAX_BEHIND
    one.close()
    assert len(states_in(folder)) <= 900 // writer.MAX_BEHIND + 2
    assert ask(rig(), *chat) == 900


def test_a_conversation_that_pauses_is_written_and_one_that_goes_on_is_not(rig, folder, monkeypatch):
    one, chat = rig(), [text(0, 70)]
    for turn in range(3):
        ask(one, *chat)
        chat.append([256, *text(turn, 39)])
    assert not states_in(folder)
    monkeypatch.setattr(write_back, "PAUSE_SECONDS", 0.01)
    ask(one, *chat)
    eventually(lambda: states_in(folder) == [70, 110, 150, 190])


def test_a_short_prompt_is_written_only_once_something_has_resumed_from_it(rig, folder, any_writer):
    one, system = rig(), text(0, 60)
    ask(one, [256, *text(1, 89)], reply=text(2, 40))
    for seed in (257, 258):
        ask(one, system, [seed, *text(seed, 29)])
    one.close()
    assert states_in(folder) == [60]


@pytest.mark.parametrize("length", [110, 250])  # the longer is past MAX_BEHIND
@pytest.mark.parametrize("reply", [0, 300])
def test_of_a_batch_only_one_state_of_the_last_prompt_is_written(rig, folder, any_writer, length, reply):
    one = rig()
    for seed in range(12):
        ask(one, last := [seed, *text(seed, length - 1)], reply=text(99, reply))
    one.close()
    assert states_in(folder) == [length] and len(list(folder.glob("*.kv"))) == 1
    assert ask(rig(), last) == length


@pytest.fixture(params=["prompt writer", "late writer"])
def any_writer(request, monkeypatch):
    """The writer's thread at its two extremes: it takes what is due at once, or only at the end."""

    def write_what_is_due(self):
        while write := self._queue.take(False):
            self._save(write)

    monkeypatch.setattr(identity, "SETTLED_NS", 0)  # or the model's age would decide what else is written
    prompt = request.param == "prompt writer"
    monkeypatch.setattr(writer.DiskWriter, "wake", write_what_is_due if prompt else lambda self: None)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("length", [10, 150])
def test_of_a_batch_the_shared_prefix_is_written_once(rig, folder, any_writer, chat, length):
    one, shared = rig(), text(0, 100)
    for seed in range(16):
        line, reply = [seed, *text(seed, length)], text(seed, 40)
        ask(one, shared, line, reply=reply) if chat else one.ask(shared + line, reply=reply)
    one.close()
    assert len(states_in(folder)) <= 2  # the other is the last prompt's
    assert rig().ask([*shared, 256, 256]) == 100


def test_a_prefix_that_only_a_few_prompts_of_a_batch_share_is_not_written(rig, folder, any_writer):
    one = rig()
    for seed, choice in itertools.product(range(10), range(4)):
        one.ask([seed, *text(seed, 150), 256 + choice, *text(choice, 40)])
    one.close()
    assert len(states_in(folder)) <= 4  # the last prompt's, and those from before it looked like a batch


def test_a_batch_that_branches_from_the_end_of_a_conversation_is_a_batch_too(rig, folder, any_writer):
    one, history = rig(), text(0, 120)
    ask(one, history)
    for seed in range(40):
        ask(one, history, [seed, *text(seed, 59)])
    one.close()
    assert len(states_in(folder)) <= write_back.BATCH + 1


def test_a_few_one_off_prompts_are_all_written(rig, any_writer):
    one, prompts = rig(), [[seed, *text(seed, 149)] for seed in range(write_back.BATCH - 1)]
    for prompt in prompts:
        ask(one, prompt)
    one.close()
    assert [ask(rig(), prompt) for prompt in prompts] == [150] * len(prompts)


def test_a_conversation_that_is_continued_during_a_batch_is_written(rig, any_writer):
    one, chat = rig(), [[256, *text(0, 119)], text(1, 60)]
    for seed in range(20):
        ask(one, [seed, *text(seed, 119)])
        if seed in (8, 12):
            ask(one, *chat[: 1 + seed // 12])
    one.close()
    assert [ask(rig(), *chat), ask(rig(), chat[0], [258])] == [180, 120]


def test_a_pause_ends_a_batch(rig, folder, monkeypatch):
    one, prompts = rig(), [[seed, *text(seed, 109 + seed)] for seed in range(10)]
    for prompt in prompts[:8]:
        ask(one, prompt)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + write_back.PAUSE_SECONDS + 1)
    monkeypatch.setattr(write_back, "time", later)
    eventually(lambda: states_in(folder) == [117])
    for prompt in prompts[8:]:
        ask(one, prompt)
    one.close()
    assert states_in(folder) == [117, 118, 119]


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_long_system_prompt_that_was_reused_outlives_one_off_requests(rig, layout, where):
    budget, system = 5 * layout.state_bytes + 800 * layout.token_bytes, text(0, 200)
    options = {"ram": budget, "disk": 0} if where == "memory" else {"disk": budget}
    one = rig(**options)
    for seed in (256, 257):
        ask(one, system, [seed, *text(seed, 9)])
    for seed in range(40):
        ask(one, [258, seed, *text(seed, 108)])
    if where == "disk":
        one.close()
        one = rig(**options)
    assert ask(one, system, [259]) == 200


def test_a_folder_full_of_reused_checkpoints_still_takes_a_new_one():
    full, now = Folder(100 * (PROTECTED + 1)), time.time_ns()
    assert full.evict_to_fit(0, 0, now)
    for n in range(PROTECTED + 1):
        full.write(f"{n}.state", [bytes(100)], now + REUSED_NS - n * 10**9)
    assert not full.evict_to_fit(200, 1, now) and full.evict_to_fit(100, 1, now)
    assert set(full.names()) == {f"{n}.state" for n in range(PROTECTED)}


def test_requests_go_on_while_a_write_hangs(rig, layout, monkeypatch):
    entered, go_on, write = threading.Event(), threading.Event(), Folder.write

    def hang(self, name, *rest):
        if name.endswith(STATE):
            entered.set()
            assert go_on.wait(60)
        return write(self, name, *rest)

    monkeypatch.setattr(Folder, "write", hang)
    one, chat = rig(ram=4 * layout.state_bytes), [text(0, 260)]
    ask(one, *chat)
    assert entered.wait(60)
    for turn in range(6):
        chat.append([256, *text(turn, 59)])
        assert ask(one, *chat) == 260 + 60 * turn
    written = disk_info()["checkpoints"]
    go_on.set()
    assert written == 0


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((Sequence, name) for name in ("checkpoint", "read", "write", "restore")),
        *((Disk, name) for name in ("states", "rows", "find", "_tokens_in")),
        (RadixTree, "release"),
    ],
)
def test_any_failure_in_the_cache_is_a_miss(rig, owner, name, error, monkeypatch, caplog):
    chats = [[[256 + n, *text(n, 109)]] for n in range(2)]
    before, expected = rig(), []
    for chat in chats:
        ask(before, *chat)
        expected.append(before.logits)
    before.close()

    def fail(*args):
        raise error("injected")

    monkeypatch.setattr(owner, name, fail)
    one = rig()
    for n in (0, 1, 0):
        ask(one, *chats[n], reply=text(5, 30))
        assert np.array_equal(one.logits, expected[n])
    ask(one, [258, *text(3, 109)])
    assert "injected; some prompts will be prefilled again" in caplog.text


def test_the_cache_gives_its_memory_to_a_request_that_runs_out(rig, monkeypatch):
    one, chat = rig(disk=0), [text(seed, 40) for seed in range(6)]
    ask(one, *chat[:5])
    full, step = one.cache.nbytes, Sequence.step

    def tight(*args):
        if one.cache.nbytes >= full:
            raise MemoryError
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Sequence, "step", tight)
        ask(one, *chat)
    assert np.array_equal(one.logits, one.cold([*itertools.chain(*chat), *HEADER]))


@pytest.mark.parametrize("restart", [False, True])
def test_the_mrope_offset_survives_a_checkpoint(rig, restart):
    one, prompt = rig(), text(0, 150)
    one.prefiller.resume(prompt)
    one.runner.sequence_at(0).mrope_offset = 17
    run_alone(one.prefiller.prefill(prompt, [145]), one.prefiller, one.batcher)
    ask(one, [256, *text(1, 20)])
    assert one.runner.sequence_at(0).mrope_offset == 0
    if restart:
        one.close()
        one = rig()
    assert (one.prefiller.resume(prompt), one.runner.sequence_at(0).mrope_offset) == (145, 17)
