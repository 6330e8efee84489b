"""Qwen3.8-Flash-Next (`qwen4exp`) and Qwen4.

They have Qwen3.5's layers, and differ from it in four ways:

    the residual is several streams, which take the place of every norm between the layers
    attention is block-sparse, and an indexer chooses each token's blocks
    DeltaNet's output gate is a sigmoid
    one block may first add embeddings of the last few tokens, from a table that stays in the file
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import ModelError
from hybrid.kernels.ops import AXES, EMBEDDED, Backend, Buffer, Convolution, Indexer, Program
from hybrid.kernels.tensor import Tensor, Type
from hybrid.kernels.weight_types import quantize
from hybrid.modelfile.header import ModelFile, token_id
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.tensors import Tensors
from hybrid.models.builder import Builder
from hybrid.models.config import MAX_CONV_TAPS, MAX_HEAD_SIZE, Config
from hybrid.models.layers.attention import SelfAttention
from hybrid.models.layers.block import Block, Branch, Residual, streams_of
from hybrid.models.layers.delta_net import DeltaNet
from hybrid.models.layers.ffn import feed_forward
from hybrid.models.qwen35 import Qwen35

log = logging.getLogger(__name__)

NGRAM_TABLE = "per_layer_token_embd"
USUAL_BLOCK = 4  # the positions in an indexer's block, in every published model
MAX_STREAMS, MAX_ORDER, MAX_INDEX_HEADS, MAX_BLOCK = 16, 8, 64, 256


@dataclass(frozen=True)
class Ngrams:
    """Says which rows of the n-gram table a token reads: one for each head, those of the bigrams first."""

    layer: int
    multipliers: tuple[int, ...]  # for the token's id, then for each before it
    offsets: tuple[int, ...]  # of each head's rows in the table
    sizes: tuple[int, ...]
    table_shape: tuple[int, int]
    conv_taps: int
    end_token: int  # which ends a document
    image_token: int  # which stands for each row of an image

    @property
    def order(self) -> int:
        return len(self.multipliers)

    def rows(self, ids: NDArray[np.int32]) -> NDArray[np.intp]:
        """Hashes each id but the first `order - 1`, with those before it: [tokens, heads]."""
        ids = np.where(ids == EMBEDDED, self.image_token, np.where(ids < 0, self.end_token, ids))
        windows = np.lib.stride_tricks.sliding_window_view(ids, self.order)[:, ::-1].astype(np.uint64)
        earlier = windows[:, 1:]  # looking back, an end token hides all that came before it
        earlier[np.logical_or.accumulate(earlier == self.end_token, axis=1)] = self.end_token
        hashes = np.bitwise_xor.accumulate(windows * np.array(self.multipliers, np.uint64), axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // (self.order - 1), axis=1)
        return (by_head % np.array(self.sizes, np.uint64)).astype(np.intp) + self.offsets


@dataclass(frozen=True, kw_only=True)
class Qwen4Config(Config):
    stream_rank: int
    sigmoid_gate: bool
    index_heads: int
    index_size: int
    index_block: int  # in positions
    index_budget: int  # the positions in whole blocks that a token attends to
    ngrams: Ngrams | None

    @property
    def lookback(self) -> int:
        return self.ngrams.order - 1 if self.ngrams else 0

    def with_layers(self, layers: Sequence[int]) -> "Qwen4Config":
        n = self.ngrams
        moved = replace(n, layer=layers.index(n.layer)) if n and n.layer in layers else None
        return replace(self, recurrent=tuple(self.recurrent[layer] for layer in layers), ngrams=moved)

    def summary(self) -> dict[str, str]:
        rows = super().summary()
        rows["hidden"] += f", in {self.streams} residual streams"
        rows["attention"] += f"; sparse, over {self.index_budget} tokens in blocks of {self.index_block}"
        if n := self.ngrams:
            rows["n-grams"] = f"of up to {n.order} tokens, in {n.table_shape[0]} rows that stay in the file"
        return rows


class StreamNorm:
    """An RMS norm of each stream alone."""

    def __init__(self, build: Builder, name: str) -> None:
        self.config, self.norms = build.config, build.stream_norms(name)

    def record(self, p: Program, out: Buffer, x: Buffer) -> None:
        c = self.config
        for own_out, own_x, norm in zip(streams_of(c, out), streams_of(c, x), self.norms, strict=True):
            p.norm(own_out, own_x, norm)


class HyperConnection:
    """Mixes the C streams of x into a layer's input u, and adds the layer's output to each.

    n     = norm(x), of each stream alone
    u     = the mean over streams of n * sigmoid(up · silu(down · n / C))
    x[c] += 2 * sigmoid(inject · n / C)[c] * layer(u)
    """

    def __init__(self, c: Qwen4Config, build: Builder, x: Buffer, name: str, writes: bool = True) -> None:
        width = c.streams * c.hidden
        self.x, self.streams, self.rank = x, c.streams, c.stream_rank
        self.norm = StreamNorm(build, f"{name}_norm")
        rows = {f"{name}_down": self.rank} | ({f"{name}_inject": c.streams} if writes else {})
        self.down = build.linear(width, rows)  # with `inject`
        self.up = build.linear(self.rank, {f"{name}_up": width})
        self.normed, self.gates = build.buffer("normed streams", width), build.buffer("stream gates", width)
        self.low = build.buffer("low rank", sum(rows.values()))
        self.activated = build.buffer("low rank, activated", self.rank)
        self.u, self.y = build.buffer("layer input", c.hidden), build.buffer("layer output", c.hidden)

    def record_read(self, p: Program, out: Buffer) -> None:
        self.norm.record(p, self.normed, self.x)
        self.down.record(p, self.low, self.normed)
        p.silu(self.activated, self.low[:, : self.rank], 1 / self.streams)
        self.up.record(p, self.gates, self.activated)
        p.mix_streams(out, self.normed, self.gates)

    def record_open(self, p: Program) -> Branch:
        self.record_read(p, self.u)
        return Branch(self.u, None, out=self.y, add=False, live=(self.x, self.low))

    def record_close(self, p: Program) -> None:
        p.add_streams(self.x, self.y, self.low[:, self.rank :])


class NgramEmbedding:
    """Adds e, a token's rows of the n-gram table, to each stream of x as far as the two agree.

    s[c] = norm(key · e)[c] · norm(x)[c] / sqrt(hidden)
    g[c] = sigmoid(signed square root of s[c]) * (value · e)
    x   += g + silu(conv(norm(g)))
    """

    def __init__(self, c: Config, n: Ngrams, build: Builder, x: Buffer) -> None:
        width, e_width = c.streams * c.hidden, len(n.sizes) * n.table_shape[1]
        self.x, self.width = x, width
        self.project = build.linear(e_width, {"ple_key": width, "ple_value": c.hidden})
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(build, f"ple_norm_{part}") for part in ("key", "query", "conv")
        )
        self.conv = Convolution(
            build.constant(build.floats("ple_conv1d", width, n.conv_taps).T),
            dilation=n.order,
            state=build.state((n.conv_taps - 1) * n.order, width),
        )
        self.e = build.buffer("n-gram rows", e_width)
        self.projected = build.buffer("n-gram keys and value", width + c.hidden)
        self.normed, self.g = build.buffer("normed streams", width), build.buffer("stream gates", width)
        self.verified = build.verify_buffer(width)  # the convolution's input, kept for a commit

    def record(self, p: Program, update: bool) -> None:
        keys, value = self.projected[:, : self.width], self.projected[:, self.width :]
        self.project.record(p, self.projected, self.e)
        self.key_norm.record(p, keys, keys)
        self.query_norm.record(p, self.normed, self.x)
        p.gate_streams(self.g, value, keys, self.normed)
        normed_g = self.normed if update else self.verified
        self.conv_norm.record(p, normed_g, self.g)
        p.convolve(self.x, normed_g, self.g, self.conv, update)

    def record_commit(self, p: Program) -> None:
        p.convolve(None, self.verified, self.verified, self.conv, update=True)


@dataclass(frozen=True)
class NgramBlock(Block):
    embedding: NgramEmbedding

    def record(self, p: Program, update: bool, last_row: bool = False) -> None:
        self.embedding.record(p, update)
        super().record(p, update, last_row)

    def record_commit(self, p: Program) -> None:
        self.embedding.record_commit(p)
        super().record_commit(p)


def indexer(c: Qwen4Config, build: Builder) -> Indexer:
    return Indexer(
        c.index_heads,
        c.index_size,
        c.index_block,
        top=c.index_budget // c.index_block,
        q_norm=build.norm("indexer.q_norm", c.index_size),
        k_norm=build.norm("indexer.k_norm", c.index_size),
        rows=build.kv(c.index_size + AXES),
    )


class Qwen4(Qwen35):
    # llama.cpp has no name for the dense model. `qwen4_moe` has the mathematics of `qwen4_exp`.
    architectures: ClassVar = {"qwen4_exp": "qwen4exp", "qwen4_moe": "qwen4exp", "qwen4": "qwen4"}
    multimodal = ("qwen4exp", "qwen4")
    merged = Qwen35.merged | {
        f"{name}_down_inject": (f"{name}_down", f"{name}_inject") for name in ("hc_attn", "hc_ffn")
    }
    config: Qwen4Config

    def __init__(self, build: Builder, mtp: bool) -> None:
        super().__init__(build, mtp)
        n = self.config.ngrams
        self.ngram_table = build.lookup(NGRAM_TABLE, *n.table_shape) if n else None

    def block(self, build: Builder, x: Buffer, recurrent: bool) -> Block:
        c = self.config
        embedding = (
            NgramEmbedding(c, c.ngrams, build, x) if c.ngrams and c.ngrams.layer == build.layer else None
        )
        layers = (
            HyperConnection(c, build, x, "hc_attn"),
            DeltaNet(c, build, c.sigmoid_gate)
            if recurrent
            else SelfAttention(c, build, self.frequencies, indexer(c, build)),
            HyperConnection(c, build, x, "hc_ffn"),
            feed_forward(c, build),
        )
        return NgramBlock(*layers, embedding) if embedding else Block(*layers)

    def readout(self, build: Builder, x: Buffer, draft: bool) -> Residual:
        return HyperConnection(self.config, build, x, "nextn.hc_head" if draft else "output_hc", writes=False)

    def draft_state(self, x: Buffer, hidden: Buffer) -> Buffer:
        return x

    def look_up(self, backend: Backend, ids: Sequence[NDArray[np.int32]]) -> None:
        n, table = self.config.ngrams, self.ngram_table
        block = n and self.blocks[n.layer]
        assert n and table and isinstance(block, NgramBlock)
        rows = np.concatenate([n.rows(own) for own in ids])
        backend.write(block.embedding.e, table.fetch(rows.ravel()).reshape(len(rows), -1))

    # GGUF files

    @classmethod
    def read_config(cls, keys: Keys, file: ModelFile) -> Config:
        c = super().read_config(keys, file)
        block, budget = index_block(keys, c), keys.size("attention.indexer.top_k")
        if budget % block:
            raise ModelError(f"{c.architecture}.attention.indexer.top_k is {budget}, no multiple of {block}")
        return Qwen4Config(
            **vars(replace(c, streams=keys.size("hyper_connection.count", least=2, most=MAX_STREAMS))),
            stream_rank=keys.size("hyper_connection.low_rank"),
            sigmoid_gate=keys.choice("ssm.output_gate", "sigmoid", "silu", default="sigmoid") == "sigmoid",
            index_heads=keys.size("attention.indexer.head_count", most=MAX_INDEX_HEADS),
            index_size=keys.size("attention.indexer.key_length", least=c.rope_size, most=MAX_HEAD_SIZE),
            index_block=block,
            index_budget=budget,
            ngrams=read_ngrams(keys, file, c),
        )

    @classmethod
    def adapt(cls, c: Config, name: str, tensor: Tensor) -> Tensor:
        if c.yarn and name == "indexer.q_norm":
            return c.yarn.scale_queries(tensor, tensor.shape[0], c.rope_size)
        return super().adapt(c, name, tensor)

    # safetensors checkpoints

    checkpoint_options: ClassVar = {
        "layer_types": ("linear_attention", "full_attention", "indexed_attention"),
        "output_gate_type": ("sigmoid", "silu"),
        "indexer_kv_heads": (1,),
    }
    checkpoint_names: ClassVar = {
        f"{module}.{theirs}": f"{name}_{ours}"
        for module, name in {
            "attn_hyper_connection": "hc_attn",
            "mlp_hyper_connection": "hc_ffn",
            "hyper_connection_mixer": "output_hc",
            "mtp.hyper_connection_mixer": "nextn.hc_head",
        }.items()
        for theirs, ours in {
            "hc_norm": "norm",
            "input_mix_weight_down": "down",
            "input_mix_weight_up": "up",
            "block_inject_weight": "inject",
        }.items()
    } | {
        **{f"self_attn.indexer.{part}_proj": f"indexer.{part}_proj" for part in "qk"},
        **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
        **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
        **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ngram_embedding": NGRAM_TABLE,
    }

    @classmethod
    def checkpoint_keys(
        cls, options: Mapping[str, Any], tensors: Tensors, recurrent: list[bool]
    ) -> dict[str, Any]:
        keys = {
            "hyper_connection.count": options["hc_count"],
            "hyper_connection.low_rank": options["hc_lowrank"],
            "attention.indexer.head_count": options["indexer_n_heads"],
            "attention.indexer.key_length": options["indexer_head_dim"],
            "attention.indexer.top_k": options["indexer_budget"],
            "attention.compress_ratios": [options["indexer_compress_ratio"] * (not r) for r in recurrent],
        }
        if options.get("output_gate_type") != "sigmoid":  # llama.cpp has no key for it
            keys["ssm.output_gate"] = "silu"
        if not (layers := sorted(set(options.get("ple_layer_ids", ())))):
            return keys
        if len(layers) > 1:
            raise ModelError(f"config.json has {len(layers)} ple_layer_ids; only one is implemented")
        heads = (options["ngram_size"] - 1) * options["heads_per_ngram"]
        keys |= {
            "ple.layers": [layers[0] - 1],
            "ple.ngram_size": options["ngram_size"],
            "ple.heads_per_ngram": options["heads_per_ngram"],
            "ple.conv_kernel": options["ple_conv_kernel_size"],
            "ple.eos_token_id": np.ravel(options["eos_token_id"]).tolist()[0],
            "ple.image_token_id": options.get("image_token_id"),
            "embedding_length_per_layer_input": options.get("ple_embed_dim", options["hidden_size"]) // heads,
        }
        for theirs, ours in HASH_CONSTANTS.items():
            name = f"layers.{layers[0] - 1}.ple.ple_embedding.{theirs}"
            if name not in tensors or tensors[name].type != Type.I64:
                raise ModelError(f"the tensor {name} is missing, or does not hold 64-bit integers")
            keys[f"ple.{ours}"] = tensors[name].data.view(np.uint64)
        return keys

    @classmethod
    def checkpoint_tensors(cls, options: Mapping[str, Any], tensors: Tensors) -> Tensors:
        found = Tensors()
        for name, tensor in tensors.items():
            module, _, inner = name.rpartition(".ple.ple_embedding.")
            if name.endswith(".index_qk_proj.weight"):
                size = options["indexer_head_dim"]
                found[name.replace("index_qk", "q")] = tensor.rows(slice(-size))
                found[name.replace("index_qk", "k")] = tensor.rows(slice(-size, None))
            elif not (module and inner in HASH_CONSTANTS):
                found[inner] = tensor
        if "mtp.fc_embedding.weight" in found and "mtp.fc_hidden.weight" in found:
            left, right = found.pop("mtp.fc_embedding.weight"), found.pop("mtp.fc_hidden.weight")
            joined = np.concatenate([left.floats(), right.floats()], axis=1)
            found["mtp.fc.weight"] = Tensor(left.name, left.type, quantize(joined, left.type))
        return found


HASH_CONSTANTS = {  # tensors in a checkpoint, and keys in GGUF
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}


def index_block(keys: Keys, c: Config) -> int:
    """Reads the positions in an indexer's block. Some versions of llama.cpp's converter write 0."""
    ratios = keys.integers("attention.compress_ratios")
    block = keys.size("attention.compress_ratios", most=MAX_BLOCK) if any(ratios) else USUAL_BLOCK
    if not all(ratio or recurrent for ratio, recurrent in zip(ratios, c.recurrent, strict=False)):
        log.warning(
            "%s.attention.compress_ratios is 0 for attention layers, a fault of the file's converter that "
            "would make attention dense; using blocks of %d",
            c.architecture,
            block,
        )
    return block


def read_ngrams(keys: Keys, file: ModelFile, c: Config) -> Ngrams | None:
    if not len(layers := keys.integers("ple.layers", optional=True)):
        return None
    if len(layers) > 1 or not 0 <= layers[0] < c.layers:
        raise ModelError(f"{c.architecture}.ple.layers must name one of the {c.layers} layers")
    order = keys.size("ple.ngram_size", least=2, most=MAX_ORDER)
    heads = (order - 1) * keys.size("ple.heads_per_ngram")
    offsets, sizes = keys.integers("ple.head_offsets", heads), keys.integers("ple.head_vocab_sizes", heads)
    if (table := file.tensors.get(f"{NGRAM_TABLE}.weight")) is None:
        raise ModelError(f"the tensor {NGRAM_TABLE}.weight is missing")
    if not all(
        0 <= first < first + size <= table.shape[0] for first, size in zip(offsets, sizes, strict=True)
    ):
        raise ModelError(
            f"{c.architecture}.ple.head_offsets and head_vocab_sizes do not fit the {table.shape[0]} rows of "
            f"{NGRAM_TABLE}.weight"
        )
    end = keys.size("ple.eos_token_id", least=0)
    return Ngrams(
        layers[0],
        multipliers=tuple(n % 2**64 for n in keys.integers("ple.layer_multipliers", order)),
        offsets=offsets,
        sizes=sizes,
        table_shape=(table.shape[0], keys.size("embedding_length_per_layer_input")),
        conv_taps=keys.size("ple.conv_kernel", least=2, most=MAX_CONV_TAPS),
        end_token=end,
        image_token=keys.size("ple.image_token_id", 0, least=0) or token_id(file, "<|image_pad|>") or end,
    )
