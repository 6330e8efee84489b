"""Prefills the next turn's history while the session is idle, so that the turn waits only for what is new."""

import logging
import threading
from collections.abc import Callable

from hybrid.engine.prefill import Prefiller
from hybrid.text.prompt import Prompt

log = logging.getLogger(__name__)

# Time for the reply to reach its reader, and for a program that wanted only one reply to close the session.
GRACE_SECONDS = 0.05


class ReadAhead:
    """Prefills one history, on a thread of its own that ends with the work."""

    def __init__(
        self, prefiller: Prefiller, render: Callable[[], Prompt | None], check_files: Callable[[], None]
    ) -> None:
        self._prefiller, self._render, self._check_files = prefiller, render, check_files
        self._cancel, self._prefilling = threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self._run, name="hybrid-read-ahead", daemon=True)
        self.thread.start()

    def interrupt(self) -> None:
        """Stops the prefill, and returns once the runner is free. It waits for one small chunk at most."""
        self._cancel.set()
        with self._prefilling:
            pass

    def _run(self) -> None:
        try:
            if self._cancel.wait(GRACE_SECONDS) or (prompt := self._render()) is None:
                return
            with self._prefilling:
                if not self._cancel.is_set():
                    self._prefill(prompt)
        except Exception as error:
            log.warning("could not read the next turn ahead: %s", error)

    def _prefill(self, prompt: Prompt) -> None:
        self._check_files()
        self._prefiller.resume(prompt.tokens, urgent=False, pictures=prompt.pictures)
        for _ in self._prefiller.prefill(prompt.tokens, prompt.boundaries, self._cancel, urgent=False):
            self._check_files()
        if not self._cancel.is_set():
            self._prefiller.idle()
