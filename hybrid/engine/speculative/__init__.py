"""Chooses each step's draft for speculative decoding. A draft can change a reply's speed, never its text."""

import logging
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from hybrid.engine.sampling import Sampler
from hybrid.engine.speculative.cost_model import ROW_COST, STREAMED_ROW_COST, AcceptanceRate, DraftCostModel
from hybrid.engine.speculative.networks import CATCH_UP, DraftModel, Head, Network, find_draft_model
from hybrid.engine.speculative.ngram import Ngram
from hybrid.errors import UsageError
from hybrid.kernels.tensor import Floats, Ids
from hybrid.models.weights import Weights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import DRAFT_MODES, Settings

log = logging.getLogger(__name__)

DRAFT_MAX = 15
TRITON_DRAFT_MAX = 7  # a longer step leaves the CUDA graph, and rounds differently
CONFIDENCE_LEVELS = 10  # each has an acceptance rate of its own, since a network's confidence may be off
PROBE_SHARE = 0.012  # of the decoding time, spent on seeing whether an unprofitable network has improved


class Drafting:
    """Holds what a session's drafters share: the settings, a draft model, and what steps cost.

    Call `plan` before each step, and `timed` after each pass that only decodes.
    """

    def __init__(self, weights: Weights, settings: Settings) -> None:
        """Checks the draft settings, so that a bad one is refused before any weights are loaded."""
        self.settings = settings
        self._most = DRAFT_MAX if settings.draft_max is None else settings.draft_max
        if settings.draft == "off":
            if settings.draft_max:
                log.warning("--draft-max has no effect with --draft off")
            self._most = 0
        if settings.draft == "mtp" and not weights.config.mtp:
            raise UsageError("--draft mtp needs a file with an MTP block, and this one has none; try ngram")
        mode = "mtp" if weights.head_file and settings.draft not in DRAFT_MODES else settings.draft
        self._found = None if mode in DRAFT_MODES else find_draft_model(weights, settings)
        self.mtp = self._most > 0 and weights.config.mtp and mode in ("auto", "mtp")
        self.ngram = self._most > 0 and settings.draft in ("auto", "ngram")
        self.model: FallbackRunner | None = None  # runs the draft model
        self._runner: FallbackRunner | None = None
        self._cost_models: dict[int, DraftCostModel] = {}  # by the number of sequences in a pass
        self.plan(1)

    @property
    def most(self) -> int:
        """The longest draft. Its default follows the back end, which can change at any step."""
        if self.settings.draft_max is None and self._runner and self._runner.on_triton:
            return min(self._most, TRITON_DRAFT_MAX)
        return self._most

    def open(self, runner: FallbackRunner) -> None:
        self._runner, self._cost_models = runner, {}
        if self._found and self.most and not self.mtp:
            self.model = FallbackRunner(*self._found)

    def drafter(self, slot: int) -> "Drafter":
        network: Network | None = DraftModel(self.model, slot) if self.model else None
        return Drafter(self, Head(self._runner, slot) if self.mtp and self._runner else network)

    def close(self) -> None:
        if self.model:
            self.model.close()

    def describe(self) -> dict[str, Any]:
        drafters = ["mtp"] * self.mtp + ["ngram"] * self.ngram
        description = {"mode": self.settings.draft, "drafters": drafters, "max": self.most}
        if not (runner := self.model) or not self._found:
            return description
        return description | {
            "mode": "model",
            "drafters": ["model"],
            "model": self.settings.draft,
            "backend": runner.backend.name,
            "device": self._found[1].device if runner.backend.on_gpu else None,
            "on_gpu": runner.backend.on_gpu,
            "fallback_reason": runner.fallback_reason,
        }

    def plan(self, sequences: int, full: bool = False) -> None:
        """Notes that the next pass has so many sequences.

        They share the rows that one draft would have. A step that is `full` of a prompt has none to spare.
        """
        if sequences not in self._cost_models:
            streams = self._runner and self._runner.backend.streaming
            self._cost_models[sequences] = DraftCostModel(
                sequences, STREAMED_ROW_COST if streams else ROW_COST
            )
        self.cost_model = self._cost_models[sequences]
        self.max_draft = 0 if full else min(self.most, (max(self.most, DRAFT_MAX) + 1) // sequences - 1)

    def timed(self, drafted: int, seconds: float) -> None:
        self.cost_model.record(drafted, seconds)


class Drafter:
    """Picks the source and the length of one slot's drafts, for the most tokens a second.

    Call `begin` for each reply, then `propose` before each step and `learn` after it.
    """

    def __init__(self, drafting: Drafting, network: Network | None) -> None:
        self._drafting, self.network = drafting, network
        self.ngram = Ngram() if drafting.ngram else None
        self._acceptance = AcceptanceRate(0.7, memory=48)
        self._by_confidence = [
            AcceptanceRate((level + 0.5) / CONFIDENCE_LEVELS, memory=64) for level in range(CONFIDENCE_LEVELS)
        ]
        # The network's last guesses, each with the acceptance rate of its confidence level.
        self._guesses: list[tuple[int, AcceptanceRate]] = []
        self._unused_seconds = 0.0  # decoded since the network last proposed
        self._retry = False

    def begin(self, tokens: Ids, header: int) -> None:
        if self.ngram:
            self.ngram.begin()
        if self.network:
            self.network.begin(tokens, header)
            # A network that is mostly right but was too slow has its cost measured again.
            self._retry = self._acceptance.value > 0.5 and self.network.backlog(tokens)[0] <= CATCH_UP

    def propose(self, tokens: Ids, sampler: Sampler, forced: Sequence[int], tokens_left: int) -> list[int]:
        """Returns at most `tokens_left` tokens to follow the context. `forced` are those known to come."""
        costs, limit = self._drafting.cost_model, min(tokens_left, self._drafting.max_draft)
        self._guesses = []
        if forced or limit < 1 or costs.wants_plain_step:
            return list(forced[: max(limit, 0)])
        guess = self.ngram.guess(tokens, limit) if self.ngram else []
        count, speed = costs.best(self.ngram.chances(len(guess)) if self.ngram and guess else ())
        if network := self.network:
            _, own_speed = costs.best(repeat(self._acceptance.value, limit), network.token.value)
            if own_speed > speed:
                return self._from_network(network, tokens, sampler, limit, own_speed)
            if not count and self._probe_due(network, tokens):
                return self._from_network(network, tokens, sampler, 1, own_speed)
        return guess[:count]

    def learn(self, draft: Sequence[int], emitted: Sequence[int], seconds: float) -> None:
        """Records that a step took `seconds` in the runner, and gave `emitted`."""
        if self.ngram:
            self.ngram.learn(emitted)
        # A guess that was not worth verifying is still judged by the token that came in its place.
        for (guess, rate), token in zip(self._guesses, emitted, strict=False):
            rate.add(guess == token)
            self._acceptance.add(guess == token)
        if not self._guesses:
            self._unused_seconds += seconds

    def _from_network(
        self, network: Network, tokens: Ids, sampler: Sampler, limit: int, speed: float
    ) -> list[int]:
        """Drafts with the sampler's own settings and noise, for as long as the network's confidence pays."""
        costs, context, chances = self._drafting.cost_model, tokens, list[float]()

        def pick(ids: Ids, logits: Floats) -> tuple[int, bool]:
            nonlocal context
            token, confidence = sampler.guess(ids, logits, context)
            rate = self._by_confidence[min(int(confidence * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)]
            self._guesses.append((token, rate))
            chances.append(rate.value)
            context, later = np.append(context, token), repeat(self._acceptance.value, limit - len(chances))
            return token, costs.best(chain(chances, later), network.token.value, speed)[0] > len(chances)

        if not (draft := network.propose(tokens, pick)):
            self._guesses = []
            return []
        self._retry, self._unused_seconds = False, 0.0
        return draft[: max(costs.best(chances, 0.0, speed)[0], 1)]

    def _probe_due(self, network: Network, tokens: Ids) -> bool:
        """Returns whether to try a network that does not seem to pay, in case that has changed."""
        cost_model = self._drafting.cost_model
        cost = network.backlog(tokens)[1] + network.token.value + cost_model.row.value * cost_model.step
        return self._retry or cost * cost_model.sequences <= PROBE_SHARE * self._unused_seconds
