"""Holds what one conversation has built up on a back end: its tokens, recurrent state and KV cache."""

from collections import abc

import numpy as np

from hybrid.errors import UsageError
from hybrid.kernels.ops import Backend, Memory, Span, Step, text_positions
from hybrid.modelfile.config import Config
from hybrid.runtime.layout import snapshot_layout
from hybrid.runtime.snapshot import Segment, Snapshot, common_prefix


class Sequence:
    """One conversation's state. Any number of sequences can share a model."""

    def __init__(self, c: Config, backend: Backend, kv_type: str, mtp: bool) -> None:
        if kv_type == "q8_0" and c.head_size % 32:
            raise UsageError(f"--kv-type q8_0 needs a head size that 32 divides, not {c.head_size}")
        layout, self._backend = snapshot_layout(c, backend.name, kv_type, mtp), backend
        self.memory = Memory(
            tuple(backend.state(*shape) for shape in layout.states),
            tuple(backend.kv(c.kv_heads, c.head_size, kv_type) for _ in range(layout.kv_layers)),
        )
        self.tokens: list[int] = []  # those that the state has taken in
        self.lag = 0  # by how much the next rotary position is less than the number of tokens
        self._stale = False  # whether the states hold something from before a reset

    def step(self, tokens: abc.Sequence[int], ahead: int = 0) -> Step:
        """Makes the step that continues this sequence, `ahead` tokens past its end, and reserves its KV."""
        start = len(self.tokens) + ahead
        self._clear()
        for kv in self.memory.kvs:
            kv.reserve(start + len(tokens))
        span = Span(self.memory, start, range(len(tokens)))
        return Step(np.array(tokens, np.int32), text_positions(start - self.lag, len(tokens)), (span,))

    def snapshot(self, shared: tuple[Segment, ...] = ()) -> Snapshot:
        """Copies the states, and the keys and values after `shared`, the segments of the first tokens."""
        start, stop = shared[-1].stop if shared else 0, len(self.tokens)
        self._clear()
        if stop > start:
            shared += (Segment(start, stop, tuple(kv.read(start, stop) for kv in self.memory.kvs)),)
        states = self._backend.read_states(self.memory.states)
        return Snapshot(np.array(self.tokens, np.int32), states, shared, self.lag)

    def restore(self, snapshot: Snapshot) -> None:
        """Takes on a snapshot of this model from any back end. Segments already in place are not copied."""
        in_place = common_prefix(np.array(self.tokens, np.int32), snapshot.tokens)
        for state, values in zip(self.memory.states, snapshot.states, strict=True):
            state.write(values)
        for layer, kv in enumerate(self.memory.kvs):
            kv.reserve(len(snapshot.tokens))
            for segment in snapshot.segments:
                if segment.stop > in_place:
                    kv.write(segment.start, segment.layers[layer])
        self.tokens, self.lag, self._stale = snapshot.tokens.tolist(), snapshot.lag, False

    def reset(self) -> None:
        """Forgets everything. The states are zeroed at their next use, so this cannot fail."""
        self.tokens, self.lag, self._stale = [], 0, True

    def _clear(self) -> None:
        if self._stale:
            for state in self.memory.states:
                state.write(np.zeros(state.shape, np.float32))
            self._stale = False
