"""Several requests in one step, each with the tokens and log-probabilities of its solo run."""

import _thread
import gc
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hybrid
from hybrid import host
from hybrid.cache import disk_clear
from hybrid.engine import admission, scheduler
from hybrid.engine.batch import Chunking
from hybrid.engine.output import OutputProcessor
from hybrid.engine.speculative.cost_model import DraftCostModel
from hybrid.errors import InferenceError
from hybrid.events import Finished, Token
from hybrid.kernels.cpu.storage import KV
from hybrid.reply import fold
from hybrid.runtime.memory import host_layout, vision_bytes
from tests.hybrid.engine.test_speculative import OPTIONS, REPEAT, load, outcome
from tests.hybrid.test_session import WEATHER
from tests.support import models
from tests.support.cache import text
from tests.support.spies import (
    arriving_together,
    rows_in,
    runner_of,
    scheduler_of,
    spy_on_passes,
)
from tests.support.vision import noise, saved

RAW = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2, "temperature": 1, "seed": 1}
CHATS = [
    *((REPEAT, options) for options in OPTIONS.values()),
    ("What is the weather in Paris?", {"tools": [WEATHER], "tool_choice": "required"}),
    ("What colour is this?", {"images": [saved(noise(320, 224, 1))]}),
    ("What colour is this?", {"images": [saved(noise(224, 320, 2))], "n": 3, "temperature": 2, "seed": 4}),
    ("Count to 9. " * 20, {"prompt_logprobs": True}),
    ("Be kind. " * 150, {"max_tokens": 0}),
]


@pytest.fixture(scope="module")
def solo():
    with load(draft="off", cache_ram=0) as session:
        yield session


@pytest.fixture
def eager(monkeypatch):
    """Drafts all that there is room for, whatever this machine's timings say."""
    monkeypatch.setattr(DraftCostModel, "best", lambda self, odds, *_: (count := len(list(odds)), 2 * count))


def together(streams):
    """Reads the streams in turn, on one thread, and returns their replies."""
    events = {stream: [] for stream in streams}
    while streams:
        read = [(stream, next(stream, None)) for stream in streams]
        streams = [stream for stream, event in read if event and not events[stream].append(event)]
    return [fold(each) for each in events.values()]


def generate(session, prompts, **options):
    return [session.generate(prompt, stream=True, **RAW | options) for prompt in prompts]


def assert_solo(solo, replies, prompts, **options):
    for reply, prompt in zip(replies, prompts, strict=True):
        assert outcome(reply) == outcome(solo.generate(prompt, **RAW | options))


@pytest.mark.parametrize(("draft", "slots"), [("off", 16), ("auto", 4), ("demo", 3)])
def test_every_kind_of_request_is_bit_identical_to_its_solo_run(solo, eager, monkeypatch, draft, slots):
    def ask(session, message, options, **more):
        return session.chat(message, **{"logprobs": 3, "max_tokens": 40} | options | more)

    with load(draft=draft, parallel=slots) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        replies = together([ask(session, *chat, stream=True) for chat in CHATS])
    for reply, chat in zip(replies, CHATS, strict=True):
        wanted = ask(solo, *chat)
        assert (outcome(reply), reply.prompt_scores) == (outcome(wanted), wanted.prompt_scores), chat
    assert min(slots, 8) <= max(map(len, passes)) <= slots
    assert (sum(reply.choices[0].finished.accepted_draft_tokens for reply in replies) > 10) == (
        draft != "off"
    )


@pytest.mark.parametrize("kind", ["moe", "llama"])
def test_experts_and_plain_attention_are_bit_identical_too(eager, monkeypatch, tmp_path, kind):
    path, prompts = models.build(tmp_path, kind).path, [[7 + n, 9, 11] * (5 + 40 * n) for n in range(5)]
    settings = {"backend": "cpu", "threads": 1, "cache_disk": 0}
    with hybrid.load(path, parallel=4, **settings) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        replies = together(generate(session, prompts, max_tokens=40, n=2))
    assert max(map(len, passes)) == 4
    with hybrid.load(path, draft="off", cache_ram=0, **settings) as alone:
        assert_solo(alone, replies, prompts, max_tokens=40, n=2)


