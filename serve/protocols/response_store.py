"""Keeps recent replies of the Responses API in memory, for `previous_response_id` and `item_reference`."""

import json
import threading
from collections.abc import Sequence

from cachetools import LRUCache

from hybrid.request import Json
from hybrid.serve.protocols.encoder import dumps

MAX_BYTES = 64 << 20
ENTRY_BYTES = 400  # Python's own cost for an id, a string and their place in the cache


class ResponseStore:
    """Maps ids to lists of items, forgetting the least recently used. Safe to share between threads.

    A response's entry holds its whole conversation, so it does not depend on earlier ones.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[str, str] = LRUCache(max_bytes, lambda text: len(text) + ENTRY_BYTES)

    def put(self, key: str, items: Sequence[Json]) -> bool:
        """Stores the items, unless they are larger than the whole store. Returns whether it did."""
        text = dumps(items)
        if fits := len(text) + ENTRY_BYTES <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = text
        return fits

    def get(self, key: str) -> list[Json] | None:
        with self._lock:
            text = self._entries.get(key)
        return None if text is None else list(json.loads(text))
