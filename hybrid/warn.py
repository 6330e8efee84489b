"""Keeps a warning that would recur from flooding the log."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable

MAX_KEYS = 1000  # clients may choose the keys, so only the latest are remembered


class WarnOnce:
    """Says whether to log a warning: once for each key, or once in every so many seconds. Thread-safe."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds, self._lock = seconds, threading.RLock()
        self._seen = OrderedDict[Hashable, tuple[float, int]]()  # when it is next due, and the repeats so far

    def due(self, key: Hashable) -> int:
        """Returns 0 if the warning is to be left out, or else how often it has come since it was logged."""
        with self._lock:
            now = time.monotonic()
            next_time, count = self._seen.pop(key, (now, 0))
            due = now >= next_time
            self._seen[key] = (now + self._seconds, 0) if due else (next_time, count + 1)
            if len(self._seen) > MAX_KEYS:
                self._seen.popitem(last=False)
            return count + 1 if due else 0
