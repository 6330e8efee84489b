"""Advances sequences through a model on one back end.

Recurrent state cannot be rewound. So rows that may be rejected are verified first and committed afterwards,
and the only way back is to restore a snapshot.
"""

import threading
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Literal

import numpy as np

from hybrid.errors import InferenceError
from hybrid.kernels.ops import Backend, Program, Step, join_steps
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS, Builder, Matrices
from hybrid.models.draft_vocab import WINDOW, DraftVocab, DraftVocabHead
from hybrid.models.registry import build_model
from hybrid.models.weights import Weights
from hybrid.runtime.rows import ImageRows
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.snapshot import Snapshot

Ids = abc.Sequence[int]  # token ids, or `ImageRows`
# What a forward pass gives for a chunk: nothing, its last row's logits, all rows' logits, or hidden states to
# pool. With "all" the state stays as it is, until `keep`.
Output = Literal["none", "last", "all", "hidden"]
Result = Floats | InferenceError  # [rows, width], or why they are of no use


@dataclass(frozen=True)
class Programs:
    advance: Program
    extend: Program
    verify: Program
    commit: Program
    draft_begin: Program
    draft_step: Program


class Runner:
    """Runs a model's programs on its sequences, which are numbered by slot and made at their first use.

    Logits are valid until the next call. A failure empties the sequences that the call was changing, and they
    are then fit for use.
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
        self.sequences: dict[int, Sequence] = {}
        self.lock = threading.RLock()  # of all the sequences; it keeps other threads off the back end
        self.sequence_at(0)
        self.model = model = build_model(Builder(self.config, weights.tensors, backend, held), mtp)
        self._verified: dict[int, Ids] = {}  # the chunks of the last pass, if it left the states alone
        self._step: Step | None = None  # that pass

        self.programs = programs = Programs(*(backend.program() for _ in fields(Programs)))
        model.record_forward(programs.advance, update=True, logits=False)
        model.record_forward(programs.extend, update=True)
        model.record_forward(programs.verify, update=False)
        model.record_commit(programs.commit)
        self._draft_vocab: DraftVocabHead | None = None
        if draft := model.draft_head:
            draft.record_begin(programs.draft_begin, model.hidden)
            draft.record_step(programs.draft_step)
            vocabulary = DraftVocab(weights.file.metadata.get("tokenizer.ggml.tokens", []), self.config.vocab)
            head = weights.tensors[draft.own_head or model.head_name]
            self._draft_vocab = DraftVocabHead(backend, head, vocabulary, draft.hidden)

    def sequence_at(self, slot: int) -> Sequence:
        if slot not in self.sequences:
            self.sequences[slot] = Sequence(self.config, self.backend, self.kv_type, self.mtp, self.lock)
        return self.sequences[slot]

    def held(self, slot: int) -> list[int]:
        """Returns the keys of the rows that a slot's state has taken in."""
        sequence = self.sequences.get(slot)
        return sequence.tokens if sequence else []

    def forward(self, chunks: Mapping[int, Ids], output: Output) -> list[Result]:
        """Runs a chunk for each slot, all in one pass over the weights."""
        if output == "all" and (rows := sum(map(len, chunks.values()))) > VERIFY_ROWS:
            raise ValueError(f"cannot verify {rows} tokens at once, only {VERIFY_ROWS}")
        self._check(chunks.values())
        # KV is reserved before the guard, so that a lack of memory for it loses no state.
        step = join_steps([self.sequence_at(slot).step(chunk) for slot, chunk in chunks.items()])
        programs, model = self.programs, self.model
        with self._reset_on_failure(chunks):
            {"last": programs.extend, "all": programs.verify}.get(output, programs.advance).run(step)
            if output == "all":
                self._verified, self._step = {slot: chunk[:] for slot, chunk in chunks.items()}, step
            else:
                for slot, chunk in chunks.items():
                    self.sequences[slot].append(chunk)
            if output == "none":
                return [np.empty((0, 0), np.float32)] * len(chunks)
            every_row = output == "all" or (output == "hidden" and self.config.pooling == "mean")
            parts = [span.rows if every_row else range(i, i + 1) for i, span in enumerate(step.spans)]
            buffer = model.hidden if output == "hidden" else model.logits
            values = self.backend.read(buffer[: parts[-1].stop])
        return [
            self._finite(values[part.start : part.stop], slot)
            for slot, part in zip(chunks, parts, strict=True)
        ]

    def keep(self, counts: Mapping[int, int]) -> None:
        """Advances slots' states over so many of their last verified rows. Those rows' logits stay valid."""
        verified, step = self._verified, self._step
        for slot, count in counts.items():
            if not 0 < count <= (most := len(verified.get(slot, ()))):
                raise ValueError(f"cannot commit {count} of {most} verified tokens")
        assert step
        spans = tuple(
            replace(span, rows=span.rows[: counts[slot]])
            for slot, span in zip(verified, step.spans, strict=True)
            if slot in counts
        )
        rows, self._verified, self._step = spans[-1].rows.stop, {}, None
        with self._reset_on_failure(counts):
            self.programs.commit.run(Step(step.tokens[:rows], step.positions[:rows], spans))
            for slot, count in counts.items():
                self.sequences[slot].append(verified[slot][:count])

    def extend(self, tokens: Ids, slot: int = 0) -> Floats:
        """Prefills any number of tokens, and returns the logits after the last, [vocab]."""
        self._check([tokens])
        rows = self.backend.max_rows
        last = (len(tokens) - 1) // rows * rows
        with self._reset_on_failure([slot]):
            for at in range(0, last, rows):
                self.forward({slot: tokens[at : at + rows]}, "none")
            return np.ravel(sound(*self.forward({slot: tokens[last:]}, "last")))

    def verify(self, tokens: Ids, slot: int = 0) -> Floats:
        """Returns the logits after each token, [tokens, vocab]. The state stays as it is until `keep`."""
        return sound(*self.forward({slot: tokens}, "all"))

    def propose(self, token: int, count: int, slot: int = 0) -> list[int]:
        """Drafts `count` tokens with the MTP head, to follow `token`, which the state has yet to take in."""
        head, draft, sequence = self._draft_vocab, [token], self.sequence_at(slot)
        if head is None:
            raise ValueError("this runner has no draft head")
        self._check([draft])
        with self._reset_on_failure([slot]):
            rows = head.rows_for([*(key for key in sequence.tokens[-WINDOW:] if key >= 0), token])
            self.programs.draft_begin.run(sequence.step(draft))
            for ahead in range(count):
                step = sequence.step(draft[-1:], ahead)
                self.programs.draft_step.run(step)
                draft.append(head.pick(rows, step))
        return draft[1:]

    def snapshot(self, slot: int = 0) -> Snapshot:
        with self._reset_on_failure([slot]):
            return self.sequence_at(slot).snapshot()

    def restore(self, snapshot: Snapshot, slot: int = 0) -> None:
        with self._reset_on_failure([slot]):
            self._forget_verified(slot)
            self.sequence_at(slot).restore(snapshot)

    def reset(self, slot: int = 0) -> None:
        self._forget_verified(slot)
        if sequence := self.sequences.get(slot):
            sequence.reset()

    def free(self, slot: int) -> None:
        """Drops a slot's sequence, which frees its memory."""
        self._verified, self._step = {}, None
        self.sequences.pop(slot, None)

    def close(self) -> None:
        with self.lock:  # another thread may be reading keys and values
            self.backend.close()

    @contextmanager
    def _reset_on_failure(self, slots: Iterable[int]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for slot in slots:
                self.reset(slot)
            raise

    def _forget_verified(self, slot: int) -> None:
        if slot in self._verified:
            self._verified[slot] = []

    def _check(self, chunks: Iterable[Ids]) -> None:
        """Checks a call's tokens before any work. The work overwrites what a commit would replay."""
        for tokens in chunks:
            is_text = not isinstance(tokens, ImageRows)
            if len(tokens) == 0 or (is_text and min(tokens) < 0) or max(tokens) >= self.config.vocab:
                raise ValueError(f"a step needs at least one token, each from 0 to {self.config.vocab - 1}")
        self._verified, self._step = {}, None

    def _finite(self, values: Floats, slot: int) -> Result:
        if np.isfinite(values).all():
            return values
        position = len(self.held(slot))
        self.reset(slot)
        return InferenceError(
            f"the model gave logits that are not finite near position {position} on back end "
            f"{self.backend.name}; its weights may be damaged"
        )


def sound(result: Result) -> Floats:
    """Returns a result's values, or raises its error."""
    if isinstance(result, InferenceError):
        raise result
    return result
