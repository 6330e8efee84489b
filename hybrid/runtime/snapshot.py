"""Holds a sequence's state on the host, immutable and in one layout for every back end."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.tensor import Floats

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Segment:
    """Keys and values for positions `start` to `stop`, shared by every snapshot that passes through them."""

    start: int
    stop: int
    layers: tuple[NDArray[np.generic], ...]  # for each attention layer: [stop - start, 2, heads, size]


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: Tokens
    states: tuple[Floats, ...]  # each DeltaNet layer's conv and recurrent state, then a draft head's
    segments: tuple[Segment, ...]  # in order, covering every token
    lag: int = 0  # see `Sequence.lag`


def common_prefix(a: Tokens, b: Tokens) -> int:
    """Counts the tokens that the two begin with alike."""
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def clip(segments: Iterable[Segment], start: int, stop: int) -> tuple[Segment, ...]:
    """Cuts out positions `start` to `stop`. A cut segment is copied, as a view would keep it all alive."""
    clipped = []
    for segment in segments:
        first, last = max(start, segment.start), min(stop, segment.stop)
        if (first, last) == (segment.start, segment.stop):
            clipped.append(segment)
        elif first < last:
            rows = slice(first - segment.start, last - segment.start)
            clipped.append(Segment(first, last, tuple(layer[rows].copy() for layer in segment.layers)))
    return tuple(clipped)
