"""Gives llguidance a stack deep enough for a grammar: it follows references by unchecked recursion."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LEVEL_BYTES = 5 << 10  # llguidance 1.9 takes up to 3.5 KB for each level
SAFE_BYTES = 512 << 10  # that any thread has to spare
MAX_MIB = 255  # Windows allows no more

lock = threading.Lock()  # the size of new threads' stacks is a setting of the whole process


def with_stack_for(source: str, work: Callable[[], T]) -> T:
    """Runs work on a grammar's source, in which each level of depth needs a colon or a bracket."""
    size = LEVEL_BYTES * sum(map(source.count, ":(["))
    if size <= SAFE_BYTES:
        return work()
    with ThreadPoolExecutor(1) as pool:
        with lock:
            usual = threading.stack_size(min(8 + (size >> 20), MAX_MIB) << 20)
            try:
                future = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()
