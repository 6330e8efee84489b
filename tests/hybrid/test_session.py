import contextlib
import errno
import gc
import json
import logging
import subprocess
import sys
import threading
import time
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import hybrid
from hybrid.engine import loop
from hybrid.engine.handle import Handle
from hybrid.errors import ContextLengthError, InferenceError, RequestError, UsageError
from hybrid.events import Event, Finished, Progress, Started, Token
from hybrid.reply import fold
from hybrid.request import Constraint, Request
from hybrid.text.prompt import Prompt
from tests.support.spies import (
    PATIENCE,
    arriving_together,
    rows_in,
    runner_of,
    scheduler_of,
    spy_on_passes,
    until,
    until_idle,
)

GREETING = "Hello! How can I help you today?"
STORY = "Tell me a story."
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def load(**settings):
    return hybrid.load("demo", **{"threads": 1, "cache_disk": 0, "gpu": False} | settings)


@pytest.fixture(scope="module")
def session():
    with load() as session:
        yield session


def until_token(stream):
    return next(event for event in stream if isinstance(event, Token))


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_importing_the_package_loads_nothing_heavy():
    assert (
        python("import sys, hybrid; print({'numpy', 'tokenizers', 'jinja2'} & set(sys.modules))") == "set()"
    )
    assert all(hasattr(hybrid, name) for name in hybrid.__all__)


def test_a_chat_is_the_same_streamed_or_not(session):
    reply, events = session.chat("Hello"), list(session.chat("Hello", stream=True))
    assert (reply.text, reply.finish_reason) == (GREETING, "stop")
    assert (type(events[0]), type(events[-1])) == (Started, Finished)
    assert fold(events).message() == reply.message()
    parts = [token.part for token in reply.choices[0].tokens]
    assert parts == sorted(parts, key=["reasoning", "answer", "end"].index)
    assert reply.choices[0].finished.reasoning_tokens == parts.count("reasoning") > 0
    assert reply.choices[0].finished.completion_tokens == len(parts)
    assert parts.count("end") == 1


def test_a_tool_call_makes_the_round_trip(session):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = session.chat(messages, tools=[WEATHER])
    (call,) = reply.tool_calls
    assert (reply.finish_reason, call.name, json.loads(call.arguments)) == (
        "tool_calls",
        "get_weather",
        {"city": "Paris"},
    )
    messages += [reply.message(), {"role": "tool", "content": "sunny"}]
    assert "sunny" in session.chat(messages, tools=[WEATHER]).text

    cut = session.chat(messages[:1], tools=[WEATHER], max_tokens=len(reply.token_ids) - 6)
    assert cut.finish_reason == "length"
    assert "tool_calls" not in cut.message()


def test_a_stop_string_ends_the_answer_and_is_left_out(session):
    reply = session.chat("Hello", stop=["greet", "can I"])
    assert (reply.text.strip(), reply.choices[0].finished.stop) == ("Hello! How", "can I")
    assert "greet" in reply.reasoning


def test_ignore_eos_goes_on_past_the_end_token(session):
    whole = session.chat("Hello").token_ids
    reply = session.chat("Hello", ignore_eos=True, max_tokens=len(whole) + 3)
    assert (reply.token_ids[:-3], reply.finish_reason) == (whole, "length")
    assert session.chat("Hello", max_tokens=len(whole)).finish_reason == "stop"


def test_max_tokens_is_clamped_and_a_full_context_is_refused():
    with load(context_length=16) as small:
        reply = small.generate([5] * 12, max_tokens=1000, ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (4, "length")
        assert len(small.generate([5] * 15).token_ids) == 1
        with pytest.raises(ContextLengthError):
            small.generate([5] * 16, stream=True)


def test_max_tokens_0_only_reads_the_prompt(session):
    prompt = list(range(100, 180))
    reply = session.generate(prompt, max_tokens=0, n=2)
    assert [(c.tokens, c.finished.reason) for c in reply.choices] == [((), "length")] * 2
    assert session.generate([*prompt, 7], max_tokens=1).cached_tokens == len(prompt)


def test_a_context_longer_than_the_files_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING), load(context_length=1 << 20) as long:
        assert long.context_length == 1 << 20
    assert f"above the {long.config.context_length} tokens" in caplog.text


