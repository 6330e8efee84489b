"""Back end `numpy`: the specification of every operation, and the fallback that needs no compiler."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import count
from typing import Concatenate, ParamSpec

import numpy as np
from numpy.typing import NDArray

from hybrid import host
from hybrid.kernels.kv_types import host_row, kv_as, kv_floats
from hybrid.kernels.ops import (
    EMBEDDED,
    GATE_EPS,
    L2_EPS,
    Attention,
    Convolution,
    Delta,
    Epilogue,
    Experts,
    Hadamard,
    Indexer,
    LayerNorm,
    Memory,
    Norm,
    Shape,
    Span,
    State,
    Step,
)
from hybrid.kernels.pages import allocate_together
from hybrid.kernels.tensor import Floats, Tensor

SLAB = 1 << 18  # weights that are in float at a time

P = ParamSpec("P")


@np.errstate(over="ignore")
def sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)), np.float32)


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu_tanh(x: Floats) -> Floats:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))), np.float32)


def gelu_erf(x: Floats) -> Floats:
    return np.asarray(x / 2 * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))), np.float32)


def softmax(x: Floats) -> Floats:
    e = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(e / e.sum(-1, keepdims=True), np.float32)


def rms(x: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return x
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * norm.weight, np.float32)


def l2norm(x: Floats) -> Floats:
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) + L2_EPS), np.float32)


class Stack:
    """A matrix: the rows of some tensors, one after another."""

    def __init__(self, *tensors: Tensor, keeps_floats: Callable[[], bool] = lambda: False) -> None:
        self.tensors, self._keeps_floats = tensors, keeps_floats

    def slabs(self) -> Iterator[Floats]:
        """Dequantises some rows at a time, in order."""
        step = max(1, SLAB // self.tensors[0].shape[1])
        return (
            t.rows(slice(at, at + step)).floats() for t in self.tensors for at in range(0, t.shape[0], step)
        )

    @cached_property
    def floats(self) -> Floats | None:
        """The whole matrix, dequantised at its first use if memory allows."""
        if not self._keeps_floats():
            return None
        shape = (sum(t.shape[0] for t in self.tensors), self.tensors[0].shape[1])
        (whole,), at = allocate_together([shape], np.float32), 0
        for slab in self.slabs():
            whole[at : (at := at + len(slab))] = slab
        return whole


def multiply(x: Floats, w: Stack) -> Floats:
    """Multiplies [rows, columns] by the stack's [outputs, columns]."""
    if w.floats is not None:
        return x @ w.floats.T
    return np.concatenate([x @ slab.T for slab in w.slabs()], axis=1)


def rotate(x: Floats, positions: NDArray[np.int32], frequencies: Floats) -> Floats:
    """Applies RoPE to [rows, heads, size], pairing element i with element i + n."""
    n = frequencies.shape[1]
    angles = (positions.astype(np.float32) @ frequencies)[:, None]
    cos, sin, a, b = np.cos(angles), np.sin(angles), x[..., :n], x[..., n : 2 * n]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], axis=-1)


def scan(state: Floats, q: Floats, k: Floats, v: Floats, beta: Floats, decay: Floats) -> Floats:
    """Runs the gated delta rule over [rows, heads, ...]. Advances `state`, [heads, key size, value size]."""
    out, change = np.empty_like(v), np.empty_like(state)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        error = v[t, :, None] - k[t, :, None] @ state
        state += np.multiply(k[t, :, :, None], beta[t, :, None, None] * error, out=change)
        out[t] = (q[t, :, None] @ state)[:, 0]
    return out


def advance(span: Span, state: int, values: Floats) -> None:
    """Gives a state its values after the span."""
    for memory in filter(None, (span.memory, span.checkpoint)):
        memory.states[state].write(values)


def convolution(x: Floats, layer: Convolution, span: Span, update: bool) -> Floats:
    window = np.concatenate([span.memory.states[layer.state].read(), x])
    if update:
        advance(span, layer.state, window[len(x) :])
    return np.asarray(sum(tap * window[i * layer.dilation :][: len(x)] for i, tap in enumerate(layer.taps)))


