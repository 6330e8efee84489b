"""Lets a server account for the preparation of a request, and abandon it."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class Abandoned(Exception):
    """Raised by a meter to end the work. Code that catches a library's errors must let it pass."""


meter: ContextVar[Callable[[int], None]] = ContextVar("meter", default=lambda size: None)
sharer: ContextVar[Callable[[Hashable, Callable[[], Any], int], Any] | None] = ContextVar(
    "sharer", default=None
)


def spend(size: int = 0) -> None:
    """Reports progress, and `size` more bytes that the request holds. The meter may raise `Abandoned`."""
    meter.get()(size)


def shared(key: Hashable, build: Callable[[], T], size: int = 0) -> T:
    """Builds a value of `size` bytes. A server builds and counts it once for all that ask for it together.

    So the value must depend on nothing but the key, and must not be changed.
    """
    if share := sharer.get():
        value: T = share(key, build, size)
        return value
    spend(size)
    return build()
