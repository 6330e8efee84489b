"""Steps for tests that run a back end's operations directly."""

import numpy as np

from hybrid.kernels.ops import Memory, Span, Step


def step_of(tokens, start=0, states=(), kvs=()):
    """One span after `start` tokens; a count stands for that many zeros. Positions differ on every axis."""
    tokens = np.zeros(tokens, np.int32) if isinstance(tokens, int) else np.array(tokens, np.int32)
    slots = np.arange(start, start + len(tokens), dtype=np.int32)
    positions = np.stack([slots // 7, slots % 7 + 3, slots], axis=1)
    return Step(tokens, positions, (Span(Memory(tuple(states), tuple(kvs)), start, range(len(tokens))),))


def frequencies_by_axis(values):
    """Gives each pair one axis, in turn."""
    return np.float32((np.arange(len(values)) % 3 == np.arange(3)[:, None]) * values)