def gated_delta_net(x: Floats, layer: Delta, span: Span, update: bool) -> Floats:
    """Runs a span's rows through a layer: [rows, value_heads * value_size]."""
    rows, heads, keys = len(x), layer.value_heads, layer.key_heads * layer.key_size
    edges = np.cumsum([layer.channels, heads * layer.value_size, heads])
    qkv, gate, beta, alpha = np.split(x, edges, axis=1)

    mixed = silu(convolution(qkv, Convolution(layer.conv, 1, layer.conv_state), span, update))
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=1)

    h = np.arange(heads)
    key_head = h // (heads // layer.key_heads) if layer.grouped else h % layer.key_heads
    q, k = (l2norm(each.reshape(rows, layer.key_heads, -1))[:, key_head] for each in (q, k))
    decay = np.exp(layer.a * np.logaddexp(0, alpha + layer.dt_bias))
    state = span.memory.states[layer.state].read()
    o = scan(state, q * layer.key_size**-0.5, k, v.reshape(rows, heads, -1), sigmoid(beta), decay)

    if update:
        advance(span, layer.state, state)
    return rms(o, layer.norm).reshape(rows, -1) * (sigmoid(gate) if layer.sigmoid_gate else silu(gate))


def hadamard(x: Floats, block: int) -> Floats:
    """Multiplies each `block` columns by H, in log2(block) rounds of sums and differences."""
    for bit in range(block.bit_length() - 1):
        a, b = x.reshape(len(x), -1, 2, 1 << bit).transpose(2, 0, 1, 3)
        x = np.stack([a + b, a - b], axis=2).reshape(x.shape)
    return x * np.float32(block**-0.5)


def append_index(
    keys: Floats, positions: NDArray[np.int32], layer: Indexer, rope: Floats, span: Span
) -> None:
    """Stores the indexer's row for each of the span's keys."""
    index, size = span.memory.kvs[layer.rows], layer.size
    for at, key, position in zip(count(span.start), keys, positions):
        row = np.concatenate([key, position], dtype=np.float32)[None]
        if at % layer.block:
            row = kv_floats(index.read(at - 1, at))
            row[:, :size] += key
        if (at + 1) % layer.block == 0:
            mean = rms(row[:, None, :size] / np.float32(layer.block), layer.k_norm)
            row[:, :size] = rotate(mean, row[:, size:].astype(np.int32), rope)[:, 0]
        index.write(at, row)


def chosen_positions(q: Floats, index: Floats, layer: Indexer) -> NDArray[np.intp]:
    """Lists what a row attends to, given its queries and the indexer's rows up to its own."""
    keys = index[layer.block - 1 :: layer.block, : layer.size]
    scores = np.maximum(keys @ q.T, 0).sum(axis=1)
    best = np.sort(np.argsort(-scores, kind="stable")[: layer.top])
    whole = best[:, None] * layer.block + np.arange(layer.block)
    return np.append(whole, np.arange(len(keys) * layer.block, len(index)))


def causal_attention(q: Floats, kv: Floats) -> Floats:
    """Attends with q, [rows, heads, size], over [positions, 2, kv_heads, size], which ends with q's own."""
    future = np.arange(len(kv)) > np.arange(len(kv) - len(q), len(kv))[:, None]
    out, group = np.empty_like(q), q.shape[1] // kv.shape[2]
    for head in range(q.shape[1]):
        keys, values = kv[:, :, head // group].swapaxes(0, 1)
        out[:, head] = softmax(np.where(future, -np.inf, q[:, head] @ keys.T)) @ values
    return out


@dataclass
class HostState:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self) -> Floats:
        return self.values.copy()

    def write(self, values: Floats) -> None:
        self.values[...] = values

    def clear(self) -> None:
        self.values.fill(0)


