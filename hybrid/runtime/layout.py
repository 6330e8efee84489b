"""Describes what a sequence holds: the one source of its states' shapes and of its KV caches' order."""

import math
from dataclasses import dataclass

import numpy as np

from hybrid.kernels.kv_types import kv_dtype, kv_row_shape
from hybrid.modelfile.config import Config

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The shapes of a snapshot, known before it is taken or loaded."""

    states: tuple[Shape, ...]  # float32
    kv_layers: int
    kv_row: Shape  # one slot of one layer
    kv_dtype: type[np.generic]

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.states))

    @property
    def kv_bytes(self) -> int:
        """The size of one token's keys and values, in all layers."""
        return self.kv_layers * math.prod(self.kv_row) * np.dtype(self.kv_dtype).itemsize

    @property
    def token_bytes(self) -> int:
        """The size of one token in a snapshot: its id, keys and values."""
        return 4 + self.kv_bytes


def state_shapes(c: Config, mtp: bool) -> tuple[Shape, ...]:
    """Lists each DeltaNet layer's conv state and recurrent state, then a draft head's hidden state."""
    delta = ((c.conv_taps - 1, c.conv_channels), (c.value_heads, c.key_size, c.value_size))
    return delta * sum(c.recurrent) + ((c.hidden,),) * mtp


def first_state(c: Config, layer: int) -> int:
    """Finds a layer's first state in `state_shapes`. The draft head is layer `c.layers`."""
    return 2 * sum(c.recurrent[:layer])


def kv_index(c: Config, layer: int) -> int:
    """Finds a layer's KV cache among a sequence's. The draft head is layer `c.layers`."""
    return c.recurrent[:layer].count(False)


def snapshot_layout(c: Config, backend: str, kv_type: str, mtp: bool) -> Layout:
    dtype = kv_dtype(backend, kv_type, c.head_size)
    row = kv_row_shape(c.kv_heads, c.head_size, dtype)
    return Layout(state_shapes(c, mtp), kv_index(c, c.layers) + mtp, row, dtype)
