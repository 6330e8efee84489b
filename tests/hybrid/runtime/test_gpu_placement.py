"""Placements of the published shapes, and a GPU that counts their bytes."""

import json
from dataclasses import replace
from functools import cache

import pytest

from hybrid import host
from hybrid.cli import main
from hybrid.errors import BackendError, UsageError
from hybrid.kernels import reference
from hybrid.kernels.tensor import Tensor
from hybrid.runtime import devices, fallback, memory
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.offload import DRIVER_BYTES, OVERHEAD, SPARE_BYTES, Needs, place
from hybrid.settings import Settings
from hybrid.validate import check_settings
from tests.support import mock_gpu
from tests.support.gpu import backend, gpu_check, gpu_load

GIB = 1 << 30
published = cache(mock_gpu.published)


def placed(name, gib, context=32_768, vision=0, **settings):
    return place(published(name), Settings(**settings), Needs(context, False, vision), gib * GIB)


@pytest.mark.parametrize(("gib", "layers"), [(8, range(21, 27)), (12, range(36, 42)), (16, range(51, 58))])
def test_a_dense_model_fills_the_gpu_with_its_head_and_last_layers(gib, layers):
    p = placed("27b", gib)
    assert p.gpu_layers in layers and (gib - 0.4) * GIB < p.gpu_bytes <= gib * GIB
    assert p.on_gpu("output") and p.on_gpu("blk.63.ffn_up") and not p.on_gpu("blk.0.ffn_up")
    assert not p.on_gpu("token_embd")
    with pytest.raises(
        BackendError, match=f"{p.gpu_layers + 1} of the model's 64 layers need .* has {gib}.0 GiB"
    ):
        placed("27b", gib, gpu_layers=p.gpu_layers + 1)


@pytest.mark.parametrize(("gib", "layers"), [(8, range(28, 33)), (12, range(19, 24)), (16, range(10, 15))])
def test_a_mixture_leaves_only_routed_experts_on_the_cpu(gib, layers):
    p = placed("35b-a3b", gib)
    assert p.gpu_layers == 40 and p.cpu_experts in layers and (gib - 0.6) * GIB < p.gpu_bytes <= gib * GIB
    assert all(
        n.endswith("_exps") or n == "token_embd" for n in filter(p.on_cpu, published("35b-a3b").tensors)
    )


@pytest.mark.parametrize(("name", "layers"), [("27b", 64), ("35b-a3b", 40)])
def test_24_gb_hold_either_model_and_a_vision_encoder_displaces_nothing(name, layers):
    assert placed(name, 24, vision=GIB).cut == (layers, 0, True)
    assert placed(name, 12, vision=GIB).cut == (*placed(name, 12).cut[:2], False)
    assert placed(name, 24, context=262_144).cut[:2] != (layers, 0)


def test_a_placement_by_hand_holds_and_the_rest_is_filled_in():
    assert placed("27b", 24, gpu_layers=10).gpu_layers == 10
    assert placed("27b", 24, gpu_layers=99).gpu_layers == 64
    assert placed("35b-a3b", 24, cpu_experts="all").cut[:2] == (40, 40)
    assert placed("35b-a3b", 24, cpu_experts=3).cut[:2] == (40, 3)
    assert placed("35b-a3b", 24, gpu_layers=30).cut[:2] == (30, 10)
    assert placed("35b-a3b", 2.5).gpu_layers < 40


@pytest.mark.parametrize(
    "settings",
    [{"gpu_layers": -1}, {"cpu_experts": "some"}, {"gpu_memory": 0}, {"gpu": True, "gpu_layers": 0}],
    ids=str,
)
def test_a_bad_placement_is_refused_by_its_flag(settings):
    with pytest.raises(UsageError, match="--" + list(settings)[-1].replace("_", "-")):
        check_settings(Settings(**settings))


@pytest.fixture
def gpu(monkeypatch):
    """A 12 GiB GPU. The host's side is `numpy`, which runs nothing here."""
    ledger = mock_gpu.Ledger(12 * GIB, others=DRIVER_BYTES)
    monkeypatch.setattr(devices, "gpu_present", lambda: True)
    monkeypatch.setattr(devices, "open_host_backend", lambda *args: reference.NumpyBackend())
    monkeypatch.setattr(reference.Program, "run", lambda *args: None)
    monkeypatch.setattr(host, "physical", lambda: 64 * GIB)
    monkeypatch.setattr(gpu_load, "open_device", ledger.open)
    monkeypatch.setattr(gpu_check, "check_against_cpu", lambda *args: None)
    monkeypatch.setattr(gpu_check, "check_replay", lambda runner: runner.extend([0] * 17))  # for its scratch
    monkeypatch.setattr(backend.repack, "fill", lambda *args: None)
    monkeypatch.setattr(fallback, "FIRST_RETRY", 0)
    return ledger


@pytest.mark.parametrize("name", ["27b", "35b-a3b"])
def test_growth_exhaustion_fallback_and_retry_stay_within_the_gpu(gpu, name):
    def on_gpu(context):
        p = runner.placement
        assert runner.backend.on_gpu and p.gpu_context == context
        assert 0 <= p.gpu_bytes - OVERHEAD - gpu.taken < 100 << 20
        assert gpu.peak <= gpu.size - gpu.others - SPARE_BYTES
        return p.gpu_layers - p.cpu_experts

    runner = FallbackRunner(published(name), Settings())
    first = on_gpu(32_768)
    opened = len(gpu.devices)
    runner.reserve_context(32_768)
    assert len(gpu.devices) == opened

    gpu.others, gpu.peak = gpu.others + SPARE_BYTES, 0  # another program takes all but the last bytes
    runner.reserve_context(60_000)
    assert on_gpu(65_536) < first and runner.fallbacks == 0

    gpu.lost = True
    with pytest.raises(StateLost, match=r"the GPU failed in decoding: .* launch failure"):
        runner.extend([1])
    assert (runner.backend.on_gpu, runner.placement.gpu_layers, gpu.taken) == (False, 0, 0)

    gpu.lost, gpu.others = False, 11 * GIB
    runner.retry_gpu()
    assert (runner.backend.on_gpu, gpu.taken) == (False, 0)
    gpu.others, gpu.peak = 6 * GIB, 0
    runner.reset()
    runner.retry_gpu()
    assert on_gpu(32_768) < first


