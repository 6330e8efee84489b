"""How many threads this process can keep busy."""

import os
import subprocess
import sys
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores within this process's affinity, or its cgroups' CPU quota if that is less."""
    if sys.platform == "darwin":
        return performance_cores()
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    cores = {tuple(words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in allowed}
    return max(1, min([len(cores), *quotas(root)]))


def performance_cores() -> int:
    for key in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
        answer = subprocess.run(
            ["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True
        ).stdout.strip()
        if answer.isdigit():
            return int(answer)
    return os.cpu_count() or 1


def quotas(root: Path) -> list[int]:
    """Whole CPUs allowed by each cgroup, v1 or v2, from this process's own up to the root."""
    found = []
    for line in words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            limit = [
                w for name in ("max", "cfs_quota_us", "cfs_period_us") for w in words(folder / f"cpu.{name}")
            ]
            if len(limit) == 2 and limit[0].isdigit():
                found.append(int(limit[0]) // int(limit[1]))
    return found


def words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
