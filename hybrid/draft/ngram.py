"""Drafts by finding the context's last tokens earlier in it, and proposing what followed them there."""

from collections.abc import Iterator, Sequence

import numpy as np

from hybrid.context import Ids
from hybrid.draft.pace import Odds

SHORTEST, LONGEST = 2, 12  # matches longer than LONGEST count as equally good
CANDIDATES = 4096
MEMORY = 24


def pair_keys(tokens: Ids) -> Ids:
    return tokens[:-1] << 32 | tokens[1:]


class Ngram:
    """The index is one key for each pair of neighbours. It grows with the reply and is scanned as a vector.

    A match is followed without a search for as long as it holds. A guess is scored against the reply even
    when it was not worth verifying, so the odds stay current at no cost.
    """

    def __init__(self) -> None:
        self._odds = {length: Odds(1 - 1.5 / length, MEMORY) for length in range(SHORTEST, LONGEST + 1)}
        self.begin()

    def begin(self) -> None:
        """Forgets the context, and keeps the odds."""
        self._keys, self._indexed = np.empty(0, np.intp), 0
        self._source = self._matched = 0  # where the guess starts, and how many tokens before there match
        self._guess: list[int] = []

    def guess(self, tokens: Ids, limit: int) -> list[int]:
        """`tokens` must extend those of the last call since `begin`, by what `learn` was told."""
        if not self._matched:
            self._search(tokens)
        found = tokens[self._source : self._source + limit + 1].tolist() if self._matched else []
        # A match that runs into the context's end is a loop, and goes round again.
        self._guess = (found * (limit // len(found) + 1))[: limit + 1] if found else []
        return self._guess[:limit]

    def odds(self, count: int) -> Iterator[float]:
        return (self._odds[min(self._matched + ahead, LONGEST)].value for ahead in range(count))

    def learn(self, emitted: Sequence[int]) -> None:
        guess, self._guess = self._guess, []
        for guessed, token in zip(guess, emitted, strict=False):
            self._odds[min(self._matched, LONGEST)].add(guessed == token)
            if guessed != token:
                self._matched = 0
                return
            self._source, self._matched = self._source + 1, self._matched + 1
        if len(guess) < len(emitted):
            self._matched = 0

    def _search(self, tokens: Ids) -> None:
        """Finds the longest earlier match of the context's end; among equals, the latest."""
        pairs = len(tokens) - 1
        if pairs < SHORTEST:
            return
        if pairs > len(self._keys):
            self._keys = np.resize(self._keys, 2 * pairs)
        self._keys[self._indexed : pairs] = pair_keys(tokens[self._indexed :])
        self._indexed = pairs
        starts = (self._keys[: pairs - 1] == self._keys[pairs - 1]).nonzero()[0][-CANDIDATES:]
        while len(starts):
            self._matched = max(self._matched + 1, SHORTEST)
            self._source = int(starts[-1]) + self._matched
            if self._matched == LONGEST:
                return
            starts = starts[starts > 0] - 1
            starts = starts[tokens[starts] == tokens[-self._matched - 1]]
