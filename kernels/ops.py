"""Declares what a back end provides: memory, and the operations that a model records into programs.

`reference.py` is the specification of every operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.tensor import Floats, Tensor

# A back end's own float32 array. The model only slices it: `buffer[:, a:b]`.
Buffer: TypeAlias = Any
# Weights in a back end's own layout, still quantised.
Matrix: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

L2_EPS = GATE_EPS = 1e-6
AXES = 3  # of a rotary position: time, row and column
EMBEDDED = -1  # in place of a token id: the row is given as an embedding
PATCH_PIECE = 768  # the patches of an image that the vision encoder takes at a time


@dataclass(frozen=True)
class Norm:
    """RMS norm: `x / sqrt(mean(x²) + eps) * weight`."""

    weight: Buffer
    eps: float


class State(Protocol):
    """Float32 values carried from one step to the next, zero at first."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Floats:
        """Copies the values to the host."""

    def write(self, values: Floats) -> None: ...

    def clear(self) -> None:
        """Sets the values to zero."""


class KV(Protocol):
    """A row for each position: an attention layer's keys and values, or the float32 rows of an `Indexer`.

    `kv_types.py` describes the host layouts of keys and values. `read` gives the one that loses nothing;
    `write` takes any.
    """

    def reserve(self, positions: int) -> None:
        """Allocates this many positions, keeping those held."""

    def read(self, start: int, stop: int) -> NDArray[np.generic]: ...

    def write(self, start: int, rows: NDArray[np.generic]) -> None: ...


@dataclass(frozen=True, eq=False)
class Memory:
    """What one sequence keeps on a back end. A layer names its own part by index."""

    states: tuple[State, ...] = ()
    kvs: tuple[KV, ...] = ()


@dataclass(frozen=True)
class Span:
    """The rows of a step that continue one sequence."""

    memory: Memory
    start: int  # the tokens that come before: the first row's KV position, and its causal limit
    rows: range
    # Has states of the same shapes, and no KV. An operation that updates a state copies it there afterwards.
    # Only the host's back ends take one, or several spans of one sequence.
    checkpoint: Memory | None = None


@dataclass(frozen=True)
class Step:
    """The input of one run. Only operations with a state or a KV cache look at the spans."""

    tokens: NDArray[np.int32]  # [rows]: ids, or EMBEDDED
    positions: NDArray[np.int32]  # [rows, AXES], for the rotation
    spans: tuple[Span, ...]  # in the order of their rows; one may continue the span before it
    embeddings: Floats | None = None  # [EMBEDDED rows, width], in order

    def last_rows(self) -> "Step":
        """Narrows the step to the last row of each span."""
        last = [span.rows[-1] for span in self.spans]
        spans = (Span(s.memory, s.start + len(s.rows) - 1, range(i, i + 1)) for i, s in enumerate(self.spans))
        return Step(self.tokens[last], self.positions[last], tuple(spans))


def join_steps(steps: Sequence[Step]) -> Step:
    """Makes one step of the rows of several, which continue different sequences."""
    if len(steps) == 1:
        return steps[0]
    spans, first = list[Span](), 0
    for step in steps:
        spans += (replace(s, rows=range(first + s.rows.start, first + s.rows.stop)) for s in step.spans)
        first += len(step.tokens)
    embeddings = [step.embeddings for step in steps if step.embeddings is not None]
    return Step(
        np.concatenate([step.tokens for step in steps]),
        np.concatenate([step.positions for step in steps]),
        tuple(spans),
        np.concatenate(embeddings) if embeddings else None,
    )


def text_positions(first: int, rows: int) -> NDArray[np.int32]:
    """Makes the rotary positions of text, which count up alike on every axis."""
    return np.arange(first, first + rows, dtype=np.int32).repeat(AXES).reshape(rows, AXES)


