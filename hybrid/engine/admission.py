"""Admission: finds a task a slot, and tells whether the host has memory for sequences to run together."""

from collections.abc import Container, Mapping, Sequence

from hybrid import host
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.task import Slot
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.kv_ranges import holding
from hybrid.runtime.layout import Layout
from hybrid.runtime.memory import host_layout
from hybrid.runtime.snapshot import Tokens
from hybrid.settings import POOLINGS, Settings

REPLY_TOKENS = 2048  # memory is reserved for this many tokens of a reply at a time
MARGIN = 64 << 20  # bytes that are left free for parsing, threads, replies and a sequence's next page


def reserved_positions(prompt_tokens: int, max_tokens: int) -> int:
    """Returns the KV positions that memory must have before a task starts."""
    return prompt_tokens + min(max_tokens, REPLY_TOKENS)


def growth(layout: Layout, held: Mapping[int, int], wanted: Mapping[int, int]) -> int:
    """Returns the bytes that it takes for sequences to grow from their `held` positions to the `wanted`."""
    return sum(
        layout.state_bytes * (slot not in held) + layout.kv_bytes * max(0, length - held.get(slot, 0))
        for slot, length in wanted.items()
    )


def can_allocate(nbytes: int) -> bool:
    return nbytes + MARGIN <= host.available()


class FreeSlots:
    """The slots that no task is using. Each keeps its last sequence until memory is wanted."""

    def __init__(
        self, slots: Sequence[Slot], runner: FallbackRunner, checkpoints: Checkpoints, settings: Settings
    ) -> None:
        self.slots = list(slots)  # the least recently used first
        self._runner, self._checkpoints, self._settings = runner, checkpoints, settings

    def choose(self, keys: Tokens) -> Slot:
        """Returns the best slot for a prompt. A new sequence is made only when all that exist are in use."""
        if len(used := self._with_sequence()) > 1 and self._runner.config.pooling not in POOLINGS:
            return min(used, key=lambda slot: self._cost(slot, keys))
        return (used or self.slots)[0]

    def reserve(self, wanted: Mapping[int, int], extra: int = 0) -> bool:
        """Frees idle sequences until the `wanted` positions fit, beside a full cache and `extra` bytes.

        Returns whether they do. A lone sequence always does.
        """
        runner, cache = self._runner, self._checkpoints.cache
        while len(wanted.keys() | runner.sequences.keys()) > 1:
            layout = host_layout(runner.config, self._settings, runner.placement)
            held = {slot: sequence.capacity for slot, sequence in runner.sequences.items()}
            needed = growth(layout, held, wanted) + extra + max(0, cache.tree.budget - cache.nbytes)
            streaming = runner.backend.streaming  # whose cache of experts gives memory back
            if can_allocate(needed - (streaming.resident_bytes if streaming else 0)):
                break
            if not self.free_oldest(keep=wanted):
                return False
        return True

    def free_oldest(self, keep: Container[int] = ()) -> bool:
        """Frees the least recently used idle sequence. Returns whether there was one to free."""
        for slot in self._with_sequence():
            if slot.index not in keep:
                slot.next_turn = None
                self._checkpoints.free_slot(slot.index)
                return slot.index not in self._runner.sequences  # a GPU keeps its sequences
        return False

    def _with_sequence(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.index in self._runner.sequences]

    def _cost(self, slot: Slot, keys: Tokens) -> int:
        """Counts the KV rows that a prompt would overwrite in a slot, less those that it finds there."""
        sequence = self._runner.sequences[slot.index]
        found = sum(stop - start for start, stop in holding(sequence.runs(), keys))
        return min(len(keys), sequence.capacity) - 2 * found
