"""The whole network against transformers, and against the oracles' recorded answers."""

import shutil
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from hybrid import hub
from tests.support.models import END_OF_TEXT, all_logprobs, log_softmax, open_runner

TOLERANCE = {"numpy": 0.001, "cpu": 0.03}
ODD = {
    "vocab_size": 301,
    "hidden_size": 50,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
}
ODD_DELTA = {"linear_key_head_dim": 20, "linear_value_head_dim": 13, "linear_conv_kernel_dim": 3}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "partial_rotary_factor": 0.25}
YARN["original_max_position_embeddings"] = 512
MODELS = {
    "tied, ratio 1": ("dense", {"linear_num_value_heads": 2}),
    "untied, ratio 2, MTP, BF16": ("dense", {"tie_word_embeddings": False, "mtp": True, "dtype": "bfloat16"}),
    "ratio 3": ("dense", {"linear_num_value_heads": 6}),
    "odd sizes": ("dense", ODD | ODD_DELTA),
    "attention first": (
        "dense",
        {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"], "dtype": "float32"},
    ),
    "moe": ("moe", {"mtp": True}),
    "odd moe": ("moe", ODD | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 19}),
    "next, ratio 3": ("next", {"linear_num_value_heads": 6, "linear_value_head_dim": 16}),
    "flash-next": ("qwen4exp", {"mtp": True}),
    "flash-next, 4-grams in its last layer": (
        "qwen4exp",
        {
            "ngram_size": 4,
            "ple_embed_dim": 60,
            "ple_conv_kernel_size": 2,
            "ple_layer_ids": [2],
            "num_hidden_layers": 2,
        }
        | {"layer_types": ["full_attention", "linear_attention"], "rope_parameters": YARN},
    ),
    "odd qwen4, silu gate": ("qwen4", ODD | ODD_DELTA | {"hc_count": 2, "output_gate_type": None}),
    "llama": ("llama", {"tie_word_embeddings": False}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "qwen3": ("qwen3", {}),
}
ORACLES = {
    "dense.gguf": "dense",
    "dense-merged-mtp.gguf": "dense",
    "dense-hf": "dense",
    "dense-rotated.gguf": "dense",
    "qwen4/exp.gguf": "qwen4/exp",
    "qwen4/exp-merged.gguf": "qwen4/exp",
    "qwen4/exp-hf": "qwen4/exp",
    "qwen4/qwen4-hf": "qwen4/qwen4",
    "moe.gguf": "moe",
    "moe-merged.gguf": "moe",
    "next.gguf": "next",
}
TOKENS = np.random.default_rng(0).integers(0, 300, 70).tolist()
TOKENS[20] = TOKENS[34] = TOKENS[35] = END_OF_TEXT  # which restarts the n-grams
CHUNKINGS = [(70,), (1, 2, 3, 4, 5, 68, 69, 70), (33, 35, 70)]

backends = pytest.mark.parametrize("backend", TOLERANCE)


@pytest.fixture(scope="module", params=MODELS)
def case(request, tiny_model):
    kind, overrides = MODELS[request.param]
    built = tiny_model(kind, **overrides)
    return built.path, built.logprobs(TOKENS)


def assert_matches(path, backend, tokens, expected):
    assert np.abs(all_logprobs(path, tokens, backend) - expected).max() < TOLERANCE[backend]
    with closing(open_runner(path, backend)) as runner:
        for ends in CHUNKINGS:
            runner.reset()
            for start, stop in pairwise((0, *ends)):
                ours = log_softmax(runner.extend(tokens[start:stop]))
                assert np.abs(ours - expected[stop - 1]).max() < TOLERANCE[backend], (start, stop)


@backends
def test_log_probabilities_match_transformers_however_the_prompt_is_chunked(case, backend):
    assert_matches(case[0], backend, TOKENS, case[1])


@backends
@pytest.mark.parametrize("name", ORACLES)
def test_the_oracles_are_reproduced(oracle, name, backend):
    path, expected = hub.resolve(str(oracle / name)), np.load(oracle / f"{ORACLES[name]}.npz")
    tokens = expected["tokens"].tolist()
    assert_matches(path, backend, tokens[:70], expected["logprobs"])

    ours = all_logprobs(path, tokens, backend)[np.arange(699), tokens[1:]]
    assert np.abs(ours - expected["next_logprob"]).max() < TOLERANCE[backend]
    with closing(open_runner(path, backend)) as runner:
        greedy = expected["greedy"].tolist()
        chosen = [runner.extend(tokens[:37]).argmax(), *runner.verify(greedy[:31]).argmax(axis=1)]
        assert chosen == greedy[:32]


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's llama-quantize is not on PATH")
@pytest.mark.parametrize(
    "kind",
    ["Q2_K", "Q3_K_M", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ2_0"],
)
def test_cpu_runs_llama_quantizes_files_about_as_exactly_as_llama_cpp(oracle, tmp_path, kind):
    from bench.divergence import call, floored, llama_logprobs

    path, text = tmp_path / "quantised.gguf", tmp_path / "text"
    call("llama-quantize", oracle / "dense.gguf", path, kind, 1)
    text.write_text(" ".join(map(str, TOKENS * 4)))
    (tokens,), theirs = llama_logprobs("llama-perplexity", path, text, 256, 1, threads=1)
    exact, ours = (all_logprobs(path, tokens, backend)[128:-1] for backend in ("numpy", "cpu"))
    exact, ours, theirs = (np.array([floored(row) for row in rows]) for rows in (exact, ours, theirs))
    ratio = (np.exp(exact) * (exact - ours)).sum() / (np.exp(exact) * (exact - theirs)).sum()
    assert ratio < 1.2  # of the KL divergences from float arithmetic
