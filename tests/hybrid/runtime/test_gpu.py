"""Whole models on back end `cuda`."""

import json
import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hybrid.cli import main
from hybrid.engine.draft import Drafting
from hybrid.errors import BackendError
from hybrid.kernels.gpu.device import FEW_ROWS, Device
from hybrid.kernels.reference import NumpyBackend
from hybrid.modelfile.weights import load_weights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.gpu import ENVIRONMENT, NAME, ON_CARD, gpu_backend, gpu_check, tiny_hybrid, triton_mode
from tests.models import build, log_softmax

TOKENS = np.random.default_rng(0).integers(0, 256, 600).tolist()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("tiny"))


def assert_close(logits, expected):
    np.testing.assert_allclose(log_softmax(logits), log_softmax(expected), atol=0.02)


@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_log_probabilities_match_the_oracle(oracle, name):
    expected = np.load(oracle / f"{name}.npz")
    tokens = expected["tokens"].tolist()
    with gpu_backend() as backend:
        runner = Runner(load_weights(oracle / f"{name}.gguf"), backend)
        assert_close(runner.extend(tokens[:69]), expected["logprobs"][68])
        assert_close(runner.extend(tokens[69:70]), expected["logprobs"][69])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "next"])
def test_models_of_odd_sizes_match_transformers(tmp_path, kind):
    sizes = {"hidden_size": 72, "intermediate_size": 50, "num_attention_heads": 2, "head_dim": 24}
    if kind == "next":
        sizes |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    built = build(tmp_path, kind, **sizes)
    expected = built.logprobs(TOKENS[:12])
    with gpu_backend() as backend:
        runner = Runner(load_weights(built.path), backend)
        assert_close(runner.extend(TOKENS[:11]), expected[10])
        assert_close(runner.extend(TOKENS[11:12]), expected[11])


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
            each.advance(TOKENS[:9])
        assert runner.propose(TOKENS[9], 2) == host.propose(TOKENS[9], 2)
        verified = runner.verify(TOKENS[9:12])
        assert_close(verified, host.verify(TOKENS[9:12]))
        runner.commit(1)
        np.testing.assert_array_equal(runner.extend(TOKENS[10:11]), verified[1])


def test_drafts_fit_a_graph_unless_asked_otherwise_or_on_the_cpu():
    weights, runner = SimpleNamespace(config=SimpleNamespace(mtp=False)), SimpleNamespace(on_triton=True)
    default, asked, off = draftings = [
        Drafting(weights, Settings(**chosen)) for chosen in ({}, {"draft_max": 20}, {"draft": "off"})
    ]
    for drafting in draftings:
        drafting.open(runner)
    assert (default.most + 1, asked.most, off.most) == (FEW_ROWS, 20, 0)
    runner.on_triton = False
    assert default.describe()["max"] == 15


def test_the_start_up_check_refuses_a_wrong_kernel(tiny):
    with triton_mode(), mock.patch("hybrid.kernels.gpu.scan.delta"), pytest.raises(BackendError) as refusal:
        FallbackRunner(load_weights(tiny.path), Settings(backend="cuda", threads=1))
    assert "differ from the CPU's" in str(refusal.value)


def test_the_start_up_check_refuses_a_wrong_replay(tiny):
    with gpu_backend() as backend, pytest.raises(BackendError, match="replay differs"):
        backend.device.capture = lambda launches: lambda: None
        gpu_check.check_replay(Runner(load_weights(tiny.path), backend))


def test_the_sample_of_a_mixture_keeps_one_layer_of_each_kind(tmp_path):
    sample = gpu_check.sample_of(load_weights(build(tmp_path, "moe").path))
    assert (sample.config.recurrent, sample.config.experts) == ((True, False), 2)
    with closing(Runner(sample, NumpyBackend())) as runner:
        assert gpu_check.probe(runner).shape == (2, 320)


def test_a_model_that_does_not_fit_is_refused_with_the_figures(tiny):
    with triton_mode(), mock.patch.object(gpu_check, "open_device", return_value=Device()):
        with (
            mock.patch.object(Device, "free_bytes", return_value=1 << 20),
            pytest.raises(BackendError) as error,
        ):
            FallbackRunner(load_weights(tiny.path), Settings(gpu=True))
        assert "the model needs" in str(error.value) and "has 1.0 MiB free" in str(error.value)


def run(model, *flags, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", "run", str(model), "the in", "--raw"]
    flags += ("--json", "-n", "2", "--temperature", "0", "--threads", "1", "--draft", "off")
    return subprocess.run([*command, *flags], env=os.environ | environment, capture_output=True, text=True)


def test_the_command_reports_what_ran_and_no_gpu_never_imports_torch(tiny):
    gpu, cpu = run(tiny.path, "--backend", "cuda", **ENVIRONMENT), run(tiny.path, "--no-gpu", **ENVIRONMENT)
    report = json.loads(gpu.stdout)
    assert report["backend"] == {"requested": "cuda", "ran": NAME, "fell_back": False}
    assert report["used_gpu"] == ON_CARD
    assert report["tokens"] == json.loads(cpu.stdout)["tokens"]
    assert " torch\n" in gpu.stderr and " torch\n" not in cpu.stderr


def test_with_no_card_visible_auto_spares_torch_and_gpu_exits_14(tiny):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    auto, insisting = run(tiny.path, **hidden), run(tiny.path, "--gpu", **hidden)
    assert not json.loads(auto.stdout)["backend"]["fell_back"] and " torch\n" not in auto.stderr
    assert insisting.returncode == 14 and "the GPU cannot be used" in insisting.stderr


def test_the_command_says_that_it_fell_back_and_why(monkeypatch, capsys):
    monkeypatch.setattr("hybrid.runtime.fallback.card_present", lambda: True)
    monkeypatch.setattr(gpu_check, "open_device", mock.Mock(side_effect=RuntimeError("out of memory")))
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["run", "demo", "Hello", "--json", "-n", "1", "--threads", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backend"] == {"requested": "auto", "ran": "cpu", "fell_back": True}
    assert report["fallback_reason"] == "the GPU failed at load: RuntimeError: out of memory"
