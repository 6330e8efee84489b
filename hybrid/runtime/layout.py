"""The shapes of a snapshot, known before it is taken or loaded."""

import math
from dataclasses import dataclass

import gguf
import numpy as np

from hybrid.kernels.tensor import Type
from hybrid.modelfile.config import Config

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    states: tuple[Shape, ...]  # float32
    kv_layers: int
    kv_row: Shape  # one position of one layer
    kv_dtype: type[np.generic]

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.states))

    @property
    def token_bytes(self) -> int:
        """One position: its id, and its keys and values in every layer."""
        return 4 + self.kv_layers * math.prod(self.kv_row) * np.dtype(self.kv_dtype).itemsize


def snapshot_layout(c: Config, backend: str, kv_type: str, mtp: bool) -> Layout:
    delta = ((c.conv_taps - 1, c.conv_channels), (c.value_heads, c.key_size, c.value_size))
    states = delta * sum(c.recurrent) + ((c.hidden,),) * mtp
    layers = c.recurrent.count(False) + mtp
    if kv_type == "q8_0":
        block, block_bytes = gguf.GGML_QUANT_SIZES[Type.Q8_0]
        return Layout(states, layers, (2, c.kv_heads, c.head_size // block * block_bytes), np.uint8)
    dtype = np.float32 if backend == "numpy" else np.float16
    return Layout(states, layers, (2, c.kv_heads, c.head_size), dtype)
