"""Lets a server account for the preparation of a request, and abandon it."""

from collections.abc import Callable
from contextvars import ContextVar


class Abandoned(Exception):
    """Raised by a meter to end the work. Code that catches a library's errors must let it pass."""


meter: ContextVar[Callable[[int], None]] = ContextVar("meter", default=lambda size: None)


def spend(size: int = 0) -> None:
    """Reports progress, and `size` more bytes that the request holds. The meter may raise `Abandoned`."""
    meter.get()(size)
