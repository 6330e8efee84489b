import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file, save_file

from hybrid.convert import convert
from hybrid.errors import ModelError, UsageError
from hybrid.kernels.tensor import Type
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.strings import Strings
from hybrid.models.weights import load_weights
from tests.support.models import KINDS, TEMPLATE, all_logprobs, build, write_tokenizer


@pytest.fixture(scope="module")
def moe(tiny_model):
    return tiny_model("moe", mtp=True, dtype="bfloat16", shared_expert_intermediate_size=40)


@pytest.fixture
def folder(moe, tmp_path):
    return shutil.copytree(moe.folder, tmp_path / "source")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, changes):
    tensors = load((folder / "model.safetensors").read_bytes()) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def stored(path):
    return {name: (t.type, t.shape, t.data.tobytes()) for name, t in read_gguf(path).tensors.items()}


def test_the_result_is_what_llama_cpps_converter_made(oracle, tmp_path):
    convert(oracle / "dense-hf", tmp_path / "out.gguf", "f16")
    ours, theirs = read_gguf(tmp_path / "out.gguf"), read_gguf(oracle / "dense.gguf")
    assert {n: t.type for n, t in ours.tensors.items()} == {n: t.type for n, t in theirs.tensors.items()}
    for name, each in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[name].floats(), each.floats(), rtol=1e-6, err_msg=name)
    for key in (key for key in theirs.metadata if not key.startswith("general.")):
        a, b = (
            list(v) if isinstance(v, Strings | np.ndarray) else v
            for v in (ours.metadata[key], theirs.metadata[key])
        )
        assert a == b, key


def test_without_a_type_every_matrix_keeps_its_bits(moe):
    weights, source = load_weights(moe.path), load_file(moe.folder / "model.safetensors")
    assert weights.config.mtp
    assert {each.type for each in weights.tensors.values()} == {Type.BF16, Type.F32}
    for ours, theirs in (("token_embd", "model.embed_tokens"), ("blk.4.nextn.eh_proj", "mtp.fc")):
        assert np.array_equal(weights.tensors[ours].floats(), source[f"{theirs}.weight"].float())
    enorm = source["mtp.pre_fc_norm_embedding.weight"].float() + 1
    assert np.array_equal(weights.tensors["blk.4.nextn.enorm"].floats(), enorm)


