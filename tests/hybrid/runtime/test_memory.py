import os
import subprocess
import sys
from contextlib import closing

import pytest

from hybrid import host
from hybrid.display import format_bytes
from hybrid.errors import BackendError
from hybrid.kernels.cpu.storage import packed_size
from hybrid.models.weights import load_weights
from hybrid.runtime import memory
from hybrid.settings import Settings
from tests.support.models import open_runner


@pytest.fixture(scope="module")
def moe(tiny_model):
    return load_weights(tiny_model("moe", tie_word_embeddings=False).path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_file_too_large_to_map_is_refused_with_its_size(tmp_path):
    (tmp_path / "huge").write_bytes(b"GGUF")
    os.truncate(tmp_path / "huge", 64 << 30)
    command = ["sh", "-c", 'ulimit -v 16000000; exec "$@"', "sh", sys.executable, "-m", "hybrid", "run"]
    done = subprocess.run([*command, tmp_path / "huge", "hi"], capture_output=True, text=True, input="")
    assert done.returncode == BackendError.exit_code
    assert "65536 MiB" in done.stderr


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_the_plan_gives_the_sizes_that_a_run_has(moe, backend):
    plan = memory.plan(moe, Settings(backend=backend, context_length=10, cache_ram=5))
    with closing(open_runner(moe.file.paths[0], backend)) as runner:
        runner.extend(list(range(10)))
        snapshot = runner.snapshot()
    assert plan.state == sum(state.nbytes for state in snapshot.states)
    assert plan.kv == sum(layer.nbytes for segment in snapshot.segments for layer in segment.layers)
    stored = sum(tensor.data.nbytes for tensor in moe.file.tensors.values())
    assert plan.weights == sum(map(packed_size, moe.file.tensors.values())) >= stored
    assert stored - plan.weights_per_token == 2 * (320 * 64 + 4 * (6 - 2) * 3 * 32 * 64)
    assert plan.total == plan.weights + plan.state + plan.kv + plan.buffers + 5
    assert memory.report(plan).endswith("It fits.")


def test_the_plan_counts_a_state_and_a_context_for_each_parallel_request(moe):
    one, three = (memory.plan(moe, Settings(cache_ram=0, parallel=n)) for n in (1, 3))
    assert three.total - one.total == 2 * (one.state + one.kv)
    assert "in each of 3 sequences" in memory.report(three)


def test_a_plan_that_does_not_fit_says_how_much_context_does(moe, monkeypatch):
    room = memory.plan(moe, Settings(context_length=1234, cache_ram=0)).total
    monkeypatch.setattr(host, "available", lambda: room)
    assert "up to about 1234 tokens" in memory.report(memory.plan(moe, Settings(cache_ram=0)))


def test_the_plan_agrees_with_the_check_under_a_ulimit(moe, monkeypatch):
    private = memory.state_bytes(moe.config) + memory.buffer_bytes(moe.config)
    monkeypatch.setattr(host, "available", lambda: private)
    memory.check_fit(moe)
    assert "runs from the file's mapping" in memory.report(memory.plan(moe, Settings()))
    monkeypatch.setattr(host, "available", lambda: private - 1)
    assert memory.report(memory.plan(moe, Settings())).endswith("It does not fit.")
    with pytest.raises(BackendError):
        memory.check_fit(moe)


def test_only_what_cannot_run_from_the_mapping_is_refused(moe, monkeypatch):
    need = memory.weights_per_token(moe) + memory.state_bytes(moe.config) + memory.buffer_bytes(moe.config)
    monkeypatch.setattr(host, "physical", lambda: need)
    memory.check_fit(moe)
    for measure in ("physical", "available"):
        monkeypatch.setattr(host, measure, lambda: need // 2)
    with pytest.raises(
        BackendError, match=f"needs {format_bytes(need)} .* {format_bytes(need // 2)} is available"
    ):
        memory.check_fit(moe)


def test_a_dense_model_larger_than_the_ram_that_is_left_is_warned_of(tiny_model, monkeypatch, caplog):
    dense = load_weights(tiny_model(mtp=True).path)  # a token does not read the draft head
    need = (
        memory.weights_per_token(dense) + memory.state_bytes(dense.config) + memory.buffer_bytes(dense.config)
    )
    monkeypatch.setattr(host, "physical", lambda: need)
    memory.check_fit(dense)
    assert "waits for the disk" in caplog.text
