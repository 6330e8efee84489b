"""Describes the network once, for every back end.

Each `record` method appends operations to a program, which a back end runs. A model holds weights and
activations; what a conversation has built up is in a `Sequence`.
"""

from dataclasses import dataclass, replace

import numpy as np

from hybrid.kernels.ops import AXES, Attention, Backend, Buffer, Delta, Experts, Matrix, Norm, Program
from hybrid.kernels.split import holder
from hybrid.modelfile.config import Config
from hybrid.modelfile.weights import Weights
from hybrid.models.draft_vocab import DraftVocab, DraftVocabHead
from hybrid.runtime.layout import first_state, kv_index
from hybrid.settings import MAX_DRAFT

VERIFY_ROWS = MAX_DRAFT + 1  # a draft, and the token before it

Matrices = dict[tuple[str, ...], Matrix]  # by the names of their tensors


@dataclass(frozen=True)
class Loader:
    """Hands the tensors under `prefix` to a back end, or to the side of a split one that is to hold them."""

    weights: Weights
    backend: Backend
    matrices: Matrices  # those loaded so far
    prefix: str = ""
    layer: int = 0

    def block(self, layer: int) -> "Loader":
        return replace(self, prefix=f"blk.{layer}.", layer=layer)

    def matrix(self, *names: str) -> Matrix:
        key = tuple(self.prefix + name for name in names)
        if key not in self.matrices:
            self.matrices[key] = holder(self.backend, key[0]).matrix(*(self.weights.tensors[n] for n in key))
        return self.matrices[key]

    def constant(self, name: str) -> Buffer:
        name = self.prefix + name
        return holder(self.backend, name).constant(self.weights.tensors[name].floats().T)

    def norm(self, name: str) -> Norm:
        return Norm(self.constant(name), self.weights.config.eps)

    def frequencies(self) -> Buffer:
        """Gives each rotating pair to one axis: time, row and column take turns while their sections last."""
        c, divisors = self.weights.config, self.weights.tensors.get("rope_freqs")
        frequencies = c.rope_theta ** -(np.arange(0, c.rope_size, 2) / c.rope_size)
        by_axis = np.zeros((AXES, len(frequencies)), np.float32)
        pairs, sections = np.arange(len(frequencies)), np.array(c.rope_sections or (0,) * AXES)
        axes = np.where(pairs // AXES < sections[pairs % AXES], pairs % AXES, 0)
        by_axis[axes, pairs] = frequencies / (divisors.floats() if divisors else 1)
        return holder(self.backend, self.prefix).constant(by_axis)


class Buffers:
    """Activations, [rows, width], shared by all layers."""

    def __init__(self, c: Config, backend: Backend, rows: int) -> None:
        self.x = backend.buffer(rows, c.hidden)  # the residual stream
        self.u = backend.buffer(rows, c.hidden)  # the residual stream, normed
        self.delta_in = backend.buffer(rows, delta_in_width(c))  # q | k | v | gate | beta | alpha
        self.delta_out = backend.buffer(rows, c.delta_width)  # the scan's output, normed and gated
        self.qkv = backend.buffer(rows, c.q_width + 2 * c.kv_width)  # attention's q (with its gate) | k | v
        self.attended = backend.buffer(rows, c.heads * c.head_size)  # attention's output, gated
        self.ffn = backend.buffer(rows, c.ffn)  # SwiGLU's output
        self.route = backend.buffer(rows, c.experts + 1)  # each expert's logit, then the shared one's gate
        self.shared = backend.buffer(rows, c.hidden)  # the shared expert's output
        self.joined = backend.buffer(rows, 2 * c.hidden)  # the draft head's embedding | hidden state


def delta_in_width(c: Config) -> int:
    return c.conv_channels + c.delta_width + 2 * c.value_heads


class DeltaMixer:
    def __init__(self, c: Config, load: Loader) -> None:
        self.norm = load.norm("attn_norm")
        self.project = load.matrix("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
        self.out = load.matrix("ssm_out")
        self.log = load.backend.buffer(VERIFY_ROWS, delta_in_width(c))  # what a commit replays
        self.layer = Delta(
            c.key_heads,
            c.value_heads,
            c.key_size,
            c.value_size,
            c.grouped,
            conv=load.constant("ssm_conv1d"),
            a=load.constant("ssm_a"),
            dt_bias=load.constant("ssm_dt.bias"),
            norm=load.norm("ssm_norm"),
            conv_state=first_state(c, load.layer),
            state=first_state(c, load.layer) + 1,
        )

    def record(self, p: Program, b: Buffers, update: bool, last_row: bool) -> None:
        """x += out · delta(project · norm(x))"""
        projected = b.delta_in if update else self.log
        p.matmul(projected, b.x, self.project, self.norm)
        p.delta(b.delta_out, projected, self.layer, update)
        if last_row:
            p.last_row(b.x, b.delta_out)
        p.matmul(b.x, b.delta_out, self.out, add=True)


class AttentionMixer:
    def __init__(self, c: Config, load: Loader) -> None:
        self.norm = load.norm("attn_norm")
        self.project = load.matrix("attn_q", "attn_k", "attn_v")
        self.out = load.matrix("attn_output")
        self.layer = Attention(
            c.heads,
            c.kv_heads,
            c.head_size,
            c.gated,
            q_norm=load.norm("attn_q_norm") if c.qk_norm else None,
            k_norm=load.norm("attn_k_norm") if c.qk_norm else None,
            frequencies=load.frequencies(),
            kv=kv_index(c, load.layer),
        )

    def record_kv(self, p: Program, b: Buffers) -> None:
        p.matmul(b.qkv, b.x, self.project, self.norm)
        p.append_kv(b.qkv, self.layer)

    def record(self, p: Program, b: Buffers, update: bool, last_row: bool) -> None:
        """x += out · attend(project · norm(x))

        Keys and values are stored even without `update`: later rows overwrite the rejected ones.
        """
        self.record_kv(p, b)
        if last_row:
            p.last_row(b.x, b.qkv)
        p.attend(b.attended, b.qkv, self.layer)
        p.matmul(b.x, b.attended, self.out, add=True)


class Ffn:
    """SwiGLU. In a mixture of experts it is the shared expert, and the routed ones are added to it."""

    def __init__(self, c: Config, load: Loader) -> None:
        self.norm = load.norm("post_attention_norm")
        suffix = "_shexp" if c.experts else ""
        self.gate, self.up, self.down = (
            load.matrix(f"ffn_{part}{suffix}") for part in ("gate", "up", "down")
        )
        self.experts = None
        if c.experts:
            self.router = load.matrix("ffn_gate_inp", "ffn_gate_inp_shexp")
            routed = (load.matrix(f"ffn_{part}_exps") for part in ("gate", "up", "down"))
            self.experts = Experts(c.experts, c.top_k, *routed)

    def record(self, p: Program, b: Buffers) -> None:
        """x += down · (silu(gate · u) * (up · u)), where u = norm(x)"""
        if self.experts is None:
            p.swiglu(b.ffn, b.x, self.gate, self.up, self.norm)
            p.matmul(b.x, b.ffn, self.down, add=True)
            return
        p.norm(b.u, b.x, self.norm)
        p.matmul(b.route, b.u, self.router)
        p.swiglu(b.ffn, b.u, self.gate, self.up)
        p.matmul(b.shared, b.ffn, self.down)
        p.experts(b.x, b.u, b.route, b.shared, self.experts)


class DraftHead:
    """The MTP block. Position i reads token i and the hidden state of position i - 1 (zero for the first)."""

    def __init__(self, c: Config, load: Loader, table: Matrix, b: Buffers) -> None:
        tensors, self.width = load.weights.tensors, c.hidden
        own_table = tensors.get(f"{load.prefix}nextn.embed_tokens")
        self.table = load.backend.table(own_table) if own_table else table
        self.enorm, self.hnorm = load.norm("nextn.enorm"), load.norm("nextn.hnorm")
        self.join = load.matrix("nextn.eh_proj")
        self.mixer, self.ffn = AttentionMixer(c, load), Ffn(c, load)
        self.norm = load.norm("nextn.shared_head_norm")
        self.carry = first_state(c, load.layer)  # holds the last token's hidden state

        head = (
            tensors.get(f"{load.prefix}nextn.shared_head_head")
            or tensors.get("output")
            or tensors["token_embd"]
        )
        vocabulary = DraftVocab(load.weights.file.metadata.get("tokenizer.ggml.tokens", []), c.vocab)
        self.head = DraftVocabHead(load.backend, head, vocabulary, b.u)

    def record_input(self, p: Program, b: Buffers) -> None:
        """x = join · [enorm(table[tokens]) | hnorm(u)], where u holds the hidden states"""
        p.embed(b.x, self.table)
        p.norm(b.joined[:, : self.width], b.x, self.enorm)
        p.norm(b.joined[:, self.width :], b.u, self.hnorm)
        p.matmul(b.x, b.joined, self.join)

    def record_follow(self, p: Program, b: Buffers, hidden: Buffer, update: bool) -> None:
        """Appends the block's keys and values for the rows that the model has just run, and no more."""
        p.shift(b.u, hidden, self.carry, update)
        self.record_input(p, b)
        self.mixer.record_kv(p, b)

    def record_begin(self, p: Program, b: Buffers) -> None:
        """Puts the last token's hidden state in `b.u`, for the first `record_step`."""
        p.shift(b.u, b.x, self.carry, update=False)

    def record_step(self, p: Program, b: Buffers) -> None:
        """Leaves a drafted token's hidden state in `b.u`, for the head and for the next step."""
        self.record_input(p, b)
        self.mixer.record(p, b, update=True, last_row=False)
        self.ffn.record(p, b)
        p.norm(b.u, b.x, self.norm)


class Model:
    def __init__(self, weights: Weights, backend: Backend, mtp: bool, held: Matrices | None = None) -> None:
        """`held` are matrices of an earlier model, which this back end can use as they are."""
        self.matrices = dict(held or {})
        c, load = weights.config, Loader(weights, backend, self.matrices)
        self.pools_rows = c.pooling == "mean"
        self.mixers: list[DeltaMixer | AttentionMixer] = []
        self.ffns: list[Ffn] = []
        for index, recurrent in enumerate(c.recurrent):
            self.mixers.append((DeltaMixer if recurrent else AttentionMixer)(c, load.block(index)))
            self.ffns.append(Ffn(c, load.block(index)))
        tied = "output" not in weights.tensors
        self.norm = load.norm("output_norm")
        self.head = load.matrix("token_embd" if tied else "output")
        self.table = self.head if tied else backend.table(weights.tensors["token_embd"])

        rows = max(backend.max_rows, VERIFY_ROWS)
        self.buffers = Buffers(c, backend, rows)
        self.hidden = backend.buffer(rows, c.hidden)  # the last layer's output, normed
        self.logits = backend.buffer(VERIFY_ROWS, c.vocab)
        self.draft_head = DraftHead(c, load.block(c.layers), self.table, self.buffers) if mtp else None

        self.deltas = [mixer for mixer in self.mixers if isinstance(mixer, DeltaMixer)]

    def record_forward(self, p: Program, update: bool, logits: bool = True) -> None:
        """Records the forward pass.

        With `update`, the states advance and only the last row of span i gets logits, in row i. Without,
        every row gets logits and the states wait for `record_commit`.
        """
        b = self.buffers
        # Past the last mixer's state, earlier rows matter only to a draft head, and to mean pooling.
        narrows = update and not self.draft_head and (logits or not self.pools_rows)
        p.embed(b.x, self.table)
        for mixer, ffn in zip(self.mixers, self.ffns, strict=True):
            mixer.record(p, b, update, last_row=narrows and mixer is self.mixers[-1])
            ffn.record(p, b)
        p.norm(self.hidden, b.x, self.norm)
        if self.draft_head:
            self.draft_head.record_follow(p, b, self.hidden, update)
            if update:
                p.last_row(self.hidden)
        if logits:
            p.matmul(self.logits, self.hidden, self.head)

    def record_commit(self, p: Program) -> None:
        """Advances the states over the first rows of the last pass that left them alone."""
        for mixer in self.deltas:
            p.delta(None, mixer.log, mixer.layer, update=True)
        if self.draft_head:
            p.shift(None, self.hidden, self.draft_head.carry, update=True)
