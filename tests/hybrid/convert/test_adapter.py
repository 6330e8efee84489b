"""LoRA adapters, as `peft` saves them, against what `peft` computes with them."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load, save_file

from hybrid.cli import main
from hybrid.convert import convert, convert_mmproj
from hybrid.convert.adapter import base_name
from hybrid.errors import ModelError, UsageError
from hybrid.kernels.tensor import Type
from hybrid.modelfile.header import read_gguf
from tests.support.models import Built, all_logprobs
from tests.support.vision import build_seeing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = list(range(3, 240, 9))
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
CASES = {
    "every projection": ("dense", {"target_modules": "all-linear"}),
    "rsLoRA on DeltaNet": ("dense", {"target_modules": DELTA_NET, "use_rslora": True}),
    "patterns": (
        "dense",
        {"target_modules": DELTA_NET, "rank_pattern": {"out_proj": 2}, "alpha_pattern": {r"1\..*_z": 20}},
    ),
    "tied embedding": ("dense", {"target_modules": ["embed_tokens"]}),
    "tied head": ("dense", {"target_modules": ["lm_head"]}),
    "kept tied": ("dense", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ("dense", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
    "experts": ("moe", {"target_modules": ["shared_expert.up_proj"], "target_parameters": EXPERTS}),
    "grouped heads": ("next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "reordered rotation": ("llama", {"target_modules": ["q_proj", "k_proj"]}),
}


def tuned(built, folder, size=0.1, **options):
    """Saves an adapter with random weights, and returns it with `peft`'s model."""
    model = peft.get_peft_model(copy.deepcopy(built.model), peft.LoraConfig(r=4, lora_alpha=6, **options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                noise = size * torch.randn(parameter.shape, generator=generator)
                parameter.copy_(noise if "lora_" in name else (parameter + noise).half())
    model.save_pretrained(folder)
    return Built(model.eval(), folder, folder.with_suffix(".gguf"))


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.fixture(scope="module")
def adapter(dense_model, tmp_path_factory):
    return tuned(dense_model, tmp_path_factory.mktemp("lora") / "adapter", target_modules="all-linear")


@pytest.fixture
def folder(adapter, tmp_path):
    return shutil.copytree(adapter.folder, tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_what_peft_does(tiny_model, tmp_path, case):
    kind, options = CASES[case]
    base = tiny_model(kind)
    lora = tuned(base, tmp_path / "adapter", **options)
    convert(lora.folder, lora.path, "f32", base=base.folder)
    expected = lora.logprobs(TOKENS)
    assert np.abs(expected - base.logprobs(TOKENS)).max() > 0.1
    np.testing.assert_allclose(all_logprobs(lora.path, TOKENS), expected, atol=2e-3)


def test_experts_that_the_base_stores_fused_are_merged_too(moe_model, tmp_path):
    base = shutil.copytree(moe_model.folder, tmp_path / "base")
    state = {name: t.half() for name, t in moe_model.model.state_dict().items() if name != "lm_head.weight"}
    save_file(state, base / "model.safetensors")
    lora = tuned(moe_model, tmp_path / "adapter", target_modules=[], target_parameters=EXPERTS)
    convert(lora.folder, lora.path, "f32", base=base)
    np.testing.assert_allclose(all_logprobs(lora.path, TOKENS), lora.logprobs(TOKENS), atol=2e-3)


def test_an_adapter_beside_a_whole_model_is_applied_to_it(dense_model, adapter, folder):
    shutil.copytree(dense_model.folder, folder, dirs_exist_ok=True)
    assert base_name(folder) is None
    convert(folder, folder / "out.gguf")
    np.testing.assert_allclose(all_logprobs(folder / "out.gguf", TOKENS), adapter.logprobs(TOKENS), atol=0.05)


def test_an_adapter_runs_on_the_base_that_its_config_or_the_flag_names(dense_model, folder, capsys):
    def divergence(*flags):
        (text := folder.with_name("text")).write_text("In the beginning there was a window.")
        command = [
            "perplexity",
            folder,
            text,
            "--against",
            dense_model.path,
            "--threads",
            1,
            "--json",
            *flags,
        ]
        assert main(list(map(str, command))) == 0
        return json.loads(capsys.readouterr().out)["kl_divergence"]

    by_flag = divergence("--base", dense_model.folder)
    edit_config(folder, base_model_name_or_path=str(dense_model.folder))
    assert divergence() == by_flag > 0.01
    edit_config(folder, lora_alpha=0.0)
    assert divergence() == 0


def test_a_change_too_small_for_bfloat16_is_kept(tiny_model, tmp_path):
    base = tiny_model(dtype="bfloat16")
    lora = tuned(base, tmp_path / "adapter", size=0.007, target_modules=["up_proj"])
    convert(lora.folder, lora.path, base=base.folder)
    ours, before = read_gguf(lora.path).tensors, read_gguf(base.path).tensors
    exact = lora.model.base_model.model.model.layers[0].mlp.up_proj.get_delta_weight("default").detach()
    change = ours["blk.0.ffn_up.weight"].floats() - before["blk.0.ffn_up.weight"].floats()
    assert np.linalg.norm(change - exact.numpy()) < 0.25 * np.linalg.norm(exact)
    assert ours["blk.0.ffn_down.weight"].type == Type.BF16


def test_a_multimodal_models_adapter_reaches_its_text_and_its_vision_encoder(tmp_path):
    base = build_seeing(tmp_path)
    lora = tuned(base, tmp_path / "adapter", target_modules=["in_proj_qkv", "qkv", "linear_fc1"])
    convert(lora.folder, lora.path, base=base.folder)
    np.testing.assert_allclose(all_logprobs(lora.path, TOKENS), lora.logprobs(TOKENS), atol=2e-3)
    assert convert_mmproj(lora.folder, tmp_path / "ours.gguf", base=base.folder)
    lora.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert convert_mmproj(tmp_path / "merged", tmp_path / "theirs.gguf")
    ours, theirs = (read_gguf(tmp_path / name).tensors for name in ("ours.gguf", "theirs.gguf"))
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].floats(), tensor.floats(), atol=1e-6, err_msg=name)


def test_the_adapters_template_comes_before_its_bases(dense_model, folder):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "tuned"}')
    convert(folder, folder / "out.gguf", base=dense_model.folder)
    assert read_gguf(folder / "out.gguf").metadata["tokenizer.chat_template"] == "tuned"


