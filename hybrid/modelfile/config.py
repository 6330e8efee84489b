"""Reads a model's sizes and switches from its file's metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.errors import ModelError
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.strings import Strings
from hybrid.modelfile.yarn import Yarn, read_yarn

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
SEEING = ("qwen35", "qwen35moe")  # the architectures that can have a vision encoder
ARCHITECTURES = (*HYBRIDS, "qwen3", "llama")
POOLINGS = {0: None, 1: "mean", 3: "last"}  # by `pooling_type`; 2 is the first token, and 4 a reranker
# Far above any published model. The kernels rely on these bounds.
MAX_HEAD_SIZE, MAX_CONV_TAPS, MAX_EXPERTS, MAX_TOP_K = 1024, 16, 4096, 64


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab: int
    context_length: int
    hidden: int
    eps: float
    recurrent: tuple[bool, ...]  # for each layer: DeltaNet, or attention
    mtp: bool  # a draft head follows the layers
    ffn: int  # the dense FFN's width, or the shared expert's
    # attention
    heads: int
    kv_heads: int
    head_size: int
    rope_size: int
    rope_theta: float
    gated: bool
    qk_norm: bool
    rope_sections: tuple[int, ...] = ()  # the pairs that rotate by a position's time, row and column
    # DeltaNet
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    conv_taps: int = 0
    grouped: bool = False
    # mixture of experts
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    # other uses
    pooling: str | None = None  # "mean" or "last" in an embedding model, which writes no text
    yarn: Yarn | None = None

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size * (2 if self.gated else 1)

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def delta_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.delta_width


def read_config(file: ModelFile) -> Config:
    """Reads and checks the configuration.

    Here `mtp` says only that the file declares an MTP head or has part of one. `weights.gather` finds out
    whether it is whole.
    """
    keys = Keys(file.metadata, read_architecture(file))
    architecture, hybrid = keys.architecture, keys.architecture in HYBRIDS
    if is_head_file(file):
        raise ModelError("this is an MTP draft head, not a model; give it to --draft, beside its model")
    draft_layers = keys.size("nextn_predict_layers", 0, least=0)
    layers = keys.size("block_count", least=0) - draft_layers
    if layers < 1:
        raise ModelError(f"the model has no layers: see {architecture}.block_count")
    if "token_embd.weight" not in file.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    if layers > len(file.tensors):
        raise ModelError(f"{architecture}.block_count gives {layers} layers for {len(file.tensors)} tensors")

    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", hidden // heads, most=MAX_HEAD_SIZE)
    keys.only("attention.value_length", head_size)
    experts = keys.size("expert_count", 0, least=0, most=MAX_EXPERTS) if hybrid else 0
    draft_names = (f"blk.{layers}.nextn.", "mtp.")
    config = Config(
        architecture=architecture,
        vocab=vocabulary_size(file),
        context_length=keys.size("context_length", most=(1 << 31) - 1),
        hidden=hidden,
        eps=keys.positive("attention.layer_norm_rms_epsilon"),
        recurrent=recurrent_layers(keys, layers) if hybrid else (False,) * layers,
        mtp=draft_layers > 0 or any(name.startswith(draft_names) for name in file.tensors),
        ffn=shared_width(keys) if experts else keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        rope_size=keys.size("rope.dimension_count", head_size),
        rope_theta=keys.positive("rope.freq_base", 10_000.0),
        rope_sections=rope_sections(keys) if architecture in SEEING else (),
        gated=hybrid,
        qk_norm=architecture != "llama",
        **(delta_sizes(keys, file) if hybrid else {}),
        experts=experts,
        top_k=keys.size("expert_used_count", most=MAX_TOP_K) if experts else 0,
        expert_ffn=keys.size("expert_feed_forward_length") if experts else 0,
        pooling=read_pooling(keys),
        yarn=read_yarn(keys),
    )
    keys.refuse_the_rest()
    check(config)
    return config


def is_head_file(file: ModelFile) -> bool:
    """Says whether the file holds an MTP block and none of the model's layers, as `mtp-*.gguf` files do."""
    blocks = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    return bool(blocks) and all(f"blk.{block}.nextn.eh_proj.weight" in file.tensors for block in blocks)


