"""Bounds the memory that requests hold, from a body's first byte to the end of its reply."""

import asyncio
import contextvars
import gc
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hybrid.serve.api_error import ApiError, client_left
from hybrid.text.meter import Abandoned

T = TypeVar("T")

LARGE_BYTES = 256 << 10
LARGE_SHARE = 0.75  # of the budget; the rest is kept for small requests, which large ones cannot lock out
SCALARS = {str, int, float, bool, type(None)}
TOKEN_BYTES = 40  # an id in a Python list
NUMBER_BYTES = 30  # a number in a reply's JSON


class Interrupted(ApiError, Abandoned):
    """Ends a request's preparation from within."""


@dataclass
class Shared:
    """A value that several requests hold, such as an image of a stored conversation."""

    size: int
    holders: dict["Account", None] = field(default_factory=dict)  # the first is charged for it
    built: list[Any] = field(default_factory=list)  # the value, once there is one
    building: threading.Lock = field(default_factory=threading.Lock)


class Budget:
    """Counts the bytes of all requests against `--max-queue-bytes`, and runs their work off the loop."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.lock = threading.RLock()
        self.shared: dict[Hashable, Shared] = {}
        self.large_work = asyncio.Lock()
        self.threads = ThreadPoolExecutor()  # not the loop's own, which streams need to encode their events

    async def run(self, size: int, work: Callable[[list[Any]], T]) -> T:
        """Runs work on `size` bytes of JSON. It is given a list for what it builds.

        Large work takes turns, since it needs several times its size, and each thread delays the probes.
        """
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        if size <= LARGE_BYTES:
            return await loop.run_in_executor(self.threads, context.run, work, list[Any]())
        async with self.large_work:
            return await loop.run_in_executor(self.threads, context.run, run_gently, work)


class Account:
    """One request's part of the budget. Any thread may charge it."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.held, self.open = budget, 0, True
        self.shares: dict[Hashable, Shared] = {}

    def charge(self, size: int) -> None:
        """Adds to the request's bytes, or refuses it. A lone request always fits."""
        budget = self.budget
        with budget.lock:
            if not self.open:
                left = client_left()
                raise Interrupted(left.status, left.code, left.message)
            large = int(budget.limit * LARGE_SHARE)
            others, held = budget.used - self.held, self.held + size
            if size and others and others + held > (large if held > LARGE_BYTES else budget.limit):
                message = f"waiting requests are at their limit of {budget.limit} bytes (--max-queue-bytes)"
                raise Interrupted(503, "queue_full", f"{message}; try again shortly")
            self._add(size)

    def share(self, key: Hashable, build: Callable[[], T], size: int) -> T:
        """Returns the value that another request holds under this key, or else builds and pays for it."""
        hash(key)  # a long string's takes time, but is remembered
        with self.budget.lock:
            self.charge(0 if key in self.budget.shared else size)
            self.shares[key] = shared = self.budget.shared.setdefault(key, Shared(size))
            shared.holders[self] = None
        with shared.building:
            if not shared.built:
                shared.built.append(build())
        value: T = shared.built[0]
        return value

    def interrupt(self) -> None:
        """Makes the next charge fail, because the client has left."""
        self.open = False

    def close(self) -> None:
        with self.budget.lock:
            self.budget.used, self.held, self.open = self.budget.used - self.held, 0, False
            while self.shares:
                key, shared = self.shares.popitem()
                paid = next(iter(shared.holders)) is self
                del shared.holders[self]
                if not shared.holders:
                    del self.budget.shared[key]
                elif paid:
                    next(iter(shared.holders))._add(shared.size)

    def _add(self, size: int) -> None:
        most = max(int(self.budget.limit * LARGE_SHARE), LARGE_BYTES)  # so that a lone one leaves the rest
        size = min(size, most - self.held)
        self.held += size
        self.budget.used += size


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