def test_the_published_layout_gives_its_text_part(moe, folder, tmp_path):
    """Multimodal, sharded, and with each layer's experts fused, as the model itself holds them."""
    text = json.loads((folder / "config.json").read_bytes())
    config = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {"hidden_act": "gelu"}}
    (folder / "config.json").write_text(json.dumps(config))
    state = {name: t.bfloat16() for name, t in moe.model.state_dict().items() if name != "lm_head.weight"}
    assert "model.layers.0.mlp.experts.gate_up_proj" in state
    tensors = {name.replace("model.", "model.language_model."): t for name, t in state.items()}
    tensors |= {name: t for name, t in load_file(moe.folder / "model.safetensors").items() if "mtp" in name}
    tensors["model.visual.patch_embed.proj.weight"] = torch.zeros(2, 3, 2, 4, 4)
    shards = {
        name: f"model.safetensors-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)
    }
    for shard in set(shards.values()):
        save_file({name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    convert(folder, tmp_path / "out.gguf")
    assert stored(tmp_path / "out.gguf") == stored(moe.path)
    (folder / shard).unlink()
    with pytest.raises(ModelError, match=f"{shard} is missing"):
        convert(folder, tmp_path / "out.gguf")


@pytest.mark.parametrize(("kind", "error"), [("f32", 0), ("f16", 1e-6), ("q8_0", 0.005), ("q4_0", 0.13)])
def test_each_type_stays_within_its_rounding(moe, tmp_path, kind, error, caplog):
    convert(moe.folder, tmp_path / "out.gguf", kind)
    ours = load_weights(tmp_path / "out.gguf").tensors
    for name, exact in load_weights(moe.path).tensors.items():
        assert np.abs(ours[name].floats() - exact.floats()).max() <= error * np.abs(exact.floats()).max(), (
            name
        )
    assert ours["blk.0.ffn_up_exps"].type.name == kind.upper()
    assert ours["token_embd"].type.name == kind.upper().replace("Q4", "Q8")
    assert ours["blk.0.ffn_gate_inp"].type == Type.F32
    assert ("ffn_down_shexp, stay F16" in caplog.text) == kind.startswith("q")


def test_a_multimodal_model_saved_by_transformers_gives_its_text_model(tmp_path):
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    built = build(tmp_path, dtype="bfloat16")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = built.model.config.to_dict() | {"tie_word_embeddings": False}
    model = Qwen3_5ForConditionalGeneration(
        Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    )
    model.model.language_model.load_state_dict(built.model.model.state_dict())
    model.bfloat16().save_pretrained(tmp_path / "published", max_shard_size="100KB")
    write_tokenizer(tmp_path / "published")
    convert(tmp_path / "published", tmp_path / "out.gguf")
    assert stored(tmp_path / "out.gguf") == stored(built.path)


@pytest.mark.parametrize("fault", [None, torch.ones(3, 3)])
def test_a_faulty_draft_head_is_left_out_with_a_warning(moe, folder, tmp_path, fault, caplog):
    edit_tensors(folder, {"mtp.fc.weight": fault})
    convert(folder, tmp_path / "out.gguf")
    assert "eh_proj" in caplog.text
    assert stored(tmp_path / "out.gguf") == {n: t for n, t in stored(moe.path).items() if "blk.4." not in n}
    assert read_gguf(tmp_path / "out.gguf").metadata["qwen35moe.block_count"] == 4


def test_end_tokens_sampling_and_template_are_carried_over(folder, tmp_path):
    edit_json(folder / "generation_config.json", eos_token_id=[262, 260], temperature=0.5, top_k=20)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": TEMPLATE}])
    convert(folder, tmp_path / "out.gguf")
    keys = read_gguf(tmp_path / "out.gguf").metadata
    assert list(keys["tokenizer.ggml.eos_token_ids"]) == [262, 260]
    assert list(keys["tokenizer.ggml.tokens"])[keys["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert list(keys["tokenizer.ggml.token_type"][259:268]) == [1, 3, 3, 3, 4, 4, 4, 4, 5]
    assert (keys["general.sampling.temp"], keys["general.sampling.top_k"]) == (0.5, 20)
    assert keys["tokenizer.chat_template"] == TEMPLATE and keys["tokenizer.ggml.add_eos_token"] is False


UP = "model.layers.0.mlp.experts.3.up_proj.weight"
FAULTS = {
    "gemma": lambda f: edit_json(f / "config.json", model_type="gemma"),
    "rope_type to 'linear'": lambda f: edit_json(f / "config.json", rope_scaling={"type": "linear"}),
    "quantization_config": lambda f: edit_json(f / "config.json", quantization_config={"bits": 4}),
    "hidden_act": lambda f: edit_json(f / "config.json", hidden_act="gelu"),
    "sliding_attention": lambda f: edit_json(f / "config.json", layer_types=["sliding_attention"] * 4),
    "hidden_size": lambda f: edit_json(f / "config.json", hidden_size="wide"),
    "implies": lambda f: edit_json(f / "config.json", linear_value_head_dim=16),
    "lm_head.weight is missing": lambda f: edit_json(f / "config.json", tie_word_embeddings=False),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "tokenizer.json is missing": lambda f: (f / "tokenizer.json").unlink(),
    "malformed": lambda f: edit_json(f / "tokenizer.json", model=3),
    "Lowercase": lambda f: edit_json(f / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "Metaspace": lambda f: edit_json(f / "tokenizer.json", pre_tokenizer={"type": "Metaspace"}),
    "cut short": lambda f: (p := f / "model.safetensors").write_bytes(p.read_bytes()[:-9]),
    "LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    "q_proj.bias": lambda f: edit_tensors(f, {"model.layers.3.self_attn.q_proj.bias": torch.ones(4)}),
    "output_norm.weight is missing": lambda f: edit_tensors(f, {"model.norm.weight": None}),
    "expert 3 is missing": lambda f: edit_tensors(f, {UP: None}),
    "is I8": lambda f: edit_tensors(f, {UP: torch.ones(32, 64, dtype=torch.int8)}),
    "values that F16 cannot": lambda f: edit_tensors(f, {UP: torch.full((32, 64), 1e6)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_model_that_cannot_be_converted_is_refused_and_nothing_lost(folder, tmp_path, cause):
    FAULTS[cause](folder)
    (tmp_path / "out.gguf").write_bytes(b"GGUF from before")
    with pytest.raises(ModelError, match=cause):
        convert(folder, tmp_path / "out.gguf", "f16")
    assert (tmp_path / "out.gguf").read_bytes() == b"GGUF from before"
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out.gguf"}


def test_a_file_of_another_kind_is_not_overwritten(folder):
    with pytest.raises(UsageError, match="not a GGUF"):
        convert(folder, folder / "model.safetensors")


def test_converting_needs_no_torch(moe, tmp_path):
    script = "import sys, pathlib; sys.modules['torch'] = None; from hybrid.convert import convert; "
    script += "convert(*map(pathlib.Path, sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", script, moe.folder, tmp_path / "out.gguf"], check=True)
    assert stored(tmp_path / "out.gguf") == stored(moe.path)


@pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp's llama-perplexity is not on PATH"
)
@pytest.mark.parametrize(
    ("kind", "stored_as"),
    [
        *((kind, "f32") for kind in KINDS if kind != "qwen4"),  # llama.cpp has no such architecture yet
        *(("dense", each) for each in ("f16", "bf16", "q8_0", "q4_0")),
    ],
)
def test_llama_cpp_loads_the_result_and_agrees(tmp_path, kind, stored_as):
    from bench.divergence import call, llama_logprobs

    sizes = {"ple_embed_dim": 64, "indexer_head_dim": 32} if kind == "qwen4exp" else {}  # as llama.cpp needs
    built = build(tmp_path, kind, mtp=kind in ("dense", "moe", "next"), dtype="float32", **sizes)
    convert(built.folder, built.path, stored_as)
    text, widened = tmp_path / "text", tmp_path / "f32.gguf"
    text.write_text("Pack my box with five dozen liquor jugs in the morning. " * 12)
    windows, direct = llama_logprobs("llama-perplexity", built.path, text, 256, 1, threads=1)
    ours = all_logprobs(built.path, windows[0])[128:-1]
    assert (ours.argmax(1) == direct.argmax(1)).mean() > 0.7

    # It rounds its activations to suit the weights, so the close comparison is on its own F32 copy.
    call("llama-quantize", "--allow-requantize", built.path, widened, "F32", 1)
    _, theirs = llama_logprobs("llama-perplexity", widened, text, 256, 1, threads=1)
    assert np.abs(ours - theirs)[ours > -8].mean() < 0.005
