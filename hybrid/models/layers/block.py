"""Joins a mixer and a feed-forward layer into a block, on the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from hybrid.kernels.ops import Buffer, Norm, Program
from hybrid.models.builder import Builder
from hybrid.models.config import Config


@dataclass(frozen=True)
class Branch:
    """Where a layer reads and writes: out = layer(u), or with `add`, out += layer(u), where u = norm(x)."""

    x: Buffer
    norm: Norm | None
    out: Buffer
    add: bool
    live: tuple[Buffer, ...] = ()  # what the residual connection reads after the layer


def streams_of(c: Config, x: Buffer) -> list[Buffer]:
    """Cuts a buffer's columns into the residual's streams."""
    return [x[:, first : first + c.hidden] for first in range(0, c.streams * c.hidden, c.hidden)]


class Residual(Protocol):
    """Connects one layer to the residual stream."""

    def record_open(self, p: Program) -> Branch:
        """Records what comes before the layer."""

    def record_close(self, p: Program) -> None:
        """Records what comes after it."""

    def record_read(self, p: Program, out: Buffer) -> None:
        """out = the layer's input, for the output head, which writes nothing back"""


class PreNorm:
    """x += layer(norm(x)). The layer's first and last matmuls take on the norm and the sum."""

    def __init__(self, build: Builder, x: Buffer, name: str) -> None:
        self.x, self.norm = x, build.norm(name, build.config.hidden)

    def record_open(self, p: Program) -> Branch:
        return Branch(self.x, self.norm, out=self.x, add=True, live=(self.x,))

    def record_close(self, p: Program) -> None:
        """Records nothing, since the layer has added its result."""

    def record_read(self, p: Program, out: Buffer) -> None:
        p.norm(out, self.x, self.norm)


class Mixer(Protocol):
    """A layer that looks at earlier positions."""

    def record(self, p: Program, branch: Branch, update: bool, last_row: bool) -> None:
        """States advance only with `update`. With `last_row`, only each span's last row has an output."""

    def record_commit(self, p: Program) -> None:
        """Advances the states over the first rows of the last pass that left them alone."""


class FeedForward(Protocol):
    def record(self, p: Program, branch: Branch) -> None: ...


@dataclass(frozen=True)
class Block:
    around_mixer: Residual
    mixer: Mixer
    around_ffn: Residual
    ffn: FeedForward

    def record(self, p: Program, update: bool, last_row: bool = False) -> None:
        self.mixer.record(p, self.around_mixer.record_open(p), update, last_row)
        self.around_mixer.record_close(p)
        self.ffn.record(p, self.around_ffn.record_open(p))
        self.around_ffn.record_close(p)

    def record_commit(self, p: Program) -> None:
        self.mixer.record_commit(p)
