"""One request at a time, where a request is a generator that its reader may walk away from."""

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
    work: Generator[Event, None, None]
    thread: threading.Thread = field(default_factory=threading.current_thread)  # the last to ask for an event
    paused: float | None = None  # when it was given one; None while `work` runs

    def abandoned(self) -> bool:
        """A thread that asks for something else cannot come back for this while it waits."""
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
        """Waits its turn, then yields the work's events. A later request closes it if it is abandoned."""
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
        """Refuses all later work, and waits for the work in hand to stop, at its next event.

        False if it cannot wait, because this is a signal handler that has interrupted that very work.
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