class HostKV:
    """Keeps float32 where other back ends keep 16 bits, so the reference adds no rounding."""

    def __init__(self, shape: Shape, kv_type: str) -> None:
        shape, self.dtype = host_row(shape, "numpy", kv_type)
        self.rows = np.zeros((1, *shape), self.dtype)

    def reserve(self, positions: int) -> None:
        if positions > len(self.rows):
            grown = np.zeros((max(positions, 2 * len(self.rows)), *self.rows.shape[1:]), self.dtype)
            grown[: len(self.rows)] = self.rows
            self.rows = grown

    def read(self, start: int, stop: int) -> NDArray[np.generic]:
        return self.rows[start:stop].copy()

    def write(self, start: int, rows: NDArray[np.generic]) -> None:
        self.rows[start : start + len(rows)] = kv_as(rows, self.dtype)


def recorded(op: Callable[Concatenate["Program", P], None]) -> Callable[Concatenate["Program", P], None]:
    """Makes a call of the operation append it to the program."""

    @wraps(op)
    def record(self: "Program", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.ops.append(lambda program: op(program, *args, **kwargs))

    return record


class Program:
    step: Step  # the one that is running

    def __init__(self) -> None:
        self.ops: list[Callable[[Program], None]] = []

    @property
    def rows(self) -> int:
        return len(self.step.tokens)

    def run(self, step: Step) -> None:
        self.step = step
        with np.errstate(all="ignore"):  # the runner reports logits that are not finite
            for op in self.ops:
                op(self)

    @recorded
    def embed(self, out: Floats, table: Stack) -> None:
        out[: self.rows] = table.tensors[0].rows(self.step.tokens.astype(np.intp).clip(0)).floats()
        if self.step.embeddings is not None:
            out[np.flatnonzero(self.step.tokens == EMBEDDED)] = self.step.embeddings

    @recorded
    def norm(self, out: Floats, x: Floats, norm: Norm) -> None:
        out[: self.rows] = rms(x[: self.rows], norm)

    @recorded
    def matmul(self, out: Floats, x: Floats, w: Stack, norm: Norm | None = None, add: bool = False) -> None:
        y = multiply(rms(x[: self.rows], norm), w)
        out[: self.rows] = out[: self.rows] + y if add else y

    @recorded
    def swiglu(self, out: Floats, x: Floats, gate: Stack, up: Stack, norm: Norm | None = None) -> None:
        u = rms(x[: self.rows], norm)
        out[: self.rows] = silu(multiply(u, gate)) * multiply(u, up)

    @recorded
    def delta(self, out: Floats | None, x: Floats, layer: Delta, update: bool) -> None:
        for span in self.step.spans:
            y = gated_delta_net(x[span.rows], layer, span, update)
            if out is not None:
                out[span.rows] = y

    @recorded
    def append_kv(self, x: Floats, layer: Attention) -> None:
        kv = x[: self.rows, layer.q_width : layer.qkv_width].reshape(self.rows, 2, layer.kv_heads, layer.size)
        keys = rotate(rms(kv[:, 0], layer.k_norm), self.step.positions, layer.frequencies)
        for span in self.step.spans:
            span.memory.kvs[layer.kv].write(span.start, np.stack([keys, kv[:, 1]], axis=1)[span.rows])
            if indexer := layer.indexer:
                own, positions = x[span.rows, -indexer.size :], self.step.positions[span.rows]
                append_index(own, positions, indexer, layer.frequencies, span)

    @recorded
    def attend(self, out: Floats, x: Floats, layer: Attention) -> None:
        heads = x[: self.rows, : layer.q_width].reshape(self.rows, layer.heads, -1)
        q, gate = np.split(heads, [layer.size], axis=2)
        q = rotate(rms(q, layer.q_norm), self.step.positions, layer.frequencies) * layer.size**-0.5
        for span in self.step.spans:
            kv = kv_floats(span.memory.kvs[layer.kv].read(0, span.start + len(span.rows)))
            if layer.indexer:
                seen = zip(span.rows, self._choose(x, layer, layer.indexer, span), strict=True)
                o = np.concatenate([causal_attention(q[[row]], kv[positions]) for row, positions in seen])
            else:
                o = causal_attention(q[span.rows], kv)
            out[span.rows] = (o * sigmoid(gate[span.rows]) if layer.gated else o).reshape(len(o), -1)

    def _choose(self, x: Floats, layer: Attention, indexer: Indexer, span: Span) -> list[NDArray[np.intp]]:
        """Lists the positions that each row of the span attends to."""
        q = x[span.rows, layer.qkv_width : -indexer.size].reshape(-1, indexer.heads, indexer.size)
        q = rotate(rms(q, indexer.q_norm), self.step.positions[span.rows], layer.frequencies)
        index = kv_floats(span.memory.kvs[indexer.rows].read(0, span.start + len(span.rows)))
        return [chosen_positions(own, index[: at + 1], indexer) for at, own in enumerate(q, span.start)]

    @recorded
    def experts(
        self, out: Floats, x: Floats, route: Floats, shared: Floats, layer: Experts, add: bool = True
    ) -> None:
        logits, shared_gate = np.split(route[: self.rows], [layer.count], axis=1)
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : layer.top_k]
        weights = softmax(np.take_along_axis(logits, chosen, axis=1))
        out[: self.rows] = (out[: self.rows] if add else 0) + sigmoid(shared_gate) * shared[: self.rows]
        for expert in np.unique(chosen):
            gate, up, down = (Stack(w.tensors[0].expert(expert)) for w in (layer.gate, layer.up, layer.down))
            rows, ranks = np.nonzero(chosen == expert)
            hidden = silu(multiply(x[rows], gate)) * multiply(x[rows], up)
            out[rows] += weights[rows, ranks, None] * multiply(hidden, down)

    @recorded
    def shift(self, out: Floats | None, x: Floats, carry: int, update: bool) -> None:
        for span in self.step.spans:
            window = np.concatenate([span.memory.states[carry].read()[None], x[span.rows]])
            if out is not None:
                out[span.rows] = window[:-1]
            if update:
                advance(span, carry, window[-1])

    @recorded
    def hadamard(self, out: Floats, x: Floats, layer: Hadamard, norm: Norm | None = None) -> None:
        x = (
            rms(x[: self.rows], norm)
            .reshape(self.rows, *layer.grid, -1)
            .swapaxes(1, 2)
            .reshape(self.rows, -1)
        )
        before, after = (1, layer.signs) if layer.inverse else (layer.signs, 1)
        out[: self.rows] = after * hadamard(before * x, layer.block)

    @recorded
    def silu(self, out: Floats, x: Floats, factor: float) -> None:
        out[: self.rows] = silu(factor * x[: self.rows])

    @recorded
    def mix_streams(self, out: Floats, x: Floats, gates: Floats) -> None:
        gated = x[: self.rows] * sigmoid(gates[: self.rows])
        out[: self.rows] = gated.reshape(self.rows, -1, out.shape[1]).mean(axis=1)

    @recorded
    def add_streams(self, out: Floats, x: Floats, gates: Floats) -> None:
        weights = 2 * sigmoid(gates[: self.rows, :, None] / gates.shape[1])
        out[: self.rows] += (weights * x[: self.rows, None]).reshape(self.rows, -1)

    @recorded
    def gate_streams(self, out: Floats, x: Floats, keys: Floats, queries: Floats) -> None:
        products = (keys[: self.rows] * queries[: self.rows]).reshape(self.rows, -1, x.shape[1])
        s = products.sum(axis=2, keepdims=True) / math.sqrt(x.shape[1])
        weights = sigmoid(np.sign(s) * np.sqrt(np.maximum(np.abs(s), GATE_EPS)))
        out[: self.rows] = (weights * x[: self.rows, None]).reshape(self.rows, -1)

    @recorded
    def convolve(self, out: Floats | None, x: Floats, skip: Floats, layer: Convolution, update: bool) -> None:
        for span in self.step.spans:
            y = convolution(x[span.rows], layer, span, update)
            if out is not None:
                out[span.rows] += skip[span.rows] + silu(y)

    @recorded
    def last_row(self, *buffers: Floats) -> None:
        last = [span.rows[-1] for span in self.step.spans]
        for buffer in buffers:
            buffer[: len(last)] = buffer[last]
        self.step = self.step.last_rows()


