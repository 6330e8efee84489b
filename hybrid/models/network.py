"""The forward pass that every family of models shares: embedding, blocks, output head and draft head.

Each `record` method appends operations to a program, which a back end runs. A model holds weights and
activations; what a conversation has built up is in a `Sequence`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.ops import Backend, Buffer, Program
from hybrid.kernels.tensor import Tensor
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.tensor_layouts import MERGED
from hybrid.modelfile.tensors import Tensors
from hybrid.models.builder import Builder
from hybrid.models.config import Config
from hybrid.models.layers.attention import rope_frequencies
from hybrid.models.layers.block import Block, PreNorm, Residual, streams_of
from hybrid.models.linear import record_input
from hybrid.models.mtp import DraftHead

BEFORE_START = -2  # in place of a token id; -1 is EMBEDDED


class Model(ABC):
    """A family of models is a subclass, which fills in what differs: at least its keys and its block."""

    architectures: ClassVar[Mapping[str, str]]  # GGUF's name for each `model_type` of transformers
    hybrid: ClassVar[bool] = False  # whether it has recurrent layers
    multimodal: ClassVar[tuple[str, ...]] = ()  # the architectures that can have a vision encoder
    merged: ClassVar[dict[str, tuple[str, ...]]] = MERGED  # tensors that hold the rows of several
    checkpoint_names: ClassVar[Mapping[str, str]] = {}  # GGUF's name for each tensor that only it has
    # For some options in config.json, the values that the family implements.
    checkpoint_options: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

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

    def draft_state(self, x: Buffer, hidden: Buffer) -> Buffer:
        """Picks what a draft head reads of a position: the residual `x`, or the output head's input."""
        return hidden

    def look_up(self, backend: Backend, ids: Sequence[NDArray[np.int32]]) -> None:
        """Writes what a step needs from the host, in a family whose `Config.lookback` is above 0.

        `ids` has each sequence's rows, after that many earlier ids. Those before its start are BEFORE_START.
        """
        raise NotImplementedError

    @classmethod
    def checkpoint_keys(
        cls, options: Mapping[str, Any], tensors: Tensors, recurrent: list[bool]
    ) -> dict[str, Any]:
        """Translates the family's own options in config.json to GGUF keys."""
        return {}

    @classmethod
    def checkpoint_tensors(cls, options: Mapping[str, Any], tensors: Tensors) -> Tensors:
        """Splits or joins a safetensors checkpoint's tensors, so that each becomes one of GGUF's."""
        return tensors

    # What every family shares

    def __init__(self, build: Builder, mtp: bool) -> None:
        self.config = c = build.config
        self.matrices = build.matrices
        self.x = build.buffer("residual", c.streams * c.hidden)
        self.frequencies = rope_frequencies(c, build)
        self.blocks = [self.block(build.next_block(), self.x, recurrent) for recurrent in c.recurrent]
        self.final = self.readout(build, self.x, draft=False)
        self.head_name = "output" if build.has("output") else "token_embd"
        self.head = build.linear(c.hidden, {self.head_name: c.outputs})
        self.table = build.table("token_embd", c.vocab, c.hidden)
        self.hidden = build.buffer("hidden", c.hidden)  # the output head's input
        self.state = self.draft_state(self.x, self.hidden)
        self.logits = build.verify_buffer(c.outputs)
        self.draft_head = self._draft_head(build.next_block()) if mtp else None

    def _draft_head(self, build: Builder) -> DraftHead:
        x = build.buffer("draft residual", self.config.streams * self.config.hidden)
        block, readout = self.block(build, x, recurrent=False), self.readout(build, x, draft=True)
        return DraftHead(build, self.table, x, block, readout, self.draft_state)

    def record_forward(self, p: Program, update: bool, last_row: bool) -> None:
        """Records the pass from tokens to `hidden`.

        With `update` the states advance; without, they wait for `record_commit`. With `last_row`, only the
        last row of span i is computed to the end, in row i.
        """
        for stream in streams_of(self.config, self.x):
            self.table.record(p, stream)
        for block in self.blocks:  # past the last mixer's state, earlier rows matter only to a draft head
            block.record(p, update, last_row and not self.draft_head and block is self.blocks[-1])
        self.final.record_read(p, self.hidden)
        if self.draft_head:
            self.draft_head.record_follow(p, self.state, update)
            if last_row:
                p.last_row(self.hidden)

    def record_head(self, p: Program) -> None:
        """logits = head · hidden"""
        self.head.record(p, self.logits, self.hidden)

    def record_commit(self, p: Program) -> None:
        """Advances the states over the first rows of the last pass that left them alone."""
        for block in self.blocks:
            block.record_commit(p)
        if self.draft_head:
            self.draft_head.record_commit(p, self.state)

    def record_draft_step(self, p: Program) -> Buffer:
        """Records one step of the draft head, and returns what its output matrix must read."""
        assert self.draft_head
        self.draft_head.record_step(p)
        rotated = None if self.draft_head.own_head else self.head.pieces[0].rotated
        return record_input(p, rotated, self.draft_head.hidden, None)[0]