def test_drafts_get_shorter_as_the_step_fills(eager, monkeypatch):
    with load(draft="mtp", parallel=4) as session:
        for count, longest in ((1, 16), (2, 8), (4, 4)):
            with monkeypatch.context() as patch:
                passes = spy_on_passes(patch, runner_of(session))
                together(generate(session, [[10 * count + n] for n in range(count)], max_tokens=60))
            full = [chunks for chunks in passes if len(chunks) == count]
            assert max(len(rows) for chunks in full for rows in chunks.values()) == longest


def test_threads_share_steps(solo, monkeypatch):
    prompts = [text(n, 20 + 90 * n) for n in range(6)]
    with load(parallel=3) as session, ThreadPoolExecutor(6) as pool:
        passes, ready = spy_on_passes(monkeypatch, runner_of(session)), threading.Barrier(6)
        streams = generate(session, prompts, max_tokens=300)
        replies = list(pool.map(lambda stream: (ready.wait(), fold(stream))[1], streams))
        assert not session.busy
    assert max(map(len, passes)) == 3
    assert_solo(solo, replies, prompts, max_tokens=300)


@pytest.mark.parametrize("cache_ram", [0, None])
def test_choices_fork_from_one_prefill_into_free_slots(solo, monkeypatch, cache_ram):
    with load(draft="off", parallel=3, cache_ram=cache_ram) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        reply = session.generate(text(0, 700), n=7, **RAW)
    assert (rows_in(passes), max(map(len, passes))) == (700 + 7 * 11, 3)
    assert_solo(solo, [reply], [text(0, 700)], n=7)


@pytest.mark.parametrize("cache_ram", [0, None])
def test_requests_that_arrive_together_prefill_their_prefix_once(solo, monkeypatch, cache_ram):
    system, task = text(0, 1111), text(1, 333)
    prompts = [[*system, 300, 1], [*system, 301, *task, 2], [*system, 301, *task, 3], [*system[:777], 302]]
    with load(draft="off", parallel=4, cache_ram=cache_ram) as session, ThreadPoolExecutor(4) as pool:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        with arriving_together(session, pool) as ask:
            futures = [ask(session.generate, prompt, **RAW) for prompt in prompts]
        replies = [future.result() for future in futures]
    assert [reply.cached_tokens for reply in replies] == [0, 1111, 1111 + 1 + 333, 777]
    assert rows_in(passes) == 1113 + 335 + 1 + 1 + 4 * 11
    assert_solo(solo, replies, prompts)


def test_a_request_goes_on_when_the_one_that_it_waited_for_is_cancelled(solo, monkeypatch):
    prompts, cancel = [[*text(0, 1500), n] for n in range(2)], threading.Event()
    with load(draft="off", parallel=2) as session:
        runner = runner_of(session)
        passes, forward = spy_on_passes(monkeypatch, runner), runner.forward
        monkeypatch.setattr(runner, "forward", lambda *a: (len(passes) == 2 and cancel.set()) or forward(*a))
        replies = together([*generate(session, prompts[:1], cancel=cancel), *generate(session, prompts[1:])])
    assert replies[0].choices[0].finished.reason == "cancelled"
    assert replies[1].cached_tokens > 0 and rows_in(passes) == 1501 + 11
    assert_solo(solo, replies[1:], prompts[1:])


def test_a_reply_gets_a_token_in_every_step_of_a_long_prefill(monkeypatch):
    monkeypatch.setattr(Chunking, "rows", lambda self, seconds: int(100 * seconds))
    with load(draft="off", parallel=3) as session:
        (reply,) = generate(session, [[5]], max_tokens=500)
        next(event for event in reply if isinstance(event, Token))
        passes = spy_on_passes(monkeypatch, runner_of(session))
        long, short = generate(session, [text(0, 2000), text(1, 30)], max_tokens=1)
        next(long)
        fold(short)
        assert len(passes) <= 5
        fold(long)
    assert len(passes) > 40 and all(len(chunks[0]) == 1 and rows_in([chunks]) <= 51 for chunks in passes)


def test_a_short_prompt_joins_the_next_pass_and_shortens_it(monkeypatch):
    monkeypatch.setattr(Chunking, "rows", lambda self, seconds: int(100 * seconds))
    with load(draft="off", parallel=2, cache_ram=0) as session:
        long, short = generate(session, [text(0, 2000), text(1, 10)], max_tokens=1)
        next(long)
        passes = spy_on_passes(monkeypatch, runner_of(session))
        fold(short)
    assert [[*map(len, chunks.values())] for chunks in passes] == [[40, 10]]


