"""Identifies a model by a digest of all its bytes, without reading them at every start."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from hybrid import host
from hybrid.cache.folder import DIGEST, Folder

BLOCK = 1 << 20
SETTLED_NS = 2 * 10**9  # a file changed this recently could change again within one tick of its clock


def signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class ModelIdentity:
    """Computes a model's digest, and remembers it in a `.digest` file in the cache's folder.

    Its name hashes the model files' inodes, sizes and times, so any write to the model invalidates it.
    """

    def __init__(self, paths: Sequence[Path], folder: Folder) -> None:
        self._paths, self._folder = [path.resolve() for path in paths], folder
        statuses = [path.stat() for path in self._paths]
        self.size = sum(status.st_size for status in statuses)
        self._signatures = [signature(status) for status in statuses]
        self._changed = [host.changed_ns(path) for path in self._paths]
        self._name = xxhash.xxh3_128_hexdigest(repr((self._signatures, self._changed)).encode()) + DIGEST
        self._began: int | None = None
        self._lock = threading.Lock()
        self.known: str | None = None  # the digest, once it has been loaded or computed
        with contextlib.suppress(OSError), (folder.path / self._name).open("rb") as stream:
            digest = stream.read(32).decode("latin-1")
            if re.fullmatch("[0-9a-f]{32}", digest) and stream.read(32) == self._checksum(digest):
                self.known = digest

    def digest(self) -> str:
        """Returns the digest, reading the files if it must. Thread-safe."""
        with self._lock:
            if self.known is None:
                self._began, digest = time.time_ns(), xxhash.xxh3_128()
                for path in self._paths:  # not through the mapping, whose pages would count as our memory
                    with path.open("rb", buffering=0) as stream:
                        while block := stream.read(BLOCK):
                            digest.update(block)
                self.check()
                self.known = digest.hexdigest()
            return self.known

    def check(self) -> None:
        """Raises OSError if the model's files have changed since they were loaded."""
        if [signature(path.stat()) for path in self._paths] != self._signatures:
            raise OSError(f"{self._paths[0].name} has changed since it was loaded")

    def save(self, rank: int) -> None:
        """Writes or renews the `.digest` file, which saves the next process from hashing the model."""
        if self.known and self._began and self._began > max(self._changed) + SETTLED_NS:
            self._folder.remove(self._name)
            self._folder.write(self._name, [self.known.encode(), self._checksum(self.known)], rank)
            self._began = None
        self._folder.promote(self._name, rank)

    def _checksum(self, digest: str) -> bytes:
        """Returns the checksum that binds a digest to the name of its file."""
        return xxhash.xxh3_64_digest((self._name + digest).encode())
