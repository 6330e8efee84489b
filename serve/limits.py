"""Bounds the memory that requests hold, from a body's first byte to the end of its reply."""

import asyncio
import contextlib
import gc
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hybrid.serve.api_error import ApiError

T = TypeVar("T")

LARGE_BYTES = 256 << 10
LARGE_SHARE = 0.75  # of the budget; the rest is kept for small requests, which uploads cannot then lock out
SCALARS = {str, int, float, bool, type(None)}
TOKEN_BYTES = 40  # an id in a Python list


class Budget:
    """Counts the bytes of all requests against `--max-queue-bytes`. Use it on the event loop only."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.large_work = asyncio.Lock()

    @contextlib.contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to one request's bytes, or refuses it. A lone request always fits."""
        held = 0

        def charge(size: int) -> None:
            nonlocal held
            limit = self.limit * (LARGE_SHARE if held + size > LARGE_BYTES else 1)
            if size and self.used > held and self.used + size > limit:
                message = f"waiting requests are at their limit of {self.limit} bytes (--max-queue-bytes)"
                raise ApiError(503, "queue_full", f"{message}; try again shortly")
            held, self.used = held + size, self.used + size

        try:
            yield charge
        finally:
            self.used -= held

    async def run(self, size: int, work: Callable[[list[Any]], T]) -> T:
        """Runs work on `size` bytes of JSON off the event loop. It is given a list for what it builds.

        Large work takes turns, since it needs several times its size, and each thread delays the probes.
        """
        if size <= LARGE_BYTES:
            return await asyncio.to_thread(work, [])
        async with self.large_work:
            return await asyncio.to_thread(run_gently, work)


def run_gently(work: Callable[[list[Any]], T]) -> T:
    """Runs work that builds many objects. Collecting them, or freeing them at once, would hold the GIL."""
    built: list[Any] = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        return work(built)
    finally:
        release(built)
        if collecting:
            gc.enable()


def release(objects: list[Any]) -> None:
    """Lets go of trees of lists, dicts and models one node at a time, parents before their children."""
    nodes = deque(objects)
    objects.clear()
    while nodes:
        node = nodes.popleft()
        node = vars(node) if hasattr(node, "__pydantic_fields_set__") else node
        if isinstance(node, list | dict):
            children = list(node.values()) if isinstance(node, dict) else node
            nodes.extend(each for each in children if type(each) not in SCALARS)
