"""Keeps the disk cache's folder: private files that appear whole, within a budget that processes share.

There are no locks. A file never changes once it has its name, and any may vanish at any time.
A file's modification time is its rank: the lowest is evicted first.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from hybrid.errors import HybridError
from hybrid.host import home, make_private

STATE, KV, DIGEST, PARTIAL = SUFFIXES = ".state", ".kv", ".digest", ".partial"
DEFAULT_BUDGET = 8 << 30
SPARE = 1 << 30  # the default budget leaves this much of the disk free
MAX_FILES = 4096  # bounds the time that a listing takes
ABANDONED_NS = 600 * 10**9  # a partial file of this age was left by a process that died
REUSED_NS = 4 * 86_400 * 10**9  # what has been reused ranks as if it were this much newer: a long weekend
PROTECTED = 16  # the checkpoints of highest rank, which are never evicted for one of lower rank


class Folder:
    def __init__(self, budget: int | None = None) -> None:
        self.path, self._budget = (home() / "prompts").absolute(), budget

    def names(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.endswith(SUFFIXES)]
        except FileNotFoundError:
            return []

    def files(self) -> list[tuple[int, int, str]]:
        """Lists each file's rank, size and name, the lowest rank first."""
        files = []
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(self.path, name))
                files.append((status.st_mtime_ns, status.st_size, name))
        return sorted(files)

    def evict_to_fit(self, size: int, count: int, rank: int, needed: Collection[str] = ()) -> bool:
        """Evicts files, the lowest rank first, to fit `count` new ones of `size` bytes. False if it cannot.

        A file above `rank` is evicted only if PROTECTED checkpoints rank higher still, so that a folder full
        of reused checkpoints still accepts new ones. The `needed` files are never evicted.
        """
        make_private(self.path)
        files, now = self.files(), time.time_ns()
        used = sum(size for _, size, _ in files)
        budget = DEFAULT_BUDGET if self._budget is None else self._budget
        if self._budget is None:
            budget = min(budget, used + shutil.disk_usage(self.path).free - SPARE)
            if budget < size <= DEFAULT_BUDGET:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
        ranks = [other for other, _, name in files if name.endswith(STATE)]
        threshold = max(rank, ranks[-PROTECTED]) if len(ranks) > PROTECTED else rank
        victims, used, total = [], used + size, len(files) + count
        for other, other_size, name in files:
            if name in needed:
                continue
            if name.endswith(PARTIAL):
                goes = other < now - ABANDONED_NS
            else:  # a time in the future, from a clock that was wrong, must not protect a file for ever
                stays = threshold <= other <= now + REUSED_NS + ABANDONED_NS
                goes = (used > budget or total > MAX_FILES) and not stays
            if goes:
                victims.append(name)
                used, total = used - other_size, total - 1
        if used > budget or total > MAX_FILES:
            return False
        held = self.remove_all(victims)
        return not held or self.evict_to_fit(size, count, rank, {*needed, *held})

    def write(self, name: str, parts: Iterable[bytes | memoryview], rank: int) -> int | None:
        """Writes a file atomically, and returns its inode; None if the name is taken.

        The file is not synced: a torn one fails its checksum, and is a miss.
        """
        descriptor, partial = tempfile.mkstemp(PARTIAL, dir=self.path)
        try:
            with open(descriptor, "wb") as stream:
                stream.writelines(parts)
                inode = os.fstat(descriptor).st_ino
            # Another process may have been quicker, and be building on its file.
            if (self.path / name).exists():
                return None
            os.replace(partial, self.path / name)
            os.utime(self.path / name, ns=(rank, rank))
            return inode
        finally:
            Path(partial).unlink(missing_ok=True)

    def promote(self, name: str, rank: int) -> None:
        """Raises a file's rank, if the file still exists."""
        with contextlib.suppress(FileNotFoundError):
            if (self.path / name).stat().st_mtime_ns < rank:
                os.utime(self.path / name, ns=(rank, rank))

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_all(self, names: Iterable[str]) -> dict[str, PermissionError]:
        """Removes the files that it can, and returns the others. Windows keeps any file that is open."""
        held = {}
        for name in names:
            try:
                self.remove(name)
            except PermissionError as error:
                held[name] = error
        return held


def disk_info() -> dict[str, Any]:
    folder = Folder()
    try:
        files = folder.files()
    except OSError as error:
        raise HybridError(f"cannot read {folder.path}: {error.strerror}") from None
    states = [name for _, _, name in files if name.endswith(STATE)]
    return {
        "path": str(folder.path),
        "bytes": sum(size for _, size, _ in files),
        "checkpoints": len(states),
        "segments": sum(name.endswith(KV) for _, _, name in files),
        "models": len({name.partition("-")[0] for name in states}),
    }


def disk_clear() -> int:
    """Removes every cached prompt, and returns the bytes freed. Safe while servers run."""
    folder = Folder()
    try:
        files = folder.files()
        for error in folder.remove_all(name for _, _, name in files).values():
            raise error
    except OSError as error:
        raise HybridError(f"cannot clear {folder.path}: {error.strerror}") from None
    return sum(size for _, size, _ in files)