def read_architecture(file: ModelFile) -> str:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise ModelError("the key general.architecture is missing, or is not a string")
    if name == "clip":
        raise ModelError(
            "this is a vision projector (mmproj, architecture 'clip'); give the model's own file"
        )
    if name not in ARCHITECTURES:
        raise ModelError(f"the architecture {name!r:.40} is not one of {', '.join(ARCHITECTURES)}")
    if str(file.metadata.get("general.type")) == "adapter":
        raise ModelError("this is a LoRA adapter (general.type), which is not implemented; merge it first")
    return name


def read_pooling(keys: Keys) -> str | None:
    if (kind := keys.size("pooling_type", 0, least=0)) not in POOLINGS:
        raise ModelError(
            f"{keys.architecture}.pooling_type is {kind}; only mean (1) and last-token (3) pooling are "
            "implemented, and no reranker (4)"
        )
    return POOLINGS[kind]


def vocabulary_size(file: ModelFile) -> int:
    rows, tokens = file.tensors["token_embd.weight"].shape[0], file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Strings) and len(tokens) != rows:
        raise ModelError(
            f"the tensor token_embd.weight has {rows} rows, but tokenizer.ggml.tokens has {len(tokens)}"
        )
    return rows


def rope_sections(keys: Keys) -> tuple[int, ...]:
    """Reads the sections under llama.cpp's name or one of Ollama's. Every published model has the default."""
    for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections"):
        sections = keys.get(key, False)
        if isinstance(sections, np.ndarray) and sections.dtype.kind in "iu" and len(sections) >= 3:
            return tuple(sections[:3].tolist())
        if sections is not False:
            raise ModelError(f"{keys.architecture}.{key} must list three or four whole numbers")
    return (11, 11, 10)


def shared_width(keys: Keys) -> int:
    return keys.size("expert_shared_feed_forward_length", 0, least=0) or keys.size("feed_forward_length")


def recurrent_layers(keys: Keys, layers: int) -> tuple[bool, ...]:
    """Says for each layer whether it is DeltaNet. Ollama's files mark those by having no KV heads."""
    kv_heads = keys.get("attention.head_count_kv", 1)
    marked = kv_heads == 0 if isinstance(kv_heads, np.ndarray) and not kv_heads.all() else False
    listed = keys.get("attention.recurrent_layers", marked)
    if listed is False:
        interval = keys.size("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    if not isinstance(listed, np.ndarray) or len(listed) < layers:
        key = "head_count_kv" if listed is marked else "recurrent_layers"
        raise ModelError(f"{keys.architecture}.attention.{key} does not list all {layers} layers")
    return tuple(bool(kind) for kind in listed[:layers])


def delta_sizes(keys: Keys, file: ModelFile) -> dict[str, Any]:
    value_heads = keys.size("ssm.time_step_rank")
    width = keys.size("ssm.inner_size", least=value_heads, most=value_heads * MAX_HEAD_SIZE)
    if width % value_heads:
        raise ModelError(f"ssm.inner_size, {width}, is no multiple of ssm.time_step_rank, {value_heads}")
    # Ollama files Qwen3-Next under `qwen35moe` too, where only its tensors tell.
    is_next = keys.architecture == "qwen3next" or any(
        name.endswith(".ssm_ba.weight") for name in file.tensors
    )
    return {
        "key_heads": keys.size("ssm.group_count"),
        "value_heads": value_heads,
        "key_size": keys.size("ssm.state_size", most=MAX_HEAD_SIZE),
        "value_size": width // value_heads,
        "conv_taps": keys.size("ssm.conv_kernel", least=2, most=MAX_CONV_TAPS),
        "grouped": not keys.size("ssm.v_head_reordered", not is_next, least=0, most=1),
    }


def check(c: Config) -> None:
    if c.heads % c.kv_heads:
        raise ModelError(f"{c.heads} attention heads cannot share {c.kv_heads} KV heads evenly")
    if c.key_heads and c.value_heads % c.key_heads:
        raise ModelError(f"{c.value_heads} DeltaNet value heads cannot share {c.key_heads} key heads evenly")
    if c.rope_size % 2 or c.rope_size > c.head_size:
        raise ModelError(f"rope.dimension_count is {c.rope_size}; it must be even and at most {c.head_size}")
    if c.yarn and c.rope_theta <= 1:
        raise ModelError(f"rope.freq_base is {c.rope_theta}; YaRN needs it to be above 1")
    if c.top_k > c.experts:
        raise ModelError(f"expert_used_count is {c.top_k}, but there are only {c.experts} experts")
