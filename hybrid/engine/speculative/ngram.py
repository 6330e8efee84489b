"""Drafts for speculative decoding by prompt lookup: proposes what followed the last tokens before."""

from collections.abc import Iterator, Sequence

from hybrid.engine.speculative.cost_model import AcceptanceRate
from hybrid.kernels.tensor import Ids

SHORTEST, LONGEST = 2, 12  # matches longer than LONGEST count as equally good
CHARACTERS = 0x110000
MEMORY = 24


class Ngram:
    """Finds the context's last tokens earlier in it, and follows that match for as long as it holds.

    The context is kept as a string, one character a token, so that `rfind` searches it without an index. A
    guess is scored against the reply even when it was not worth verifying, so the rates stay current at no
    cost.
    """

    def __init__(self) -> None:
        self._acceptance = {
            length: AcceptanceRate(1 - 1.5 / length, MEMORY) for length in range(SHORTEST, LONGEST + 1)
        }
        self.begin()

    def begin(self) -> None:
        """Forgets the context, and keeps the acceptance rates."""
        self._text = ""
        self._source = self._matched = 0  # where the guess starts, and how many tokens before there match
        self._guess: list[int] = []

    def guess(self, tokens: Ids, limit: int) -> list[int]:
        """Returns up to `limit` tokens. `tokens` must have grown only by what `learn` was told."""
        if not self._matched:
            self._search(tokens)
        found = tokens[self._source : self._source + limit + 1].tolist() if self._matched else []
        # A match that runs into the context's end is a loop, and goes round again.
        self._guess = (found * (limit // len(found) + 1))[: limit + 1] if found else []
        return self._guess[:limit]

    def chances(self, count: int) -> Iterator[float]:
        """Yields each guessed token's chance of acceptance, if those before it are accepted."""
        return (self._acceptance[min(self._matched + ahead, LONGEST)].value for ahead in range(count))

    def learn(self, emitted: Sequence[int]) -> None:
        guess, self._guess = self._guess, []
        for guessed, token in zip(guess, emitted, strict=False):
            self._acceptance[min(self._matched, LONGEST)].add(guessed == token)
            if guessed != token:
                self._matched = 0
                return
            self._source, self._matched = self._source + 1, self._matched + 1
        if len(guess) < len(emitted):
            self._matched = 0

    def _search(self, tokens: Ids) -> None:
        """Finds the longest earlier match of the context's end; among equals, the latest."""
        self._text += "".join(chr(token % CHARACTERS) for token in tokens[len(self._text) :].tolist())
        end = len(self._text) - 1
        for length in range(SHORTEST, LONGEST + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            self._matched, self._source = length, (end := start + length)
