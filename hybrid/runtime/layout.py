"""Gives the shapes and sizes of what a sequence holds, from what the model's layers declare."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hybrid.kernels.kv_types import kv_dtype, kv_row_shape
from hybrid.kernels.ops import Backend, Shape
from hybrid.kernels.split import SplitBackend
from hybrid.models.config import Config
from hybrid.models.registry import manifest


@dataclass(frozen=True)
class Layout:
    """The shapes of a snapshot, known before it is taken or loaded."""

    states: tuple[Shape, ...]  # float32
    kv_layers: int
    kv_row: Shape  # one position of one layer
    kv_dtype: type[np.generic]
    host_dtypes: tuple[type[np.generic], ...] = ()  # of the first layers, which a split runs on the host

    @property
    def kv_rows(self) -> tuple[Shape, ...]:
        return (self.kv_row,) * self.kv_layers

    @property
    def kv_dtypes(self) -> tuple[type[np.generic], ...]:
        return self.host_dtypes + (self.kv_dtype,) * (self.kv_layers - len(self.host_dtypes))

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.states))

    @property
    def kv_bytes(self) -> int:
        """The size of one token's keys and values, in all layers."""
        return math.prod(self.kv_row) * sum(np.dtype(dtype).itemsize for dtype in self.kv_dtypes)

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
    parts, dtype = manifest(c, mtp).blocks[blocks], kv_dtype(backend, kv_type, c.head_size)
    states = tuple(shape for part in parts for shape in part.states)
    return Layout(
        states, sum(len(part.kvs) for part in parts), kv_row_shape(c.kv_heads, c.head_size, dtype), dtype
    )


def layout_on(backend: Backend, c: Config, kv_type: str, mtp: bool) -> Layout:
    """Gives each layer the layout that loses nothing on the side that runs it."""
    layout = snapshot_layout(c, backend.name, kv_type, mtp)
    if not isinstance(backend, SplitBackend):
        return layout
    return replace(
        layout, host_dtypes=(kv_dtype(backend.host.name, kv_type, c.head_size),) * backend.host_kvs
    )
