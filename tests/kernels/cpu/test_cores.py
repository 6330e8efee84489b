import os

import pytest

from hybrid.kernels.cpu.cores import default_threads

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Linux's files")


@pytest.mark.parametrize(
    ("allowed", "files", "threads"),
    [
        (range(16), {}, 8),
        ([0, 1, 8], {}, 2),
        (range(16), {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        (range(16), {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        (range(16), {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        (
            range(16),
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/hidden",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_threads_follow_physical_cores_affinity_and_quota(tmp_path, monkeypatch, allowed, files, threads):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    for name, text in (files | {siblings.format(i): f"{i % 8},{i % 8 + 8}" for i in range(16)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert default_threads(tmp_path) == threads
