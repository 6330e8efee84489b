"""Records this user's running servers in a private folder, so that other commands can find them.

HYBRID_HOME/servers/server.PID.json    a server's address, its owner's key and its version
HYBRID_HOME/servers/LEASE.PID.json     a user of a server that `launch` started, which stops when none is left

A record counts only while its process runs, so a killed server's port is never taken for ours.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hybrid import host

VERSION = 1
SERVER = "server"


def folder() -> Path:
    return host.home() / "servers"


@contextmanager
def recorded(kind: str, **facts: object) -> Iterator[None]:
    """Keeps a record of this process, as a server or as a lease's holder."""
    host.home().mkdir(0o700, parents=True, exist_ok=True)
    host.make_private(folder())
    path, pid = folder() / f"{kind}.{os.getpid()}.json", os.getpid()
    (draft := path.with_suffix(".new")).touch(0o600)
    draft.write_text(json.dumps({"version": VERSION, "process": host.process_identity(pid), "facts": facts}))
    draft.replace(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def records(kind: str) -> Iterator[dict[str, Any]]:
    """Yields the facts of each process that still runs, and deletes the records of the others."""
    for path in sorted(folder().glob(f"{kind}.*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (record := json.loads(path.read_bytes()))["version"] != VERSION:
                continue
            if record["process"] == host.process_identity(int(path.suffixes[0][1:])):
                yield record["facts"]
            else:
                path.unlink()


def is_leased(lease: str) -> bool:
    return next(records(lease), None) is not None
