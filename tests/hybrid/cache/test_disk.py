"""The disk cache: what it writes, whom it serves, and how it fails."""

import os
import random
import shutil
import threading
import time

import numpy as np
import pytest
import xxhash

from hybrid.cache import disk_clear, disk_info, identity, policy, records, write_back, writer
from hybrid.models.weights import load_weights
from hybrid.runtime.layout import snapshot_layout
from tests.support.cache import eventually, text
from tests.support.systems import WINDOWS, changes_open_files, is_private

PROMPT, BOUNDARIES = text(0, 305), [150, 200, 300]


@pytest.fixture(autouse=True)
def every_prompt_is_costly(monkeypatch):
    """Lets short prompts stand for long ones. `test_disk_io.py` has the rule for short ones."""
    monkeypatch.setattr(policy, "COSTLY", 0)


@pytest.fixture
def saved(rig, monkeypatch):
    """The logits of a prompt that a process has read, and saved on closing."""
    with monkeypatch.context() as patch:
        # The writer's thread may write the last checkpoint first, which makes one segment of the two.
        patch.setattr(writer.DiskWriter, "wake", lambda self: None)
        one = rig()
        one.ask(PROMPT, BOUNDARIES)
        one.close()
    return one.logits


def sizes(folder, pattern="*"):
    return {path.name: path.stat().st_size for path in folder.glob(pattern)}


def test_another_process_resumes_to_the_bit(rig, saved):
    other = rig()
    assert other.ask(PROMPT, BOUNDARIES) == 300
    assert np.array_equal(other.logits, saved)


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_after_a_restart_every_message_starts_within_56_tokens_of_a_checkpoint(rig, seed, cold):
    boundaries = np.cumsum(np.random.default_rng(seed).integers(5, 70, 20)).tolist()
    one, tokens = rig(), text(seed, boundaries[-1] + 4)
    for count in [20] if cold else range(1, 21):
        one.ask(tokens[: boundaries[count - 1] + 4], boundaries[:count])
    one.close()
    other = rig()
    assert max(at - other.prefiller.resume([*tokens[:at], 256]) for at in boundaries) <= 56


def test_a_running_process_sees_what_another_writes_when_idle(rig, monkeypatch):
    monkeypatch.setattr(write_back, "PAUSE_SECONDS", 0.01)
    one, other = rig(), rig()
    other.ask(text(1, 20))
    one.ask(PROMPT, BOUNDARIES)
    eventually(lambda: disk_info()["checkpoints"] == 3)
    assert other.ask(PROMPT, BOUNDARIES) == 300


def test_a_short_exchange_is_not_worth_a_file(rig, folder):
    one = rig()
    one.ask(text(0, 45), [40], reply=text(1, 10))
    one.close()
    assert not folder.exists()


def test_no_position_is_written_twice(rig, weights, folder, saved):
    first = {path: path.stat().st_ino for path in folder.glob("*.[ks]*")}
    for ram, tokens in (
        (1 << 28, PROMPT),
        (1 << 28, [*PROMPT[:170], 256, *text(1, 134)]),
        (0, PROMPT + text(2, 100)),
    ):
        one = rig(ram=ram)
        one.ask(tokens, [150, len(tokens) - 5])
        one.close()
    assert {path: path.stat().st_ino for path in first} == first
    edges = sizes(folder, "*.kv")
    token_bytes = snapshot_layout(weights.config, "cpu", "f16", False).token_bytes
    rows = (sum(edges.values()) - len(edges) * records.OVERHEAD) / token_bytes
    assert rows == 400 + 130


def test_a_checkpoint_too_large_for_memory_goes_straight_to_disk(rig, saved):
    disk_clear()
    one = rig(ram=0)
    one.ask(PROMPT, BOUNDARIES)
    assert one.ask(PROMPT, BOUNDARIES) == 300
    assert one.cache.nbytes == 0 and np.array_equal(one.logits, saved)
    assert one.prefiller.resume(PROMPT[:160]) == 150


def test_files_are_private_and_counted_and_cleared(folder, saved):
    assert all(map(is_private, [folder, *folder.iterdir()]))
    total = sum(sizes(folder).values())
    assert disk_info() == {"path": str(folder), "bytes": total, "checkpoints": 3, "segments": 2, "models": 1}
    (folder / "notes.txt").write_text("not ours")
    assert disk_clear() == total
    assert list(sizes(folder)) == ["notes.txt"]


def test_the_budget_holds_and_the_least_recently_used_go(rig, folder):
    budget, prompts = 500_000, [[256 + n, *text(n, 199)] for n in range(8)]
    for prompt in prompts[1:]:
        one = rig(disk=budget)
        one.ask(prompt, [195])
        one.ask(prompts[0], [195])
        one.close()
        assert sum(sizes(folder).values()) <= budget
    assert [rig().prefiller.resume(prompts[n]) for n in (0, 1, 7)] == [195, 0, 195]


def test_what_a_dead_process_left_half_written_is_swept(rig, folder, saved):
    for name, age in (("old.partial", 3600), ("live.partial", 0)):
        (folder / name).write_bytes(b"half")
        os.utime(folder / name, (time.time() - age,) * 2)
    one = rig()
    one.ask(text(1, 100))
    one.close()
    assert list(sizes(folder, "*.partial")) == ["live.partial"]


def test_a_copy_of_the_model_hits_under_any_name(rig, model_path, tmp_path, saved):
    assert rig(load_weights(shutil.copy(model_path, tmp_path / "other.gguf"))).ask(PROMPT) == 300


