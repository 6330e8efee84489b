"""Advances sequences through a model on one back end.

Recurrent state cannot be rewound. So rows that may be rejected are verified first and committed afterwards,
and the only way back is to restore a snapshot.
"""

import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from hybrid.errors import InferenceError
from hybrid.kernels.ops import Backend, Memory, Program, Span, Step, join_steps, text_positions
from hybrid.kernels.tensor import Floats, Ids
from hybrid.models.builder import VERIFY_ROWS, Builder, Matrices
from hybrid.models.draft_vocab import WINDOW, DraftVocab, DraftVocabHead
from hybrid.models.registry import build_model
from hybrid.models.weights import Weights
from hybrid.runtime.layout import PASS_CHECKPOINTS
from hybrid.runtime.rows import ImageRows
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.snapshot import Snapshot
from hybrid.settings import HOST_BACKENDS

InputIds = abc.Sequence[int]  # token ids, or `ImageRows`
# What a forward pass gives for a chunk:
#   none, last, all    no logits, the last row's, or every row's. With "all" the state waits for `keep`
#   hidden             the hidden states that an embedding model pools
#   rows               every row's hidden state, for `logits`
Output = Literal["none", "last", "all", "hidden", "rows"]
Result = Floats | InferenceError  # [rows, width], or why they are of no use
# By the rows of a chunk that come before each. A callback is given the function that copies those states.
PassCheckpoints = Mapping[int, Callable[[Callable[[], Snapshot]], None]]
# Takes some ids and a draft head's logits for them. Gives the next token, and whether to draft another.
Pick = Callable[[Ids, Floats], tuple[int, bool]]


@dataclass(frozen=True)
class Programs:
    advance: Program
    every_row: Program
    extend: Program
    verify: Program
    head: Program
    commit: Program
    draft_begin: Program
    draft_step: Program


