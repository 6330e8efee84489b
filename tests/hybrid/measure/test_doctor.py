"""`hybrid doctor`, on made-up machines."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from hybrid import host
from hybrid.cli import main
from hybrid.errors import BackendError
from hybrid.kernels.gpu import driver
from hybrid.measure import doctor, speed
from hybrid.runtime import devices
from hybrid.settings import Settings
from tests.support import mock_gpu
from tests.support.gpu import gpu_check, gpu_load, limits, triton_mode

SMALL = replace(doctor.PROBE, vocab=64, hidden=256, ffn=256, recurrent=(True, False), heads=1, kv_heads=1)
SMALL = replace(SMALL, key_heads=1, value_heads=2)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that fits the machine out. It starts as Linux, with no GPU and no torch."""

    def fit(cuda=0, amd=0, torch=None, card=None):
        def get_version(pointer):
            pointer.contents.value = cuda
            return 0

        library = SimpleNamespace(
            cuDriverGetVersion=get_version, cuInit=lambda _: 100 * bool(driver.hidden_by())
        )
        monkeypatch.setattr(driver, "nvidia_driver", lambda: library if cuda else None)
        monkeypatch.setattr(driver, "installed", lambda *names: torch if "torch" in names else None)
        files = {"nodes/0/properties": "cpu_cores_count 8\ngfx_target_version 0\n"}
        files |= {"nodes/1/properties": f"simd_count 192\ngfx_target_version {amd}\n"}
        files |= {"pci/1/vendor": f"{card}\n", "pci/1/class": "0x030000\n"}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    for name in (*driver.HIDING, "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(driver, "AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(doctor, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(doctor, "sys", SimpleNamespace(platform="linux"))
    fit()
    return fit


def examine(capsys):
    code = main(["doctor", "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_a_machine_with_no_gpu_is_described_and_is_not_at_fault(machine, capsys):
    assert main(["doctor", "--threads", "1"]) == 0
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert rows["CPU"].startswith("cpu (") and rows["cores"] == str(host.default_threads())
    assert (rows["driver"], rows["torch"]) == ("none for a GPU", "not installed")
    assert rows["GPU"] == "not used: no GPU of NVIDIA's or AMD's is visible"


@pytest.mark.parametrize(
    ("fitted", "code", "reason"),
    [
        ({"card": "0x10de"}, 14, "an NVIDIA GPU has no driver; install one"),
        ({"amd": 110000, "torch": "2.13.0"}, 14, "--torch-backend=rocm"),
        ({"amd": 100300, "torch": "2.13.0+rocm7.2"}, 0, "gfx1030 is not one of AMD's RDNA 3 or 4"),
        ({"cuda": 12040}, 14, "torch is not installed; run: pip install uv"),
    ],
)
def test_it_says_why_a_gpu_is_not_used_and_how_to_mend_that(
    machine, monkeypatch, capsys, fitted, code, reason
):
    machine(**fitted)
    monkeypatch.delattr("hybrid.runtime.gpu_load")
    for name in ("hybrid.runtime.gpu_load", "hybrid.kernels.gpu.backend"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    found, facts = examine(capsys)
    assert found == code and reason in facts["not_used"]


def test_it_names_the_variable_that_hides_the_gpu(machine, monkeypatch, capsys):
    machine(cuda=13000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, facts = examine(capsys)
    assert (code, facts["driver"]) == (0, "NVIDIA, for CUDA 13.0")
    assert facts["not_used"].endswith("run: unset CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("fitted", "cuda", "hip", "advice"),
    [
        ({"cuda": 12020}, "13.0", None, "stops at 12.2; run: .*=cu126"),
        ({"cuda": 12090}, "13.0", None, "stops at 12.9; run: .*=cu128"),
        ({"cuda": 11080}, "12.6", None, "update NVIDIA's driver"),
        ({"cuda": 13010}, None, None, "without CUDA or ROCm; run: .*=cu130"),
        ({"cuda": 13000}, None, "7.2", "built for AMD's GPUs; run: .*=cu130"),
        ({"amd": 120001}, "13.0", None, "built for NVIDIA's GPUs; run: .*=rocm"),
    ],
)
def test_a_torch_that_does_not_fit_the_driver_is_refused_with_one_that_does(
    machine, fitted, cuda, hip, advice
):
    machine(**fitted)
    with pytest.raises(BackendError, match=advice):
        driver.check_torch("2.13.0", cuda, hip)
    machine(cuda=12020, amd=110003)
    driver.check_torch("2.13.0", "12.8", None)  # any driver of the same major version will do


def test_an_amd_gpu_is_tried_only_with_a_rocm_build_of_torch(machine, monkeypatch):
    machine(amd=110501, torch="2.13.0")
    assert driver.amd_gpus() == ["gfx1151"] and not devices.gpu_present()
    machine(amd=110501, torch="2.13.0+rocm7.2")
    assert devices.gpu_present()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert not devices.gpu_present()


def test_on_a_gpu_it_runs_the_checks_and_then_a_benchmark(machine, monkeypatch, capsys):
    machine(cuda=13000)
    checked, ledger = [], mock_gpu.Ledger(8 << 30, others=0)
    monkeypatch.setattr(doctor, "PROBE", SMALL)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(gpu_load, "open_device", ledger.open)
    monkeypatch.setattr(
        gpu_check, "check_against_cpu", lambda sample, _: checked.append(sample.config.layers)
    )
    monkeypatch.setattr(limits, "seconds", lambda device, work: 1.0)
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "GPU     A counting GPU (sm_86), 8.0 GiB free\nchecks  passed\n" in out and checked == [2]
    assert "of torch's float16 matmul, 12 GMAC/s" in out and "of the read bandwidth, 0.5 GB/s" in out
    assert ledger.taken == 0

    ledger.lost = True
    code, facts = examine(capsys)
    assert (code, facts["checks"]) == (14, None) and "unspecified launch failure" in facts["not_used"]


@pytest.mark.slow
def test_its_random_model_passes_the_start_up_check():
    weights = doctor.random_weights(SMALL)
    assert all(np.abs(tensor.floats()).max() <= 1 for tensor in weights.tensors.values())
    with triton_mode():
        gpu_check.check_against_cpu(gpu_check.sample_of(weights), Settings(threads=1))