@pytest.mark.parametrize(("length", "rows"), [(170, [170]), (340, [150, 190]), (360, [150, 150, 60])])
def test_a_few_last_rows_get_no_pass_of_their_own(monkeypatch, length, rows):
    monkeypatch.setattr(Chunking, "rows", lambda self, seconds: int(100 * seconds))
    with load(draft="off", cache_ram=0) as session:
        passes = spy_on_passes(monkeypatch, runner_of(session))
        fold(*generate(session, [text(0, length)], max_tokens=1))
    assert [rows_in([chunks]) for chunks in passes] == rows


def test_an_image_keeps_up_beside_a_long_prefill(solo, monkeypatch):
    options = {"images": [saved(noise(640, 640, 3))], "max_tokens": 4, "logprobs": 1, "seed": 1}
    monkeypatch.setattr(Chunking, "rows", lambda self, seconds: 256)
    monkeypatch.setattr(scheduler, "SHARED_SECONDS", 2e3)
    with load(draft="off", parallel=2, cache_ram=0) as session:
        batcher, vision_encoder = (
            scheduler_of(session)._batcher,
            scheduler_of(session)._encoder,
        )
        run, in_vision = batcher.run, []

        def slow(batch, reclaim_memory):
            in_vision.append(vision_encoder.user is not None)
            run(batch, reclaim_memory)
            batch[0].seconds = 1e3

        monkeypatch.setattr(batcher, "run", slow)
        next(long := session.generate(text(0, 3000), stream=True))
        reply = session.chat("What is this?", **options)
        long.close()
    assert sum(in_vision) <= 1 and outcome(reply) == outcome(solo.chat("What is this?", **options))


def test_ctrl_c_ends_only_the_main_threads_request(solo, monkeypatch):
    prompts, take, interrupts = [text(0, 30), text(1, 30)], OutputProcessor.take, [_thread.interrupt_main]

    def interrupted(output):
        if output.request.prompt == prompts[0] and interrupts:
            interrupts.pop()()
        return take(output)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with load(parallel=2) as session:
            other, own = *generate(session, prompts[:1]), *generate(session, prompts[1:], max_tokens=5000)
            started = next(other)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(OutputProcessor, "take", interrupted)
                list(own)
            with ThreadPoolExecutor(1) as pool:
                rest = pool.submit(list, other)
            assert rest.exception() is None
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert_solo(solo, [fold([started, *rest.result()])], prompts[:1])


def test_a_request_that_is_cancelled_while_it_waits_for_a_slot_still_finishes():
    (cancel := threading.Event()).set()
    with load(parallel=2) as session:
        for stream in (streams := generate(session, [[5], [6]])):
            next(stream)
        reply = session.generate([6, 7], cancel=cancel)
        assert (reply.finish_reason, reply.prompt_tokens, session.busy) == ("cancelled", 2, True)
        assert [len(reply.token_ids) for reply in together(streams)] == [12, 12]


def test_an_unread_stream_holds_nobody_up_and_loses_nothing(solo):
    prompts = [text(n, 30) for n in range(4)]
    with load(parallel=2) as session:
        *unread, third, fourth = generate(session, prompts)
        started = [next(stream) for stream in unread]
        replies = [fold(third), fold(fourth)]
        replies[:0] = (fold([event, *stream]) for event, stream in zip(started, unread, strict=True))
    assert_solo(solo, replies, prompts)


@pytest.mark.parametrize("fault", ["sampling", "state"])
def test_one_requests_failure_touches_no_other(solo, eager, monkeypatch, fault):
    prompts, write = [text(n, 30 + n) for n in range(3)], OutputProcessor.write

    def failing(writer, logits):
        if writer.request.prompt == prompts[1]:
            raise InferenceError("injected")
        return write(writer, logits)

    with load(parallel=3) as session:
        streams = generate(session, prompts, max_tokens=200)
        begun = [[next(stream)] for stream in streams]
        while not isinstance(next(streams[1]), Token):
            pass
        with monkeypatch.context() as patch, pytest.raises(InferenceError):
            if fault == "sampling":
                patch.setattr(OutputProcessor, "write", failing)
            else:
                state = runner_of(session).sequence_at(1).memory.states[1]
                state.write(np.full(state.shape, np.nan, np.float32))
            list(streams[1])
        passes = spy_on_passes(monkeypatch, runner_of(session))
        replies = [fold([*begun[n], *streams[n]]) for n in (0, 2)]
        assert max(len(rows) for chunks in passes for rows in chunks.values()) <= 16  # nothing was rebuilt
    assert_solo(solo, replies, prompts[::2], max_tokens=200)