def test_the_files_advice_comes_before_qwens(session):
    assert (session.defaults.temperature, session.defaults.top_p) == (0, 0.95)
    plain = session.prepare(Request(messages=[{"role": "user", "content": "Hi"}], thinking=False))
    assert plain.sampling.top_p == 0.8


def test_an_unknown_option_is_refused(session):
    with pytest.raises(RequestError, match="temprature"):
        session.chat("Hello", temprature=0)


def test_choices_differ_and_share_one_reading_of_the_prompt(monkeypatch):
    options = {"temperature": 5, "seed": 3, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
    with load(draft="off", cache_ram=0) as session:
        passes, prompt = spy_on_passes(monkeypatch, runner_of(session)), list(range(50, 90))
        reply = session.generate(prompt, n=3, **options)
        assert rows_in(passes) == len(prompt) + 3 * 5
        assert len({choice.tokens for choice in reply.choices}) == 3
        assert session.generate(prompt, **options).choices[0].tokens == reply.choices[0].tokens
        last = reply.choices[2].tokens
        scored = session.generate(prompt + [t.id for t in last], max_tokens=0, prompt_logprobs=True)
    assert [s.logprob for s in scored.prompt_scores[-6:]] == pytest.approx(
        [t.score.logprob for t in last], abs=1e-3
    )


def test_scores_are_taken_before_bias_and_penalties(session):
    plain = session.chat("Hello", max_tokens=1, logprobs=3).choices[0].tokens[0].score
    second = plain.top[1]
    bent = session.chat("Hello", max_tokens=1, logprobs=3, logit_bias={second[0]: 100}, repeat_penalty=2)
    found = bent.choices[0].tokens[0].score
    assert (found.token, found.logprob) == pytest.approx(second, abs=1e-3)
    assert np.array(found.top) == pytest.approx(np.array(plain.top), abs=1e-3)


def test_scores_and_greedy_tokens_match_transformers(oracle):
    known = np.load(oracle / "dense.npz")
    with hybrid.load(oracle / "dense.gguf", backend="numpy", cache_disk=0) as dense:
        scored = dense.generate(known["tokens"][:97], max_tokens=0, prompt_logprobs=True)
        greedy = dense.generate(known["tokens"][:37], max_tokens=48, temperature=0, ignore_eos=True)
    assert [s.logprob for s in scored.prompt_scores] == pytest.approx(known["next_logprob"][:96], abs=1e-3)
    assert greedy.token_ids == known["greedy"].tolist()


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(session, budget):
    whole, reply = session.chat("Hello"), session.chat("Hello", thinking_budget=budget, max_tokens=60)
    assert reply.reasoning == session.tokenizer.decode(whole.token_ids[:budget]).strip()
    assert reply.text
    assert "think>" not in reply.text


@pytest.mark.parametrize("thinking", [True, False])
def test_a_constraint_binds_the_answer_alone(session, thinking):
    reply = session.chat("Hello", thinking=thinking, constraint=Constraint("choice", ["north", "south"]))
    assert reply.text in ("north", "south")
    assert reply.finish_reason == "stop"
    assert reply.reasoning == session.chat("Hello", thinking=thinking).reasoning


def test_an_end_token_in_the_reasoning_does_not_escape_a_constraint(session):
    eager = dict.fromkeys(session.tokenizer.end_tokens, 100)
    assert session.chat("Hello", logit_bias=eager, constraint=Constraint("regex", "abc")).text == "abc"


@pytest.mark.parametrize("kind", [Started, Progress, Token])
def test_cancelling_ends_the_stream_within_a_step(session, kind):
    cancel, prompt = threading.Event(), [len(kind.__name__)] * 1500
    stream = session.generate(
        prompt if kind is not Token else [5], n=2, ignore_eos=True, stream=True, cancel=cancel
    )
    next(event for event in stream if isinstance(event, kind))
    cancel.set()
    rest = list(stream)
    assert [event.reason for event in rest if isinstance(event, Finished)] == ["cancelled"]
    assert not any(isinstance(event, Token | Progress) for event in rest)
    assert not session.busy
    assert session.chat("Hello").text == GREETING


def test_a_dropped_stream_frees_the_session(session):
    until_token(session.chat(STORY, stream=True))
    assert not session.busy


@pytest.mark.parametrize("n", [1, 2])
def test_a_stream_left_unread_gives_way_to_its_threads_next_call(session, n):
    stream = session.chat(STORY, n=n, stream=True)
    until_token(stream)
    assert session.busy
    assert session.chat("Hello").text == GREETING
    with pytest.raises(UsageError, match="left unread"):
        next(stream)


def test_an_unread_stream_is_finished_for_a_thread_that_waits_and_loses_nothing(session, monkeypatch):
    monkeypatch.setattr(loop, "UNREAD_SECONDS", PATIENCE)
    wanted, stream = session.chat(STORY).token_ids, session.chat(STORY, stream=True)
    first = until_token(stream)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(session.chat, "Hello").result().text == GREETING
    assert fold([first, *stream]).token_ids == wanted


def test_a_stream_left_unread_for_too_long_gives_way_to_another_thread(session, monkeypatch):
    monkeypatch.setattr(loop, "UNREAD_SECONDS", 0)
    until_token(stream := session.generate([5], ignore_eos=True, stream=True))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(session.chat, "Hello").result().text == GREETING
    with pytest.raises(UsageError, match="left unread"):
        next(stream)


def test_a_stream_that_has_waited_long_for_its_turn_is_not_taken_for_unread(session, monkeypatch):
    clock = mock.Mock(wraps=time, **{"monotonic.return_value": 0.0})
    monkeypatch.setattr("hybrid.engine.loop.time", clock)
    monkeypatch.setattr("hybrid.engine.handle.time", clock)
    monkeypatch.setattr("hybrid.stream.time", clock)
    with ThreadPoolExecutor(3) as pool, arriving_together(session, pool) as ask:
        replies = [ask(fold, session.chat("Hello", stream=True)) for _ in range(3)]
        time.sleep(0.05)  # for each reader to find nothing, and block
        clock.monotonic.return_value = 2 * loop.UNREAD_SECONDS
    assert [reply.result().text for reply in replies] == [GREETING] * 3


def test_a_requests_error_does_not_keep_its_session_alive():
    session = load()
    until_token(stream := session.chat(STORY, stream=True))
    session.chat("Hello")
    gc.disable()
    try:
        with contextlib.suppress(UsageError):
            next(stream)
        held = weakref.ref(session)
        del session
        assert held() is None
    finally:
        gc.enable()


def test_only_the_engine_thread_runs_the_model_and_it_holds_the_mutex(session, monkeypatch):
    runner, seen = runner_of(session), set()

    def forward(*arguments, real=runner.forward):
        seen.add((threading.current_thread().name, session.mutex.locked()))
        return real(*arguments)

    monkeypatch.setattr(runner, "forward", forward)
    session.chat("Hello"), list(session.chat(STORY, stream=True)), until_idle(session)
    assert seen == {("hybrid-engine", True)}


def test_attributes_and_refusals_do_not_wait_for_the_mutex(session):
    with session.mutex:
        assert (session.on_gpu, session.context_length) == (False, 16384)
        with pytest.raises(ContextLengthError):
            session.generate([5] * session.context_length)


def test_threads_take_turns(session):
    replies = {}

    def count(to):
        replies[to] = session.chat(f"Count to {to}.", thinking=False).text

    threads = [threading.Thread(target=count, args=(to,)) for to in range(3, 8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert replies == {to: ", ".join(map(str, range(1, to + 1))) + "." for to in range(3, 8)}


@pytest.mark.parametrize("failure", [InferenceError("injected"), KeyboardInterrupt()])
@pytest.mark.parametrize("reads", [0, 1, 4, 9])
def test_the_request_after_a_failure_is_right(session, monkeypatch, failure, reads):
    wanted, backend, left = session.chat(STORY).token_ids, runner_of(session).backend, iter(range(reads))
    until_idle(session)

    def read(buffer, real=backend.read):
        if next(left, None) is None:
            raise failure
        return real(buffer)

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(backend, "read", read)
        session.chat(STORY)
    assert not session.busy
    assert session.chat(STORY).token_ids == wanted


def test_the_next_turn_is_prefilled_while_idle():
    with load() as session:
        messages = [{"role": "user", "content": STORY}]
        reply = session.chat(messages)
        messages += [reply.message(), {"role": "user", "content": "Hello"}]
        assert not session.busy
        until_idle(session)
        new_message = session.prepare(Request(messages=messages)).prompt.boundaries[-2]
        following = session.chat(messages)
    assert following.cached_tokens == new_message > reply.prompt_tokens + 50
    assert following.text == GREETING


@pytest.mark.parametrize("arrival", ["request", "close"])
def test_the_idle_prefill_gives_way_after_one_chunk(monkeypatch, arrival):
    with load() as session:
        runner, chunks = runner_of(session), []

        def forward(rows, *arguments, real=runner.forward):
            if rows[0][-2:] == [9, 9]:
                assert not session.busy
                session.close() if arrival == "close" else session.submit(handle)
                chunks.append(rows)
            return real(rows, *arguments)

        monkeypatch.setattr(session.prompt_builder, "next_turn", lambda *_: Prompt([9] * 3000))
        monkeypatch.setattr(runner, "forward", forward)
        handle = Handle([session.prepare(Request(prompt=[5], max_tokens=1))])
        session.chat("Hello")
        until(lambda: chunks)
        if arrival == "request":
            handle.wait()
            assert len(fold(handle.events).token_ids) == 1
        with session.mutex:
            assert len(chunks) == 1


def test_closing_stops_a_stream_and_refuses_later_calls():
    session = load()
    stream, unstarted = session.chat(STORY, stream=True), session.chat(STORY, stream=True)
    until_token(stream)
    session.close()
    session.close()
    for use in (lambda: next(stream), lambda: next(unstarted), lambda: session.chat("Hello")):
        with pytest.raises(UsageError, match="closed"):
            use()


def test_closing_in_mid_step_does_not_deadlock(monkeypatch):
    with load() as session:
        runner = runner_of(session)
        monkeypatch.setattr(runner, "forward", lambda *a, real=runner.forward: session.close() or real(*a))
        with pytest.raises(UsageError, match="closed"):
            session.chat(STORY)


def test_a_session_that_nobody_holds_is_freed():
    session = load()
    stream, engine = session.chat("Hello", stream=True), weakref.ref(scheduler_of(session))
    del session
    assert fold(stream).text == GREETING
    deadline = time.monotonic() + PATIENCE
    while engine() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    assert engine() is None


def test_the_cache_is_saved_at_exit_without_close(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    code = (
        "import hybrid\n"
        "session = hybrid.load('demo', threads=1)\n"
        "print(session.chat('Repeat: ' + 'one two three ' * 200, max_tokens=2).cached_tokens)\n"
        "stream = session.chat('Hello', stream=True)\n"
        "next(stream)"
    )
    assert python(code) == "0"
    assert int(python(code)) > 500


@pytest.mark.parametrize("failure", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
@pytest.mark.parametrize("where", ["hub.load_weights", "Scheduler", "FrontEnd"])
def test_running_out_of_memory_at_load_is_a_hybrid_error(monkeypatch, where, failure):
    monkeypatch.setattr(f"hybrid.session.{where}", mock.Mock(side_effect=failure))
    with pytest.raises(hybrid.HybridError, match="out of memory") as caught:
        load()
    assert isinstance(caught.value, MemoryError)


def test_running_out_of_memory_in_mid_stream_is_a_hybrid_error_that_the_session_survives(session):
    until_token(stream := session.chat(STORY, stream=True))
    fail = mock.Mock(side_effect=MemoryError("could not allocate 8 bytes"))
    with (
        mock.patch.object(runner_of(session), "forward", fail),
        pytest.raises(hybrid.OutOfMemoryError, match="8 bytes"),
    ):
        list(stream)
    assert session.chat("Hello").text == GREETING


def test_a_wrong_kind_of_argument_is_a_hybrid_error(session):
    with pytest.raises(UsageError, match="a name or a path"):
        hybrid.load(None)
    for options in ({"cancel": True}, {"tools": [WEATHER], "tool_name": ["get_weather"]}):
        with pytest.raises(RequestError):
            session.chat("Hello", **options)


def test_every_event_of_a_stream_is_exported():
    assert {kind.__name__ for kind in typing.get_args(Event)} <= set(hybrid.__all__)
