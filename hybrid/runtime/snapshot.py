"""Holds a sequence's state on the host, immutable and in one layout for every back end."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.tensor import Floats

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Segment:
    """Keys and values for positions `start` to `stop`."""

    start: int
    stop: int
    layers: tuple[NDArray[np.generic], ...]  # for each KV cache: [stop - start, *its row]

    def view(self, start: int, stop: int) -> "Segment":
        """Narrows the segment to the positions that lie from `start` to `stop`, without a copy."""
        start, stop = max(start, self.start), min(stop, self.stop)
        rows = slice(start - self.start, stop - self.start)
        return Segment(start, stop, tuple(layer[rows] for layer in self.layers))


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: Tokens
    states: tuple[Floats, ...]  # as `Layout.states` lists them
    segments: tuple[Segment, ...]  # in order; rows that the sequence still holds may be left out
    mrope_offset: int = 0  # see `Sequence.mrope_offset`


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
            layers = segment.view(first, last).layers
            clipped.append(Segment(first, last, tuple(layer.copy() for layer in layers)))
    return tuple(clipped)
