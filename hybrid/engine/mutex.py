"""Lets one request run at a time.

A request is a generator, and its reader may stop reading without closing it. A plain lock would then be held
for ever, so this one takes the turn away from a request that has been abandoned.
"""

import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field

from hybrid.errors import UsageError
from hybrid.events import Event, Finished, Started

ABANDONED_SECONDS = 10.0
POLL_SECONDS = 0.05


@dataclass
class Turn:
    """One request's hold on the mutex."""

    work: Generator[Event, None, None]
    thread: threading.Thread = field(default_factory=threading.current_thread)  # the last to ask for an event
    paused: float | None = None  # when the reader got its last event; None while `work` runs

    def abandoned(self) -> bool:
        """Returns whether the calling thread, which wants the mutex, may take it from this request.

        It may if the request's reader has asked for no event for ABANDONED_SECONDS. It may at once if it is
        that reader itself, since waiting would be a deadlock.
        """
        return self.paused is not None and (
            self.thread is threading.current_thread() or time.monotonic() - self.paused > ABANDONED_SECONDS
        )


class Mutex:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn: Turn | None = None
        self.closed = False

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

    def _take(self, turn: Turn, cancel: threading.Event) -> bool:
        """Waits until the mutex is free or abandoned, and takes it. Returns False if cancelled first."""
        with self._changed:
            while self._turn:
                if self._turn.abandoned():
                    self._release(self._turn)
                elif cancel.is_set():
                    return False
                else:
                    self._changed.wait(POLL_SECONDS)
            self._turn = turn
            return True

    def _advance(self, turn: Turn) -> Event | None:
        """Runs the request up to its next event, unless it has lost the mutex."""
        with self._changed:
            if self.closed:
                raise UsageError("the session is closed")
            if self._turn is not turn:
                raise UsageError("this stream was left unread, and a later request has taken the session")
            turn.thread, turn.paused = threading.current_thread(), None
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
                    self._changed.notify_all()
