import numpy as np
import pytest

from hybrid import host, hub
from hybrid.errors import BackendError
from hybrid.kernels.cpu import abi
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings


@pytest.fixture(scope="module")
def demo():
    return load_weights(hub.resolve("demo"))


def test_without_the_library_auto_warns_and_cpu_is_refused(demo, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(abi, "__file__", str(tmp_path / "abi.py"))
    assert open_host_backend(demo, Settings()).name == "numpy"
    assert "slow path" in caplog.text and "not built; to see why, reinstall" in caplog.text
    with pytest.raises(BackendError, match="not built"):
        open_host_backend(demo, Settings(backend="cpu"))


def test_an_instruction_set_can_be_chosen_but_only_one_that_runs_here(demo, monkeypatch):
    monkeypatch.setenv("HYBRID_ISA", "portable")
    assert open_host_backend(demo, Settings(threads=3)).detail == "portable, 3 threads"
    monkeypatch.setenv("HYBRID_ISA", "vax")
    with pytest.raises(BackendError, match=r"'vax', only .*portable"):
        open_host_backend(demo, Settings())


def test_short_of_memory_the_experts_are_streamed_and_then_the_rest_stay_mapped(
    tiny_model, monkeypatch, caplog
):
    weights = load_weights(tiny_model("moe", num_experts=32).path)
    size, logits = weights.file.paths[0].stat().st_size, {}
    for room in (2 * size, size, size // 10):
        monkeypatch.setattr(host, "available", lambda room=room: room)
        runner = Runner(weights, open_host_backend(weights, Settings()))
        logits[bool(runner.backend.streaming), runner.backend.mapped] = runner.extend(list(range(40)))
    assert list(logits) == [(False, None), (True, None), (True, "weights")]
    assert caplog.text.count("from the file's mapping") == 1
    np.testing.assert_equal(list(logits.values()), [logits[False, None]] * 3)


@pytest.mark.parametrize(("table", "name", "value"), [("CONSTANTS", "PAGE", 128), ("SIGNATURES", "new", ())])
def test_a_library_built_from_other_sources_is_an_error(monkeypatch, table, name, value):
    monkeypatch.setitem(getattr(abi, table), name, value)
    with pytest.raises(BackendError, match=f"built from other sources .*{name} differs"):
        open_host_backend(load_weights(hub.resolve("demo")), Settings())
