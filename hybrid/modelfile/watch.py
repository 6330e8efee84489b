"""Notices when a model's files are written to while they are mapped.

Weights are read through the mapping, so a file that is overwritten gives wrong tokens, and one that is
truncated kills the process. Renaming, deleting or replacing a file is harmless: the old one stays open.
"""

import os
import weakref
from pathlib import Path

import xxhash

from hybrid import host
from hybrid.errors import ModelChangedError

SAMPLES, SAMPLE_BYTES = 64, 4096


class WatchedFile:
    """Holds one file open, and remembers how it was."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # a thread may outlive exit
        self._status, self._changed = os.fstat(self._descriptor), host.changed_ns(self._descriptor)
        self._sampled = self._sample()

    def check(self) -> None:
        """Raises ModelChangedError if the file has been written to. Any thread may call it."""
        before, now, changed = self._status, os.fstat(self._descriptor), host.changed_ns(self._descriptor)
        # The mtime can be set back and the ctime cannot, but the ctime also moves on a rename or a chmod.
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns) or (
            changed != self._changed and self._sample() != self._sampled
        ):
            raise ModelChangedError(self.path)
        self._changed = changed

    def _sample(self) -> int:
        """Returns a digest of blocks from all over the file."""
        offsets = (self._status.st_size * index // SAMPLES for index in range(SAMPLES))
        return xxhash.xxh3_64_intdigest(
            b"".join(host.read_at(self._descriptor, SAMPLE_BYTES, offset) for offset in offsets)
        )