def test_the_config_names_the_base_as_a_folder_or_a_repository(folder, tmp_path):
    (tmp_path / "base").mkdir()
    for name, found in {
        "base": str((tmp_path / "base").resolve()),
        "Org/Model-4B": "hf://Org/Model-4B",
    }.items():
        edit_config(folder, base_model_name_or_path=name)
        assert base_name(folder) == found
    for changes in (
        {"revision": "v2"},
        {"base_model_name_or_path": "/gone/base"},
        {"base_model_name_or_path": None},
    ):
        edit_config(folder, **changes)
        with pytest.raises(UsageError, match="with --base"):
            base_name(folder)


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    edit(tensors := load(path.read_bytes()))
    save_file(tensors, path)


UP = "base_model.model.model.layers.0.mlp.up_proj"
FAULTS = {
    "IA3": lambda f: edit_config(f, peft_type="IA3"),
    "no peft_type": lambda f: edit_config(f, peft_type=None),
    "DoRA": lambda f: edit_config(f, use_dora=True),
    "pissa": lambda f: edit_config(f, init_lora_weights="pissa"),
    "layer_replication": lambda f: edit_config(f, layer_replication=[[0, 2], [1, 3]]),
    "alora_invocation_tokens": lambda f: edit_config(f, alora_invocation_tokens=[5]),
    "use_next_variant": lambda f: edit_config(f, use_next_variant=True),
    "malformed": lambda f: edit_config(f, alpha_pattern={"(": 1}),
    "adapter_config.json is missing": lambda f: (f / "adapter_config.json").unlink(),
    "pickle": lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"),
    "holds no tensors": lambda f: edit_tensors(f, dict.clear),
    "matching lora_A": lambda f: edit_tensors(f, lambda t: t.pop(f"{UP}.lora_B.weight")),
    r"has the shape \[96, 64\]": lambda f: edit_tensors(
        f, lambda t: t.update({f"{UP}.lora_B.weight": torch.ones(90, 4)})
    ),
    "score.weight, which fits nothing": lambda f: edit_tensors(
        f, lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 64)})
    ),
    "not finite": lambda f: edit_tensors(f, lambda t: t[f"{UP}.lora_B.weight"].fill_(torch.nan)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_any_other_adapter_is_refused_by_name(dense_model, folder, cause):
    FAULTS[cause](folder)
    with pytest.raises(ModelError, match=cause):
        convert(folder, folder / "out.gguf", base=dense_model.folder)
    assert not (folder / "out.gguf").exists()


def test_a_base_is_refused_for_a_folder_with_no_adapter(dense_model, tmp_path):
    with pytest.raises(UsageError, match="--base is for a LoRA adapter"):
        convert(dense_model.folder, tmp_path / "out.gguf", base=dense_model.folder)
