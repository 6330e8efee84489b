"""The multi-token prediction (MTP) head, one more block that drafts tokens for speculative decoding.

Position i reads token i, and the model's state at position i - 1 (zero for the first). That state is the
output head's input, or in some families the residual itself: see `Model.draft_state`.
"""

from collections.abc import Callable

from hybrid.kernels.ops import Buffer, Program
from hybrid.models.builder import Builder
from hybrid.models.layers.attention import SelfAttention
from hybrid.models.layers.block import Block, Residual, streams_of
from hybrid.models.linear import Table

OWN_TABLE, OWN_HEAD = "nextn.embed_tokens", "nextn.shared_head_head"  # else it uses the model's


class DraftHead:
    def __init__(
        self,
        build: Builder,
        table: Table,
        x: Buffer,
        block: Block,
        readout: Residual,
        state_of: Callable[[Buffer, Buffer], Buffer],
    ) -> None:
        """`x` is the residual of its `block`, which `readout` turns into the output head's input."""
        assert isinstance(block.mixer, SelfAttention)
        self.config = c = build.config
        self.x, self.block, self.attention, self.readout = x, block, block.mixer, readout
        self.table = build.table(OWN_TABLE, c.vocab, c.hidden) if build.has(OWN_TABLE) else table
        self.own_head = build.declare(OWN_HEAD, c.vocab, c.hidden) if build.has(OWN_HEAD) else None
        self.enorm, self.hnorms = build.norm("nextn.enorm", c.hidden), build.stream_norms("nextn.hnorm")
        self.join = build.linear(2 * c.hidden, {"nextn.eh_proj": c.hidden})
        self.carry = build.state(c.streams * c.hidden)  # the last token's state
        self.embedded = build.buffer("layer output", c.hidden)
        self.joined = build.buffer("draft input", 2 * c.hidden)
        self.hidden = build.buffer("layer input", c.hidden)
        self.previous = state_of(x, self.hidden)  # so each step leaves the next one's input there

    def record_input(self, p: Program) -> None:
        """x = join · [enorm(table[tokens]) | hnorm(previous)], for each stream"""
        c = self.config
        self.table.record(p, self.embedded)
        p.norm(self.joined[:, : c.hidden], self.embedded, self.enorm)
        for x, previous, hnorm in zip(
            streams_of(c, self.x), streams_of(c, self.previous), self.hnorms, strict=True
        ):
            p.norm(self.joined[:, c.hidden :], previous, hnorm)
            self.join.record(p, x, self.joined)

    def record_follow(self, p: Program, state: Buffer, update: bool) -> None:
        """Appends the block's keys and values for the rows that the model has just run, and no more."""
        p.shift(self.previous, state, self.carry, update)
        self.record_input(p)
        self.attention.record_kv(p, self.block.around_mixer.record_open(p))

    def record_commit(self, p: Program, state: Buffer) -> None:
        p.shift(None, state, self.carry, update=True)

    def record_begin(self, p: Program, state: Buffer) -> None:
        """Puts the last token's state in `previous`, for the first `record_step`."""
        p.shift(self.previous, state, self.carry, update=False)

    def record_step(self, p: Program) -> None:
        """Runs a drafted token, and leaves the output head's input in `hidden`."""
        self.record_input(p)
        self.block.record(p, update=True)
        self.readout.record_read(p, self.hidden)
