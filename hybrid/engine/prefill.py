"""Prefills one slot's prompts from the best checkpoint on, and rebuilds its state when that is lost."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from hybrid.cache import policy
from hybrid.cache.request_state import RequestCacheState
from hybrid.engine.batch import Chunk, Work
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.multimodal import TokenIds, VisionEncoder
from hybrid.events import Progress
from hybrid.images import PlacedImage
from hybrid.kernels.tensor import Floats
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.runner import InputIds, Output
from hybrid.runtime.snapshot import Snapshot, Tokens, common_prefix
from hybrid.text.prompt import Prompt

WORTH_WAITING = 64  # the fewest shared tokens for which a request waits for another's prefill


@dataclass(eq=False)
class Fork:
    """A point in one request's prompt, from which another slot goes on."""

    keys: Tokens
    request: RequestCacheState
    images: Sequence[PlacedImage]
    snapshot: Snapshot | None = None  # the states there, once they have been reached


class Prefiller:
    """Brings one slot's sequence to the end of a prompt, and leaves checkpoints in the cache on the way.

    `is_request` is false only in the idle prefill.
    """

    def __init__(
        self,
        runner: FallbackRunner,
        checkpoints: Checkpoints,
        vision_encoder: VisionEncoder,
        slot: int,
    ) -> None:
        self.runner, self.checkpoints, self.cache, self.slot = runner, checkpoints, checkpoints.cache, slot
        self._vision_encoder = vision_encoder
        self._images: Sequence[PlacedImage] = ()
        self._prompt: Tokens | None = None  # the keys of the prompt that is being prefilled
        self._resumable: Tokens = np.empty(0, np.int32)  # the prefix of those that a checkpoint may supply
        self._awaited: dict[int, Fork] = {}  # by the position at which other requests wait for its state
        self._chunk: Chunk | None = None  # the last that it has asked a step to run

    @property
    def tokens(self) -> list[int]:
        return self.runner.held(self.slot)

    @property
    def request(self) -> RequestCacheState:
        return self.checkpoints.requests[self.slot]

    def keys_of(self, prompt: Prompt) -> Tokens:
        return self._vision_encoder.keyed(prompt.tokens, prompt.images)

    def resume(
        self,
        tokens: Sequence[int],
        images: Sequence[PlacedImage] = (),
        is_request: bool = True,
        most: int = -1,
    ) -> int:
        """Puts the sequence at the longest prefix that it or the cache holds, and returns that length.

        A request needs the logits of its last token, so it resumes from `tokens[:most]` at the furthest.
        """
        self._images = images
        self._prompt = keys = self._keys(tokens)
        self._resumable = keys[:most] if is_request else keys
        self.checkpoints.take_if_new(self.slot, policy.LIKELY)
        self.checkpoints.begin_prefill(self.slot, keys, is_request)
        self._go_towards(self._resumable)
        return len(self.tokens)

    def follow(self, others: Iterable["Prefiller"]) -> Work[int]:
        """After `resume`, waits for earlier requests that are prefilling a prefix of this prompt.

        It takes their state over where the prompts part, and returns the sequence's length.
        """
        keys, in_order = self._resumable, sorted(others, key=lambda each: each.request.number)
        earlier = [each for each in in_order if each.request.number < self.request.number]
        while earlier:
            leader = max(earlier, key=lambda each: each._will_pass(keys))
            if (at := leader._will_pass(keys)) < len(self.tokens) + WORTH_WAITING:
                break
            fork = leader._await(keys[:at])
            while leader._awaited.get(at) is fork and len(leader.tokens) <= at:
                yield None
            earlier = [each for each in earlier if each.request.number < self.request.number]
            if not (fork.snapshot and self.checkpoints.adopt(self.slot, fork.snapshot)):
                self._go_towards(keys)
        return len(self.tokens)

    def prefill(
        self,
        tokens: TokenIds,
        boundaries: Sequence[int],
        is_request: bool = True,
        read: Callable[[int, Floats], None] | None = None,
        plan: policy.Plan | None = None,
    ) -> Work[Floats | None]:
        """Prefills the tokens that `resume` left, in chunks, and returns the logits after the last.

        If `read` is given, it is called with each chunk's position and hidden states, and no logits are
        returned. A `plan` replaces the cache's own choice of checkpoints.
        """
        keys, outputs = self._keys(tokens), list[Floats]()
        images = [(placed.start, placed.stop) for placed in self._images]
        if plan is None:
            plan = self.cache.plan_checkpoints(
                self.request, keys, len(self.tokens), boundaries, is_request, images
            )
        # The likeliest checkpoints come first, and among equals the latest.
        ranked = sorted(plan.items(), key=lambda each: each[::-1], reverse=True)
        takes = {
            at: partial(self.checkpoints.take, self.slot, likelihood, is_request) for at, likelihood in ranked
        }
        at = reached = len(self.tokens)  # progress never goes back, though the sequence does if it is lost
        while at < len(keys):
            yield None
            if len(self.tokens) != at:
                self._go_towards(keys[:at])
                at = len(self.tokens)
            outputs.clear()
            with suppress(StateLost):
                stop = min(len(keys), at + self.runner.backend.max_rows)
                rows = yield from self._rows(keys, at, stop, reached)
                output: Output = "rows" if read else "last" if stop == len(keys) else "none"
                inside = {position - at: take for position, take in takes.items() if at < position < stop}
                self._chunk = Chunk(
                    self.slot, at, rows, output, lambda out: outputs.append(out.copy()), inside
                )
                self._stop_for_others()
                yield from self._chunk.run()
                if read and outputs:
                    read(at, outputs[0])
            if len(self.tokens) > at and (outputs or len(self.tokens) < len(keys)):
                at = len(self.tokens)
                if at in takes:
                    takes[at]()
                if fork := self._awaited.pop(at, None):
                    fork.snapshot = self.checkpoints.share(self.slot)
                yield Progress(reached := max(reached, at), len(keys))
        self.leave()
        return outputs[0][0] if outputs and not read else None

    def next_step(self, tokens: TokenIds, shown: Progress) -> Work[None]:
        """Waits for the next step, at which the sequence holds these tokens.

        If a GPU's failure or a preemption has emptied it, this prefills them again from the nearest
        checkpoint, and repeats `shown` after each chunk as a sign of life.
        """
        yield None
        while len(self.tokens) != len(tokens):
            self._go_towards(self._keys(tokens))
            for item in self.prefill(tokens, ()):
                yield shown if isinstance(item, Progress) else item
            yield None

    def decoded(self, count: int) -> None:
        """Takes a checkpoint if the last `count` tokens of a reply crossed a multiple of the interval."""
        if len(self.tokens) % policy.INTERVAL < count:
            self.checkpoints.take_if_new(self.slot, policy.UNLIKELY)

    def fork(self) -> Fork:
        """Returns the present state, for a request's later choices."""
        return Fork(
            self.checkpoints.keys(self.slot), self.request, self._images, self.checkpoints.share(self.slot)
        )

    def branch(self, fork: Fork) -> None:
        """Takes on the state at a fork, or else the nearest that there is: decoding catches up from there."""
        self.checkpoints.requests[self.slot], self._images = fork.request, fork.images
        if not (fork.snapshot and self.checkpoints.adopt(self.slot, fork.snapshot)):
            self._go_towards(fork.keys)

    def leave(self) -> None:
        """Notes that it prefills no more of its prompt, so that nobody waits for that."""
        self._prompt, self._awaited, self._chunk = None, {}, None

    def idle(self) -> None:
        """Keeps the state in which a request left the sequence, however it ended, and lets the disk write."""
        self.leave()
        self.checkpoints.take_if_new(self.slot, policy.LIKELY)
        self.cache.idle()

    def _will_pass(self, keys: Tokens) -> int:
        """Returns where this prefill will part from the keys, if it has yet to get there; otherwise 0."""
        at = 0 if self._prompt is None else common_prefix(self._prompt, keys)
        return at if at > len(self.tokens) else 0

    def _await(self, keys: Tokens) -> Fork:
        """Has this prefill stop after the keys, and leave its states in the fork."""
        fork = self._awaited.setdefault(len(keys), Fork(keys, self.request, self._images))
        self._stop_for_others()
        return fork

    def _stop_for_others(self) -> None:
        chunk = self._chunk
        for at in self._awaited:
            if chunk and at > chunk.start:
                chunk.shorten(at - chunk.start)

    def _keys(self, tokens: TokenIds) -> Tokens:
        return self._vision_encoder.keyed(tokens, self._images)

    def _rows(self, keys: Tokens, start: int, stop: int, reached: int) -> Work[InputIds]:
        """Returns what the runner takes for these rows, running the vision encoder if need be."""
        while True:
            try:
                shown = partial(Progress, reached, len(keys))
                return (
                    yield from self._vision_encoder.rows(self.slot, self._images, keys, start, stop, shown)
                )
            except MemoryError:
                if not self.cache.shrink():
                    raise

    def _go_towards(self, keys: Tokens) -> None:
        """Puts the sequence at the longest prefix of the keys that it or the cache holds."""
        if not self.checkpoints.restore(self.slot, keys, self._continued(keys)) and not self._continued(keys):
            self.runner.reset(self.slot)

    def _continued(self, keys: Tokens) -> int:
        """Returns the sequence's length if the keys continue it, or else 0."""
        held = self.checkpoints.keys(self.slot)
        return len(held) if common_prefix(held, keys) == len(held) else 0
