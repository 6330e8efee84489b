"""Chooses the positions at which a prefill takes checkpoints.

The aim is that every likely next prompt finds a checkpoint at most 64 tokens before its first new token. Each
checkpoint costs a copy of the recurrent states, so there are as few as that allows.
"""

from collections.abc import Sequence
from itertools import pairwise

from hybrid.runtime.kv_ranges import Range

Plan = dict[int, float]  # positions, each with the likelihood that the next prompt resumes there
LIKELY, POSSIBLE, UNLIKELY = 1.0, 0.5, 0.0

# A checkpoint is skipped if another lies at most NEAR tokens before it. Memory and disk each apply this rule,
# so a prompt may resume 2 x 28 tokens early. That leaves 8 of the 64 for a message's role header.
NEAR = 28
FREE_ROWS = 8  # a pass of so many rows costs about as much as one, so a raw prompt this short needs none
SHORT = 2 * NEAR  # a checkpoint within this many tokens of the start is never written to disk
COSTLY = 512  # a shorter prompt is written to disk only once a request has resumed from it
HEADER = 32  # a last boundary this close to the prompt's end is taken to start the generation header
INTERVAL, MAX_INTERVALS = 1024, 16  # the spacing of checkpoints inside long text, and the most in one prompt
# A second question about the same document differs only near the end of the last message. Each pair is a
# checkpoint's distance from the prompt's end, and the shortest last message that gets that checkpoint.
TAIL = 60
TAILS = ((TAIL, 128), (TAIL + 64, 768), (TAIL + 128, 3072), (TAIL + 192, 4096))
LONG_SYSTEM = 512  # such a system prompt gets a checkpoint TAIL before its end, where a date may change


def plan_history(start: int, length: int, boundaries: Sequence[int]) -> Plan:
    """Plans an idle prefill: a checkpoint at each message boundary after the last one, at `start`."""
    return space_out(start, length, dict.fromkeys(boundaries, UNLIKELY))


def plan_prompt(
    start: int, length: int, boundaries: Sequence[int], known: int, images: Sequence[Range] = ()
) -> Plan:
    """Plans the checkpoints of a request's prompt, after the last one that exists, at `start`.

    They go at each message boundary (for edits), before the generation header (to regenerate), at the system
    prompt's end (for a new chat), around the last message's images and near its end (for another question),
    and at `known`, where the prompt diverges from all earlier ones.
    """
    inner = sorted({at for at in boundaries if 0 < at < length})
    header = inner.pop() if inner and length - inner[-1] <= HEADER else None
    system = [inner[0] - TAIL, inner[0]] if inner and inner[0] >= LONG_SYSTEM else inner[:1]
    new_text = length - max([start, *inner])
    tails = [length - distance for distance, least in TAILS if new_text >= least]
    last = [image for image in images if image[0] >= max(inner, default=0)]
    around = [last[0][0], last[-1][0], last[-1][1]] if last else []
    possible = dict.fromkeys([*system, *tails, *around, min(known, length - 1)], POSSIBLE)
    plan = space_out(start, length, move_past(images, dict.fromkeys(inner, UNLIKELY) | possible))
    if header is None and length - TAIL not in plan and length - start > (NEAR if start else FREE_ROWS):
        header = length - 1
    if header is not None and header > start:
        plan = {at: likelihood for at, likelihood in plan.items() if at < header} | {header: LIKELY}
    return plan


def move_past(images: Sequence[Range], plan: Plan) -> Plan:
    """Moves a position inside an image to its end, as resuming there would rerun the vision encoder."""
    moved: Plan = {}
    for at, likelihood in sorted(plan.items()):
        at = next((stop for start, stop in images if start < at < stop), at)
        moved[at] = max(likelihood, moved.get(at, likelihood))
    return moved


def space_out(start: int, length: int, wanted: Plan) -> Plan:
    """Drops the positions that are near an earlier one, and adds some where they are far apart."""
    plan, last = {}, start
    for at in sorted(wanted):
        if at < length and (last + NEAR < at or last <= SHORT < at):
            plan[at], last = wanted[at], at
        elif last > start and at < length:
            plan[last] = max(plan[last], wanted[at])
    interval = INTERVAL * -(-length // (INTERVAL * MAX_INTERVALS))
    for left, right in pairwise([start, *plan, length]):
        plan |= dict.fromkeys(range(left + interval, right - interval // 2, interval), UNLIKELY)
    return dict(sorted(plan.items()))
