"""Where a prefill stops for checkpoints, and how many tokens it reads at a time.

A stop costs a copy of the state and one more pass over the weights, so there are no more than it takes
to keep the likely next prompts within 64 tokens of one.
"""

from collections.abc import Sequence
from itertools import pairwise

# The odds that the next prompt of this conversation resumes at a checkpoint.
LIKELY, POSSIBLE, UNLIKELY = 1.0, 0.5, 0.0

# A checkpoint this few tokens earlier serves as well as a new one. Memory and disk each leave one out by
# this rule, and twice the distance with a message's header is within the 64.
NEAR = 28
SHORT = 2 * NEAR  # a checkpoint no further in than this is not worth a file
HEADER = 32  # the longest that the generation header is taken to be
INTERVAL, MAX_INTERVALS = 1024, 16  # inside long text
# Another question about the same text differs only in the last tokens of the last message. These are the
# distances from the prompt's end, each with the length of message that repays a stop there.
TAIL = 60
TAILS = ((TAIL, 128), (TAIL + 64, 768), (TAIL + 128, 3072), (TAIL + 192, 4096))
LONG_SYSTEM = 512  # such a system prompt gets the first of them too, for a date or a folder at its end


def message_stops(start: int, length: int, boundaries: Sequence[int]) -> dict[int, float]:
    """Positions from the checkpoint at `start` to `length` with their odds, for text that is read ahead."""
    return spread(start, length, dict.fromkeys(boundaries, UNLIKELY))


def prompt_stops(start: int, length: int, boundaries: Sequence[int], known: int) -> dict[int, float]:
    """The same for a request, whose first `known` tokens have been seen before."""
    inner = sorted({at for at in boundaries if 0 < at < length})
    header = inner.pop() if inner and length - inner[-1] <= HEADER else None
    system = [inner[0] - TAIL, inner[0]] if inner and inner[0] >= LONG_SYSTEM else inner[:1]
    unread = length - max([start, *inner])
    tails = [length - distance for distance, least in TAILS if unread >= least]
    possible = dict.fromkeys([*system, *tails, min(known, length - 1)], POSSIBLE)
    stops = spread(start, length, dict.fromkeys(inner, UNLIKELY) | possible)
    if header is None and length - TAIL not in stops and (start == 0 or length - start > NEAR):
        header = length - 1
    if header is not None and header > start:
        stops = {at: odds for at, odds in stops.items() if at < header} | {header: LIKELY}
    return stops


def spread(start: int, length: int, wanted: dict[int, float]) -> dict[int, float]:
    """Leaves out the stops that are near an earlier one, and adds some where they are far apart."""
    stops, last = {}, start
    for at in sorted(wanted):
        if at < length and (last + NEAR < at or last <= SHORT < at):
            stops[at], last = wanted[at], at
        elif last > start and at < length:
            stops[last] = max(stops[last], wanted[at])
    interval = INTERVAL * -(-length // (INTERVAL * MAX_INTERVALS))
    for left, right in pairwise([start, *stops, length]):
        stops |= dict.fromkeys(range(left + interval, right - interval // 2, interval), UNLIKELY)
    return dict(sorted(stops.items()))
