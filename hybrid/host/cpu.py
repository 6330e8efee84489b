"""Counts the cores that this process may use, and reads and raises its other limits."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
PROC, CGROUPS, CPUS = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")


def default_threads() -> int:
    """Counts the physical cores that this process may use, or its cgroups' CPU quota if that is less."""
    return max(1, min([physical_cores(), *cpu_quotas()]))


def physical_cores() -> int:
    """Counts the cores within the affinity mask on Linux, and all but the efficiency cores on a Mac."""
    if sys.platform == "linux":  # psutil cannot say which of the allowed CPUs share a core
        siblings = "cpu{}/topology/thread_siblings_list"
        return len({tuple(words(CPUS / siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    if sys.platform == "darwin":
        levels = [f"hw.perflevel{n}" for n in range(int.from_bytes(sysctl("hw.nperflevels"), "little"))]
        fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
        if cores := sum(int.from_bytes(sysctl(f"{level}.physicalcpu"), "little") for level in fast):
            return cores
    import psutil

    return psutil.cpu_count(logical=False) or psutil.cpu_count() or 1


def sysctl(name: str) -> bytes:
    """Reads one of macOS's values. An unknown name gives no bytes."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def cpu_quotas() -> Iterator[int]:
    """Yields the whole CPUs that each cgroup allows."""
    for folder in cgroups("cpu"):
        figures = words(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(figures) == 2 and figures[0].isdecimal():  # no limit is "max" in v2, and -1 in v1
            yield int(figures[0]) // int(figures[1])


def cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, v1 or v2. A container hides some."""
    for line in read(PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))


def words(*paths: Path) -> list[str]:
    return [word for path in paths for word in read(path).split()]


def read(path: Path) -> str:
    """Reads one of the kernel's files. One that is absent or closed to us counts as empty."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def allow_open_files(count: int) -> int:
    """Raises this process's limit on open files to `count`, as far as it may. Returns how many it allows."""
    if sys.platform == "win32":  # sockets have no such limit
        return count
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= count:
        return count
    with suppress(ValueError, OSError):  # macOS has a lower limit than the hard one that it reports
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        return allowed
    return soft


def at_fork(**hooks: Callable[[], object]) -> None:
    """Does `os.register_at_fork`, on a system that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
