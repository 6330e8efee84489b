"""Lets one request run at a time, in order of arrival.

A request is a generator, and its reader may stop reading without closing it. A plain lock would then be held
for ever, so this one takes the turn away from a request that has been abandoned.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Generator
from contextvars import ContextVar
from dataclasses import dataclass, field

from hybrid.errors import UsageError
from hybrid.events import Event, Finished, Started

ABANDONED_SECONDS = 10.0
POLL_SECONDS = 0.05
POOLS = ("concurrent.futures.thread", "multiprocessing.pool")  # modules whose threads run unrelated tasks

last_read: ContextVar[object] = ContextVar("last_read", default=None)  # the `mark` of a turn


@dataclass(eq=False)
class Turn:
    """One request's hold on the mutex."""

    work: Generator[Event, None, None]
    thread: threading.Thread = field(default_factory=threading.current_thread)  # the last to ask for an event
    paused: float | None = None  # when the reader got its last event; None while `work` runs
    mark: object = field(default_factory=object)
    called: threading.Event = field(default_factory=threading.Event)  # set when the mutex is handed to it

    def abandoned(self) -> bool:
        """Returns whether the calling thread, which wants the mutex, may take it from this request.

        It may if the request's reader has asked for no event for ABANDONED_SECONDS. It may at once if it is
        that reader itself, since waiting would be a deadlock.
        """
        return self.paused is not None and (
            time.monotonic() - self.paused > ABANDONED_SECONDS or self.read_by_caller()
        )

    def read_by_caller(self) -> bool:
        """Returns whether the calling code is this request's reader.

        The thread alone does not tell, since a pool lends one thread to many readers. Asynchronous frameworks
        give each task a context of its own, and the standard library's pools show on the stack.
        """
        if self.thread is not threading.current_thread():
            return False
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        return self.thread is threading.main_thread() or (
            last_read.get() is self.mark and set(modules).isdisjoint(POOLS)
        )


class Mutex:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn: Turn | None = None
        self._waiting: deque[Turn] = deque()
        self.closed = self.disowned = False

    @property
    def held(self) -> bool:
        return self._turn is not None

    def hold(
        self, work: Generator[Event, None, None], cancel: threading.Event, prompt_tokens: int
    ) -> Generator[Event, None, None]:
        """Waits for the mutex, then yields the events of `work`. If cancelled first, `work` never runs."""
        turn = Turn(work)
        try:
            if not self._take(turn, cancel):
                self._release(turn)
                yield from (Started(prompt_tokens, 0), Finished("cancelled"))
                return
            while event := self._advance(turn):
                yield event
        finally:
            self._release(turn)

    def close(self) -> bool:
        """Refuses all later requests, and stops the running one at its next event.

        Returns False if it cannot wait for that: it was called by a signal handler that interrupted the
        request.
        """
        with self._changed:
            self.closed = True
            while self._turn and self._turn.paused is None:
                if self._turn.thread is threading.current_thread():
                    return False
                self._changed.wait(POLL_SECONDS)
            if self._turn:
                self._release(self._turn)
            return True

    def disown(self) -> None:
        """Refuses all requests in a forked child, where the threads that held or awaited it do not exist."""
        self._changed, self._turn, self._waiting = threading.Condition(), None, deque()
        self.closed = self.disowned = True

    def _take(self, turn: Turn, cancel: threading.Event) -> bool:
        """Waits for the turn, or until the mutex is closed. Returns False if cancelled first."""
        with self._changed:
            self._waiting.append(turn)
            self._hand_on()
        while True:
            with self._changed:
                if self._turn and self._turn.abandoned():
                    self._release(self._turn)
                if self._turn is turn or self.closed:
                    return True
                if cancel.is_set():
                    return False
            turn.called.wait(POLL_SECONDS)

    def _hand_on(self) -> None:
        """Gives a free mutex to the request that has waited longest, so that no newcomer can slip in."""
        if self._turn is None and self._waiting and not self.closed:
            self._turn = self._waiting.popleft()
            self._turn.called.set()

    def _advance(self, turn: Turn) -> Event | None:
        """Runs the request up to its next event, unless it has lost the mutex."""
        with self._changed:
            if self.disowned:
                raise UsageError("this stream belongs to the parent process; ask again after the fork")
            if self.closed:
                raise UsageError("the session is closed")
            if self._turn is not turn:
                raise UsageError("this stream was left unread, and a later request has taken the session")
            turn.thread, turn.paused = threading.current_thread(), None
        last_read.set(turn.mark)
        event = next(turn.work, None)
        if event:
            turn.paused = time.monotonic()
        return event

    def _release(self, turn: Turn) -> None:
        with self._changed:
            if self._turn is turn:
                try:
                    turn.work.close()
                finally:
                    self._turn = None
                    self._hand_on()
                    self._changed.notify_all()
            elif turn in self._waiting:
                self._waiting.remove(turn)
