"""Looks inside a session: the one module of the tests that knows where its engine keeps things."""

import contextlib
import time

PATIENCE = 120  # seconds; nothing here is a test of speed


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def scheduler_of(session):
    return session._engine.scheduler


def runner_of(session):
    return scheduler_of(session).runner


def until_idle(session):
    """Waits for the requests to end, and for the idle prefill after them."""
    scheduler = scheduler_of(session)

    def idle():
        with session.mutex:
            return not (scheduler.running or any(slot.next_turn for slot in scheduler.slots))

    until(idle)


@contextlib.contextmanager
def arriving_together(session, pool):
    """Yields a function that makes a request in the pool. The engine's next step finds all of them queued."""
    submit, submitted = session.submit, []

    def read(work, *arguments, **options):
        count, future = len(submitted), pool.submit(work, *arguments, **options)
        until(lambda: len(submitted) > count)
        return future

    session.submit = lambda handle: submitted.append(submit(handle))
    try:
        with session.mutex:
            yield read
    finally:
        del session.submit


def spy_on_passes(monkeypatch, runner):
    """Returns a list that gets each forward pass's chunks, by slot."""
    passes, forward = [], runner.forward

    def spy(chunks, *arguments):
        passes.append({slot: list(rows) for slot, rows in chunks.items()})
        return forward(chunks, *arguments)

    monkeypatch.setattr(runner, "forward", spy)
    return passes


def rows_in(passes):
    return sum(len(rows) for chunks in passes for rows in chunks.values())
