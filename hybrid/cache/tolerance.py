"""Turns a failure in the cache into a warning, so that it costs a miss and never a request."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hybrid.cache.records import DamageError

log = logging.getLogger("hybrid.cache")

WARN_SECONDS = 600


class Tolerance:
    """Makes contexts that log an exception and go on. One that persists is repeated only now and then."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._warned: dict[object, float] = {}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # any file may be evicted at any time, and so may rows in memory
            pass
        except Exception as error:
            kind, now = (type(error), getattr(error, "errno", None)), time.monotonic()
            if isinstance(error, DamageError) or now >= self._warned.get(kind, now):
                self._warned[kind] = now + WARN_SECONDS
                reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
                log.warning("%s: %s; some prompts will be prefilled again", self._subject, reason)
