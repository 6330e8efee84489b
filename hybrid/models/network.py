"""The forward pass that every family of models shares: embedding, blocks, output head and draft head.

Each `record` method appends operations to a program, which a back end runs. A model holds weights and
activations; what a conversation has built up is in a `Sequence`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from hybrid.kernels.ops import Buffer, Program
from hybrid.kernels.tensor import Tensor
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.models.builder import Builder
from hybrid.models.config import Config
from hybrid.models.layers.attention import rope_frequencies
from hybrid.models.layers.block import Block, PreNorm, Residual
from hybrid.models.mtp import DraftHead


class Model(ABC):
    """A family of models is a subclass, which says how to read its keys and how to make a block."""

    architectures: ClassVar[Mapping[str, str]]  # GGUF's name for each `model_type` of transformers
    hybrid: ClassVar[bool] = False  # whether it has recurrent layers
    seeing: ClassVar[tuple[str, ...]] = ()  # the architectures that can have a vision encoder

    @classmethod
    @abstractmethod
    def read_config(cls, keys: Keys, file: ModelFile) -> Config: ...

    @abstractmethod
    def block(self, build: Builder, x: Buffer, recurrent: bool) -> Block:
        """Makes a block on the residual stream `x`."""

    def readout(self, build: Builder, x: Buffer, draft: bool) -> Residual:
        """Makes what turns the residual stream into the output head's input."""
        return PreNorm(build, x, "nextn.shared_head_norm" if draft else "output_norm")

    @classmethod
    def adapt(cls, c: Config, name: str, tensor: Tensor) -> Tensor:
        """Changes a block's tensor from what the file stores to what the operations expect."""
        if c.yarn and name == ("attn_q_norm" if c.qk_norm else "attn_q"):
            return c.yarn.scale_queries(tensor, c.head_size, c.rope_size)
        return tensor

    def __init__(self, build: Builder, mtp: bool) -> None:
        self.config = c = build.config
        self.matrices = build.matrices
        self.x = build.buffer("residual", c.hidden)
        self.frequencies = rope_frequencies(c, build)
        self.blocks = [self.block(build.next_block(), self.x, recurrent) for recurrent in c.recurrent]
        self.final = self.readout(build, self.x, draft=False)
        self.head_name = "output" if build.has("output") else "token_embd"
        self.head = build.linear(c.hidden, {self.head_name: c.vocab})
        self.table = build.table("token_embd", c.vocab, c.hidden)
        self.hidden = build.buffer("hidden", c.hidden)  # the output head's input
        self.logits = build.verify_buffer(c.vocab)
        self.draft_head = self._draft_head(build.next_block()) if mtp else None

    def _draft_head(self, build: Builder) -> DraftHead:
        x = build.buffer("draft residual", self.config.hidden)
        block, readout = self.block(build, x, recurrent=False), self.readout(build, x, draft=True)
        return DraftHead(self.config, build, self.table, x, block, readout)

    def record_forward(self, p: Program, update: bool, logits: bool = True) -> None:
        """Records the forward pass.

        With `update`, the states advance and only the last row of span i gets logits, in row i. Without,
        every row gets logits and the states wait for `record_commit`.
        """
        # Past the last mixer's state, earlier rows matter only to a draft head, and to mean pooling.
        narrows = update and not self.draft_head and (logits or self.config.pooling != "mean")
        p.embed(self.x, self.table)
        for block in self.blocks:
            block.record(p, update, last_row=narrows and block is self.blocks[-1])
        self.final.record_read(p, self.hidden)
        if self.draft_head:
            self.draft_head.record_follow(p, self.hidden, update)
            if update:
                p.last_row(self.hidden)
        if logits:
            self.head.record(p, self.logits, self.hidden)

    def record_commit(self, p: Program) -> None:
        """Advances the states over the first rows of the last pass that left them alone."""
        for block in self.blocks:
            block.record_commit(p)
        if self.draft_head:
            self.draft_head.record_commit(p, self.hidden)
