"""Times sessions side by side. A shared machine's speed drifts by more in a second than they differ."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hybrid.events import Event, Progress, Token

TURN_TOKENS = 32  # of a reply; with fewer, one session's threads would still be awake in the other's turn


@dataclass
class Lap:
    events: list[Event] = field(default_factory=list)
    read: int = 0
    written: int = 0
    prefill_seconds: float = 0.0  # up to the first token
    decode_seconds: float = 0.0  # from there to the last
    seconds: float = 0.0


def race(streams: Sequence[Iterator[Event]]) -> list[Lap]:
    """Runs the streams to their ends. Whichever is behind goes next."""
    laps = [Lap() for _ in streams]
    running = dict(zip(streams, laps, strict=True))
    while running:
        stream, lap = min(running.items(), key=lambda each: (each[1].read, each[1].written // TURN_TOKENS))
        start, event = time.perf_counter(), next(stream, None)
        lap.seconds += time.perf_counter() - start
        if not lap.written:
            lap.prefill_seconds = lap.seconds
        elif isinstance(event, Token):
            lap.decode_seconds = lap.seconds - lap.prefill_seconds
        if event is None:
            del running[stream]
            continue
        lap.events.append(event)
        lap.read = event.read if isinstance(event, Progress) else lap.read
        lap.written += isinstance(event, Token)
    return laps