@dataclass(frozen=True)
class Delta:
    """One Gated DeltaNet layer. Its input rows are `[q | k | v | gate | beta | alpha]`."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    grouped: bool  # value head h reads key head `h // ratio`; otherwise `h % key_heads`
    conv: Buffer  # [taps, channels], the oldest tap first
    a: Buffer  # [value_heads], -exp(A_log)
    dt_bias: Buffer  # [value_heads]
    norm: Norm  # [value_size]
    conv_state: int  # in `Memory.states`: [taps - 1, channels], the oldest row first
    state: int  # in `Memory.states`: [value_heads, key_size, value_size]
    sigmoid_gate: bool = False  # the output is multiplied by sigmoid(gate), not by silu(gate)

    @property
    def channels(self) -> int:
        """The width of `[q | k | v]`."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def width(self) -> int:
        """The width of an input row."""
        return self.channels + self.value_heads * (self.value_size + 2)


@dataclass(frozen=True)
class Indexer:
    """Makes an attention layer sparse: it chooses the blocks of positions that each row attends to.

    Its input is `[q | k]`: `heads` queries and one key, which rotate as the attention layer's do. A row at
    position t attends to the `top` best of its (t + 1) // block whole blocks, and to the positions after
    them. A block's score is the sum over heads of relu(q · its key), and the earlier block wins a tie.

    It keeps a float32 row for each position, `[values (size) | rotary position (AXES)]`. The rotary position
    is that of the block's first row. The values are the sum of the block's keys so far, or at its last
    position the block's key: rope(k_norm(sum / block)). So a row depends only on the one before it, and a
    rejected draft leaves nothing to undo.
    """

    heads: int
    size: int
    block: int
    top: int
    q_norm: Norm  # [size]
    k_norm: Norm
    rows: int  # in `Memory.kvs`

    @property
    def width(self) -> int:
        return (self.heads + 1) * self.size


@dataclass(frozen=True)
class Attention:
    """One attention layer. Its input rows are `[q | k | v | the indexer's input]`.

    If `gated`, a gate follows each head of q.
    """

    heads: int
    kv_heads: int
    size: int
    gated: bool
    q_norm: Norm | None  # [size]
    k_norm: Norm | None
    frequencies: Buffer  # [AXES, n]: element i rotates with element i + n, by (position @ frequencies)[i]
    kv: int  # in `Memory.kvs`
    indexer: Indexer | None = None

    @property
    def q_width(self) -> int:
        return self.heads * self.size * (2 if self.gated else 1)

    @property
    def qkv_width(self) -> int:
        return self.q_width + 2 * self.kv_heads * self.size

    @property
    def width(self) -> int:
        """The width of an input row."""
        return self.qkv_width + (self.indexer.width if self.indexer else 0)


@dataclass(frozen=True)
class Experts:
    """A layer's routed SwiGLU experts, each matrix made from one `[count, rows, columns]` tensor."""

    count: int
    top_k: int
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Hadamard:
    """A rotation of rows. H acts on each `block` columns: H[r, c] = (-1)^popcount(r & c) / sqrt(block)."""

    block: int  # a power of two
    signs: Buffer  # [width], each 1 or -1
    grid: tuple[int, int] = (1, 1)  # a row is first read as [a, b, rest], and transposed to [b, a, rest]
    inverse: bool = False  # the signs come after H, not before it


@dataclass(frozen=True)
class Convolution:
    """A causal, depthwise convolution whose taps are `dilation` rows apart."""

    taps: Buffer  # [taps, channels], the oldest first
    dilation: int
    state: int  # in `Memory.states`: [(taps - 1) * dilation, channels], the oldest row first


