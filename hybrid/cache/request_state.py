"""Holds what the cache knows of one request. Several may be running."""

from dataclasses import dataclass

import numpy as np

from hybrid.cache import policy
from hybrid.runtime.snapshot import Tokens


@dataclass(eq=False)
class RequestCacheState:
    number: int = 0  # counts the requests, in order of arrival
    length: int = 0  # of the prompt
    images_end: int = 0  # in the prompt; an image costs far more than its tokens do
    lasting: bool = False  # whether the request is worth writing to disk
    continuing: bool = False  # whether it resumed from the end of a conversation
    brief: int = 0  # if it only adds a short question to a known prefix, that prefix's length
    loaded: int = 0  # the position that it loaded from disk

    @classmethod
    def of(cls, number: int, prompt: Tokens) -> "RequestCacheState":
        images_end = int(np.flatnonzero(prompt < 0).max(initial=-1)) + 1
        return cls(number, len(prompt), images_end, len(prompt) >= policy.COSTLY or images_end > 0)

    def branch(self, resumed: int) -> None:
        """Notes that the request begins a conversation after a known prefix of this length."""
        self.brief = resumed if self.length - resumed < policy.COSTLY and resumed >= self.images_end else 0

    def wants(self, length: int) -> bool:
        """Returns whether the request's checkpoint after this many tokens is worth a file."""
        return self.lasting or length >= 2 * policy.COSTLY
