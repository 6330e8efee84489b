"""Turns a failure in the cache into a warning, so that it costs a cache miss and never a request."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from hybrid.cache.records import DamageError
from hybrid.warn import WarnOnce

log = logging.getLogger("hybrid.cache")

WARN_SECONDS = 600  # between warnings of a failure that persists


@contextmanager
def log_and_ignore(subject: str, warned: WarnOnce) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # no failure: any file, and any KV in memory, may be evicted at any time
        pass
    except Exception as error:
        kind = (type(error).__name__, getattr(error, "errno", None))
        if isinstance(error, DamageError) or warned.due(kind):
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            log.warning("%s: %s; some prompts will be prefilled again", subject, reason)
