"""Drafts for speculative decoding with a network: the file's own MTP head, or a second model."""

import logging
import time
from dataclasses import replace
from itertools import zip_longest
from typing import Protocol

import numpy as np

from hybrid import hub
from hybrid.engine.speculative.cost_model import Measure
from hybrid.errors import InferenceError, ModelError
from hybrid.kernels.tensor import Ids
from hybrid.models.builder import VERIFY_ROWS
from hybrid.models.weights import Weights, load_weights
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.runner import Pick
from hybrid.runtime.snapshot import Snapshot
from hybrid.settings import Settings

log = logging.getLogger(__name__)

CATCH_UP = 256  # the most tokens that a draft model prefills between two steps, so the reply keeps flowing


class Network(Protocol):
    token: Measure  # the seconds that proposing one token takes

    def begin(self, tokens: Ids, header: int) -> None:
        """Starts a reply. The next turn's prompt will probably share the first `header` tokens."""

    def backlog(self, tokens: Ids) -> tuple[int, float]:
        """Returns how many tokens must be prefilled before the next proposal, and the seconds for that."""

    def propose(self, tokens: Ids, pick: Pick) -> list[int]:
        """Returns the tokens that `pick` chose to follow the context, or none if the network is not ready."""


class Head:
    """Drafts with the MTP head. The runner updates the head at every step, so it never has a backlog."""

    def __init__(self, runner: FallbackRunner, slot: int) -> None:
        self.runner, self.slot, self.token, self._failed = runner, slot, Measure(0.0), False

    def begin(self, tokens: Ids, header: int) -> None:
        self._failed = False

    def backlog(self, tokens: Ids) -> tuple[int, float]:
        return 0, 0.0

    def propose(self, tokens: Ids, pick: Pick) -> list[int]:
        if self._failed:
            return []
        start = time.perf_counter()
        try:
            draft = self.runner.draft(int(tokens[-1]), pick, self.slot)
        except StateLost:
            return []
        except MemoryError:
            log.warning("the MTP head ran out of memory, and the reply goes on without it")
            self._failed = True
            return []
        self.token.add((time.perf_counter() - start) / len(draft))
        return draft


class DraftModel:
    """Drafts with a second, smaller model.

    Its recurrent state cannot be rewound, so only accepted tokens enter it, and its own guesses go through
    `verify`. One snapshot, from before the generation header, carries it from one turn to the next.
    """

    def __init__(self, runner: FallbackRunner, slot: int) -> None:
        self.runner, self.slot, self._ids = runner, slot, np.arange(runner.config.vocab)
        self.token, self._prefill = Measure(0.0), Measure()
        self._header, self._failed = 0, False
        self._snapshot: Snapshot | None = None
        self._restore: Snapshot | None = None  # put off until a draft is wanted

    @property
    def _held(self) -> list[int]:
        return self.runner.held(self.slot)

    def begin(self, tokens: Ids, header: int) -> None:
        self.runner.retry_gpu()
        self._header, self._failed, self._restore = header, False, None
        if not extends(tokens, np.array(self._held, np.intp)):
            self.runner.reset(self.slot)
            if self._snapshot and extends(tokens, self._snapshot.tokens.astype(np.intp)):
                self._restore = self._snapshot

    def backlog(self, tokens: Ids) -> tuple[int, float]:
        pending = len(tokens) - 1 - len(self._restore.tokens if self._restore else self._held)
        return pending, pending * self._prefill.value

    def propose(self, tokens: Ids, pick: Pick) -> list[int]:
        if self._failed or len(tokens) + VERIFY_ROWS > self.runner.config.context_length:
            return []
        try:
            if not self._catch_up(tokens):
                return []
            start = time.perf_counter()
            token, more = pick(self._ids, self.runner.extend(tokens[len(self._held) :].tolist(), self.slot))
            draft = [token]
            while more:
                token, more = pick(self._ids, self.runner.verify(draft, self.slot)[-1])
                draft.append(token)
            self.token.add((time.perf_counter() - start) / len(draft))
            return draft
        except StateLost:  # all is backlog again, and is prefilled a piece at a time
            return []
        except (InferenceError, MemoryError) as error:
            log.warning("the draft model failed, and the reply goes on without it: %s", error)
            self._failed = True
            return []

    def _catch_up(self, tokens: Ids) -> bool:
        """Prefills up to CATCH_UP tokens of the backlog. Returns whether the rest fits in one step."""
        if self._restore:
            self.runner.restore(self._restore, self.slot)
            self._restore = None
        held = len(self._held)
        if held < self._header:
            self._prefill_to(tokens, min(held + CATCH_UP, self._header))
            if len(self._held) < self._header:
                return False
            self._snapshot = self.runner.snapshot(self.slot)
        if len(tokens) - len(self._held) > VERIFY_ROWS:
            self._prefill_to(tokens, min(len(self._held) + CATCH_UP, len(tokens) - 1))
            return len(self._held) == len(tokens) - 1
        return True

    def _prefill_to(self, tokens: Ids, stop: int) -> None:
        start, pending = time.perf_counter(), tokens[len(self._held) : stop].tolist()
        self.runner.extend(pending, self.slot)
        self._prefill.add((time.perf_counter() - start) / len(pending))


def extends(tokens: Ids, prefix: Ids) -> bool:
    """Returns whether the tokens start with `prefix` and go on past it."""
    return len(prefix) < len(tokens) and np.array_equal(tokens[: len(prefix)], prefix)


def find_draft_model(target: Weights, settings: Settings) -> tuple[Weights, Settings]:
    """Opens the model that `settings.draft` names, checks its vocabulary, and derives its settings."""
    weights = load_weights(hub.resolve(settings.draft, settings.offline))
    refusal = f"the vocabulary of the draft model {settings.draft} does not match the model's"
    if weights.config.vocab != target.config.vocab:
        raise ModelError(f"{refusal}: it has {weights.config.vocab} tokens, not {target.config.vocab}")
    vocabularies = (w.file.metadata.get("tokenizer.ggml.tokens", ()) for w in (weights, target))
    for token, (own, wanted) in enumerate(zip_longest(*vocabularies)):
        if own != wanted:
            raise ModelError(f"{refusal}: its token {token} is {own!r:.40}, not {wanted!r:.40}")

    own = replace(settings, draft="off", draft_max=None, draft_backend=None, draft_device=None)
    # These two settings count the target model's layers, so they do not carry over.
    own = replace(own, gpu_layers=0 if own.gpu_layers == 0 else None, cpu_experts=None)
    if settings.draft_backend is not None:
        own = replace(own, backend=settings.draft_backend, gpu=False if settings.gpu is False else None)
    if settings.draft_device is not None:
        own = replace(own, device=settings.draft_device, gpu=True)
    return weights, own
