"""Advances one sequence through a model on one back end.

Recurrent state cannot be rewound. So rows that may be rejected are verified first and committed afterwards,
and the only way back is to restore a snapshot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields

import numpy as np

from hybrid.errors import InferenceError, UsageError
from hybrid.kernels.ops import Backend, Buffer, Program
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.weights import Weights
from hybrid.runtime.model import VERIFY_ROWS, Model
from hybrid.runtime.snapshot import Segment, Snapshot, common_prefix


@dataclass(frozen=True)
class Programs:
    advance: Program
    extend: Program
    verify: Program
    commit: Program
    draft_begin: Program
    draft_step: Program


class Runner:
    """Logits are valid until the next call. After any failure the runner is empty, and fit for use."""

    def __init__(self, weights: Weights, backend: Backend, kv_type: str = "f16", mtp: bool = False) -> None:
        self.config, self.backend, self.kv_type, self.mtp = weights.config, backend, kv_type, mtp
        if kv_type == "q8_0" and self.config.head_size % 32:
            raise UsageError(f"--kv-type q8_0 needs a head size that 32 divides, not {self.config.head_size}")
        self.model = model = Model(weights, backend, kv_type, mtp)
        self.tokens: list[int] = []  # what the state has read
        self._verified: list[int] = []
        self._blank = True  # whether the states are known to be zero

        self.programs = programs = Programs(*(backend.program() for _ in fields(Programs)))
        model.record_forward(programs.advance, update=True, logits=False)
        model.record_forward(programs.extend, update=True)
        model.record_forward(programs.verify, update=False)
        model.record_commit(programs.commit)
        if model.draft_head:
            model.draft_head.record_begin(programs.draft_begin, model.buffers)
            model.draft_head.record_step(programs.draft_step, model.buffers)

    def advance(self, tokens: Sequence[int]) -> None:
        """Reads the tokens, and spares the head."""
        self._read(tokens, self.programs.advance)

    def extend(self, tokens: Sequence[int]) -> Floats:
        """Reads the tokens, and returns the logits after the last, [vocab]."""
        self._read(tokens, self.programs.extend)
        with self._guard():
            logits: Floats = self._finite(self.model.logits[:1])[0]
            return logits

    def verify(self, tokens: Sequence[int]) -> Floats:
        """The logits after each token, [tokens, vocab]. The state stays as it is until `commit`."""
        if len(tokens) > VERIFY_ROWS:
            raise ValueError(f"cannot verify {len(tokens)} tokens at once, only {VERIFY_ROWS}")
        with self._step(tokens, len(tokens)):
            self.programs.verify.run(tokens, len(self.tokens))
            self._verified = list(tokens)
            return self._finite(self.model.logits[: len(tokens)])

    def commit(self, count: int) -> None:
        """Reads the first `count` tokens of the `verify` just before. Its logits stay valid."""
        if not 0 < count <= len(self._verified):
            raise ValueError(f"cannot commit {count} of {len(self._verified)} verified tokens")
        tokens = self._verified[:count]
        with self._step(tokens, count):
            self.programs.commit.run(tokens, len(self.tokens))
            self.tokens += tokens

    def propose(self, token: int, count: int) -> list[int]:
        """The draft head's guess at the `count` tokens after `token`, which is yet to be read."""
        head, draft = self.model.draft_head, [token]
        if head is None:
            raise ValueError("this runner has no draft head")
        with self._step(draft, count):
            self.programs.draft_begin.run(draft, len(self.tokens))
            for ahead in range(count):
                self.programs.draft_step.run(draft[-1:], len(self.tokens) + ahead)
                draft.append(int(head.ids[self.backend.read(head.logits).argmax()]))
        return draft[1:]

    def snapshot(self, shared: tuple[Segment, ...] = ()) -> Snapshot:
        """Copies the states, and the keys and values after `shared`: segments of the first tokens."""
        start, stop = shared[-1].stop if shared else 0, len(self.tokens)
        with self._guard():
            if stop > start:
                shared += (Segment(start, stop, tuple(kv.read(start, stop) for kv in self.model.kvs)),)
            states = self.backend.read_states(self.model.states)
        return Snapshot(np.array(self.tokens, np.int32), states, shared)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes a snapshot of this model from any back end. Segments already in place are not copied."""
        in_place = common_prefix(np.array(self.tokens, np.int32), snapshot.tokens)
        with self._guard():
            self._blank = False
            for state, values in zip(self.model.states, snapshot.states, strict=True):
                state.write(values)
            for layer, kv in enumerate(self.model.kvs):
                kv.reserve(len(snapshot.tokens))
                for segment in snapshot.segments:
                    if segment.stop > in_place:
                        kv.write(segment.start, segment.layers[layer])
        self.tokens, self._verified = snapshot.tokens.tolist(), []

    def reset(self) -> None:
        """Forgets everything. The states are zeroed on the next step, so this cannot fail."""
        self.tokens, self._verified = [], []

    def close(self) -> None:
        self.backend.close()

    def _read(self, tokens: Sequence[int], last: Program) -> None:
        rows = self.backend.max_rows
        with self._step(tokens, len(tokens)):
            for at in range(0, len(tokens), rows):
                chunk = tokens[at : at + rows]
                (self.programs.advance if at + rows < len(tokens) else last).run(chunk, len(self.tokens))
                self.tokens += chunk

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            if not self.tokens and not self._blank:
                for state in self.model.states:
                    state.write(np.zeros(state.shape, np.float32))
                self._blank = True
            yield
        except BaseException:
            self.reset()
            raise

    @contextmanager
    def _step(self, tokens: Sequence[int], positions: int) -> Iterator[None]:
        if len(tokens) == 0 or min(tokens) < 0 or max(tokens) >= self.config.vocab:
            raise ValueError(f"a step needs at least one token, each from 0 to {self.config.vocab - 1}")
        with self._guard():
            self._blank, self._verified = False, []
            for kv in self.model.kvs:
                kv.reserve(len(self.tokens) + positions)
            yield

    def _finite(self, buffer: Buffer) -> Floats:
        logits = self.backend.read(buffer)
        if not np.isfinite(logits).all():
            raise InferenceError(
                f"the model gave logits that are not finite near position {len(self.tokens)} on back end "
                f"{self.backend.name}; its weights may be damaged"
            )
        return logits
