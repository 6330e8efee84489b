"""Keeps recent replies of the Responses API in memory, for `previous_response_id` and `item_reference`."""

import hashlib
import json
import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from hybrid.request import Json
from hybrid.serve.protocols.encoder import dumps
from hybrid.text.meter import shared, spend

MAX_BYTES = 64 << 20
ENTRY_BYTES = 400  # Python's own cost for a key, a value and their place in the cache
DIGEST_BYTES = 72
VALUE_BYTES = 50  # that each request builds for a JSON value


class Link(NamedTuple):
    """What a response added to the conversation of the response before it."""

    previous: str | None
    digests: tuple[bytes, ...]


class ResponseStore:
    """Maps ids to conversations, forgetting the least recently used. Safe to share between threads.

    An item is stored once, under its digest, however many turns refer to it or send it again.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[str | bytes, Link | str](max_bytes, size_of)

    def put(self, key: str, items: Sequence[Json], previous: str | None = None) -> bool:
        """Stores a whole conversation, which begins with that of `previous`. Returns whether it fits."""
        with self._lock:
            known = self._walk(previous)
        if known is None:  # it was forgotten while this reply was being written
            known, previous = [], None
        texts = [dumps(item) for item in items[sum(isinstance(entry, str) for _, entry in known) :]]
        digests = tuple(hashlib.sha256(text.encode()).digest() for text in texts)
        entries = [*known, *zip(digests, texts, strict=True), (key, Link(previous, digests))]
        if fits := sum(size_of(entry) for _, entry in entries) <= self._entries.maxsize:
            with self._lock:
                self._entries.update(entries)
        return fits

    def get(self, key: str) -> list[Json] | None:
        """Returns a conversation, and charges the request for it. Its items must not be changed."""
        with self._lock:
            entries = self._walk(key)
        if entries is None:
            return None
        texts = [(digest, entry) for digest, entry in entries if isinstance(entry, str)]
        spend(sum(VALUE_BYTES * text.count(",") for _, text in texts))
        return [shared(digest, partial(json.loads, text), len(text)) for digest, text in texts]

    def _walk(self, key: str | None) -> list[tuple[str | bytes, Link | str]] | None:
        """Lists the entries of a conversation from its start, or returns None if any is gone."""
        entries: list[tuple[str | bytes, Link | str]] = []
        try:
            while key and isinstance(link := self._entries[key], Link):
                entries += [(key, link), *((each, self._entries[each]) for each in reversed(link.digests))]
                key = link.previous
        except KeyError:
            return None
        return entries[::-1]


def size_of(entry: Link | str) -> int:
    return ENTRY_BYTES + (len(entry) if isinstance(entry, str) else DIGEST_BYTES * len(entry.digests))
