"""Prefills the next turns' histories while the session is idle, so that a turn waits only for what is new."""

import logging
import threading
from collections.abc import Callable

from hybrid.engine.batch import Batcher
from hybrid.engine.prefill import Prefiller
from hybrid.text.prompt import Prompt

log = logging.getLogger(__name__)

# Time for the reply to reach its reader, and for a program that wanted only one reply to close the session.
GRACE_SECONDS = 0.05

History = Callable[[], Prompt | None]  # renders a conversation with its last reply


class ReadAhead:
    """Prefills each place's history, on a thread of its own that ends with the work."""

    def __init__(
        self, histories: dict[Prefiller, History], batcher: Batcher, check_files: Callable[[], None]
    ) -> None:
        """Takes each history out of `histories` when it is done. One that is interrupted stays."""
        self._histories, self._batcher, self._check_files = histories, batcher, check_files
        self._cancel, self._prefilling = threading.Event(), threading.Lock()
        work = [*histories.items()]
        self.thread = threading.Thread(target=self._run, args=work, name="hybrid-read-ahead", daemon=True)
        self.thread.start()

    def interrupt(self) -> None:
        """Stops the prefill, and returns once the runner is free. It waits for one small chunk at most."""
        self._cancel.set()
        with self._prefilling:
            pass

    def _run(self, *work: tuple[Prefiller, History]) -> None:
        self._cancel.wait(GRACE_SECONDS)
        for prefiller, render in work:
            try:
                prompt = None if self._cancel.is_set() else render()
                with self._prefilling:
                    if prompt and not self._cancel.is_set():
                        self._prefill(prefiller, prompt)
            except Exception as error:
                log.warning("could not read the next turn ahead: %s", error)
            with self._prefilling:
                if self._cancel.is_set():
                    return
                del self._histories[prefiller]

    def _prefill(self, prefiller: Prefiller, prompt: Prompt) -> None:
        self._check_files()
        try:
            prefiller.resume(prompt.tokens, urgent=False, images=prompt.images)
            work = prefiller.prefill(prompt.tokens, prompt.boundaries, self._cancel, urgent=False)
            for _ in self._batcher.alone(work, urgent=False):
                self._check_files()
        finally:
            prefiller.leave()
        if not self._cancel.is_set():
            prefiller.idle()
