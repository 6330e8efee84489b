"""Follows an answer through a compiled grammar, and masks the tokens that may not come next."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import RequestError
from hybrid.kernels.tensor import Floats
from hybrid.text.parse.sections import GAP
from hybrid.text.schema.check import Check
from hybrid.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    """Follows one answer through the grammar."""

    def __init__(self, matcher: "LLMatcher", tokenizer: Tokenizer, check: Check | None) -> None:
        self.check = check  # for a finished answer, if the grammar does not say all that its schema does
        self._start, self._matcher, self._tokenizer = matcher, matcher.deep_copy(), tokenizer

    def fresh(self) -> "Matcher":
        """Returns a matcher for another answer, at the grammar's start."""
        return Matcher(self._start, self._tokenizer, self.check)

    def enter(self, closed_by: str) -> list[int]:
        """Starts the answer, given the text that closed the reasoning. Returns tokens to force before it."""
        start = closed_by.removeprefix("</think>")
        if GAP.startswith(start):
            return self._tokenizer.encode(GAP.removeprefix(start))
        self.restart(start.removeprefix("\n").removeprefix("\n"))
        return []

    def restart(self, text: str) -> None:
        """Goes back to the grammar's start, and follows `text` from there."""
        self._matcher = self._start.deep_copy()
        for token in self._tokenizer.encode(text):
            self.accept(token)

    def fits(self, answer: str) -> bool:
        """Returns whether the grammar allows this as a whole answer."""
        trial, tokens = self._start.deep_copy(), self._tokenizer.encode(answer)
        return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()

    def mask(self, logits: Floats) -> None:
        """Sets the logit of every token that cannot come next to minus infinity."""
        allowed = allowed_tokens(self._matcher)
        self._check()
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """Returns the tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the constraint could not be followed: {summary(self._matcher.get_error())}")


def allowed_tokens(matcher: "LLMatcher") -> NDArray[np.uint8]:
    """Returns 1 for each token that may come next and 0 for the rest, padded with zeros."""
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")


def summary(error: str) -> str:
    error = error[:2000].replace("NoExtensionBias", "no text matches it").replace("<non-verbose/>", "")
    return " ".join(error.split())[:400]
