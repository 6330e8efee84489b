"""Gives the shapes and sizes of what a sequence holds, from what the model's layers declare."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hybrid.kernels.kv_types import Element, host_row
from hybrid.kernels.ops import Backend, Shape
from hybrid.kernels.split import SplitBackend
from hybrid.models.config import Config
from hybrid.models.registry import manifest

PASS_CHECKPOINTS = 2  # that one pass can take inside its chunks; a runner keeps spare states for each


@dataclass(frozen=True)
class Layout:
    """The shapes of a snapshot, known before it is taken or loaded."""

    states: tuple[Shape, ...]  # float32
    kv_rows: tuple[Shape, ...]  # one position of each KV cache
    kv_dtypes: tuple[Element, ...]

    @property
    def kv_layers(self) -> int:
        return len(self.kv_rows)

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.states))

    @property
    def kv_bytes(self) -> int:
        """The size of one token's keys and values, in all layers."""
        return sum(
            math.prod(row) * np.dtype(dtype).itemsize
            for row, dtype in zip(self.kv_rows, self.kv_dtypes, strict=True)
        )

    @property
    def token_bytes(self) -> int:
        """The size of one token in a snapshot: its id, keys and values."""
        return 4 + self.kv_bytes


def first_state(c: Config, layer: int) -> int:
    """Counts the states of the layers before this one."""
    return sum(len(block.states) for block in manifest(c, False).blocks[:layer])


def kv_index(c: Config, layer: int) -> int:
    """Counts the KV caches of the layers before this one."""
    return sum(len(block.kvs) for block in manifest(c, False).blocks[:layer])


def snapshot_layout(c: Config, backend: str, kv_type: str, mtp: bool, blocks: slice = slice(None)) -> Layout:
    """Lays out what a sequence holds for some of the blocks. A draft head is the last block."""
    parts = manifest(c, mtp).blocks[blocks]
    states = tuple(shape for part in parts for shape in part.states)
    if c.lookback and not blocks.start:  # the last ids, which a sequence keeps on the host
        states += ((c.lookback,),)
    kvs = [host_row(shape, backend, kv_type) for part in parts for shape in part.kvs]
    return Layout(states, tuple(row for row, _ in kvs), tuple(dtype for _, dtype in kvs))


def layout_on(backend: Backend, c: Config, kv_type: str, mtp: bool) -> Layout:
    """Gives each layer the layout that loses nothing on the side that runs it."""
    layout = snapshot_layout(c, backend.name, kv_type, mtp)
    if not isinstance(backend, SplitBackend):
        return layout
    on_host, first = snapshot_layout(c, backend.host.name, kv_type, mtp), backend.host_kvs
    return replace(layout, kv_dtypes=on_host.kv_dtypes[:first] + layout.kv_dtypes[first:])