def test_one_request_at_a_time_needs_one_sequence_and_a_conversation_finds_its_own():
    with load(parallel=4, cache_ram=0, draft="off") as session:
        for seed in range(3):
            session.generate(text(seed, 100), **RAW)
        assert len(runner_of(session).sequences) == 1
        prompts = [text(seed, 200) for seed in range(3, 6)]
        replies = together(generate(session, prompts))
        for n in (1, 2, 0):
            assert session.generate(prompts[n] + replies[n].token_ids, **RAW).cached_tokens == 211


def limit_memory(monkeypatch, tokens):
    """Gives the host room for sequences of so many tokens in all. Their states cost nothing here."""

    def growth(layout, held, wanted):
        total = sum(max(held.get(slot, 0), wanted.get(slot, 0)) for slot in held | wanted)
        return 0 if total <= tokens else 1 << 60

    monkeypatch.setattr(admission, "growth", growth)


def test_a_request_waits_for_memory_and_none_overtakes_it(solo, monkeypatch, caplog):
    prompts = [text(0, 500), text(1, 600), text(2, 5)]
    with load(parallel=4, draft="off") as session, ThreadPoolExecutor(3) as pool:
        limit_memory(monkeypatch, 1000)
        passes = spy_on_passes(monkeypatch, runner_of(session))
        with arriving_together(session, pool) as ask:
            futures = [ask(session.generate, prompt, **RAW) for prompt in prompts]
        replies = [future.result() for future in futures]
    alone = next(at for at, chunks in enumerate(passes) if len(chunks) > 1)
    assert rows_in(passes[:alone]) == 500 + 11 and "a request waits" in caplog.text
    assert_solo(solo, replies, prompts)


def test_a_request_that_gave_up_waiting_for_memory_holds_no_other_up(monkeypatch, caplog):
    with load(parallel=3, draft="off") as session:
        limit_memory(monkeypatch, 1000)
        next(first := session.generate(text(0, 500), max_tokens=300, ignore_eos=True, stream=True))
        cancel = threading.Event()
        monkeypatch.setattr(scheduler.log, "filters", [lambda line: cancel.set() or True])
        assert session.generate(text(1, 600), cancel=cancel).finish_reason == "cancelled"
        session.generate(text(2, 5), **RAW)
        assert session.busy and caplog.text.count("a request waits") == 1
        first.close()


def test_the_encoders_memory_stays_set_aside_while_an_image_is_to_come(monkeypatch):
    extras = []
    monkeypatch.setattr(admission, "growth", lambda *arguments: 0)
    monkeypatch.setattr(admission, "can_allocate", lambda nbytes: extras.append(nbytes) or True)
    with load(parallel=2, cache_ram=0) as session:
        next(seeing := session.chat("What is this?", images=[saved(noise(64, 64))], stream=True))
        session.generate([5], max_tokens=1)
        assert extras == [vision_bytes(session.vision, session.settings)] != [0]
        seeing.close()


def test_closing_stops_every_reader_and_frees_the_model():
    session = load(parallel=2, draft="off")
    backend = weakref.ref(runner_of(session).backend)
    with ThreadPoolExecutor(4) as pool:
        with arriving_together(session, pool) as ask:
            futures = [ask(session.generate, [5 + n], ignore_eos=True, n=2) for n in range(4)]
        session.close()
    assert [str(future.exception()) for future in futures] == ["the session is closed"] * 4
    del futures
    gc.collect()
    assert backend() is None


@pytest.mark.parametrize("missing", [0, 1])
def test_a_sequence_needs_memory_for_its_state_and_its_keys_and_values(monkeypatch, caplog, missing):
    with load(parallel=2, cache_ram=1000) as session:
        layout = host_layout(session.config, session.settings, runner_of(session).placement)
        needed = admission.MARGIN + 1000 + layout.state_bytes + (312 + 412) * layout.kv_bytes
        monkeypatch.setattr(host, "available", lambda: needed - missing)
        together(generate(session, [text(0, 300), text(1, 400)]))
    assert ("a request waits" in caplog.text) == bool(missing)


