"""Tracks whose keys and values are at the positions of a sequence's KV cache.

A short prompt overwrites only the first positions, and leaves the rest of a long conversation in place:

    position  0         300                             60,000
              | title   | the conversation before it    |
"""

from collections.abc import Iterable
from dataclasses import dataclass

from hybrid.runtime.snapshot import Tokens, common_prefix

Range = tuple[int, int]  # start and stop


@dataclass(frozen=True, eq=False)
class Run:
    """Says that positions `start` to `stop` hold the rows of the prompt `keys`, which ends at `stop`."""

    start: int
    keys: Tokens

    @property
    def stop(self) -> int:
        return len(self.keys)


def overwrite(runs: Iterable[Run], start: int, stop: int) -> list[Run]:
    """Returns what is left of the runs once the positions from `start` to `stop` have been written."""
    left = []
    for run in runs:
        if run.start < start:
            left.append(Run(run.start, run.keys[:start]))
        if run.stop > stop:
            left.append(Run(max(run.start, stop), run.keys))
    return left


def holding(runs: Iterable[Run], keys: Tokens) -> list[Range]:
    """Lists the ranges of positions that hold rows of the prompt `keys`."""
    ranges = ((run.start, common_prefix(run.keys, keys)) for run in runs)
    return [(start, stop) for start, stop in ranges if start < stop]


def gaps(ranges: Iterable[Range], start: int, stop: int) -> list[Range]:
    """Lists, in order, the parts of `start` to `stop` that none of the ranges covers."""
    found = []
    for first, last in [*sorted(ranges), (stop, stop)]:
        if start < min(first, stop):
            found.append((start, min(first, stop)))
        start = max(start, last)
    return found
