"""What this machine has to offer: free memory."""

import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def figures(path: Path) -> dict[str, int]:
    """The `name number` lines of one of the kernel's files, in bytes. Empty if there is no such file."""
    try:
        lines = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    numbers = (words for words in lines if len(words) > 1 and words[1].isdecimal())
    return {name.rstrip(":"): int(n) * (1024 if unit == ["kB"] else 1) for name, n, *unit in numbers}


def machine_room() -> int:
    if (room := figures(PROC / "meminfo").get("MemAvailable")) is not None:
        return room
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "darwin":  # the percentage that the system could hand out
        level = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.memorystatus_level"], capture_output=True)
        if level.stdout.strip().isdigit():
            return total * int(level.stdout) // 100
    return total


def cgroup_rooms() -> Iterator[int]:
    """The room under each limit of this process's group and its ancestors. Cached files count as room."""
    try:
        groups = [line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if not controllers:
            root, names, prefix = CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root, names = CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
            prefix = "total_"
        else:
            continue
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            try:
                limit, used = (int((root / folder / name).read_text()) for name in names)
            except (OSError, ValueError):  # hidden by the container, or "max"
                continue
            stat = figures(root / folder / "memory.stat")
            yield limit - used + stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)


def physical() -> int:
    """Room for allocations and mapped files together."""
    return max(0, min([machine_room(), *cgroup_rooms()]))


def available() -> int:
    """The bytes that this process can still allocate without swapping or passing a limit."""
    rooms, status = [physical()], figures(PROC / "self/status")
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            rooms.append(limit - status.get(used, 0))
    return max(0, min(rooms))
