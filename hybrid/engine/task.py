"""Defines a task, which is what the scheduler runs in a slot: one prompt, or one of its later choices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hybrid.engine.batch import Chunk, Work
from hybrid.engine.handle import Handle
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafter
from hybrid.events import Event, Finished, Started
from hybrid.kernels.tensor import Floats
from hybrid.text.prompt import Prompt


@dataclass(eq=False)
class Slot:
    """One of the session's `--parallel` sequences, with what prefills it and drafts for it."""

    index: int
    prefiller: Prefiller
    drafter: Drafter
    next_turn: Callable[[], Prompt | None] | None = None  # renders its last chat, for the idle prefill


class Task(ABC):
    """Work that is written as a generator. Between steps the scheduler may close it, to cancel it."""

    background = False  # whether a new request would have to wait for it, so that its steps must be short
    slot: Slot  # from its admission on
    work: Work[None]  # likewise

    def __init__(self, handle: Handle, prompt: Prompt, max_tokens: int = 0) -> None:
        self.handle, self.prompt, self.max_tokens = handle, prompt, max_tokens
        self.context = handle.context.copy()
        self.events: list[Event] = []  # not yet given to the handle
        self.forks: list[Task] = []  # tasks that it has started, whose events follow its own
        self.chunk: Chunk | None = None  # the rows that it has asked the next step to run
        self.reserved = 0  # the KV positions for which memory has been found
        self.begun = False  # whether it has had its first step
        self.announced = False  # whether its prompt's `Started` has been given
        self.prefilling = True  # whether it has yet to reach its prompt's end
        self.preempted = False  # whether it has given its memory to earlier tasks, and waits to get it back
        self.done = False

    @abstractmethod
    def run(self, slots: Sequence[Slot]) -> Work[None]:
        """Does the work in `self.slot`, which is one of the session's `slots`."""

    @abstractmethod
    def end(self) -> None:
        """Tidies the slot up, however the work ended."""

    def resume(self, slots: Sequence[Slot], most: int = -1) -> Work[None]:
        """Takes all that it can of `prompt.tokens[:most]` from the cache or from other tasks, and says so."""
        prefiller = self.slot.prefiller
        prefiller.resume(self.prompt.tokens, self.prompt.images, most=most)
        yield self.announce((yield from prefiller.follow(slot.prefiller for slot in slots)))

    def prefill(self, slots: Sequence[Slot]) -> Work[Floats | None]:
        """Resumes, prefills the rest of the prompt, and returns the logits after it."""
        yield from self.resume(slots)
        return (yield from self.slot.prefiller.prefill(self.prompt.tokens, self.prompt.boundaries))

    def announce(self, cached: int) -> Started:
        self.announced = True
        return Started(len(self.prompt.tokens), cached)

    def cancellation(self) -> Iterator[Event]:
        """Yields the events that close its stream, now that it has been cancelled."""
        if not self.announced:
            yield self.announce(0)
        yield from self.finish()

    def finish(self) -> Iterator[Event]:
        """Yields its last events, which end with `Finished`."""
        yield Finished("cancelled")
