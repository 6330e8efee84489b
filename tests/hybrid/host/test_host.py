"""Free memory, cores, locks and folders, on this system and on described ones."""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from hybrid import host
from tests.support.systems import needs_posix

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts the given files in place of the kernel's, on a machine with 1000 MiB available."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * MIB))
    monkeypatch.setattr(host.memory, "free_on_macos", lambda: None)
    for name, folder in {"PROC": "proc", "CGROUPS": "cg", "CPUS": "cpus"}.items():
        monkeypatch.setattr(host.cpu, name, tmp_path / folder)

    def describe(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return describe


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1000),
        ({"proc/self/cgroup": "0::/a", "cg/a/memory.max": "max", "cg/a/memory.current": 5}, 1000),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "cg/a/b/memory.max": 900 * MIB,
                "cg/a/b/memory.current": 100 * MIB,
                "cg/a/memory.max": 500 * MIB,
                "cg/a/memory.current": 400 * MIB,
                "cg/a/memory.stat": f"anon 7\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
            },
            150,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/hidden",
                "cg/memory/memory.limit_in_bytes": 300 * MIB,
                "cg/memory/memory.usage_in_bytes": 100 * MIB,
                "cg/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}",
            },
            250,
        ),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(machine, files, expected):
    machine(files)
    assert host.available() == expected * MIB


@linux_only
@pytest.mark.parametrize("limit", ["RLIMIT_DATA", "RLIMIT_AS"])
def test_a_limit_on_the_process_counts(limit):
    script = f"from resource import *; from hybrid.host import *; setrlimit({limit}, (2**30, 2**30)); "
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script + "print(available())"])) < 2**30


@linux_only
@pytest.mark.parametrize(
    ("allowed", "files", "threads"),
    [
        (range(16), {}, 8),
        ([0, 1, 8], {}, 2),
        (range(16), {"proc/self/cgroup": "0::/a/b", "cg/a/b/cpu.max": "max 100000"}, 8),
        (range(16), {"proc/self/cgroup": "0::/a b/c", "cg/a b/cpu.max": "350000 100000"}, 3),
        (range(16), {"proc/self/cgroup": "0::/", "cg/cpu.max": "20000 100000"}, 1),
        (
            range(16),
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/hidden",
                "cg/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "cg/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_threads_follow_physical_cores_affinity_and_quota(machine, monkeypatch, allowed, files, threads):
    machine(files | {f"cpus/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert host.default_threads() == threads


@pytest.mark.parametrize(
    ("system", "variables", "expected"),
    [
        ("linux", {}, "/home/u/.cache/hybrid"),
        ("linux", {"HOME": "/"}, "/.cache/hybrid"),
        ("linux", {"XDG_CACHE_HOME": "", "HYBRID_HOME": ""}, "/home/u/.cache/hybrid"),
        ("linux", {"XDG_CACHE_HOME": "/fast"}, "/fast/hybrid"),
        ("linux", {"XDG_CACHE_HOME": "relative"}, "relative/hybrid"),
        ("linux", {"XDG_CACHE_HOME": "/spaced "}, "/spaced /hybrid"),
        ("linux", {"XDG_CACHE_HOME": "/fast", "HYBRID_HOME": "~/mine"}, "/home/u/mine"),
        ("darwin", {}, "/home/u/Library/Caches/hybrid"),
        ("darwin", {"XDG_CACHE_HOME": "/fast"}, "/home/u/Library/Caches/hybrid"),
        ("darwin", {"HYBRID_HOME": "/mine"}, "/mine"),
    ],
)
@needs_posix("HOME")
def test_the_home_folder_stays_where_users_have_it(monkeypatch, system, variables, expected):
    if system == "linux" != sys.platform:
        pytest.skip("platformdirs follows the real system")
    for name in ("HYBRID_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in ({"HOME": "/home/u"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "platform", system)
    assert host.home() == Path(expected)


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Makes this a Mac whose C library has the values that the test puts in the dictionary."""
    values = {}

    def sysctlbyname(name, buffer, size, *_):
        if (value := values.get(name.decode())) is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else value.to_bytes(4, "little")
        buffer.raw, size._obj.value = data, len(data)
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(host.cpu, "PROC", tmp_path)
    return values


def test_a_macs_memory_is_its_free_file_backed_and_purgeable_pages(mac):
    mac |= {"vm.page_free_count": 0, "vm.page_pageable_external_count": 7000, "vm.page_purgeable_count": 30}
    assert host.available() == 7030 * mmap.PAGESIZE


@pytest.mark.parametrize(
    ("levels", "threads"),
    [({"Performance": 4, "Efficiency": 6}, 4), ({"Super": 6, "Performance": 12}, 18), ({}, 3)],
    ids=["M4", "M5 Max", "no levels"],
)
def test_a_mac_uses_all_but_its_efficiency_cores(mac, monkeypatch, levels, threads):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 3)
    for number, (name, cores) in enumerate(levels.items()):
        mac |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": cores}
        mac["hw.nperflevels"] = number + 1
    assert host.default_threads() == threads


def test_a_lock_keeps_out_the_flock_of_earlier_releases_until_it_is_released(tmp_path):
    fcntl = pytest.importorskip("fcntl", reason="Windows has no fcntl")
    with (tmp_path / ".lock").open("w") as other:
        with host.lock(tmp_path / ".lock"), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_file_is_extended_with_zeros_and_then_written_from_its_start(tmp_path):
    with (tmp_path / "file").open("wb") as out:
        host.extend_with_zeros(out.fileno(), 5000)
        out.write(b"start")
    assert (tmp_path / "file").read_bytes() == b"start" + bytes(4995)


def test_prefetching_takes_any_offsets_and_changes_nothing(tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(3 * mmap.PAGESIZE + 5))
    with (
        (tmp_path / "file").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
    ):
        host.prefetch(mapping, [1, mmap.PAGESIZE - 1, len(data) - 90], 90)
        assert mapping[:] == data


def test_an_uncached_descriptor_reads_aligned_blocks_up_to_the_end(tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(2 * 4096 + 5))
    with (tmp_path / "file").open("rb") as file, open(host.open_uncached(file.fileno()), "rb", 0) as uncached:
        buffer = host.map_zeros(2 * 4096).cast("B")
        assert buffer[: host.read_into(uncached.fileno(), buffer, 4096)] == data[4096:]
