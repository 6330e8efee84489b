"""Whole models on back end `cuda`."""

import ast
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hybrid.cli import main
from hybrid.engine.speculative import Drafting
from hybrid.errors import BackendError
from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Type
from hybrid.models.weights import load_weights
from hybrid.runtime import memory
from hybrid.runtime.fallback import FallbackRunner, StateLost, describe
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.hybrid.models.test_rotation_and_scales import rotate
from tests.support import gpu
from tests.support.gpu import (
    ENVIRONMENT,
    FEW_ROWS,
    NAME,
    ON_GPU,
    CompilationError,
    draft_logits,
    gpu_backend,
    gpu_check,
    gpu_load,
    tiny_hybrid,
    triton_mode,
)
from tests.support.models import log_softmax, rewrite, tensor

scan, attention = gpu.backend.scan, gpu.backend.attention
rows, convolution = gpu.backend.rows, gpu.backend.convolution
TOKENS = np.random.default_rng(0).integers(0, 256, 600).tolist()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("tiny"))


def assert_close(logits, expected):
    np.testing.assert_allclose(log_softmax(logits), log_softmax(expected), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "moe", "next", "dense-rotated", "qwen4/exp"])
def test_log_probabilities_match_the_oracle(oracle, name):
    expected = np.load(oracle / f"{name.removesuffix('-rotated')}.npz")
    tokens = expected["tokens"].tolist()
    with gpu_backend() as backend:
        runner = Runner(load_weights(oracle / f"{name}.gguf"), backend)
        assert_close(runner.extend(tokens[:69]), expected["logprobs"][68])
        assert_close(runner.extend(tokens[69:70]), expected["logprobs"][69])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "next"])
def test_models_of_odd_sizes_match_transformers(tiny_model, kind):
    sizes = {"hidden_size": 72, "intermediate_size": 50, "num_attention_heads": 2, "head_dim": 24}
    if kind == "next":
        sizes |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    built = tiny_model(kind, **sizes)
    expected = built.logprobs(TOKENS[:18])
    with gpu_backend() as backend:
        runner = Runner(load_weights(built.path), backend)
        assert_close(runner.extend(TOKENS[:17]), expected[16])
        assert_close(runner.extend(TOKENS[17:18]), expected[17])


@pytest.fixture(scope="module")
def qwen4(tiny_model):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return tiny_model("qwen4exp", ple_layer_ids=[1], hc_count=2, **heads, **layers)


def test_streams_sparse_attention_and_ngrams_match_transformers_across_a_rejected_draft(qwen4):
    expected = qwen4.logprobs(TOKENS[:22])
    with gpu_backend() as backend:
        runner = Runner(load_weights(qwen4.path), backend)
        assert_close(runner.extend(TOKENS[:20]), expected[19])
        assert_close(runner.verify([TOKENS[20], 1, 2])[0], expected[20])
        runner.keep({0: 1})
        assert_close(runner.extend(TOKENS[21:22]), expected[21])


def test_a_prompt_longer_than_a_step_and_snapshots_that_cross_back_ends(tiny):
    weights, expected = load_weights(tiny.path), tiny.logprobs(TOKENS[:522])
    host = Runner(weights, NumpyBackend())
    with gpu_backend() as backend:
        runner = Runner(weights, backend)
        assert_close(runner.extend(TOKENS[:520]), expected[519])
        host.restore(runner.snapshot())
        assert_close(host.extend(TOKENS[520:521]), expected[520])
        runner.reset()
        runner.restore(host.snapshot())
        assert_close(runner.extend(TOKENS[521:522]), expected[521])


def test_drafting_matches_numpy_and_a_rejected_draft_leaves_no_trace(tiny):
    weights = load_weights(tiny.path)
    host = Runner(weights, NumpyBackend(), "q8_0", mtp=True)
    with gpu_backend() as backend:
        runner = Runner(weights, backend, "q8_0", mtp=True)
        for each in (host, runner):
            each.extend(TOKENS[:9])
        assert_close(*(draft_logits(each, TOKENS[9], 2) for each in (runner, host)))
        verified = runner.verify(TOKENS[9:12])
        assert_close(verified, host.verify(TOKENS[9:12]))
        runner.keep({0: 1})
        np.testing.assert_array_equal(runner.extend(TOKENS[10:11]), verified[1])


