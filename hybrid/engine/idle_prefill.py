"""Prefills a chat's history and last reply while no request runs, so the next turn has only its new tokens.

A chat template often rewrites the last reply, for instance by dropping its reasoning. The state that decoding
left is then of no use to the next turn.
"""

import logging
import time
from collections.abc import Sequence

from hybrid.engine.batch import Work
from hybrid.engine.handle import Handle
from hybrid.engine.scheduler import Scheduler
from hybrid.engine.task import Slot, Task

log = logging.getLogger(__name__)

# Time for the reply to reach its reader, and for a program that wanted only one reply to close the session.
GRACE_SECONDS = 0.05


class IdlePrefill:
    """Runs each slot's next turn as a background task, one slot at a time."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._due = scheduler, 0.0
        self._task: Task | None = None

    def delay(self) -> float | None:
        """Returns the seconds until `step` has work, or None if there is none left."""
        return max(0.0, self._due - time.monotonic()) if self._slot() else None

    def postpone(self) -> None:
        """Makes way for a request. An interrupted slot's turn is taken up again later."""
        self._due = time.monotonic() + GRACE_SECONDS
        if self._task:
            self._scheduler.cancel(self._task.handle)
            self._task = None

    def step(self) -> None:
        if self.delay() != 0 or not (slot := self._slot()) or not slot.next_turn:
            return
        try:
            if not self._task and (prompt := slot.next_turn()):
                self._task = NextTurn(Handle([]), prompt)
                self._scheduler.start(self._task, slot)
            if task := self._task:
                self._scheduler.step()
                if task.handle.error:
                    raise task.handle.error
                if not task.done:
                    return
        except BaseException as error:  # a panic in a Rust library is no Exception
            log.warning("could not prefill the next turn while idle: %s", error)
            self.postpone()
        self._task = slot.next_turn = None

    def _slot(self) -> Slot | None:
        return next((slot for slot in self._scheduler.slots if slot.next_turn), None)


class NextTurn(Task):
    background = True

    def run(self, slots: Sequence[Slot]) -> Work[None]:
        prefiller = self.slot.prefiller
        prefiller.resume(self.prompt.tokens, self.prompt.images, is_request=False)
        yield from prefiller.prefill(self.prompt.tokens, self.prompt.boundaries, is_request=False)
        prefiller.idle()

    def end(self) -> None:
        self.slot.prefiller.leave()
