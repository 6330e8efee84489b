"""Reads the next turn's history while idle, so that the turn waits only for its new message."""

import logging
import threading
from collections.abc import Callable

from hybrid.cache import PromptCache
from hybrid.text.prompt import Prompt

log = logging.getLogger(__name__)

# Time for the reply to reach its reader, and for a program that wanted only one reply to close the session.
GRACE_SECONDS = 0.05


class ReadAhead:
    """Runs once, on a thread of its own that ends with the work."""

    def __init__(self, cache: PromptCache, render: Callable[[], Prompt | None]) -> None:
        self._cache, self._render = cache, render
        self._cancel, self._reading = threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self._run, name="hybrid-read-ahead", daemon=True)
        self.thread.start()

    def interrupt(self) -> None:
        """Returns once the runner is free for good: within one small chunk, whatever `render` takes."""
        self._cancel.set()
        with self._reading:
            pass

    def _run(self) -> None:
        try:
            if self._cancel.wait(GRACE_SECONDS) or (prompt := self._render()) is None:
                return
            with self._reading:
                if not self._cancel.is_set():
                    self._read(prompt)
        except Exception as error:
            log.warning("could not read the next turn ahead: %s", error)

    def _read(self, prompt: Prompt) -> None:
        self._cache.resume(prompt.tokens, urgent=False)
        for _ in self._cache.read(prompt.tokens, prompt.boundaries, self._cancel, urgent=False):
            pass
        if not self._cancel.is_set():
            self._cache.idle()
