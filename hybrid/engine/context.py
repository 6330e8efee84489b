"""Holds the prompt and the reply so far, for the sampler and the drafters."""

from collections.abc import Sequence

import numpy as np

from hybrid.kernels.tensor import Ids


class Context:
    """An array of token ids, `tokens`, that grows in amortised constant time."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens: Ids = np.array(prompt, np.intp)
        self._store = self.tokens

    def append(self, token: int) -> None:
        length = len(self.tokens)
        if length == len(self._store):
            self._store = np.resize(self._store, 2 * length + 1)
        self._store[length] = token
        self.tokens = self._store[: length + 1]
