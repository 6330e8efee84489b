"""The K-quant encoders, and the mixes of types that use them."""

import shutil

import gguf
import numpy as np
import pytest

from hybrid.convert import convert
from hybrid.convert.k_quants import quantize
from hybrid.kernels.tensor import Type, dequantize
from hybrid.modelfile.header import read_gguf
from hybrid.models.weights import load_weights

# llama.cpp's mean squared error on normally distributed weights, over their variance.
THEIR_ERROR = {Type.Q4_K: 0.005083, Type.Q5_K: 0.001304, Type.Q6_K: 0.000315}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
MIXES = ["q4_k_m", "q5_k_m", "q6_k"]


def types(path):
    return {name.removesuffix(".weight"): tensor.type for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.parametrize("kind", THEIR_ERROR, ids=lambda kind: kind.name)
def test_the_error_is_within_two_percent_of_llama_cpps(kind):
    values = np.random.default_rng(0).normal(0, 0.02, (300, 512)).astype(np.float32)  # several tasks' worth
    error = np.square(dequantize(quantize(values, kind), kind) - values).mean() / values.var()
    assert error < 1.02 * THEIR_ERROR[kind]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", THEIR_ERROR, ids=lambda kind: kind.name)
def test_flat_lopsided_tiny_and_huge_blocks_survive(kind):
    noise, spike = np.random.default_rng(0).normal(size=256), np.eye(256)[7]
    rows = [0 * noise, 0 * noise + 3, 0 * noise - 3, noise + 9, noise - 9, spike, -spike, noise * 1e-38]
    values = np.array([*rows, noise * 1e-15, noise * 1e4, np.sign(noise) * 65504], np.float32)
    error = np.abs(dequantize(quantize(values, kind), kind) - values).max(1)
    assert (error <= 0.07 * np.abs(values).max(1) + 1e-14).all()


def test_q4_k_m_gives_more_bits_to_the_tensors_that_llama_cpp_does(tiny_model, tmp_path):
    built = tiny_model(**WIDE)
    convert(built.folder, out := tmp_path / "out.gguf", "q4_k_m")
    found = types(out)
    assert {name for name in found if found[name] == Type.Q6_K} == {
        *("token_embd", "blk.0.attn_qkv", "blk.3.attn_v", "blk.6.attn_qkv", "blk.7.attn_v"),
        *(f"blk.{layer}.ffn_down" for layer in (0, 3, 6, 7)),
    }
    assert (found["blk.1.ffn_down"], found["blk.1.ssm_out"]) == (Type.Q4_K, Type.Q5_0)  # rows of 256, and 128
    assert read_gguf(out).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    ours = load_weights(out).tensors
    for name, exact in load_weights(built.path).tensors.items():
        error = np.square(ours[name].floats() - exact.floats()).mean() / np.square(exact.floats()).mean()
        assert error < 1.5 * THEIR_ERROR[Type.Q4_K], name


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's llama-quantize is not on PATH")
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", WIDE | {"mtp": True, "tie_word_embeddings": False}),
        ("moe", {"hidden_size": 256, "mtp": True}),
        ("moe", {"hidden_size": 256, "head_dim": 64, "num_experts": 8}),
        ("next", {"hidden_size": 256, "moe_intermediate_size": 40}),
        ("llama", {"num_hidden_layers": 19}),
    ],
)
def test_the_mix_is_llama_quantizes(tiny_model, tmp_path, kind, options, mix):
    from bench.divergence import call

    built = tiny_model(kind, **options)
    convert(built.folder, tmp_path / "ours.gguf", mix)
    call("llama-quantize", built.path, tmp_path / "theirs.gguf", mix, 1)
    assert types(tmp_path / "ours.gguf") == types(tmp_path / "theirs.gguf")
