"""Hides the differences between systems: free memory, cores, file locks, and where our folder is.

Each library is imported by the function that uses it, so that a verb does not wait for the others.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PROC, CGROUPS, CPUS = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")


def home() -> Path:
    """Returns the folder for this program's own files: `HYBRID_HOME`, or one in the user's cache folder."""
    if chosen := os.environ.get("HYBRID_HOME"):
        return Path(chosen).expanduser()
    # Users' models are already in these two places. platformdirs would look elsewhere: on macOS it follows
    # XDG_CACHE_HOME, and on Linux it ignores a relative one.
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "hybrid"
    if cache := os.environ.get("XDG_CACHE_HOME"):
        return Path(cache, "hybrid")
    import platformdirs

    return platformdirs.user_cache_path("hybrid", appauthor=False)


@contextmanager
def lock(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on the file, first waiting for any other process or thread that has it."""
    from filelock import FileLock

    with FileLock(path):
        yield


def available() -> int:
    """Returns the bytes that this process can still allocate without swapping or passing a limit."""
    return max(0, min([physical(), *rlimit_rooms()]))


def physical() -> int:
    """Returns the bytes of RAM that are left for allocations and mapped files together."""
    import psutil

    memory = psutil.virtual_memory()
    room = memory.available
    if sys.platform == "darwin":  # it compresses or drops active pages on demand; psutil counts them as used
        room += memory.active
    return max(0, min([room, *cgroup_rooms()]))


def rlimit_rooms() -> Iterator[int]:
    """Yields the bytes left under `ulimit -v` and `ulimit -d`, which only Linux enforces."""
    import psutil

    if sys.platform == "linux":
        process = psutil.Process()
        memory = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def cgroup_rooms() -> Iterator[int]:
    """Yields the bytes left under each cgroup's memory limit. The page cache counts as free."""
    for folder in cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),  # v2
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
        ):
            figures = words(folder / limit_file, folder / usage_file)
            if len(figures) == 2 and figures[0].isdecimal():
                pairs = words(folder / "memory.stat")
                stat = dict(zip(pairs[::2], pairs[1::2], strict=False))
                cached = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(figures[0]) - int(figures[1]) + cached


def allow_open_files(count: int) -> int:
    """Raises this process's limit on open files to `count`, as far as it may. Returns how many it allows."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= count:
        return count
    with suppress(ValueError, OSError):  # macOS has a lower limit than the hard one that it reports
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        return allowed
    return soft


def default_threads() -> int:
    """Counts the physical cores that this process may use, or its cgroups' CPU quota if that is less."""
    return max(1, min([physical_cores(), *cpu_quotas()]))


def physical_cores() -> int:
    """Counts the cores within the affinity mask on Linux, and only the performance cores on a Mac."""
    if sys.platform == "linux":  # psutil cannot say which of the allowed CPUs share a core
        siblings = "cpu{}/topology/thread_siblings_list"
        return len({tuple(words(CPUS / siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    if sys.platform == "darwin":
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        if answer.stdout.strip().isdigit():
            return int(answer.stdout)
    import psutil

    return psutil.cpu_count(logical=False) or psutil.cpu_count() or 1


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
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
