"""Defines a task, which is what the scheduler runs in a place: a request, or one of its later choices."""

import contextvars
import threading
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import cast

from hybrid.engine.batch import Work
from hybrid.engine.idle_prefill import History
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafter
from hybrid.events import Event
from hybrid.text.frontend import Prepared


@dataclass(frozen=True, eq=False)
class Slot:
    """One of the session's sequences, with what prefills it and drafts for it."""

    prefiller: Prefiller
    drafter: Drafter

    @property
    def index(self) -> int:
        return self.prefiller.slot


class Task(ABC):
    """Any thread may take its events. All else belongs to the thread that is running a step."""

    forked = False  # whether another task started it

    def __init__(self, prepared: Prepared, cancel: threading.Event) -> None:
        self.prepared, self.cancel = prepared, cancel
        self.context = contextvars.copy_context()  # so that a line logged for it names its own request
        self.events: deque[Event | BaseException] = deque()
        self.forks: list[Task] = []  # tasks that it has started, whose events follow its own
        self.started = self.done = False
        self.prefilling = False  # whether it is at work on its prompt

    @abstractmethod
    def run(self, slot: Slot, slots: list[Slot]) -> Work[None]:
        """Does the work, in one of the session's places."""

    @abstractmethod
    def end(self, slot: Slot) -> History | None:
        """Tidies the place up, however the work ended. Returns a history to read ahead, if there is one."""

    def take(self) -> Event:
        """Returns the next event, or raises the error that ended the task."""
        if isinstance(self.events[0], BaseException):
            raise cast(BaseException, self.events.popleft())
        return cast(Event, self.events.popleft())
