"""Plans the stops of a prefill: the positions at which it takes a checkpoint.

The aim is that every likely next prompt finds a checkpoint at most 64 tokens before its first new token. Each
stop costs a copy of the state and one more pass over the weights, so there are as few as that allows.
"""

from collections.abc import Sequence
from itertools import pairwise

from hybrid.runtime.kv_ranges import Range

# The odds that the next prompt of this conversation resumes at a checkpoint.
LIKELY, POSSIBLE, UNLIKELY = 1.0, 0.5, 0.0

# A checkpoint is skipped if another lies at most NEAR tokens before it. Memory and disk each apply this rule,
# so a prompt may resume 2 x 28 tokens early. That leaves 8 of the 64 for a message's role header.
NEAR = 28
SHORT = 2 * NEAR  # a checkpoint within this many tokens of the start is not worth a file
COSTLY = 512  # a shorter prompt is written to disk only once something has resumed from it
HEADER = 32  # a last boundary this close to the prompt's end is taken to start the generation header
INTERVAL, MAX_INTERVALS = 1024, 16  # the spacing of stops inside long text, and the most in one prompt
# A second question about the same document differs only near the end of the last message, so stops go there.
# Each pair is a distance from the prompt's end, and the shortest message for which that stop pays.
TAIL = 60
TAILS = ((TAIL, 128), (TAIL + 64, 768), (TAIL + 128, 3072), (TAIL + 192, 4096))
# A system prompt this long also gets a stop TAIL tokens before its end, where a date or a folder may change.
LONG_SYSTEM = 512


def message_stops(start: int, length: int, boundaries: Sequence[int]) -> dict[int, float]:
    """Plans the stops of a read-ahead: one at each message boundary between `start` and `length`.

    `start` is the position of the last checkpoint. Returns each stop with its odds of being resumed from.
    """
    return spread(start, length, dict.fromkeys(boundaries, UNLIKELY))


def prompt_stops(
    start: int, length: int, boundaries: Sequence[int], known: int, images: Sequence[Range] = ()
) -> dict[int, float]:
    """Plans the stops of a request's prompt, and returns them as `message_stops` does.

    Besides the message boundaries, it stops at the end of the system prompt, shortly before the end of a long
    last message, at `known` (where the prompt parts from those seen before), and before the generation
    header, from which the same request can be answered again. Another image or another question may take
    the place of those in the last message, so it also stops before that message's images, and after them.
    """
    inner = sorted({at for at in boundaries if 0 < at < length})
    header = inner.pop() if inner and length - inner[-1] <= HEADER else None
    system = [inner[0] - TAIL, inner[0]] if inner and inner[0] >= LONG_SYSTEM else inner[:1]
    new_text = length - max([start, *inner])
    tails = [length - distance for distance, least in TAILS if new_text >= least]
    last = [image for image in images if image[0] >= max(inner, default=0)]
    around = [last[0][0], last[-1][0], last[-1][1]] if last else []
    possible = dict.fromkeys([*system, *tails, *around, min(known, length - 1)], POSSIBLE)
    stops = spread(start, length, past(images, dict.fromkeys(inner, UNLIKELY) | possible))
    if header is None and length - TAIL not in stops and (start == 0 or length - start > NEAR):
        header = length - 1
    if header is not None and header > start:
        stops = {at: odds for at, odds in stops.items() if at < header} | {header: LIKELY}
    return stops


def past(images: Sequence[Range], stops: dict[int, float]) -> dict[int, float]:
    """Moves each stop inside an image to its end. Resuming inside one would run the vision encoder again."""
    moved: dict[int, float] = {}
    for at, odds in sorted(stops.items()):
        at = next((stop for start, stop in images if start < at < stop), at)
        moved[at] = max(odds, moved.get(at, odds))
    return moved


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