def test_a_model_that_fits_only_with_the_gpu_loads_within_the_cap(gpu, monkeypatch):
    weights = published("27b")
    monkeypatch.setattr(host, "physical", lambda: 11 * GIB)
    with pytest.raises(BackendError, match="does not fit in memory"):
        memory.check_fit(weights)
    runner = FallbackRunner(weights, Settings(gpu_memory=10 * GIB))
    assert runner.fallbacks == 0 and 9 * GIB < gpu.peak + OVERHEAD <= 10 * GIB
    with pytest.raises(RuntimeError, match="would exceed --gpu-memory"):
        gpu.devices[-1].zeros(GIB)


def test_the_gpu_holds_a_state_and_a_context_for_each_parallel_request(gpu):
    runner = FallbackRunner(published("27b"), Settings(parallel=3, context_length=8192))
    assert len(runner.sequences) == 3 and runner.fallbacks == 0
    assert 0 <= runner.placement.gpu_bytes - OVERHEAD - gpu.taken < 100 << 20


def test_running_out_of_memory_at_load_plans_again_with_less(gpu, caplog):
    gpu.unseen = 1200 << 20
    runner = FallbackRunner(published("27b"), Settings())
    assert (runner.fallbacks, caplog.text.count("ran out of memory")) == (0, 2)
    assert runner.placement.gpu_layers == placed("27b", 11).gpu_layers < placed("27b", 12).gpu_layers
    runner.reserve_context(40_000)
    assert runner.fallbacks == 0 and caplog.text.count("ran out of memory") == 2


def test_running_out_of_memory_in_a_step_makes_the_next_try_plan_for_less(gpu):
    runner = FallbackRunner(published("27b"), Settings())
    with pytest.raises(StateLost, match="out of memory"):
        runner.attempt("in a test", lambda: gpu.devices[-1].zeros(GIB))
    runner.retry_gpu()
    assert runner.placement.gpu_layers == placed("27b", 11.5).gpu_layers < placed("27b", 12).gpu_layers


def test_a_gpu_that_runs_out_however_little_is_planned_is_left_and_then_tried_afresh(gpu):
    gpu.unseen = 12 * GIB
    runner = FallbackRunner(published("27b"), Settings())
    assert "out of memory" in runner.fallback_reason and gpu.taken == 0
    gpu.unseen = 0
    runner.retry_gpu()
    assert runner.placement.gpu_layers == placed("27b", 12).gpu_layers


def test_the_vision_encoders_memory_is_held_from_the_load_until_the_first_image(gpu):
    gpu.size = 24 * GIB
    runner = FallbackRunner(published("27b"), Settings(), vision_bytes=GIB)
    held = gpu.taken
    assert runner.placement.gpu_tower and 0 <= runner.placement.gpu_bytes - OVERHEAD - held < 100 << 20
    for _ in range(2):
        runner.backend.vision()
        assert gpu.taken == held - GIB


@pytest.mark.parametrize("name", ["bonsai", "flash-next"])
def test_the_plan_covers_rotations_streams_and_sparse_attention(gpu, name, monkeypatch):
    # A published shape has no file to read its n-gram table from.
    monkeypatch.setattr(Tensor, "fetch", lambda table, rows: table.rows(rows).floats())
    runner = FallbackRunner(published(name), Settings())
    assert runner.fallbacks == 0 and 0 <= runner.placement.gpu_bytes - OVERHEAD - gpu.taken < 150 << 20


def test_an_embedder_starts_small_and_grows_with_its_inputs(gpu):
    weights = published("0.8b")
    runner = FallbackRunner(replace(weights, config=replace(weights.config, pooling="last")), Settings())
    small = gpu.taken
    assert runner.placement.gpu_context == 2048 and small < GIB
    runner.reserve_context(5000)
    assert runner.placement.gpu_context == 8192 and gpu.taken > small


def test_nine_tenths_of_the_4bs_decoding_can_fill_a_large_gpu():
    assert mock_gpu.filling_share(published("4b")) >= 0.9


def test_with_no_room_at_all_gpu_is_refused_with_the_figures(gpu):
    gpu.size = 2 * GIB
    with pytest.raises(BackendError, match=r"cannot be used: 1 of the model's 64 layers need .* has 2.0 GiB"):
        FallbackRunner(published("27b"), Settings(gpu=True))


def test_serve_plan_places_on_a_given_size_or_the_gpu_at_hand(gpu, monkeypatch, capsys):
    monkeypatch.setattr("hybrid.hub.read_weights", lambda file, pooling: published("27b"))

    def plan(*flags):
        assert main(["serve", "plan", "demo", "--no-images", *flags]) == 0
        return capsys.readouterr().out

    given, whole = json.loads(plan("--json", "--gpu-memory", "8G")), json.loads(plan("--json", "--no-gpu"))
    assert given["placement"] == placed("27b", 8).facts() and not gpu.devices
    assert whole["placement"]["gpu_layers"] == 0 and 5 * GIB < whole["weights"] - given["weights"] < 7 * GIB
    assert plan().startswith(f"{placed('27b', 12).gpu_layers} of 64 layers on the GPU")