class Program(Protocol):
    """Operations recorded once, then run any number of times over the first rows of their buffers.

    Any buffer may be a slice of columns. A row's result never depends on which rows run with it.
    A row of residual streams is C vectors side by side, and C follows from the buffers' widths.
    """

    def run(self, step: Step) -> None:
        """Runs the operations over the step's rows. The KV positions that they write must be reserved."""

    def embed(self, out: Buffer, table: Matrix) -> None:
        """out = table[tokens], or the step's own embedding where a row has one"""

    def norm(self, out: Buffer, x: Buffer, norm: Norm) -> None:
        """out = norm(x); `out` may be `x`."""

    def matmul(self, out: Buffer, x: Buffer, w: Matrix, norm: Norm | None = None, add: bool = False) -> None:
        """out = w · norm(x), or with `add`, out += w · norm(x)"""

    def swiglu(self, out: Buffer, x: Buffer, gate: Matrix, up: Matrix, norm: Norm | None = None) -> None:
        """out = silu(gate · u) * (up · u), where u = norm(x)"""

    def delta(self, out: Buffer | None, x: Buffer, layer: Delta, update: bool) -> None:
        """Runs the conv, scan and gated norm. The states advance only with `update`; `x` is not changed.

        Without `out` it commits: the rows must be the first ones of the last run over this `x` without
        `update`, from the same states.
        """

    def append_kv(self, x: Buffer, layer: Attention) -> None:
        """Stores the rows' normed and rotated keys, their values, and any indexer's rows."""

    def attend(self, out: Buffer, x: Buffer, layer: Attention) -> None:
        """Attends causally with the rows' normed and rotated queries, then applies the gate."""

    def experts(
        self, out: Buffer, x: Buffer, route: Buffer, shared: Buffer, layer: Experts, add: bool = True
    ) -> None:
        """out += the top experts of x, weighted by a softmax over their logits, + sigmoid(gate) * shared

        Without `add`, the sum replaces `out`. A row of `route` holds each expert's logit, then the shared
        expert's gate.
        """

    def shift(self, out: Buffer | None, x: Buffer, carry: int, update: bool) -> None:
        """out = x one row later, after the state `carry`. With `update`, carry = the span's last row."""

    def last_row(self, *buffers: Buffer) -> None:
        """Moves the last row of span i to row i in each buffer. Later operations see only those rows."""

    def hadamard(self, out: Buffer, x: Buffer, layer: Hadamard, norm: Norm | None = None) -> None:
        """out = H(signs * transposed(norm(x))), or for the inverse, signs * H(x); `out` is not `x`."""

    def silu(self, out: Buffer, x: Buffer, factor: float) -> None:
        """out = silu(factor * x)"""

    def mix_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        """out = the mean over streams c of x[c] * sigmoid(gates[c]), element by element"""

    def add_streams(self, out: Buffer, x: Buffer, gates: Buffer) -> None:
        """out[c] += 2 * sigmoid(gates[c] / C) * x, where `gates` has one column for each stream"""

    def gate_streams(self, out: Buffer, x: Buffer, keys: Buffer, queries: Buffer) -> None:
        """out[c] = sigmoid(sign(s) * sqrt(max(|s|, GATE_EPS))) * x

        where s = keys[c] · queries[c] / sqrt(the width of x).
        """

    def convolve(self, out: Buffer | None, x: Buffer, skip: Buffer, layer: Convolution, update: bool) -> None:
        """out += skip + silu(conv(x)). The state advances only with `update`; `x` is not changed."""


@dataclass(frozen=True)
class LayerNorm:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over each run of `len(weight)` columns."""

    weight: Buffer
    bias: Buffer
    eps: float


class Epilogue(IntEnum):
    """What the vision encoder's `linear` does with its result y."""

    STORE = 0  # out = y
    ADD = 1  # out += y
    GELU_TANH = 2  # out = gelu(y), by the approximation with tanh
    GELU_ERF = 3  # out = gelu(y), exactly


