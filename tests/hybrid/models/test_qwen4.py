"""What Qwen4 adds: state of more kinds, a table that stays in the file, and a draft head over streams."""

import json
import re
import shutil
from contextlib import closing

import numpy as np
import pytest

import hybrid
from hybrid.convert import convert
from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.describe import describe, report
from hybrid.models.vision import VisionModel
from hybrid.models.weights import load_weights, read_weights
from hybrid.runtime import memory
from hybrid.settings import Settings
from tests.support.models import END_OF_TEXT, all_logprobs, changed, log_softmax, open_runner, rewrite, tensor

TOKENS = np.random.default_rng(1).integers(300, size=90).tolist()
TOKENS[50] = END_OF_TEXT
TABLE = "per_layer_token_embd"


@pytest.fixture(scope="module")
def built(tiny_model):
    return tiny_model("qwen4exp", mtp=True)


@pytest.fixture(scope="module")
def tied(built, tmp_path_factory):
    """The model with an indexer that scores every block alike."""
    zeros = {"blk.2.indexer.q_norm.weight": tensor(np.zeros(16))}
    return rewrite(
        built.path, tmp_path_factory.mktemp("tied") / "m", lambda _, tensors: tensors.update(zeros)
    )


@pytest.mark.parametrize("ties", [False, True])
def test_cold_cached_drafted_and_parallel_runs_are_bit_identical(built, tied, ties):
    def drafted(runner, slot):
        found = []
        runner.draft(5, lambda ids, logits: (found.append(logits) or 6, len(found) < 5), slot)
        return found

    cold, other = (open_runner(tied if ties else built.path, "cpu", mtp=True) for _ in range(2))
    wanted, snapshots = cold.extend(TOKENS).copy(), []
    other.forward({0: TOKENS[:40], 1: [9] * 30}, "none", {0: {31: lambda copy: snapshots.append(copy())}})
    other.extend([1, 2, 3])
    other.restore(snapshots[0])  # in the middle of a block
    drafted(other, 0)
    other.forward({1: [3, 4], 0: [*TOKENS[31:38], 1, 2, 3, 4]}, "all")
    other.keep({0: 7, 1: 1})
    for token in TOKENS[38:53]:
        other.extend([token])
    other.restore(other.snapshot(), slot=1)
    np.testing.assert_array_equal(other.extend(TOKENS[53:], slot=1), wanted)
    np.testing.assert_array_equal(drafted(other, 1), drafted(cold, 0))


