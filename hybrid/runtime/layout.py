"""Describes what a sequence holds: the one source of its states' shapes and of its KV caches' order."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hybrid.kernels.kv_types import kv_dtype, kv_row_shape
from hybrid.kernels.ops import Backend, Shape
from hybrid.kernels.split import SplitBackend
from hybrid.modelfile.config import Config


@dataclass(frozen=True)
class Layout:
    """The shapes of a snapshot, known before it is taken or loaded."""

    states: tuple[Shape, ...]  # float32
    kv_layers: int
    kv_row: Shape  # one slot of one layer
    kv_dtype: type[np.generic]
    host_dtypes: tuple[type[np.generic], ...] = ()  # of the first layers, which a split runs on the host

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


def layout_on(backend: Backend, c: Config, kv_type: str, mtp: bool) -> Layout:
    """Gives each layer the layout that loses nothing on the side that runs it."""
    layout = snapshot_layout(c, backend.name, kv_type, mtp)
    if not isinstance(backend, SplitBackend):
        return layout
    return replace(
        layout, host_dtypes=(kv_dtype(backend.host.name, kv_type, c.head_size),) * backend.host_kvs
    )