class Vision(Protocol):
    """The vision encoder's operations. Each is large, so they run as they are called, on whole buffers.

    Buffers are contiguous: the encoder takes some rows, `buffer[a:b]`, and may reshape them. A row of `rope`
    holds a patch's size / 2 cosines, then its sines; in each head, element i rotates with i + size / 2.
    """

    def weights(self, matrix: Tensor, bias: Floats) -> Matrix: ...

    def buffer(self, rows: int, width: int) -> Buffer:
        """Allocates unset memory that goes with its last reference, as that of `upload` and `kv` does."""

    def upload(self, values: Floats) -> Buffer: ...

    def write(self, out: Buffer, values: Floats) -> None: ...

    def kv(self, patches: int, heads: int, size: int) -> Any:
        """Allocates one image's keys and values."""

    def linear(
        self,
        out: Buffer,
        x: Buffer,
        w: Matrix,
        norm: LayerNorm | None = None,
        epilogue: Epilogue = Epilogue.STORE,
    ) -> None:
        """out = epilogue(w · norm(x) + bias)"""

    def store_kv(self, kv: Any, start: int, x: Buffer, rope: Buffer) -> None:
        """Stores rows of `[k | v]`, with the keys rotated, from a `start` that PATCH_PIECE divides."""

    def attend(self, out: Buffer, q: Buffer, rope: Buffer, kv: Any) -> None:
        """Attends with the rotated queries over all the patches."""

    def read(self, buffer: Buffer) -> Floats: ...

    def wait(self) -> None:
        """Returns once the operations so far are done."""


@dataclass
class Streaming:
    """The figures of a back end that reads routed experts from disk, and keeps some of them in memory."""

    expert_bytes: int  # of all the experts
    budget: int  # the most that it keeps
    resident_bytes: int = 0  # now; it gives them back when memory runs short
    hits: int = 0  # experts that a layer needed for a step, and found in memory
    misses: int = 0
    bytes_read: int = 0
    # Called throughout a run, with the share that is done. It must not use the back end. What it raises
    # ends the run.
    on_progress: Callable[[float], None] | None = None


class Backend(Protocol):
    """Owns the memory of one model. Several may live in a process."""

    name: str  # numpy, cpu, cuda or triton-interpreter
    detail: str  # the instruction set and threads, or the GPU
    arithmetic: str  # names whatever decides the bits of its results; part of the prefix cache's key
    on_gpu: bool
    max_rows: int  # the most rows worth running at once

    @property
    def loading(self) -> bool:
        """Whether weights are still being put in place, so that steps are slower than they will be."""

    @property
    def streaming(self) -> Streaming | None:
        """Set if experts are streamed. A step then costs a scan of the disk, so long steps are best."""

    def matrix(self, *tensors: Tensor) -> Matrix:
        """Loads the tensors' rows, one after another. Their types and scales may differ."""

    def table(self, tensor: Tensor) -> Matrix:
        """Loads a matrix that only `embed` will read."""

    def constant(self, values: Floats) -> Buffer: ...

    def buffer(self, rows: int, width: int) -> Buffer: ...

    def read(self, buffer: Buffer) -> Floats:
        """Returns the values on the host, valid until the next run. A GPU synchronises only here."""

    def write(self, buffer: Buffer, values: Floats) -> None:
        """Sets a buffer's first rows, for the next run to read."""

    def allocate(self, states: Sequence[Shape], kvs: Sequence[Shape], kv_type: str) -> Memory:
        """Allocates one sequence's memory. On a host, it is freed with the value.

        Each of `kvs` is the shape of a position's row: (2, heads, size) for keys and values, which are kept
        as `kv_type` says, or (width,) for float32 values.
        """

    def read_states(self, states: Sequence[State]) -> tuple[Floats, ...]:
        """Copies several states to the host. The copies may share one allocation.

        On a GPU they may still be arriving: reading one waits, and raises BackendError if the GPU was lost.
        """

    def program(self) -> Program: ...

    def vision(self) -> Vision: ...

    def wait(self) -> None:
        """Returns once the recorded programs' weights are in place. A run sees to that by itself."""

    def close(self) -> None:
        """Gives back threads and device memory. Nothing made by this back end may be used again."""
