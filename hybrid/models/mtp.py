"""The multi-token prediction (MTP) head, one more block that drafts tokens for speculative decoding.

Position i reads token i, and the model's hidden state at position i - 1 (zero for the first).
"""

from hybrid.kernels.ops import Buffer, Matrix, Program
from hybrid.models.builder import Builder
from hybrid.models.config import Config
from hybrid.models.layers.attention import SelfAttention
from hybrid.models.layers.block import Block, Residual

OWN_TABLE, OWN_HEAD = "nextn.embed_tokens", "nextn.shared_head_head"  # else it uses the model's


class DraftHead:
    def __init__(
        self, c: Config, build: Builder, table: Matrix, x: Buffer, block: Block, readout: Residual
    ) -> None:
        """`x` is the residual stream of its `block`, which `readout` turns into the output head's input."""
        assert isinstance(block.mixer, SelfAttention)
        self.x, self.block, self.attention, self.readout = x, block, block.mixer, readout
        self.table = build.table(OWN_TABLE, c.vocab, c.hidden) if build.has(OWN_TABLE) else table
        self.own_head = build.declare(OWN_HEAD, c.vocab, c.hidden) if build.has(OWN_HEAD) else None
        self.enorm = build.norm("nextn.enorm", c.hidden)
        self.hnorm = build.norm("nextn.hnorm", c.hidden)
        self.join = build.linear(2 * c.hidden, {"nextn.eh_proj": c.hidden})
        self.carry = build.state(c.hidden)  # the last token's hidden state
        self.width = c.hidden
        self.joined = build.buffer("draft input", 2 * c.hidden)
        self.hidden = self.previous = build.buffer("layer input", c.hidden)

    def record_input(self, p: Program) -> None:
        """x = join · [enorm(table[tokens]) | hnorm(previous)]"""
        p.embed(self.x, self.table)
        p.norm(self.joined[:, : self.width], self.x, self.enorm)
        p.norm(self.joined[:, self.width :], self.previous, self.hnorm)
        self.join.record(p, self.x, self.joined)

    def record_follow(self, p: Program, hidden: Buffer, update: bool) -> None:
        """Appends the block's keys and values for the rows that the model has just run, and no more."""
        p.shift(self.previous, hidden, self.carry, update)
        self.record_input(p)
        self.attention.record_kv(p, self.block.around_mixer.record_open(p))

    def record_commit(self, p: Program, hidden: Buffer) -> None:
        p.shift(None, hidden, self.carry, update=True)

    def record_begin(self, p: Program, hidden: Buffer) -> None:
        """Puts the last token's hidden state in `previous`, for the first `record_step`."""
        p.shift(self.previous, hidden, self.carry, update=False)

    def record_step(self, p: Program) -> None:
        """Runs a drafted token. Leaves the head's input in `hidden`, and the next step's `previous`."""
        self.record_input(p)
        self.block.record(p, update=True)
        self.readout.record_read(p, self.hidden)