def test_streamed_experts_outlive_a_move_from_the_gpu_and_back(tiny_model, monkeypatch):
    built = tiny_model("moe", num_experts=32, num_hidden_layers=1, layer_types=["full_attention"])
    expected = built.logprobs(TOKENS[:3])
    monkeypatch.setattr(memory, "PACKED_SHARE", 0)
    monkeypatch.setattr(gpu_check, "check_against_cpu", lambda *args: None)
    monkeypatch.setattr("hybrid.runtime.fallback.FIRST_RETRY", 0)
    settings = Settings(gpu=True, cpu_experts="all", threads=1)
    with triton_mode(), closing(FallbackRunner(load_weights(built.path), settings)) as runner:
        assert_close(runner.extend(TOKENS[:1]), expected[0])
        with pytest.raises(StateLost):
            runner.attempt("in a test", mock.Mock(side_effect=RuntimeError("CUDA error")))
        assert_close(runner.extend(TOKENS[:2]), expected[1])
        runner.retry_gpu()
        assert_close(runner.extend(TOKENS[2:3]), expected[2])
        assert runner.backend.name == NAME and runner.backend.streaming.misses


def test_drafts_fit_a_graph_unless_asked_otherwise_or_on_the_cpu():
    weights = SimpleNamespace(config=SimpleNamespace(mtp=False), head_file=None)
    runner = SimpleNamespace(on_triton=True)
    default, asked, off = draftings = [
        Drafting(weights, Settings(**chosen)) for chosen in ({}, {"draft_max": 20}, {"draft": "off"})
    ]
    for drafting in draftings:
        drafting.open(runner)
    assert (default.most + 1, asked.most, off.most) == (FEW_ROWS, 20, 0)
    runner.on_triton = False
    assert default.describe()["max"] == 15


FAULTS = {
    "the state is left out of the corrections": (
        scan,
        "errors -= float_dot",
        "errors -= 0 * float_dot",
        "DeltaNet",
    ),
    "the state is left out of the output": (
        scan,
        "o += float_dot(tl.load(keyed",
        "o += 0 * float_dot(tl.load(keyed",
        "DeltaNet",
    ),
    "the state does not decay": (scan, "s[n] * decay", "s[n]", "DeltaNet"),
    "earlier tiles do not fade": (attention, "total * fade[:, None]", "total", "attention in prefill"),
    "decoding stops after one tile": (
        attention,
        "tl.minimum(split * span + span, end)",
        "tl.minimum(split * span + (KEYS if QUERIES == 16 and end > 2048 else span), end)",
        "attention in decoding",
    ),
}


QWEN4_FAULTS = {
    "streams are summed": (rows, "y / STREAMS", "y", "mix of streams"),
    "the convolution is not dilated": (convolution, "TAPS, DILATION)", "TAPS, 1)", "convolution"),
    "the worst blocks are chosen": (attention.indexer, "maximum(dots,", "maximum(-dots,", "sparse attention"),
}


def assert_found(path, folder, patch, module, right, wrong, where):
    """Loads a model with a copy of the module in which `right` has become `wrong`."""
    source, name = inspect.getsource(module), module.__name__.rpartition(".")[2]
    assert source.count(right) == 1
    (folder / "faulty.py").write_text(source.replace(right, wrong))
    with triton_mode():
        spec = importlib.util.spec_from_file_location("faulty", folder / "faulty.py")
        patch.setitem(sys.modules, "faulty", faulty := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(faulty)
        patch.setattr(attention if name == "indexer" else gpu.backend, name, faulty)
        with pytest.raises(BackendError, match=f"the start-up check found its {where}"):
            FallbackRunner(load_weights(path), Settings(backend="cuda", threads=1))


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * bool(i)) for i, name in enumerate(FAULTS)]
)
def test_a_fault_planted_in_a_kernel_fails_the_start_up_check(tiny, tmp_path, monkeypatch, fault):
    assert_found(tiny.path, tmp_path, monkeypatch, *FAULTS[fault])


