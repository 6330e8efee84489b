"""Defines the rows of a prompt that hold an image, which a runner takes in place of token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.ops import EMBEDDED
from hybrid.kernels.tensor import Floats
from hybrid.runtime.snapshot import Tokens


@dataclass(frozen=True, eq=False)
class ImageRows(Sequence[int]):
    """Consecutive rows, some of them an image's. As a sequence, it is their keys: see `Sequence.keys`."""

    keys: list[int]
    ids: Tokens  # EMBEDDED where the vision encoder gives the row
    positions: NDArray[np.int32]  # [rows, 3]: time, row and column
    embeddings: Floats  # [EMBEDDED rows, hidden]

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[int]:
        return iter(self.keys)

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> "ImageRows": ...
    def __getitem__(self, at: int | slice) -> "int | ImageRows":
        if not isinstance(at, slice):
            return self.keys[at]
        embedded = self.ids == EMBEDDED
        chosen = (embedded.cumsum() - 1)[at][embedded[at]]
        return ImageRows(self.keys[at], self.ids[at], self.positions[at], self.embeddings[chosen])
