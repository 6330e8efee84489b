"""Keeps some of one layer's routed experts in memory, and decides which.

Each layer has a cache of its own, so a pass through the layers cannot flush the layers that come next. An
expert's score counts its recent uses. A new one replaces the lowest score, but only if its own is as high and
the step does not need that one. So a long prompt, which needs every expert, replaces none.
"""

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.pages import Bytes, allocate

FADE = 0.99  # of a score, with each token: a use counts half after 70 tokens
CHUNK = 16  # experts whose memory is taken, and given back, together


class ExpertCache:
    def __init__(self, count: int, size: int) -> None:
        """`size` is the bytes of one packed expert."""
        self.size, self.limit = size, 0
        self.scores = np.zeros(count)
        self.held = np.zeros(count, np.bool_)  # also while it is being read
        self._slot_of: dict[int, int] = {}
        self._slots: list[Bytes] = []
        self._chunks: list[int] = []  # each one's first slot
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return len(self._slots) * self.size

    def resize(self, limit: int) -> None:
        """Sets the most experts to keep. Nothing may be in use."""
        self.limit = min(limit, len(self.scores))
        while len(self._slots) > self.limit:
            first = self._chunks.pop()
            for expert in [expert for expert, slot in self._slot_of.items() if slot >= first]:
                self.drop(expert)
            self._slots[first:], self._free = [], [slot for slot in self._free if slot < first]

    def count_uses(self, uses: NDArray[np.int32], rows: int) -> None:
        """Takes in a step's rows, as if each expert's uses were spread evenly over them."""
        faded = FADE**rows
        self.scores = faded * self.scores + uses * ((1 - faded) / (1 - FADE) / rows)

    def admit(self, expert: int, needed: NDArray[np.bool_] | None) -> Bytes | None:
        """Returns the memory in which to keep an expert, or None if it is not worth keeping.

        `needed` marks the experts that must stay. Without it, all must.
        """
        if not self._free and (count := min(CHUNK, self.limit - len(self._slots))):
            chunk, first = allocate(count * self.size).reshape(count, self.size), len(self._slots)
            self._chunks.append(first)
            self._slots += list(chunk)
            self._free += reversed(range(first, first + count))
        if not self._free and needed is not None:
            scores = np.where(self.held & ~needed, self.scores, np.inf)
            if scores[lowest := int(scores.argmin())] <= self.scores[expert]:
                self.drop(lowest)
        if not self._free:
            return None
        self._slot_of[expert], self.held[expert] = self._free.pop(), True
        return self._slots[self._slot_of[expert]]

    def drop(self, expert: int) -> None:
        self._free.append(self._slot_of.pop(expert))
        self.held[expert] = False