def test_a_prompt_cached_on_disk_gives_the_same_reply(built, tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    replies = []
    for _ in range(2):
        with hybrid.load(built.path, gpu=False, threads=1) as session:
            replies.append(session.chat("in the " * 200, max_tokens=8, temperature=0, logprobs=1))
    assert replies[0].cached_tokens == 0 and replies[1].cached_tokens > 300
    assert replies[1].choices[0].tokens == replies[0].choices[0].tokens


def test_the_draft_head_computes_what_transformers_does(built):
    import torch
    from safetensors.torch import load_file
    from transformers.modeling_layers import MtpLayerHC

    text, ids, streams = built.model.model, torch.tensor([[*TOKENS[:40], 7]]), []
    parts = (text.layers[2], text.layers[2].self_attn.q_norm, text.hyper_connection_mixer)
    head = MtpLayerHC(text.config, *map(type, parts), layer_idx=2)
    names = {"layers.0": "mtp_block", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    names |= {"fc_embedding": "e_proj", "fc_hidden": "h_proj"}
    own = {
        n[4:]: t.float() for n, t in load_file(built.folder / "model.safetensors").items() if n[:4] == "mtp."
    }
    own = {re.sub("^" + "|^".join(names), lambda m: names[m[0]], name): t for name, t in own.items()}
    for part in ("gate_up", "down"):  # the checkpoint has a matrix for each expert
        halves = ("gate", "up") if part == "gate_up" else (part,)
        experts = (
            torch.cat([own.pop(f"mtp_block.mlp.experts.{e}.{h}_proj.weight") for h in halves])
            for e in range(6)
        )
        own[f"mtp_block.mlp.experts.{part}_proj"] = torch.stack(list(experts))
    head.load_state_dict(own)

    inputs = {}
    hooks = [
        text.hyper_connection_mixer.register_forward_pre_hook(lambda _, args: streams.append(args[0])),
        text.layers[2].register_forward_pre_hook(
            lambda _, args, kwargs: inputs.update(kwargs), with_kwargs=True
        ),
    ]
    with torch.no_grad():
        text(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        previous = torch.cat([torch.zeros_like(streams[0][:, :1]), streams[0][:, :-1]], dim=1)
        rope, mask = inputs["position_embeddings"], inputs["attention_mask"]
        wanted = built.model.lm_head(head(text.embed_tokens(ids), previous, rope, mask, None, None))[0, -1]

    found = np.zeros(320, np.float32)
    with closing(open_runner(built.path, mtp=True)) as runner:
        runner.extend(TOKENS[:40])
        runner.draft(7, lambda ids, logits: (found.put(ids, logits) or 0, False))
    np.testing.assert_allclose(found, wanted.numpy(), atol=1e-3)


def test_an_images_rows_hash_as_its_pad_token(tmp_path):
    import torch

    from hybrid.images import open_image
    from tests.support import vision

    seeing = vision.build_seeing(tmp_path, "qwen4exp")
    image = open_image(vision.saved(vision.noise(256, 256)))
    ids = torch.tensor([[*TOKENS[:7], vision.START, *[vision.PAD] * image.tokens, vision.END, *TOKENS[7:9]]])
    with torch.no_grad():
        kinds = (ids == vision.PAD).int()
        wanted = (
            seeing.model(ids, mm_token_type_ids=kinds, **vision.their_inputs([image])).logits[0, -1].numpy()
        )
    with closing(open_runner(seeing.path)) as runner:
        encoder = VisionModel(read_mmproj(read_gguf(tmp_path / "mmproj-model.gguf")), runner.backend)
        found = vision.prefill(runner, encoder, ids[0].tolist(), vision.PAD, [image], chunk=37)
    np.testing.assert_allclose(found, log_softmax(wanted), atol=0.002)


def test_the_table_counts_as_no_memory_however_large(built):
    huge = Tensor("", Type.IQ4_NL, np.broadcast_to(np.uint8(0), (1 << 34, 18)))
    weights = read_weights(changed(built, tensors={f"{TABLE}.weight": huge}))
    memory.check_fit(weights)
    small, large = (memory.plan(each, Settings(cache_ram=0)) for each in (load_weights(built.path), weights))
    assert large.total == small.total and large.fits
    assert re.search(r"on disk +288\.0 GiB", memory.report(large))
    assert f"{1 << 34} rows that stay in the file" in report(describe(weights.file))


def test_a_table_of_eight_bit_floats_is_read_with_its_scale(built, tmp_path):
    codes = np.random.default_rng(0).integers(64, size=load_weights(built.path).lookups[TABLE].shape)
    narrow = Tensor("", Type.F8_E4M3, (codes | codes % 2 << 7).astype(np.uint8))
    versions = [{"weight": narrow, "scale": tensor([0.3])}, {"weight": tensor(narrow.floats() * 0.3)}]
    paths = [
        rewrite(
            built.path,
            tmp_path / str(i),
            lambda _, t, own=own: t.update({f"{TABLE}.{k}": own[k] for k in own}),
        )
        for i, own in enumerate(versions)
    ]
    np.testing.assert_allclose(*(all_logprobs(path, TOKENS[:9]) for path in paths), atol=1e-4)


@pytest.mark.parametrize(("ratios", "block"), [([0, 0, 0, 0], 4), ([0, 0, 0, 3], 3)])
def test_a_file_whose_converter_lost_the_block_size_is_still_sparse_and_warned_of(
    built, caplog, ratios, block
):
    weights = read_weights(changed(built, {"qwen4exp.attention.compress_ratios": np.int32(ratios)}))
    assert weights.config.index_block == block
    assert "compress_ratios is 0" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hyper_connection.count", 1),
        ("hyper_connection.sinkhorn_iterations", 20),
        ("attention.indexer.top_k", 13),
        ("attention.indexer.key_length", 4),
        ("attention.compress_ratios", np.int32([0, 0, 3, 4])),
        ("ple.layers", np.int32([0, 1])),
        ("ple.layer_multipliers", np.float32([1, 2, 3])),
        ("ple.head_offsets", np.uint64([0, 1, 2, 1 << 40])),
        ("ple.head_vocab_sizes", np.uint64([5, 5, 5])),
        ("ple.shift", 2),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused_by_name(built, key, value):
    with pytest.raises(ModelError, match=re.escape(f"qwen4exp.{key}")):
        read_weights(changed(built, {f"qwen4exp.{key}": value}))


@pytest.mark.parametrize(("key", "value"), [("ple_layer_ids", [1, 2]), ("indexer_kv_heads", 2)])
def test_a_checkpoint_that_we_cannot_run_is_refused_by_its_option(built, tmp_path, key, value):
    config = shutil.copytree(built.folder, tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    with pytest.raises(ModelError, match=key):
        convert(config.parent, tmp_path / "out.gguf")
