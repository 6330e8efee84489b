"""One session among threads, tasks and processes, and over a long life."""

import asyncio
import contextvars
import gc
import multiprocessing
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import hybrid
from hybrid.reply import fold
from tests.hybrid.test_session import GREETING, STORY, load, until_token
from tests.support.spies import (
    PATIENCE,
    arriving_together,
    runner_of,
    scheduler_of,
    spy_on_passes,
    until,
)
from tests.support.systems import changes_open_files, needs_posix

DEMO = Path(hybrid.__file__).with_name("data") / "demo.gguf"


@pytest.fixture(scope="module")
def session():
    with load() as session:
        yield session


def test_requests_are_served_in_order_of_arrival_and_the_cancelled_skipped(session, monkeypatch):
    cancels, passes = [threading.Event() for _ in range(8)], spy_on_passes(monkeypatch, runner_of(session))
    with ThreadPoolExecutor(8) as pool:
        with arriving_together(session, pool) as ask:
            replies = [ask(session.generate, [100 + n], max_tokens=1, cancel=cancels[n]) for n in range(8)]
            cancels[3].set()
        session.generate([108], max_tokens=1)
    assert [chunks[0][0] - 100 for chunks in passes] == [0, 1, 2, 4, 5, 6, 7, 8]
    assert replies[3].result().finish_reason == "cancelled"


@pytest.mark.parametrize("pool", ["executor", "contexts"])
def test_a_second_stream_on_a_pools_thread_waits_for_the_first(session, pool):
    first, second = session.chat("Hello", stream=True), session.chat("Hello", stream=True)
    replies = []
    steps = (lambda: next(first), lambda: replies.append(fold(second).text))
    with ThreadPoolExecutor(1) as executor:
        if pool == "executor":
            for step in steps:
                executor.submit(step)
        else:  # as anyio's threads run their tasks
            threading.Thread(target=lambda: [contextvars.Context().run(step) for step in steps]).start()
        until(lambda: replies)
        assert fold(first).text == GREETING
    assert replies == [GREETING]


def test_a_thread_does_not_wait_for_itself_to_read_its_first_stream(session, monkeypatch):
    monkeypatch.setattr("hybrid.engine.loop.UNREAD_SECONDS", 2 * PATIENCE)
    replies = []

    def ask():
        until_token(stream := session.chat(STORY, stream=True))
        replies.append((session.chat("Hello").text, stream))

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(PATIENCE)
    assert replies[0][0] == GREETING


def test_async_streams_take_turns_though_they_outnumber_the_pools_threads(session):
    async def count(to):
        return fold([event async for event in session.chat(f"Count to {to}.", thinking=False, stream=True)])

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(*map(count, range(3, 9)))

    texts = [reply.text for reply in asyncio.run(main())]
    assert texts == [", ".join(map(str, range(1, to + 1))) + "." for to in range(3, 9)]


def test_leaving_an_async_loop_cancels_its_request_alone(session):
    shared, scheduler = threading.Event(), scheduler_of(session)
    running, waiting = (session.generate([5], ignore_eos=True, stream=True, cancel=shared) for _ in range(2))

    async def main():
        async for _ in running:
            task = asyncio.ensure_future(anext(aiter(waiting)))
            await asyncio.to_thread(until, lambda: scheduler.waiting)
            task.cancel()
            await asyncio.to_thread(until, lambda: not scheduler.waiting)
            assert session.busy
            break
        await asyncio.to_thread(until, lambda: not session.busy)

    asyncio.run(main())
    assert session.chat("Hello", cancel=shared).text == GREETING


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("moment", ["idle", "idle prefill", "stream"])
@needs_posix("fork")
def test_a_forked_child_can_use_the_session(moment, monkeypatch):
    reading, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def child():
        assert session.chat("Hello").text == GREETING
        if moment == "stream":
            with pytest.raises(hybrid.UsageError, match="parent process"):
                next(stream)
        session.close()

    def prefill(*_):
        reading.set()
        forked.wait(PATIENCE if os.getpid() == parent else 0)

    with load(cache_disk=1 << 24) as session:
        stream = session.chat("Hello", stream=True)
        if moment == "stream":
            until_token(stream)
        elif moment == "idle prefill":
            monkeypatch.setattr(session.prompt_builder, "next_turn", prefill)
            session.chat("Hello")
            assert reading.wait(PATIENCE)
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        forked.set()
        process.join(PATIENCE)
        assert process.exitcode == 0
        assert fold(stream).text == GREETING


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_posix("fork")
def test_a_forked_child_does_not_wait_behind_its_parents_queue():
    with load(cache_ram=0) as session, ThreadPoolExecutor(1) as pool:
        with arriving_together(session, pool) as ask:
            waiting = ask(session.generate, [6], max_tokens=1)
            child = multiprocessing.get_context("fork").Process(target=session.chat, args=["Hi"], daemon=True)
            child.start()
        child.join(PATIENCE)
        assert child.exitcode == 0 and waiting.result().token_ids


def test_closing_frees_the_model_and_its_files_without_the_garbage_collector(tmp_path):
    path, process = shutil.copy(DEMO, tmp_path / "model.gguf"), psutil.Process()
    gc.disable()
    try:
        with hybrid.load(path, gpu=False, threads=2) as session:
            session.chat("Hello", constraint=hybrid.Constraint("choice", ["yes"]))
            backend = weakref.ref(runner_of(session).backend)
            assert str(path) in [file.path for file in process.open_files()]
        assert str(path) not in [file.path for file in process.open_files()]
        assert backend() is None
    finally:
        gc.enable()
    assert (session.on_gpu, session.busy, session.drafting["mode"]) == (False, False, "auto")


def overwrite(path, keep_times=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size // 4))
    if keep_times:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "overwritten": overwrite,
    "overwritten, with its times set back": lambda path: overwrite(path, keep_times=True),
    "truncated": lambda path: os.truncate(path, 0),
    "renamed, then truncated": lambda path: os.truncate(path.rename(path.with_name("other")), 0),
}


@pytest.mark.parametrize(
    "damage", [pytest.param(name, marks=[changes_open_files] * ("truncated" in name)) for name in DAMAGE]
)
def test_a_file_that_is_written_to_is_refused_by_name_also_in_mid_reply(tmp_path, damage):
    path = shutil.copy2(DEMO, tmp_path / "mine.gguf")
    with hybrid.load(path, gpu=False, threads=1, cache_disk=0) as session:
        running, unstarted = session.chat(STORY, stream=True), session.chat(STORY, stream=True)
        until_token(running)
        DAMAGE[damage](path)
        for use in (lambda: list(running), lambda: next(unstarted), lambda: session.chat("Hi", stream=True)):
            with pytest.raises(hybrid.ModelError, match=r"mine\.gguf has been written to"):
                use()


def test_a_draft_models_file_is_watched_too(tmp_path):
    path = shutil.copy2(DEMO, tmp_path / "drafter.gguf")
    with load(draft=str(path)) as session, pytest.raises(hybrid.ModelError, match=r"drafter\.gguf"):
        overwrite(path)
        session.chat("Hello")


@changes_open_files
def test_a_file_that_is_renamed_replaced_or_deleted_goes_on_working(tmp_path):
    path, other = shutil.copy2(DEMO, tmp_path / "mine.gguf"), tmp_path / "other"
    with hybrid.load(path, gpu=False, threads=1, cache_disk=0) as session:
        for change in (lambda: path.chmod(0o400), lambda: path.rename(other), path.touch, other.unlink):
            change()
            assert session.chat("Hello").text == GREETING
