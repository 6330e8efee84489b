"""Layouts in circulation give the same model, and what we do not implement is refused by name."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from safetensors.numpy import load_file

from hybrid.convert import convert
from hybrid.convert import tensors as converter
from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import read_gguf
from hybrid.models import describe
from hybrid.models.weights import load_weights, read_weights
from hybrid.runtime import memory
from hybrid.settings import Settings
from tests.support.models import all_logprobs, changed, rewrite, tensor

TOKENS = range(40, 52)
ONES = tensor(np.ones(64))


@pytest.fixture(scope="module")
def dense(mtp_model):
    return mtp_model


@pytest.fixture(scope="module")
def next_(tiny_model):
    return tiny_model("next")


def assert_same(ours, expected):
    assert ours.config == expected.config
    assert ours.tensors.keys() == expected.tensors.keys()
    for name, each in expected.tensors.items():
        np.testing.assert_allclose(ours.tensors[name].floats(), each.floats(), atol=1e-6, err_msg=name)


def merge(tensors, merged, *parts):
    for prefix in [name.removesuffix(f"{parts[-1]}.weight") for name in tensors if f".{parts[-1]}.w" in name]:
        taken = [tensors.pop(f"{prefix}{part}.weight") for part in parts]
        data = np.concatenate([each.data for each in taken], axis=-2)
        tensors[f"{prefix}{merged}.weight"] = replace(taken[0], data=data)


def test_merged_projections_give_the_same_tensors(dense, next_, tiny_model, tmp_path):
    def edit(metadata, tensors):
        merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        merge(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
        merge(tensors, "hc_attn_down_inject", "hc_attn_down", "hc_attn_inject")
        merge(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        assert "blk.0.attn_qkv_gate.weight" in tensors

    for name, built in (("dense", dense), ("next", next_), ("streams", tiny_model("qwen4exp", mtp=True))):
        assert_same(load_weights(rewrite(built.path, tmp_path / name, edit)), load_weights(built.path))


def test_the_legacy_qwen3next_projection_is_taken_apart(next_):
    source, tensors = load_file(next_.folder / "model.safetensors"), {}
    for n in range(3):
        tensors[f"blk.{n}.ssm_in.weight"] = tensor(
            source[f"model.layers.{n}.linear_attn.in_proj_qkvz.weight"]
        )
        tensors |= {f"blk.{n}.attn_qkv.weight": None, f"blk.{n}.attn_gate.weight": None}
    assert_same(read_weights(changed(next_, tensors=tensors)), load_weights(next_.path))


def as_ollama(metadata, tensors):
    del metadata["qwen35.attention.recurrent_layers"], metadata["qwen35.nextn_predict_layers"]
    metadata |= {
        "qwen35.block_count": 4,
        "qwen35.full_attention_interval": 2,  # the list of KV heads comes first
        "qwen35.attention.head_count_kv": [0, 0, 0, 2],
        "qwen35.rope.dimension_sections": [11, 11, 10],
        "qwen35.mrope_sections": [11, 11, 10],
        "qwen35.rope.mrope_interleaved": True,
        "qwen35.ssm.v_head_reordered": True,
        "qwen35.vision.block_count": 12,
        "qwen35.image_token_id": 7,
    }
    own = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }
    for name in list(tensors):
        new = name.replace("ssm_dt.bias", "ssm_dt").replace("blk.4.", "mtp.layers.0.")
        new = re.sub(r"layers\.0\.nextn\.(\w+)", lambda match: own[match[1]], new)
        each = tensors.pop(name)
        tensors[new] = tensor(each.floats() - 1) if re.match("mtp.*norm", new) else each
    tensors |= {"v.blk.0.attn_q.weight": ONES, "v.patch_embed.bias": ONES}


def test_ollamas_layout_gives_the_same_model_and_draft_head(dense, tmp_path, caplog):
    assert_same(load_weights(rewrite(dense.path, tmp_path / "blob", as_ollama)), load_weights(dense.path))
    assert not caplog.records


def test_bundled_tensors_that_make_no_draft_head_do_not_stop_the_model(next_, caplog):
    bundled = dict.fromkeys(
        ["mtp.fc.weight", "mtp.layers.0.attn_norm.weight", "mtp.other"], tensor(np.ones(5))
    )
    assert_same(read_weights(changed(next_, tensors=bundled)), load_weights(next_.path))
    assert "draft head is not used" in caplog.text


def test_value_heads_that_were_not_reordered_are_read_in_their_own_order(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "tiled", lambda name, recipe, options: recipe)
    convert(dense.folder, tmp_path / "grouped")
    assert np.abs(all_logprobs(tmp_path / "grouped", TOKENS) - dense.logprobs(TOKENS)).max() > 0.1
    path = rewrite(
        tmp_path / "grouped", tmp_path / "said", lambda m, _: m.update({"qwen35.ssm.v_head_reordered": False})
    )
    assert np.abs(all_logprobs(path, TOKENS) - dense.logprobs(TOKENS)).max() < 0.001


def test_qwen3next_filed_as_qwen35moe_keeps_its_order_of_heads(next_):
    file = read_gguf(next_.path)
    metadata = {key.replace("qwen3next", "qwen35moe"): value for key, value in file.metadata.items()}
    assert read_weights(
        replace(file, metadata=metadata | {"general.architecture": "qwen35moe"})
    ).config.grouped


@pytest.mark.parametrize("gone", ["blk.4.", "blk.4.nextn.", "blk.4.ffn_up.", "blk.4.nextn.eh_proj."])
def test_a_draft_head_that_is_absent_or_partial_is_left_out(dense, gone, caplog):
    whole = load_weights(dense.path)
    weights = read_weights(
        changed(dense, tensors={name: None for name in whole.file.tensors if gone in name})
    )
    assert not weights.config.mtp
    assert set(weights.tensors) == {name for name in whole.tensors if not name.startswith("blk.4.")}
    assert ("draft head is not used" in caplog.text) == (gone != "blk.4.")


def test_a_draft_head_may_have_its_own_tables_and_borrow_the_last_norm(dense):
    table = tensor(np.ones((320, 64)))
    tensors = {"embed_tokens": table, "shared_head_head": table, "shared_head_norm": None}
    weights = read_weights(changed(dense, tensors={f"blk.4.nextn.{k}.weight": t for k, t in tensors.items()}))
    assert weights.config.mtp
    assert weights.tensors["blk.4.nextn.shared_head_head"].shape == (320, 64)
    assert weights.tensors["blk.4.nextn.embed_tokens"].shape == (320, 64)
    assert weights.tensors["blk.4.nextn.shared_head_norm"].name == "output_norm.weight"


def test_a_last_layer_is_never_taken_for_an_absent_draft_head(dense):
    tensors = {name: None for name in read_gguf(dense.path).tensors if name.startswith("blk.4.")}
    with pytest.raises(ModelError, match="nextn_predict_layers"):
        read_weights(changed(dense, {"qwen35.block_count": 4}, tensors))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen35.rope.scaling.type", "longrope"),
        ("qwen35.rope.scaling.factor", 4.0),
        ("qwen35.rope.scale_linear", 2.0),
        ("qwen35.rope.scaling.attn_factor", 1.2),
        ("qwen35.attention.sliding_window", 128),
        ("qwen35.attention.value_length", 16),
        ("qwen35.attention.scale", 0.5),
        ("qwen35.attention.causal", False),
        ("qwen35.final_logit_softcapping", 30.0),
        ("qwen35.embedding_scale", 12.0),
        ("qwen35.expert_weights_scale", 2.5),
        ("qwen35.expert_weights_norm", False),
        ("qwen35.expert_gating_func", 2),
        ("qwen35.pooling_type", 4),
        ("qwen35.swiglu_clamp_exp", np.array([7.0])),
        ("acme.hadamard.version", 1),
        ("general.type", "adapter"),
        ("qwen35.block_count", 0),
        ("qwen35.block_count", 1 << 20),
        ("qwen35.embedding_length", None),
        ("qwen35.embedding_length", "wide"),
        ("qwen35.attention.head_count", np.array([4, 2, 4, 4])),
        ("qwen35.attention.layer_norm_rms_epsilon", float("nan")),
        ("qwen35.ssm.conv_kernel", 1000),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused_by_name(dense, key, value):
    with pytest.raises(ModelError, match=re.escape(key)):
        read_weights(changed(dense, {key: value}))


def test_keys_that_change_nothing_are_accepted_and_unknown_ones_reported(dense, caplog):
    idle = {
        "rope.scaling.type": "none",
        "rope.scaling.factor": 4.0,
        "attention.sliding_window": 0,
        "mood": "fine",
    }
    weights = read_weights(changed(dense, {f"qwen35.{key}": value for key, value in idle.items()}))
    assert weights.config == load_weights(dense.path).config
    assert [record.getMessage() for record in caplog.records] == [
        "the key qwen35.mood is unknown, and has no effect here"
    ]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("blk.3.attn_q.bias", ONES, "not implemented"),
        ("blk.0.ffn_up.scale", ONES, r"\[64\].*\[1\]"),
        ("blk.4.ffn_up.bias", ONES, "not implemented"),
        ("blk.0.ffn_side.scale", tensor([2]), "not implemented"),
        ("blk.0.attn_qkv_gate.weight", tensor(np.ones((384, 64))), "not implemented"),
        ("cls.output.weight", ONES, "not implemented"),
        ("blk.1.ssm_dt", tensor(np.ones(4)), "twice"),
        ("blk.1.ssm_a", None, "missing"),
        ("blk.2.ffn_down.weight", None, "missing"),
        ("token_embd.weight", None, "missing"),
        ("token_embd.weight", tensor(np.ones((300, 64))), "300 rows"),
        ("blk.2.ffn_down.weight", tensor(np.ones((96, 64))), r"\[96, 64\].*\[64, 96\]"),
        ("output_norm.weight", Tensor("", Type.I32, ONES.data), "I32"),
    ],
)
def test_a_tensor_that_has_no_place_or_does_not_fit_is_refused_by_name(dense, name, value, cause):
    with pytest.raises(ModelError, match=f"{re.escape(name)} .*{cause}"):
        read_weights(changed(dense, tensors={name: value}))


VALUES = st.one_of(
    st.none(),
    st.integers(-1, 130),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.lists(st.integers(0, 4), max_size=6).map(np.array),
    st.lists(st.floats(), max_size=6).map(np.array),
    st.just([np.zeros(2)]),
)
SHAPES = st.lists(st.sampled_from([1, 4, 32, 64, 96]), min_size=1, max_size=3)


@examples(max_examples=300)
@given(data=st.data())
def test_any_keys_and_shapes_are_refused_in_one_line_or_agree(dense, next_, tiny_model, data):
    built = data.draw(st.sampled_from([dense, next_, tiny_model("qwen4exp", mtp=True)]))
    file = read_gguf(built.path)
    metadata = data.draw(st.dictionaries(st.sampled_from(list(file.metadata)), VALUES, max_size=2))
    shapes = data.draw(st.dictionaries(st.sampled_from(list(file.tensors)), SHAPES, max_size=1))
    file = changed(built, metadata, {name: tensor(np.ones(shape)) for name, shape in shapes.items()})
    facts = describe.describe(file)
    assert describe.report(json.loads(json.dumps(facts, allow_nan=False)))
    if facts["problem"]:
        assert facts["problem"].isprintable()
    else:
        weights = read_weights(file)
        assert weights.tensors["blk.0.attn_qkv"].shape == (
            weights.config.conv_channels,
            weights.config.hidden,
        )
        assert memory.plan(weights, Settings()).total > 0
