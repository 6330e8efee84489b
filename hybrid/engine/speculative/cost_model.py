"""Chooses the draft length in speculative decoding, from acceptance rates and measured step times."""

from collections import deque
from collections.abc import Iterable
from statistics import median_low

ROW_COST = 0.06  # a drafted row's cost as a share of a plain step, until it has been measured
STREAMED_ROW_COST = 0.6  # the same where experts are streamed, since each row reads its own from disk
BEST_ROW_COST = 0.02  # a lower measurement is noise, and would make any guess look worth trying
WORST_ROW_COST = 0.9  # a near-certain draft is always tried, so that a bad measurement is corrected
UNTRIED = 0.85  # an untimed length is given this share of the usual row cost, so that it gets tried
MARGIN = 1.03  # a smaller expected gain is not worth the risk
SAMPLES = 7
NEARBY = 5  # the steps that a step is compared with; the machine's speed drifts too fast for more
PLAIN_EVERY = 128  # steps, after which one goes without a draft, to check what drafts are compared with


class AcceptanceRate:
    """The chance of acceptance: a mean that starts at a prior and then weighs recent outcomes most."""

    def __init__(self, prior: float, memory: int) -> None:
        self.value, self._weight, self._memory = prior, 2, memory

    def add(self, accepted: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (accepted - self.value) / self._weight


class Measure:
    """The lower median of the last few samples, which a pause of the process does not move."""

    def __init__(self, *priors: float) -> None:
        self._samples = deque(priors, SAMPLES)
        self.value = min(priors, default=0.0)

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = sorted(self._samples)[(len(self._samples) - 1) // 2]


class DraftCostModel:
    """Models the cost of a step: verifying `k` drafted tokens takes `step * (1 + row * k)` seconds.

    Each length has a `row` of its own, since the cost is not linear: the rows that fit one of the kernels'
    tiles are nearly free, and the next starts a second pass. In a step of several sequences a drafted row
    delays them all, so its cost counts that many times.
    """

    def __init__(self, sequences: int = 1, row_cost: float = ROW_COST) -> None:
        self.sequences, self._prior = sequences, row_cost
        self.step, self.row = 0.0, Measure(row_cost, row_cost)
        self._rows: dict[int, Measure] = {}  # by length; `row` is measured over all lengths
        self._recent = deque[tuple[int, float]](maxlen=NEARBY)  # each step's drafted rows and seconds
        self._steps = 0

    @property
    def wants_plain_step(self) -> bool:
        """Whether the next step should go without a draft. The first is often slow, so two do."""
        return self._steps < 2 or self._steps % PLAIN_EVERY == 0

    def record(self, drafted: int, seconds: float) -> None:
        """Learns from a step, by comparing it with the nearby steps of other lengths."""
        others = [(rows, taken) for rows, taken in self._recent if rows != drafted]
        if others and drafted:
            self._learn(drafted, seconds / median_low(taken / self._cost(rows) for rows, taken in others))
        elif others and self._recent[-1][0]:
            self._learn(others[-1][0], others[-1][1] / seconds)
        self._recent.append((drafted, seconds))
        self.step = median_low(taken / self._cost(rows) for rows, taken in self._recent)
        self._steps += 1
        if self._steps % PLAIN_EVERY == 0:  # so that a length that was unlucky is tried again
            for row in (self.row, *self._rows.values()):
                row.add(self._prior)

    def _learn(self, rows: int, cost: float) -> None:
        sample = min(max((cost - 1) / rows, BEST_ROW_COST), WORST_ROW_COST)
        self._rows.setdefault(rows, Measure()).add(sample)
        self.row.add(sample)

    @property
    def _untried(self) -> float:
        return UNTRIED * min(self.row.value, self._prior) if self.sequences == 1 else self.row.value

    def _cost(self, rows: int) -> float:
        """Returns the time of a step with so many drafted rows, in plain steps."""
        return 1 + rows * (self._rows[rows].value if rows in self._rows else self._untried)

    def best(
        self, chances: Iterable[float], token_seconds: float = 0.0, rate: float = 0.0
    ) -> tuple[int, float]:
        """Returns the draft length with the greatest expected speed-up, and that speed-up.

        Each of `chances` assumes that the tokens before are accepted. Proposing one takes `token_seconds`.
        `rate` is the speed-up that other steps give: if it is known, each token must beat it.
        """
        proposing = token_seconds / self.step
        best, reach, expected = (0, MARGIN), 1.0, 1.0
        most = 1 - rate if rate else MARGIN
        for count, chance in enumerate(chances, 1):
            reach *= chance
            expected += reach
            if reach < BEST_ROW_COST + proposing:  # from here on, no token pays for its row
                break
            rows = count * self.sequences
            cost = self._cost(rows) + proposing * rows
            if (gain := expected - rate * cost if rate else expected / cost) > most:
                best, most = (count, expected / cost), gain
        return best
