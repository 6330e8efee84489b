"""Typed access to a request's JSON that remembers what was read, so that no field is dropped in silence."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from hybrid.errors import RequestError

log = logging.getLogger(__name__)

T = TypeVar("T")

KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
MAX_REPORTED = 500  # names are the client's to choose, so the memory of them is bounded


class Fields:
    """One JSON object. A null counts as absent, and an error names the field by its whole path."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.data: dict[str, Any] = checked(value, dict, path or "the body")
        self.path = path
        self.read: set[str] = set()
        self.children: list[Fields] = []
        self.dropped: list[str] = []

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def raw(self, key: str) -> Any:
        self.read.add(key)
        return self.data.get(key)

    def get(self, key: str, kind: type[T], *aliases: str) -> T | None:
        """The first of the spellings that is given."""
        for spelling in (key, *aliases):
            if (value := self.raw(spelling)) is not None:
                return checked(value, kind, self.name(spelling))
        return None

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.error(key, "is required")
        return value

    def option(self, key: str, *allowed: str) -> str | None:
        if (value := self.get(key, str)) is not None and value not in allowed:
            raise self.error(key, f"must be one of {', '.join(allowed)}, not {shown(value)}")
        return value

    def values(self, key: str, kind: type[T]) -> list[T]:
        """A list of `kind`; one value alone is a list of one."""
        value = self.raw(key)
        items = [] if value is None else value if isinstance(value, list) else [value]
        name = self.name(key)
        return [item if type(item) is kind else checked(item, kind, name, "hold only ") for item in items]

    def child(self, key: str) -> "Fields":
        """A nested object; an empty one if it is absent."""
        self.children.append(Fields(self.get(key, dict) or {}, self.name(key)))
        return self.children[-1]

    def each(self, key: str) -> list["Fields"]:
        """A list of nested objects."""
        found = [Fields(item, f"{self.name(key)}[{i}]") for i, item in enumerate(self.get(key, list) or ())]
        self.children += found
        return found

    def refuse(self, **neutral: Any) -> None:
        """Names fields that are not implemented, each with the value at which it changes nothing."""
        for key, harmless in neutral.items():
            if self.raw(key) not in (None, harmless, "", [], {}):
                remedy = "leave it out" + ("" if harmless is None else f" or send {shown(harmless)}")
                raise self.error(key, f"is not supported; {remedy}")

    def drop(self, what: str) -> None:
        """Accepts the whole object without effect."""
        self.read.update(self.data)
        self.dropped.append(f"{self.path} ({what})")

    def error(self, key: str, complaint: str) -> RequestError:
        return RequestError(f"{self.name(key)} {complaint}", self.name(key))

    def unread(self) -> Iterator[str]:
        yield from self.dropped
        yield from (
            self.name(k) for k, value in self.data.items() if k not in self.read and value is not None
        )
        for child in self.children:
            yield from child.unread()


def checked(value: Any, kind: type[T], name: str, verb: str = "be ") -> T:
    if (kind, type(value)) == (float, int) or (kind is int and type(value) is float and value.is_integer()):
        value = float(value) if kind is float else int(value)
    if not isinstance(value, kind) or type(value) is not kind:  # to Python, true is an integer
        raise RequestError(f"{name} must {verb}{KINDS[kind]}, not {shown(value)}", name)
    return value


def shown(value: Any) -> str:
    """A value for an error message, however large it is."""
    if isinstance(value, list | dict) and len(value) > 1:
        return KINDS[type(value)]
    text = json.dumps(value[:60] if isinstance(value, str) else value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."


def report_unread(body: Fields, route: str, reported: set[str]) -> None:
    """Logs each field that had no effect, the first time that it comes."""
    for name in body.unread():
        if len(reported) >= MAX_REPORTED:
            return
        if (entry := f"{route}: {re.sub(r'[0-9]+]', ']', name[:120])}") not in reported:
            reported.add(entry)
            log.warning("%s is accepted, but has no effect", entry)
