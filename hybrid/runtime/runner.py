"""Advances one sequence through a model on one back end.

Recurrent state cannot be rewound. So rows that may be rejected are verified first and committed afterwards,
and the only way back is to restore a snapshot.
"""

from collections import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields

import numpy as np

from hybrid.errors import InferenceError
from hybrid.kernels.ops import Backend, Buffer, Program
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.weights import Weights
from hybrid.runtime.model import VERIFY_ROWS, Matrices, Model
from hybrid.runtime.rows import PictureRows
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.short_vocabulary import WINDOW
from hybrid.runtime.snapshot import Segment, Snapshot

Ids = abc.Sequence[int]  # token ids, or `PictureRows`


@dataclass(frozen=True)
class Programs:
    advance: Program
    extend: Program
    verify: Program
    commit: Program
    draft_begin: Program
    draft_step: Program


class Runner:
    """Runs a model's programs on its sequence.

    Logits are valid until the next call. After any failure the sequence is empty, and fit for use.
    """

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        kv_type: str = "auto",
        mtp: bool = False,
        held: Matrices | None = None,
    ) -> None:
        self.config, self.backend, self.kv_type, self.mtp = weights.config, backend, kv_type, mtp
        self.sequence = Sequence(self.config, backend, kv_type, mtp)
        self.model = model = Model(weights, backend, mtp, held)
        self._verified: Ids = []

        self.programs = programs = Programs(*(backend.program() for _ in fields(Programs)))
        model.record_forward(programs.advance, update=True, logits=False)
        model.record_forward(programs.extend, update=True)
        model.record_forward(programs.verify, update=False)
        model.record_commit(programs.commit)
        if model.draft_head:
            model.draft_head.record_begin(programs.draft_begin, model.buffers)
            model.draft_head.record_step(programs.draft_step, model.buffers)

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens

    def advance(self, tokens: Ids) -> None:
        """Prefills the tokens without computing logits."""
        self._prefill(tokens, self.programs.advance)

    def extend(self, tokens: Ids) -> Floats:
        """Prefills the tokens, and returns the logits after the last, [vocab]."""
        self._prefill(tokens, self.programs.extend)
        with self._reset_on_failure():
            logits: Floats = self._finite(self.model.logits[:1])[0]
            return logits

    def hidden_states(self, tokens: Ids) -> Floats:
        """Prefills one chunk, and returns the states to pool, [rows, hidden]: all rows, or else the last."""
        self.advance(tokens)
        with self._reset_on_failure():
            return self._finite(self.model.hidden[: len(tokens) if self.model.pools_rows else 1])

    def verify(self, tokens: Ids) -> Floats:
        """Returns the logits after each token, [tokens, vocab]. The state stays as it is until `commit`."""
        if len(tokens) > VERIFY_ROWS:
            raise ValueError(f"cannot verify {len(tokens)} tokens at once, only {VERIFY_ROWS}")
        with self._running(tokens):
            self.programs.verify.run(self.sequence.step(tokens))
            self._verified = tokens[:]
            return self._finite(self.model.logits[: len(tokens)])

    def commit(self, count: int) -> None:
        """Advances the state over the first `count` tokens of the last `verify`, whose logits stay valid."""
        if not 0 < count <= len(self._verified):
            raise ValueError(f"cannot commit {count} of {len(self._verified)} verified tokens")
        tokens = self._verified[:count]
        with self._running(tokens):
            self.programs.commit.run(self.sequence.step(tokens))
            self.sequence.append(tokens)

    def propose(self, token: int, count: int) -> list[int]:
        """Drafts `count` tokens with the MTP head, to follow `token`, which the state has yet to take in."""
        block, draft = self.model.draft_head, [token]
        if block is None:
            raise ValueError("this runner has no draft head")
        with self._running(draft):
            rows = block.head.rows_for([*(key for key in self.tokens[-WINDOW:] if key >= 0), token])
            self.programs.draft_begin.run(self.sequence.step(draft))
            for ahead in range(count):
                step = self.sequence.step(draft[-1:], ahead)
                self.programs.draft_step.run(step)
                draft.append(block.head.pick(rows, step))
        return draft[1:]

    def snapshot(self, shared: tuple[Segment, ...] = ()) -> Snapshot:
        with self._reset_on_failure():
            return self.sequence.snapshot(shared)

    def restore(self, snapshot: Snapshot) -> None:
        with self._reset_on_failure():
            self._verified = []
            self.sequence.restore(snapshot)

    def reset(self) -> None:
        self._verified = []
        self.sequence.reset()

    def close(self) -> None:
        with self.sequence.lock:  # another thread may be reading its keys and values
            self.backend.close()

    def _prefill(self, tokens: Ids, last: Program) -> None:
        rows = self.backend.max_rows
        with self._running(tokens):
            for at in range(0, len(tokens), rows):
                chunk = tokens[at : at + rows]
                (self.programs.advance if at + rows < len(tokens) else last).run(self.sequence.step(chunk))
                self.sequence.append(chunk)

    @contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def _running(self, tokens: Ids) -> AbstractContextManager[None]:
        """Checks a call's tokens before any work, and guards the work."""
        is_text = not isinstance(tokens, PictureRows)
        if len(tokens) == 0 or (is_text and min(tokens) < 0) or max(tokens) >= self.config.vocab:
            raise ValueError(f"a step needs at least one token, each from 0 to {self.config.vocab - 1}")
        self._verified = []
        return self._reset_on_failure()

    def _finite(self, buffer: Buffer) -> Floats:
        logits = self.backend.read(buffer)
        if not np.isfinite(logits).all():
            raise InferenceError(
                f"the model gave logits that are not finite near position {len(self.tokens)} on back end "
                f"{self.backend.name}; its weights may be damaged"
            )
        return logits
