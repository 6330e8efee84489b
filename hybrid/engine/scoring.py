"""Scores a prompt's own tokens, as `echo` and `Session.score` ask.

An evaluation sends one context many times, with different endings. So recent prompts' scores are kept, and a
prompt is scored only from where it differs from all of them.
"""

from collections import deque
from dataclasses import dataclass, field, replace

from hybrid.cache import policy
from hybrid.engine.batch import Work
from hybrid.engine.prefill import WORTH_WAITING, Prefiller
from hybrid.engine.sampling import score
from hybrid.events import Score
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS
from hybrid.request import Request
from hybrid.runtime.snapshot import Tokens, common_prefix
from hybrid.text.prompt import Prompt

MAX_PROMPTS, MAX_LOGPROBS = 256, 400_000  # that are kept; a log-probability takes about 100 bytes
ENDINGS = (16, 80)  # a new prompt gets checkpoints this far before its end, where others are likely to differ


@dataclass(frozen=True)
class ScoreRequest(Request):
    max_tokens: int | None = 0
    prompt_logprobs: bool = True
    first: int = 1  # the position of the first token to score


@dataclass(eq=False)
class PromptScores:
    """A prompt's scores from position `first` on, as far as they are known."""

    keys: Tokens
    first: int
    alternatives: int
    scores: list[Score] = field(default_factory=list)
    growing: bool = True

    @property
    def stop(self) -> int:
        return self.first + len(self.scores)

    def shared_with(self, other: "PromptScores") -> int:
        """Returns the position up to which the other's scores serve this prompt, once it has them all."""
        if other.first > self.first or other.alternatives < self.alternatives:
            return 0
        return min(common_prefix(self.keys, other.keys), len(self.keys) if other.growing else other.stop)


class ScoreCache:
    def __init__(self) -> None:
        self._prompts = deque[PromptScores](maxlen=MAX_PROMPTS)

    def begin(self, new: PromptScores) -> Work[None]:
        """Keeps a prompt, and fills in what it shares with an earlier one, which it may wait for."""
        best = max(self._prompts, key=new.shared_with, default=None)
        self._prompts.append(new)
        if best:
            shared = new.shared_with(best)
            while best.growing and best.stop < shared and shared - new.first >= WORTH_WAITING:
                yield None
            known = best.scores[new.first - best.first : max(shared - best.first, 0)]
            cut = best.alternatives > new.alternatives
            new.scores += (
                (replace(each, top=each.top[: new.alternatives]) for each in known) if cut else known
            )

    def end(self, prompt: PromptScores) -> None:
        prompt.growing = False
        while sum(len(each.scores) * (1 + each.alternatives) for each in self._prompts) > MAX_LOGPROBS:
            self._prompts.popleft()


class PromptScorer:
    """Turns the hidden states of a prefill into scores, and keeps the logits after the last token."""

    def __init__(self, prefiller: Prefiller, prompt: Prompt, request: Request, vocab: int) -> None:
        self._prefiller, self._prompt, self._vocab = prefiller, prompt, vocab
        first = request.first if isinstance(request, ScoreRequest) else 1
        self.result = PromptScores(prefiller.keys_of(prompt), first, request.logprobs or 0)
        self.logits: Floats | None = None

    @property
    def next_row(self) -> int:
        """The row whose logits score the next token. The prefill must start there or before."""
        return self.result.stop - 1

    def plan(self) -> policy.Plan:
        """Plans checkpoints for the context's other endings: where this one starts, or else near its end."""
        length, cache = len(self._prompt.tokens), self._prefiller.cache
        positions = [self.next_row] if self.next_row else [length - distance for distance in ENDINGS]
        worth = (at for at in positions if at > len(self._prefiller.tokens) and cache.can_store(at))
        images = [(placed.start, placed.stop) for placed in self._prompt.images]
        return policy.move_past(images, dict.fromkeys(worth, policy.POSSIBLE))

    def read(self, start: int, hidden: Floats) -> None:
        """Takes the hidden states of the rows from `start` on."""
        tokens, result, runner = self._prompt.tokens, self.result, self._prefiller.runner
        for at in range(self.next_row, start + len(hidden), VERIFY_ROWS):
            with runner.lock:
                logits = runner.logits(hidden[at - start : at - start + VERIFY_ROWS])
            for row, token in zip(logits, tokens[at + 1 : at + 1 + VERIFY_ROWS], strict=False):
                result.scores.append(score(row[: self._vocab], token, result.alternatives))
            self.logits = logits[-1].copy()