def test_one_changed_byte_misses_though_name_size_and_time_stay(rig, model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_NS", 0)
    path = shutil.copy(model_path, tmp_path / "model.gguf")
    one = rig(load_weights(path))
    one.ask(PROMPT, BOUNDARIES)
    one.close()
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rig(load_weights(path)).ask(PROMPT) == 0


@changes_open_files
def test_a_model_replaced_while_it_runs_saves_nothing_under_the_new_name(rig, model_path, tmp_path, caplog):
    path = shutil.copy(model_path, tmp_path / "model.gguf")
    one = rig(load_weights(path))
    os.replace(shutil.copy(model_path, tmp_path / "new.gguf"), path)
    one.ask(PROMPT, BOUNDARIES)
    one.close()
    assert disk_info()["checkpoints"] == 0 and "has changed since it was loaded" in caplog.text


def test_the_model_is_read_once_and_not_for_a_first_request(rig, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_NS", 0)
    readers, new_hash = [], xxhash.xxh3_128
    monkeypatch.setattr(xxhash, "xxh3_128", lambda: readers.append(threading.current_thread()) or new_hash())
    one = rig()
    one.ask(PROMPT, BOUNDARIES)
    one.close()
    assert readers and threading.current_thread() not in readers
    readers.clear()
    assert rig().ask(PROMPT) == 300 and not readers


@pytest.mark.parametrize("other", [{"backend": "numpy"}, {"kv_type": "q8_0"}, {"mtp": True}])
def test_whatever_changes_the_bits_misses_and_then_hits_its_own(rig, saved, other):
    one = rig(**other)
    assert one.ask(PROMPT, BOUNDARIES) == 0
    one.close()
    again = rig(**other)
    assert again.ask(PROMPT, BOUNDARIES) == 300
    assert np.array_equal(again.logits, one.logits)


def test_a_folder_that_cannot_be_made_costs_one_warning(rig, folder, caplog):
    folder.parent.write_text("a file in the way")
    one = rig()
    assert [one.ask(PROMPT, BOUNDARIES), one.ask(PROMPT, BOUNDARIES)] == [0, 300]
    one.close()
    assert len(caplog.records) == 1 and ("exists" if WINDOWS else "Not a directory") in caplog.text


@pytest.mark.skipif(WINDOWS or os.geteuid() == 0, reason="a folder's mode stops neither Windows nor root")
def test_a_read_only_folder_is_still_read(rig, folder, saved, caplog):
    folder.chmod(0o500)
    one = rig()
    assert one.ask(PROMPT + text(1, 100)) == 300
    one.close()
    folder.chmod(0o700)
    assert "Permission denied" in caplog.text


def test_a_write_that_runs_out_of_room_leaves_no_part_behind(rig, folder, caplog):
    resource = pytest.importorskip("resource", reason="Windows has no resource")
    one, limits = rig(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        one.ask(PROMPT, BOUNDARIES)
        one.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not sizes(folder) and "File too large" in caplog.text


def damage(chance, data, others):
    at = chance.choice(
        [chance.randrange(16), chance.randrange(len(data)), len(data) - 1 - chance.randrange(8)]
    )
    return chance.choice(
        [
            data[:at],
            data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :],
            data[:at] + chance.randbytes(1 + chance.randrange(8)) + data[at:],
            data[:8] + b"\xff\xff\xff\xff" + data[12:],
            data + b"\0",
            bytes(len(data)),
            chance.randbytes(chance.randrange(100)),
            chance.choice(others),
        ]
    )


def test_any_damage_costs_a_warning_and_a_miss_and_is_repaired(rig, folder, saved, caplog):
    sound = {path: path.read_bytes() for path in sorted(folder.glob("*.[ks]*"))}
    needed = [path for path in sound if path.suffix == ".kv" or "-300-" in path.name]
    for seed in range(80):
        chance, victim = random.Random(seed), needed[seed % len(needed)]
        disk_clear()
        for path, data in sound.items():
            others = [other for other in sound.values() if other != data]
            path.write_bytes(damage(chance, data, others) if path == victim else data)
        caplog.clear()
        one = rig()
        assert one.ask(PROMPT, BOUNDARIES) in (0, 150, 200)
        assert np.array_equal(one.logits, saved) and f"{victim.name} is damaged" in caplog.text
        one.close()
        assert rig().prefiller.resume(PROMPT) == 300


def test_a_damaged_digest_or_a_stray_file_is_harmless(rig, folder, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_NS", 0)
    one = rig()
    one.ask(PROMPT, BOUNDARIES)
    one.close()
    (note,) = folder.glob("*.digest")
    note.write_bytes(b"0" * 32 + note.read_bytes()[32:])
    model = next(folder.glob("*.state")).name.partition("-")[0]
    for name in (
        "x.state",
        f"{model}-.state",
        f"{model}-{'9' * 50}-0.state",
        f"{model}-301-{'0' * 32}.state",
    ):
        (folder / name).touch()
    assert rig().ask(PROMPT) == 300


def test_a_model_without_recurrent_state_is_cached_too(rig, tiny_model):
    weights = load_weights(tiny_model("llama").path)
    one = rig(weights)
    one.ask(PROMPT, BOUNDARIES)
    one.close()
    other = rig(weights)
    assert other.ask(PROMPT, BOUNDARIES) == 300 and np.array_equal(other.logits, one.logits)