@pytest.mark.parametrize("cache_ram", [0, None])
@pytest.mark.parametrize("shortage", ["foreseen", "sudden"])
def test_when_replies_outgrow_memory_the_later_is_paused_and_freed(
    solo, monkeypatch, caplog, shortage, cache_ram
):
    prompts, reserve = [text(0, 200), text(1, 210)], KV.reserve
    with load(parallel=2, cache_ram=cache_ram, draft="off") as session:
        sequences = runner_of(session).sequences

        def tight(kv, positions):
            if positions > 256 and len(sequences) > 1:
                raise MemoryError
            reserve(kv, positions)

        if shortage == "foreseen":
            monkeypatch.setattr(scheduler, "REPLY_TOKENS", 30)
            monkeypatch.setattr(admission, "REPLY_TOKENS", 30)
            limit_memory(monkeypatch, 520)
        else:
            monkeypatch.setattr(KV, "reserve", tight)
        streams = generate(session, prompts, max_tokens=100)
        begun = [[next(stream), next(stream)] for stream in streams]
        memory = weakref.ref(sequences[1].memory)
        replies = [fold([*begun[0], *streams[0]])]
        assert memory() is None and "is paused" in caplog.text
        replies.append(fold([*begun[1], *streams[1]]))
    assert_solo(solo, replies, prompts, max_tokens=100)


@pytest.mark.parametrize("seed", range(8))
def test_joins_cancellations_edits_and_evictions_change_no_bit(solo, eager, monkeypatch, tmp_path, seed):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    chance, slots = random.Random(seed), 2 + seed % 3
    histories, running, completed = [text(seed, 150)], [], 0

    def join():
        history = chance.choice(histories[-4:])
        kept = chance.choice([len(history), len(history), chance.randrange(len(history)), 0])
        prompt = (history[:kept] + text(chance.getrandbits(32), chance.choice([1, 9, 70, 300])))[:900]
        options = {"max_tokens": chance.choice([1, 8, 40]), "n": chance.choice([1, 1, 3]), "seed": kept}
        (stream,) = generate(session, [prompt], cancel=(cancel := threading.Event()), **options)
        histories.append(prompt)
        running.append((stream, cancel, prompt, options, [next(stream)]))

    ram, disk = chance.choice([0, 400_000, 1 << 28]), chance.choice([0, 1 << 28])
    with load(parallel=slots, cache_ram=ram, cache_disk=disk, draft=("auto", "off")[seed % 2]) as session:
        inside = scheduler_of(session)
        passes = spy_on_passes(monkeypatch, inside.runner)
        for _ in range(150):
            move = chance.choice(["join"] * 4 + ["read"] * 9 + ["cancel", "close", "evict", "lose", "free"])
            if not running or (move == "join" and len(running) <= slots):
                join()
            stream, cancel, prompt, options, events = each = chance.choice(running)
            if move == "read":
                events += (event for _, event in zip(range(chance.choice([2, 30])), stream, strict=False))
            elif move == "cancel":
                cancel.set()
            elif move == "close":
                stream.close()
                running.remove(each)
            with session.mutex:
                if move == "evict" and inside.running:
                    inside.reclaim_memory() if chance.random() < 0.7 else disk_clear()
                elif move == "lose" and inside.running:
                    inside.runner.reset(chance.randrange(slots))
                elif move == "free":
                    inside.preempt()
            finished = [event for event in events if isinstance(event, Finished)]
            if each in running and (len(finished) == options["n"] or (finished and cancel.is_set())):
                reply, wanted = fold([*events, *stream]), solo.generate(prompt, **RAW | options)
                for got, whole in zip(reply.choices, wanted.choices, strict=False):
                    assert got.tokens == whole.tokens[: len(got.tokens) if cancel.is_set() else None]
                histories.append(prompt + reply.token_ids)
                completed += not cancel.is_set()
                running.remove(each)
            assert inside.checkpoints.cache.nbytes <= ram
        for stream, *_ in running:
            stream.close()
        assert not session.busy
    assert completed >= 3 and max(map(len, passes)) > 1