def rotate_patches(x: Floats, rope: Floats) -> Floats:
    """Applies the vision encoder's RoPE to [rows, heads, size]."""
    (a, b), (cos, sin) = np.split(x, 2, axis=-1), np.split(rope[:, None], 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class NumpyVision:
    def weights(self, matrix: Tensor, bias: Floats) -> tuple[Tensor, Floats]:
        return matrix, bias

    def buffer(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

    def upload(self, values: Floats) -> Floats:
        return values

    def write(self, out: Floats, values: Floats) -> None:
        out[...] = values

    def kv(self, patches: int, heads: int, size: int) -> Floats:
        return np.zeros((2, patches, heads, size), np.float32)

    @np.errstate(all="ignore")  # the vision encoder reports results that are not finite
    def linear(
        self,
        out: Floats,
        x: Floats,
        w: tuple[Tensor, Floats],
        norm: LayerNorm | None = None,
        epilogue: Epilogue = Epilogue.STORE,
    ) -> None:
        if norm:
            runs = x.reshape(-1, len(norm.weight))
            centred = runs - runs.mean(-1, keepdims=True)
            x = (rms(centred, Norm(norm.weight, norm.eps)) + norm.bias).reshape(x.shape)
        y = multiply(x, Stack(w[0])) + w[1]
        if epilogue in (Epilogue.GELU_TANH, Epilogue.GELU_ERF):
            y = gelu_tanh(y) if epilogue == Epilogue.GELU_TANH else gelu_erf(y)
        out[...] = out + y if epilogue == Epilogue.ADD else y

    @np.errstate(all="ignore")
    def store_kv(self, kv: Floats, start: int, x: Floats, rope: Floats) -> None:
        keys, values = x.reshape(len(x), 2, *kv.shape[2:]).swapaxes(0, 1)
        kv[:, start : start + len(x)] = rotate_patches(keys, rope), values

    @np.errstate(all="ignore")
    def attend(self, out: Floats, q: Floats, rope: Floats, kv: Floats) -> None:
        heads, size = kv.shape[2:]
        q = rotate_patches(q.reshape(len(q), heads, size), rope) * size**-0.5
        for head in range(heads):
            out[:, head * size : (head + 1) * size] = softmax(q[:, head] @ kv[0, :, head].T) @ kv[1, :, head]

    def read(self, buffer: Floats) -> Floats:
        return buffer

    def wait(self) -> None:
        """Does nothing: each operation is done when it returns."""


class NumpyBackend:
    name = "numpy"
    detail = "NumPy"
    arithmetic = "numpy 2"
    on_gpu = loading = False
    streaming = None
    max_rows = 256
    float_bytes = 0  # that the matrices would take in float32, without any routed experts

    @cached_property
    def keeps_floats(self) -> bool:
        """Whether to dequantise each matrix once, and not at each use. The first run decides."""
        return self.float_bytes <= host.available() // 2

    def matrix(self, *tensors: Tensor) -> Stack:
        self.float_bytes += sum(4 * math.prod(t.shape) for t in tensors if len(t.shape) == 2)
        return Stack(*tensors, keeps_floats=lambda: self.keeps_floats)

    def table(self, tensor: Tensor) -> Stack:
        return Stack(tensor)

    def constant(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def buffer(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

    def read(self, buffer: Floats) -> Floats:
        return buffer

    def write(self, buffer: Floats, values: Floats) -> None:
        buffer[: len(values)] = values

    def allocate(self, states: Sequence[Shape], kvs: Sequence[Shape], kv_type: str) -> Memory:
        own = tuple(HostState(np.zeros(shape, np.float32)) for shape in states)
        return Memory(own, tuple(HostKV(shape, kv_type) for shape in kvs))

    def read_states(self, states: Sequence[State]) -> tuple[Floats, ...]:
        return tuple(state.read() for state in states)

    def program(self) -> Program:
        return Program()

    def vision(self) -> NumpyVision:
        return NumpyVision()

    def wait(self) -> None:
        """Does nothing: this back end has no loading to wait for."""

    def close(self) -> None:
        """Does nothing: NumPy frees an array with its last reference."""
