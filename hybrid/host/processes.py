"""Looks at other processes: whether one still runs, and whether one feeds standard input."""

import hashlib
import os
import stat
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from psutil import Process

STARTED_TOGETHER = 1.0  # seconds within which a shell starts the commands of one pipeline


def process_identity(pid: int) -> str | None:
    """Returns a digest that tells a running process from a later one with its id, or None if it has ended."""
    import psutil

    with suppress(psutil.Error, OverflowError, ValueError):
        process = psutil.Process(pid)  # its start time would not do: setting the clock changes that
        return hashlib.sha256(ascii((process.username(), process.cmdline())).encode()).hexdigest()
    return None


def stdin_source() -> Literal["pipeline", "parent", "inherited"]:
    """Says what feeds standard input.

    pipeline    another command, as in `make | hybrid ...`, also where a script or `timeout` wraps this one
    parent      the program that started this one, through a pipe that it made for the purpose
    inherited   nothing that is meant for this process. A socket counts: Node.js gives one to every child
    """
    import psutil

    if stat.S_ISSOCK(os.fstat(0).st_mode):
        return "inherited"
    family = [own := psutil.Process(), *own.parents()]
    inherited = False
    with suppress(OSError):
        inherited = os.readlink(f"/proc/{own.ppid()}/fd/0") == os.readlink("/proc/self/fd/0")
    for other in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has ended
            # An agent runs each command in a new session, so a writer in another one feeds the agent.
            ours = not inherited or os.getsid(other.pid) == os.getsid(0)  # type: ignore[attr-defined, unused-ignore]
            if ours and other not in family and writes_to_stdin(other, family):
                return "pipeline"
    return "inherited" if inherited else "parent"


def writes_to_stdin(other: "Process", family: "list[Process]") -> bool:
    """Says whether a process holds the pipe's writing end, or looks like its writer if that is hidden."""
    try:
        pipe, descriptors = os.readlink("/proc/self/fd/0"), list(os.scandir(f"/proc/{other.pid}/fd"))
    except OSError:  # only Linux shows descriptors, and only those of this user's processes
        return other.status() != "zombie" and any(
            0 <= each.create_time() - other.create_time() < STARTED_TOGETHER and other.ppid() == each.ppid()
            for each in family[:3]  # this process, and any launcher or wrapper around it
        )
    for link in descriptors:
        with suppress(OSError):  # it has been closed
            if os.readlink(link) == pipe and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                return True
    return False
