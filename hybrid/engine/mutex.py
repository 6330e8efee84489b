"""Shares the scheduler among the threads that read requests, and admits those in order of arrival.

The session has no thread of its own. A reader that finds no event waiting takes the mutex and runs a step,
which advances every running request. A reader may also stop reading without closing its stream, so a request
that has been abandoned loses its place to one that waits.
"""

import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain

from hybrid.engine.scheduler import Scheduler
from hybrid.engine.task import Task
from hybrid.errors import UsageError
from hybrid.events import Event, Finished, Started

ABANDONED_SECONDS = 10.0
POLL_SECONDS = 0.05
POOLS = ("concurrent.futures.thread", "multiprocessing.pool")  # modules whose threads run unrelated tasks

last_read: ContextVar[object] = ContextVar("last_read", default=None)  # the `mark` of a turn


@dataclass(eq=False)
class Turn:
    """One request, and its reader."""

    task: Task
    thread: threading.Thread = field(default_factory=threading.current_thread)  # the last to ask for an event
    paused: float | None = None  # when the reader got its last event; None while it waits for one
    mark: object = field(default_factory=object)
    left: bool = False  # whether its tasks are to be stopped

    def abandoned(self, only_slot: bool) -> bool:
        """Returns whether the calling thread, which wants a place, may take this request's.

        It may if the request's reader has asked for no event for ABANDONED_SECONDS. If there is only one
        place, that reader itself may at once, since waiting would be a deadlock.
        """
        if self.paused is None or all(task.done for task in (self.task, *self.task.forks)):
            return False
        return time.monotonic() - self.paused > ABANDONED_SECONDS or (only_slot and self.read_by_caller())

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


@contextmanager
def deferring_interrupt() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. It is for the main thread's request, and must end no other."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


class Mutex:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._changed = scheduler, threading.Condition()
        self._owner: threading.Thread | None = None  # which is using the scheduler
        self._waiting: deque[Turn] = deque()
        self._admitted: list[Turn] = []
        self.closed = self.disowned = False

    @property
    def held(self) -> bool:
        return self._scheduler.busy and not self.disowned

    @property
    def in_use(self) -> bool:
        """Whether any request has a reader, which may be about to run a step."""
        return bool(self._waiting or self._admitted)

    def hold(self, task: Task) -> Generator[Event, None, None]:
        """Yields the task's events, then its forks'. If cancelled while it waits, it never runs."""
        turn = Turn(task)
        try:
            with self._changed:
                self._waiting.append(turn)
            for each in chain([task], task.forks):
                while event := self._next(turn, each):
                    yield event
                    if isinstance(event, Finished) and event.reason == "cancelled":
                        return
                if not each.started:
                    yield from [Started(len(task.prepared.prompt.tokens), 0)] * (each is task)
                    yield Finished("cancelled")
                    return
        finally:
            self._leave(turn)

    def close(self) -> bool:
        """Refuses all later requests, and stops the running ones after this step.

        Returns False if it cannot wait for that: it was called by a signal handler that interrupted the step.
        """
        with self._changed:
            self.closed = True
            if self._owner is threading.current_thread():
                return False
            self._changed.wait_for(lambda: not self._owner)
            with self._owning():
                for turn in self._admitted:
                    turn.left = True
            return True

    def disown(self) -> None:
        """Refuses all requests in a forked child, where the threads that held or awaited it do not exist."""
        self._changed, self._owner, self._waiting, self._admitted = threading.Condition(), None, deque(), []
        self.closed = self.disowned = True

    def _next(self, turn: Turn, task: Task) -> Event | None:
        """Returns a task's next event, running steps if no other thread is. None follows the last.

        None also comes at once for a task that is cancelled while it has no place, and it then gets none.
        """
        turn.thread, turn.paused = threading.current_thread(), None
        while True:
            with ExitStack() as stepping:
                with self._changed:
                    self._check(turn)
                    done = task.done  # read before the events, so that none can come between
                    if task.events:
                        turn.paused = time.monotonic()
                        last_read.set(turn.mark)
                        return task.take()
                    if done:
                        return None
                    if not self._owner:
                        self._admit(turn)
                    if task.cancel.is_set() and not task.started:
                        self._leave(turn)
                        return None
                    if self._owner or not self._may_step(turn):
                        self._changed.wait(POLL_SECONDS)
                        continue
                    if any(each is not turn for each in self._admitted):  # the step does others' work too
                        stepping.enter_context(deferring_interrupt())
                    stepping.enter_context(self._owning())
                self._scheduler.step()

    def _check(self, turn: Turn) -> None:
        if self.disowned:
            raise UsageError("this stream belongs to the parent process; ask again after the fork")
        if self.closed:
            raise UsageError("the session is closed")
        if turn.left:
            raise UsageError("this stream was left unread, and a later request has taken the session")

    def _admit(self, asking: Turn) -> None:
        """Gives free places to the requests that have waited longest, and an abandoned one's if need be."""
        while True:
            with self._owning(notify=False):
                for _ in self._scheduler.admit([turn.task for turn in self._waiting]):
                    self._admitted.append(self._waiting.popleft())
                    self._changed.notify_all()
                if asking.task.started:
                    return
                only_slot = len(self._scheduler.slots) == 1
                if not (lost := next((turn for turn in self._admitted if turn.abandoned(only_slot)), None)):
                    return
                lost.left = True

    def _may_step(self, turn: Turn) -> bool:
        """Returns whether a reader runs steps. Among several places, one that waits helps to free them."""
        return turn.task.started or len(self._scheduler.slots) > 1

    def _leave(self, turn: Turn) -> None:
        """Stops a request: at once, or else when the step that another thread is running ends."""
        with self._changed:
            turn.left = True
            if turn in self._admitted and not self._owner:
                with self._owning():
                    pass
            elif turn in self._waiting and not self._owner:
                self._waiting.remove(turn)

    @contextmanager
    def _owning(self, notify: bool = True) -> Iterator[None]:
        """Holds the scheduler, and afterwards stops the requests that have left. Enter it under the lock."""
        self._owner = threading.current_thread()
        try:
            yield
        finally:
            with self._changed:
                try:
                    self._waiting = deque(turn for turn in self._waiting if not turn.left)
                    while left := next((turn for turn in self._admitted if turn.left), None):
                        self._admitted.remove(left)
                        self._scheduler.stop(left.task)
                        notify = True
                    if not self.closed:
                        self._scheduler.rest()
                finally:
                    self._owner = None
                    if notify:
                        self._changed.notify_all()
