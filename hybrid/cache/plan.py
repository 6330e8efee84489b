"""Where a prefill stops for checkpoints, and how many tokens it reads at a time.

A stop costs a copy of the state and one more pass over the weights, so there are no more than it takes
to keep the likely next prompts within 64 tokens of one.
"""

from collections.abc import Sequence
from itertools import pairwise

# The odds that the next prompt of this conversation resumes at a checkpoint.
LIKELY, POSSIBLE, UNLIKELY = 1.0, 0.5, 0.0

NEAR = 32  # a checkpoint this few tokens earlier serves as well as a new one
INTERVAL, MAX_INTERVALS = 1024, 16  # inside long text
# Another question about the same text differs only in the last tokens of the last message. These are the
# distances from the prompt's end, each with the length of message that repays a stop there.
TAILS = ((60, 128), (124, 768), (188, 3072), (252, 4096))

PASS_ROWS = 5  # a chunk of any size reads all the weights, which takes as long as this many more rows
FIRST_GUESS = 2e11  # rows x weight bytes a second, until a chunk has been timed


def message_stops(start: int, length: int, boundaries: Sequence[int]) -> dict[int, float]:
    """Positions from `start` to `length` with their odds, for text that is read ahead."""
    return spread(start, length, dict.fromkeys(boundaries, UNLIKELY))


def prompt_stops(start: int, length: int, boundaries: Sequence[int], known: int) -> dict[int, float]:
    """The same for a request, whose first `known` tokens have been seen before."""
    inner = sorted({at for at in boundaries if 0 < at < length})
    header = inner.pop() if inner and length - inner[-1] <= NEAR else None
    wanted = dict.fromkeys(inner, UNLIKELY) | dict.fromkeys(inner[:1], POSSIBLE)  # the system prompt's end
    unread = length - max([start, *inner])
    tails = [length - distance for distance, least in TAILS if unread >= least]
    wanted |= dict.fromkeys([*tails, min(known, length - 1)], POSSIBLE)
    stops = spread(start, length, wanted)
    if header is None and not tails and (start == 0 or length - start > NEAR):
        header = length - 1
    if header is not None and header > start:
        stops = {at: odds for at, odds in stops.items() if at < header} | {header: LIKELY}
    return stops


def spread(start: int, length: int, wanted: dict[int, float]) -> dict[int, float]:
    """Leaves out the stops that are near an earlier one, and adds some where they are far apart."""
    stops, last = {}, start
    for at in sorted(wanted):
        if last + NEAR < at < length:
            stops[at], last = wanted[at], at
        elif last > start and at < length:
            stops[last] = max(stops[last], wanted[at])
    interval = INTERVAL * -(-length // (INTERVAL * MAX_INTERVALS))
    for left, right in pairwise([start, *stops, length]):
        stops |= dict.fromkeys(range(left + interval, right - interval // 2, interval), UNLIKELY)
    return dict(sorted(stops.items()))


class Pace:
    """Sizes chunks by how long the last ones took, since a cancellation is noticed only between two."""

    def __init__(self, weight_bytes: int) -> None:
        self._row_seconds = weight_bytes / FIRST_GUESS

    def rows(self, urgent: bool) -> int:
        seconds, step = (1.5, 32) if urgent else (0.1, 8)
        return max(step, int(seconds / self._row_seconds - PASS_ROWS) // step * step)

    def record(self, rows: int, seconds: float) -> None:
        """One stall at most halves the next chunk."""
        measured = max(seconds, 1e-6) / (rows + PASS_ROWS)
        self._row_seconds = min(measured, 2 * self._row_seconds)