@pytest.mark.slow
@pytest.mark.parametrize("fault", QWEN4_FAULTS)
def test_a_fault_planted_in_a_kernel_of_qwen4_fails_the_start_up_check(qwen4, tmp_path, monkeypatch, fault):
    assert_found(qwen4.path, tmp_path, monkeypatch, *QWEN4_FAULTS[fault])


def test_a_fault_planted_in_the_rotation_fails_the_start_up_check(dense_model, tmp_path, monkeypatch):
    path = rewrite(dense_model.path, tmp_path / "rotated", rotate)
    assert_found(path, tmp_path, monkeypatch, rows, "even - odd", "odd - even", "rotation")


def test_a_wrong_matmul_fails_the_start_up_check(tiny, monkeypatch):
    monkeypatch.setattr(gpu_check, "probe_alone", lambda runner, sample: iter(()))
    monkeypatch.setattr(gpu.backend.linear, "many_rows", lambda *args: None)
    with triton_mode(), pytest.raises(BackendError, match="found its logits in prefill"):
        FallbackRunner(load_weights(tiny.path), Settings(backend="cuda", threads=1))


def test_a_compile_error_keeps_its_cause():
    inner = CompilationError("def kernel(x):\n    y = x + z", ast.parse("z").body[0], "z is not\ndefined")
    outer = CompilationError("def caller(x):\n    kernel(x)", ast.parse("kernel").body[0], None)
    outer.__cause__ = inner
    assert describe(outer) == "CompilationError, from CompilationError: z is not defined"


def test_the_start_up_check_refuses_a_wrong_replay(tiny):
    with gpu_backend() as opened, pytest.raises(BackendError, match="replay differs"):
        opened.device.capture = lambda launches: lambda: None
        gpu_check.check_replay(Runner(load_weights(tiny.path), opened))


def test_the_sample_has_a_layer_for_each_mixer_and_weight_type_and_runs(moe_model, monkeypatch):
    monkeypatch.setattr(gpu_check, "SAMPLE_FFN", 32)
    weights = load_weights(moe_model.path)
    assert gpu_check.sample_layers(weights) == [0, 3]
    odd = {"blk.2.ssm_out": tensor(weights.tensors["blk.2.ssm_out"].floats(), Type.Q4_0)}
    sample = gpu_check.sample_of(replace(weights, tensors=weights.tensors | odd))
    assert (sample.config.recurrent, sample.config.experts) == ((True, True, False), 2)
    assert sample.tensors["blk.1.ssm_out"].type == Type.Q4_0
    assert Runner(sample, NumpyBackend()).extend([1, 2]).shape == (320,)


def run(model, *flags, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", "run", str(model), "the in", "--raw"]
    flags += ("--json", "-n", "2", "--temperature", "0", "--threads", "1", "--draft", "off")
    return subprocess.run([*command, *flags], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_reports_what_ran_and_no_gpu_never_imports_torch(tiny):
    gpu, cpu = run(tiny.path, "--backend", "cuda", **ENVIRONMENT), run(tiny.path, "--no-gpu", **ENVIRONMENT)
    report = json.loads(gpu.stdout)
    assert report["backend"] == {"requested": "cuda", "ran": NAME, "fell_back": False}
    assert report["used_gpu"] == ON_GPU
    assert report["tokens"] == json.loads(cpu.stdout)["tokens"]
    assert " torch\n" in gpu.stderr and " torch\n" not in cpu.stderr


def test_with_no_gpu_visible_auto_spares_torch_and_gpu_exits_14(tiny):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    auto, insisting = run(tiny.path, **hidden), run(tiny.path, "--gpu", **hidden)
    assert not json.loads(auto.stdout)["backend"]["fell_back"] and " torch\n" not in auto.stderr
    assert insisting.returncode == 14 and "the GPU cannot be used" in insisting.stderr


def test_the_command_says_that_it_fell_back_and_why(monkeypatch, capsys):
    monkeypatch.setattr("hybrid.runtime.devices.gpu_present", lambda: True)
    monkeypatch.setattr(gpu_load, "open_device", mock.Mock(side_effect=RuntimeError("out of memory")))
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["run", "demo", "Hello", "--json", "-n", "1", "--threads", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backend"] == {"requested": "auto", "ran": "cpu", "fell_back": True}
    assert report["fallback_reason"] == "the GPU failed at load: RuntimeError: out of memory"
