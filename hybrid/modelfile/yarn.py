"""Implements YaRN, which stretches RoPE over a longer context, by changing tensors as they are read.

It divides the low rotary frequencies by `factor`, and multiplies the rotated part of queries and keys by
`magnitude`. Both are constants, so no kernel needs to know.
"""

import math
from dataclasses import dataclass

import numpy as np

from hybrid.kernels.tensor import Floats, Tensor, Type
from hybrid.modelfile.metadata import Keys


@dataclass(frozen=True)
class Yarn:
    factor: float
    trained_length: int
    beta_fast: float  # a pair that turns this often over the trained length keeps its frequency
    beta_slow: float  # one that turns this seldom is stretched in full
    magnitude: float

    def divisors(self, rope_size: int, theta: float) -> Floats:
        """Returns what each pair's frequency is divided by, [rope_size / 2]."""

        def pair_that_turns(times: float) -> float:
            return rope_size * math.log(self.trained_length / (2 * math.pi * times)) / (2 * math.log(theta))

        first = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(self.beta_slow)), rope_size - 1)
        stretched = np.clip((np.arange(rope_size // 2) - first) / (last - first or 1e-3), 0, 1)
        return np.asarray(1 / (1 - stretched + stretched / self.factor), np.float32)

    def scale_queries(self, tensor: Tensor, head_size: int, rope_size: int) -> Tensor:
        """Scales the queries' norm or projection by `magnitude` squared, so that keys need no scaling."""
        values = tensor.floats()
        scales = np.where(np.arange(len(values)) % head_size < rope_size, self.magnitude**2, 1)
        data = np.ascontiguousarray((values.T * scales).T, "f4").view(np.uint8)
        return Tensor(tensor.name, Type.F32, data, rotation=tensor.rotation)


def default_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def read_yarn(keys: Keys) -> Yarn | None:
    if str(keys.metadata.get(f"{keys.architecture}.rope.scaling.type")) != "yarn":
        return None
    keys.get("rope.scaling.type")
    factor = keys.positive("rope.scaling.factor")
    return Yarn(
        factor,
        keys.size("rope.scaling.original_context_length", keys.get("context_length"), most=(1 << 31) - 1),
        keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        default_magnitude(factor) * keys.positive("rope.scaling.attn_factor", 1.0),
    )