class Piece(NamedTuple):
    """The rows of a chunk up to a checkpoint, or to its end. Each is one span of the step."""

    slot: int
    rows: InputIds
    start: int  # in the chunk
    checkpoint: Memory | None  # where the pass leaves the states after them

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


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
        build = Builder(self.config, {**weights.tensors, **weights.lookups}, backend, held)
        self.model = model = build_model(build, mtp)
        spares = PASS_CHECKPOINTS if backend.name in HOST_BACKENDS else 0
        self._spares = [backend.allocate(build.manifest.states, (), kv_type) for _ in range(spares)]
        self._verified: dict[int, InputIds] = {}  # the chunks of the last pass, if it left the states alone
        self._step: Step | None = None  # that pass

        self.programs = programs = Programs(*(backend.program() for _ in fields(Programs)))
        model.record_forward(programs.advance, update=True, last_row=True)
        model.record_forward(programs.every_row, update=True, last_row=False)
        model.record_forward(programs.extend, update=True, last_row=True)
        model.record_forward(programs.verify, update=False, last_row=False)
        for program in (programs.extend, programs.verify, programs.head):
            model.record_head(program)
        model.record_commit(programs.commit)
        self._draft_vocab: DraftVocabHead | None = None
        if draft := model.draft_head:
            draft.record_begin(programs.draft_begin, model.state)
            hidden = model.record_draft_step(programs.draft_step)
            vocabulary = DraftVocab(weights.file.metadata.get("tokenizer.ggml.tokens", []), self.config.vocab)
            head = weights.tensors[draft.own_head or model.head_name]
            self._draft_vocab = DraftVocabHead(backend, head, vocabulary, hidden)

    def sequence_at(self, slot: int) -> Sequence:
        if slot not in self.sequences:
            self.sequences[slot] = Sequence(self.config, self.backend, self.kv_type, self.mtp, self.lock)
        return self.sequences[slot]

    def held(self, slot: int) -> list[int]:
        """Returns the keys of the rows that a slot's state has taken in."""
        sequence = self.sequences.get(slot)
        return sequence.tokens if sequence else []

    def forward(
        self,
        chunks: Mapping[int, InputIds],
        output: Output,
        checkpoints: Mapping[int, PassCheckpoints] | None = None,
    ) -> list[Result]:
        """Runs a chunk for each slot, all in one pass over the weights.

        `checkpoints` asks for a slot's states inside its chunk. After a sound pass, each callback is called
        while the sequence's tokens end at its offset. Only a host takes any: PASS_CHECKPOINTS at most.
        """
        if output == "all" and (rows := sum(map(len, chunks.values()))) > VERIFY_ROWS:
            raise ValueError(f"cannot verify {rows} tokens at once, only {VERIFY_ROWS}")
        self._check(chunks.values())
        pieces = self._cut(chunks, checkpoints or {}, most=0 if output == "all" else len(self._spares))
        step = self._join(pieces)  # it reserves KV before the guard, so that a lack of memory loses no state
        if output == "hidden" and self.config.pooling == "mean":
            output = "rows"
        programs, model = self.programs, self.model
        program = {"last": programs.extend, "all": programs.verify, "rows": programs.every_row}
        with self._reset_on_failure(chunks):
            if self.config.lookback:
                model.look_up(self.backend, [self.sequences[s].with_last_ids(c) for s, c in chunks.items()])
            program.get(output, programs.advance).run(step)
            if output == "all":
                self._verified, self._step = {slot: chunk[:] for slot, chunk in chunks.items()}, step
            results = self._read(chunks, pieces, output)
            for piece in pieces if output != "all" else ():
                if not isinstance(results[piece.slot], InferenceError):
                    (sequence := self.sequences[piece.slot]).append(piece.rows)
                    if checkpoints and piece.checkpoint:
                        checkpoints[piece.slot][piece.stop](partial(sequence.checkpoint, piece.checkpoint))
        return list(results.values())

    def logits(self, hidden: Floats) -> Floats:
        """Returns the logits for up to VERIFY_ROWS hidden states, from a pass whose output was "rows"."""
        rows = len(hidden)
        self._verified, self._step = {}, None
        self.backend.write(self.model.hidden, hidden)
        self.programs.head.run(
            Step(np.zeros(rows, np.int32), text_positions(0, rows), (Span(Memory(), 0, range(rows)),))
        )
        return self.backend.read(self.model.logits[:rows])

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

    def extend(self, tokens: InputIds, slot: int = 0) -> Floats:
        """Prefills any number of tokens, and returns the logits after the last, [vocab]."""
        self._check([tokens])
        rows = self.backend.max_rows
        last = (len(tokens) - 1) // rows * rows
        with self._reset_on_failure([slot]):
            for at in range(0, last, rows):
                self.forward({slot: tokens[at : at + rows]}, "none")
            return np.ravel(sound(*self.forward({slot: tokens[last:]}, "last")))

    def verify(self, tokens: InputIds, slot: int = 0) -> Floats:
        """Returns the logits after each token, [tokens, vocab]. The state stays as it is until `keep`."""
        return sound(*self.forward({slot: tokens}, "all"))

    def draft(self, token: int, pick: Pick, slot: int = 0) -> list[int]:
        """Drafts with the MTP head, to follow `token`, which the state has yet to take in.

        It goes on for as long as `pick` says, up to the most that a pass can verify.
        """
        head, draft, sequence = self._draft_vocab, [token], self.sequence_at(slot)
        if head is None:
            raise ValueError("this runner has no draft head")
        self._check([draft])
        with self._reset_on_failure([slot]):
            parts = head.rows_for([*(key for key in sequence.tokens[-WINDOW:] if key >= 0), token])
            ids, more = np.concatenate([part.ids for part in parts]), True
            self.programs.draft_begin.run(sequence.step(draft))
            while more and len(draft) < VERIFY_ROWS:
                step = sequence.step(draft[-1:], ahead=len(draft) - 1)
                self.programs.draft_step.run(step)
                token, more = pick(ids, head.score(parts, step))
                draft.append(token)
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

    def _cut(
        self, chunks: Mapping[int, InputIds], checkpoints: Mapping[int, PassCheckpoints], most: int
    ) -> list[Piece]:
        """Cuts the chunks at their checkpoints."""
        pieces, spares = [], self._spares[:most]
        for slot, chunk in chunks.items():
            offsets = sorted(checkpoints.get(slot, ()))
            if len(offsets) > len(spares) or not all(0 < offset < len(chunk) for offset in offsets):
                raise ValueError(f"this pass takes {most} checkpoints at most, each inside its chunk")
            for start, stop in pairwise([0, *offsets, len(chunk)]):
                pieces.append(
                    Piece(slot, chunk[start:stop], start, spares.pop() if stop in offsets else None)
                )
        return pieces

    def _join(self, pieces: list[Piece]) -> Step:
        step = join_steps([self.sequence_at(p.slot).step(p.rows, p.start, p.checkpoint) for p in pieces])
        if step.embeddings is None:
            return step
        return replace(step, embeddings=self.model.table.as_stored(step.embeddings))

    def _read(self, chunks: Mapping[int, InputIds], pieces: list[Piece], output: Output) -> dict[int, Result]:
        """Reads each slot's part of a pass's output: all its rows, or the one row of its last span."""
        if output == "none":
            return dict.fromkeys(chunks, np.empty((0, 0), np.float32))
        if output in ("all", "rows"):
            edges = pairwise(accumulate(map(len, chunks.values()), initial=0))
            parts = {slot: slice(*edge) for slot, edge in zip(chunks, edges, strict=True)}
        else:
            parts = {piece.slot: slice(span, span + 1) for span, piece in enumerate(pieces)}
        buffer = self.model.logits if output in ("last", "all") else self.model.hidden
        values = self.backend.read(buffer[: parts[pieces[-1].slot].stop])
        if output == "rows":  # `logits` overwrites the buffer
            values = values.copy()
        return {slot: self._finite(values[part], slot) for slot, part in parts.items()}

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

    def _check(self, chunks: Iterable[InputIds]) -> None:
        """Checks a call's tokens before any work. The work overwrites what a commit would replay."""
        for tokens in chunks:
            is_text = not isinstance(tokens, ImageRows)
            if len(tokens) == 0 or (is_text and min(tokens) < 0) or max(tokens) >= self.config.vocab:
                raise ValueError(f"a step needs at least one token, each from 0 to {self.config.vocab - 1}")
        self._verified, self._step = {}, None

    def _finite(self, values: Floats, slot: int) -> Result:
        if np.isfinite(np.einsum("ij->", values)):  # one fast pass; a sum is finite only if every term is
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
