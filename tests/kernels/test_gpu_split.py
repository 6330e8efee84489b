"""Models split between a GPU and the host."""

from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import pytest

from hybrid.images import open_image
from hybrid.kernels.ops import EMBEDDED, Step
from hybrid.kernels.reference import NumpyBackend
from hybrid.modelfile.header import read_model
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.vision import VisionModel
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.offload import Placement
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.hybrid.models.test_rotation_and_scales import rotate
from tests.support.gpu import draft_logits, gpu_backend, gpu_load
from tests.support.mock_gpu import NumpyGpu
from tests.support.models import log_softmax, rewrite

TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()


def every_placement(weights):
    c = weights.config
    for layers in range(1, c.layers + 1):
        for experts in range(c.layers - layers, c.layers + 1) if c.experts else [0]:
            yield Placement(c.layers, layers, experts, "output" not in weights.tensors, layers == c.layers)


@pytest.fixture(scope="module")
def built(tiny_model, tmp_path_factory):
    @cache
    def weights(kind):
        if kind == "rotated":
            path = rewrite(weights("dense").file.paths[0], tmp_path_factory.mktemp(kind) / "model", rotate)
            return load_weights(path)
        layers = {"layer_types": ["full_attention", "linear_attention", "full_attention"]}
        options = {"tie_word_embeddings": kind == "dense", "num_hidden_layers": 3} | layers
        return load_weights(tiny_model(kind, mtp=True, **options).path)

    return weights


def converse(runner):
    """Uses every program, and a snapshot."""
    (hidden,) = runner.forward({0: TOKENS[20:]}, "rows")
    results = [runner.logits(hidden).copy()]
    results += [runner.extend(TOKENS[5:9]).copy(), runner.verify(TOKENS[9:12]).copy()]
    runner.keep({0: 2})
    snapshot = runner.snapshot()
    runner.reset()
    runner.extend(TOKENS[20:30])
    runner.restore(snapshot)
    results += [
        draft_logits(runner, TOKENS[11], 3) if runner.mtp else [],
        runner.extend(TOKENS[11:12]).copy(),
    ]
    return [*results, *snapshot.states, *snapshot.segments[0].layers]


@pytest.mark.parametrize("mtp", [False, True])
@pytest.mark.parametrize("kind", ["dense", "moe", "qwen4exp", "rotated"])
def test_every_split_of_one_arithmetic_changes_no_bit(built, kind, mtp):
    weights = built(kind)
    expected = converse(Runner(weights, NumpyBackend(), mtp=mtp))
    for p in every_placement(weights):
        split = gpu_load.split_backend(NumpyGpu(), NumpyBackend(), weights.config, p)
        for found, right in zip(converse(Runner(weights, split, mtp=mtp)), expected, strict=True):
            np.testing.assert_array_equal(found, right, err_msg=str(p))


@pytest.mark.parametrize(
    ("kind", "layers", "experts", "copies"),
    [
        ("dense", 1, 0, "out in"),
        ("moe", 3, 0, "in"),
        ("moe", 2, 1, "in"),
        ("moe", 3, 2, "in out in out in"),
        ("qwen4exp", 3, 1, "in in out in"),
    ],
)
def test_a_boundary_costs_one_copy_each_way(built, kind, layers, experts, copies):
    weights, gpu = built(kind), NumpyGpu()
    p = Placement(3, layers, experts, tied=kind == "dense")
    Runner(weights, gpu_load.split_backend(gpu, NumpyBackend(), weights.config, p)).extend([1])
    assert gpu.copies == copies.split()


@contextmanager
def split_runner(weights, p, mtp=False):
    with gpu_backend() as gpu:
        host = open_host_backend(weights, Settings(threads=1))
        with closing(
            Runner(weights, gpu_load.split_backend(gpu, host, weights.config, p), mtp=mtp)
        ) as runner:
            yield runner


def assert_close(logits, expected, p):
    np.testing.assert_allclose(log_softmax(logits), expected, rtol=0, atol=0.05, err_msg=str(p))


def test_triton_and_the_c_kernels_share_a_mixture_and_its_draft_head(built):
    weights, p = built("moe"), Placement(3, 2, 2)
    with split_runner(weights, p, mtp=True) as runner:
        host = Runner(weights, NumpyBackend(), mtp=True)
        assert_close(runner.extend(TOKENS[:18]), log_softmax(host.extend(TOKENS[:18])), p)
        assert_close(draft_logits(runner, 7, 1), log_softmax(draft_logits(host, 7, 1)), p)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_the_oracle_matches_at_every_split_point(oracle, name):
    weights, expected = load_weights(oracle / f"{name}.gguf"), np.load(oracle / f"{name}.npz")
    tokens = expected["tokens"].tolist()
    for p in every_placement(weights):
        if p.cpu_layers in (0, p.cpu_experts) or not p.cpu_experts:  # the split of layers, or that of experts
            with split_runner(weights, p) as runner:
                assert_close(runner.extend(tokens[:35]), expected["logprobs"][34], p)
                assert_close(runner.extend(tokens[35:36]), expected["logprobs"][35], p)


@pytest.mark.slow
def test_the_vision_oracle_matches_at_every_split_point(oracle):
    """The vision encoder runs on the GPU where all the layers do, and on the host otherwise."""
    folder = oracle / "vision"
    weights, expected = load_weights(folder / "vision.gguf"), np.load(folder / "vision.npz")
    vision = read_mmproj(read_model(folder / "mmproj-vision.gguf"))
    tokens, positions, logprobs, greedy = (
        expected[f"one_image.{name}"] for name in ("tokens", "positions", "logprobs", "greedy")
    )
    image = open_image(folder / "vision-exact.png")
    ids = np.append(np.where(tokens == np.bincount(tokens).argmax(), EMBEDDED, tokens), greedy[0]).astype(
        np.int32
    )
    for p in every_placement(weights):
        with split_runner(weights, p) as runner:
            with pytest.raises(StopIteration) as done:
                work = VisionModel(vision, runner.backend).encode(image)
                while True:
                    next(work)
            for index, rows in enumerate([slice(0, len(tokens)), slice(len(tokens), len(ids))]):
                span = runner.sequence_at(0).step(ids[rows].clip(0), rows.start).spans[0]
                embeddings = None if index else done.value.value
                runner.programs.extend.run(
                    Step(ids[rows], positions.T[rows].astype(np.int32), (span,), embeddings)
                )
                assert_close(runner.backend.read(runner.model.logits[:1])[0], logprobs[index], p)
