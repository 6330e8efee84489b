"""A file with a rotation or scales folded into its weights gives what the plain file does."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from hybrid.errors import ModelError
from hybrid.kernels.ops import EMBEDDED, text_positions
from hybrid.models.weights import load_weights, read_weights
from hybrid.runtime.rows import ImageRows
from tests.support.models import all_logprobs, changed, open_runner, rewrite, tensor

TOKENS = list(range(40, 60))
TOLERANCE = {"numpy": 0.001, "cpu": 0.03}
BLOCK = 32
H = np.array([[(-1) ** (r & c).bit_count() for c in range(BLOCK)] for r in range(BLOCK)]) / BLOCK**0.5
SIGNS = {width: np.random.default_rng(width).choice([-1, 1], width) for width in (64, 96, 128)}
ROTATED = re.compile(r"(.*\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down))|output)\.weight")

backends = pytest.mark.parametrize("backend", TOLERANCE)


def rotate(metadata, tensors):
    """Folds the rotation into each matrix, by the definition: W x = (W s H) (H s x)."""
    names, tied = list(filter(ROTATED.fullmatch, tensors)), "output.weight" not in tensors
    for name in [*names, "token_embd.weight"]:
        w = tensors[name].floats()
        if "ssm_out" in name:  # value head k + 2r moves to 2k + r
            w = w.reshape(len(w), 4, -1)[:, [0, 2, 1, 3]].reshape(w.shape)
        tensors[name] = tensor(((w * SIGNS[w.shape[1]]).reshape(-1, BLOCK) @ H).reshape(w.shape))
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "gdn_v_grouped": True,
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "sign_mode": "explicit",
        "sign_widths": np.int32(list(SIGNS)),
        "sign_values": np.int32(np.concatenate(list(SIGNS.values()))),
    }
    metadata |= {f"prism.hadamard.{key}": value for key, value in keys.items()}


@pytest.fixture(scope="module")
def rotated(mtp_model, tmp_path_factory):
    return replace(mtp_model, path=rewrite(mtp_model.path, tmp_path_factory.mktemp("rotated") / "m", rotate))


@backends
def test_a_rotated_model_gives_the_same_log_probabilities_and_drafts(mtp_model, rotated, backend):
    assert (
        np.abs(all_logprobs(rotated.path, TOKENS, backend) - rotated.logprobs(TOKENS)).max()
        < TOLERANCE[backend]
    )
    drafted = []
    for built in (mtp_model, rotated):
        with closing(open_runner(built.path, backend, mtp=True)) as runner:
            runner.extend(TOKENS)
            runner.draft(7, lambda ids, logits: (drafted.append(logits) or 9, len(drafted) % 2))
    np.testing.assert_allclose(drafted[2:], drafted[:2], atol=TOLERANCE[backend])


def test_a_rotated_output_head_of_its_own_is_read_too(tiny_model, tmp_path):
    built = tiny_model("llama", tie_word_embeddings=False)
    found = all_logprobs(rewrite(built.path, tmp_path / "m", rotate), TOKENS)
    assert np.abs(found - built.logprobs(TOKENS)).max() < 0.001


def test_an_images_rows_are_not_rotated_with_the_tables(mtp_model, rotated):
    embeddings = load_weights(mtp_model.path).tensors["token_embd"].floats()[[5]]
    rows = ImageRows([4, -9, 6], np.int32([4, EMBEDDED, 6]), text_positions(0, 3), embeddings)
    with closing(open_runner(rotated.path)) as runner:
        wanted = runner.verify([4, 5, 6]).copy()
        np.testing.assert_allclose(runner.verify(rows), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", 3),
        ("version", 1),
        ("twist", 0),
        ("block_size", 48),
        ("block_size", 64),
        ("transform", "sequency"),
        ("axis", None),
        ("sign_mode", "random"),
        ("sign_widths", np.int32([64, 224])),
        ("sign_values", np.zeros(288, np.int32)),
        ("weight_names", ["token_embd.weight"]),
        ("weight_names", 3),
        ("inverse_weight_names", ["blk.0.ffn_up.weight"]),
    ],
)
def test_a_rotation_that_we_do_not_know_is_refused_by_its_key(rotated, key, value):
    with pytest.raises(ModelError, match=rf"prism\.hadamard\..*{key}"):
        read_weights(changed(rotated, {f"prism.hadamard.{key}": value}))


@pytest.mark.parametrize("name", ["blk.0.attn_norm", "blk.0.ffn_up", "blk.9.ffn_up"])
def test_a_rotation_that_no_layer_could_apply_is_refused_by_its_tensor(rotated, name):
    with pytest.raises(ModelError, match=name.rpartition(".")[2]):
        read_weights(changed(rotated, {"prism.hadamard.weight_names": [f"{name}.weight"]}))


@backends
def test_scales_multiply_their_tensors_and_each_expert(moe_model, tmp_path, backend):
    def scale(metadata, tensors):
        for index, (name, each) in enumerate(list(tensors.items())):
            if len(each.shape) > 1 and "conv1d" not in name:
                count = each.shape[0] if name.endswith("_exps.weight") else 1
                factors = 2.0 ** ((index + np.arange(count)) % 5 - 2)
                tensors[name] = tensor((each.floats().T / factors).T)
                tensors[name.replace("weight", "scale")] = tensor(factors)
                tensors[name.replace("weight", "input_scale")] = tensor(factors * 7)

    found = all_logprobs(rewrite(moe_model.path, tmp_path / "m", scale), TOKENS, backend)
    assert np.abs(found - moe_model.logprobs(TOKENS)).max() < TOLERANCE[backend]
