"""A runner's state on the host, in one layout for every back end. Nothing here is ever changed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.tensor import Floats


@dataclass(frozen=True, eq=False)
class Segment:
    """Keys and values for positions `start` to `stop`, shared by every snapshot that passes through them."""

    start: int
    stop: int
    layers: tuple[NDArray[np.generic], ...]  # for each attention layer: [stop - start, 2, heads, size]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: NDArray[np.int32]
    states: tuple[Floats, ...]  # each DeltaNet layer's conv and recurrent state, then a draft head's
    segments: tuple[Segment, ...]  # in order, covering every token
