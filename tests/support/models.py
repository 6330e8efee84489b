"""Tiny transformers models with random weights, as safetensors models and as GGUF files."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest

from hybrid.convert import convert
from hybrid.convert.vocabulary import PRE_TOKENIZERS
from hybrid.errors import BackendError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.kernels.weight_types import quantize
from hybrid.measure.perplexity import logprobs
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.strings import Strings
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MOE = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
STREAMS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 8,  # so that few blocks score 0, where transformers breaks ties in no fixed way
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
    "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
END_OF_TEXT = 260  # in `write_tokenizer`'s vocabulary
NGRAMS = {
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": END_OF_TEXT,
}
KINDS = {
    "qwen4exp": ("Qwen4ExpForCausalLM", HYBRID | MOE | STREAMS | NGRAMS),
    "qwen4": ("Qwen4ForCausalLM", HYBRID | STREAMS),
    "dense": ("Qwen3_5ForCausalLM", HYBRID),
    "moe": ("Qwen3_5MoeForCausalLM", HYBRID | MOE),
    "next": ("Qwen3NextForCausalLM", HYBRID | MOE),
    "llama": ("LlamaForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {}),
}


@dataclass(frozen=True)
class Built:
    model: Any  # transformers', in float32
    folder: Path  # the safetensors model
    path: Path  # the GGUF file

    def logprobs(self, tokens):
        """transformers' log-probabilities after each token, [tokens, vocab]."""
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def build(folder, kind="dense", mtp=False, dtype="float16", **overrides):
    """`overrides` go to transformers' configuration. The weights are exact in `dtype`."""
    import torch
    import transformers
    from safetensors.torch import load, save_file

    torch.set_num_threads(1)  # more would spin on the cores of the other workers
    name, sizes = KINDS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**COMMON | sizes | overrides)).eval()
    model.config._experts_implementation = "eager"  # the default refuses odd sizes
    generator = torch.Generator().manual_seed(0)

    def random(name, like):
        """Large enough that every part of the network shows in the output."""
        values = torch.randn(like.shape, generator=generator)
        if like.ndim > 1:
            values *= like.shape[-1] ** -0.5 * (2 if "embed" in name or "lm_head" in name else 1)
        elif name.endswith(("A_log", "dt_bias")):
            values -= 1
        else:
            values = 0.2 * values + like.round()  # a norm starts at 0 or at 1
        return values.to(getattr(torch, dtype))

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(random(name, parameter))
    source = Path(folder) / "source"
    transformers.logging.disable_progress_bar()
    model.save_pretrained(source)
    tensors = load((source / "model.safetensors").read_bytes())  # Windows cannot replace a mapped file
    if mtp:  # transformers has no MTP block, so it is shaped after the last layer
        last, width = f"model.layers.{model.config.num_hidden_layers - 1}.", model.config.hidden_size
        like = {name.replace(last, "mtp.layers.0."): t for name, t in tensors.items() if last in name}
        norm = tensors.get("model.norm.weight", torch.zeros(width))
        if streams := getattr(model.config, "hc_count", 0):
            like |= {f"mtp.{n[6:]}": t for n, t in tensors.items() if n.startswith("model.hyper_connection")}
            like |= {f"mtp.fc_{part}.weight": torch.empty(width, width) for part in ("embedding", "hidden")}
            like["mtp.pre_fc_norm_embedding.weight"] = norm
            like["mtp.pre_fc_norm_hidden.weight"] = torch.zeros(streams * width)
        else:
            like |= {
                f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
            }
            like["mtp.fc.weight"] = torch.empty(width, 2 * width)
        tensors |= {name: random(name, tensor) for name, tensor in like.items()}
    tensors = {
        name: t.to(getattr(torch, dtype) if t.is_floating_point() else t.dtype, copy=True)
        for name, t in tensors.items()
    }
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    write_tokenizer(source)
    convert(source, Path(folder) / "model.gguf")
    return Built(model, source, Path(folder) / "model.gguf")


def write_tokenizer(folder):
    """The 256 bytes, a few merges, and Qwen's control tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    pattern = next(steps[0] for steps, name in PRE_TOKENIZERS.items() if name == "qwen35")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def tensor(values, kind=Type.F32):
    return Tensor("", kind, quantize(np.ascontiguousarray(values, np.float32), kind))


def write(path, metadata, tensors):
    """Metadata as `read_gguf` gives it, and `Tensor`s by name."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            element = gguf.GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, element)
            continue
        value = list(value) if isinstance(value, Strings) else value
        unsigned = type(value) is int and value >= 0
        kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, each in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(each.data).view(np.int8), each.shape, each.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite(source, out, edit):
    """Copies a GGUF file, after `edit(metadata, tensors)` has changed the two dictionaries in place."""
    file = read_gguf(source)
    metadata, tensors = dict(file.metadata), dict(file.tensors)
    edit(metadata, tensors)
    return write(out, metadata, tensors)


def changed(built, metadata=(), tensors=()):
    """The model's header with some entries replaced; None removes one."""
    file = read_gguf(built.path)
    metadata, tensors = (
        {key: value for key, value in (dict(old) | dict(new)).items() if value is not None}
        for old, new in ((file.metadata, metadata), (file.tensors, tensors))
    )
    return replace(
        file, metadata=metadata, tensors={name: replace(t, name=name) for name, t in tensors.items()}
    )


def all_logprobs(path, tokens, backend="numpy"):
    """Ours after each token, [tokens, vocab]."""
    with closing(open_runner(path, backend)) as runner:
        return np.array(list(logprobs(runner, list(tokens))))


def open_runner(path, backend="numpy", mtp=False):
    weights = load_weights(path)
    try:
        opened = open_host_backend(
            weights, Settings(backend=backend, threads=1 if backend == "cpu" else None)
        )
    except BackendError as error:
        pytest.skip(str(error))
    assert opened.name == backend
    return Runner(weights, opened, mtp=mtp)


def likeliest(runner, token, count, slot=0):
    """The MTP head's likeliest `count` tokens after `token`."""
    left = iter(range(count - 1, -1, -1))
    return runner.draft(token, lambda ids, logits: (int(ids[logits.argmax()]), next(left) > 0), slot)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
