"""Hides the differences between systems. Libraries are imported on first use, so that verbs start fast."""

from hybrid.host.console import can_read, is_broken_pipe, portable_console, stop_signals, write_bytes
from hybrid.host.cpu import CUDA_DRIVER, allow_open_files, at_fork, default_threads
from hybrid.host.files import (
    FILE_TICK_NS,
    changed_ns,
    data_home,
    extend_with_zeros,
    home,
    lock,
    make_private,
    open_uncached,
    read_at,
    read_into,
    scratch_folder,
)
from hybrid.host.memory import (
    available,
    drop_pages,
    map_zeros,
    physical,
    prefer_huge_pages,
    prefetch,
    trim_heap,
)
from hybrid.host.processes import process_identity, stdin_source

__all__ = [
    "CUDA_DRIVER", "FILE_TICK_NS", "allow_open_files", "at_fork", "available", "can_read", "changed_ns",
    "data_home", "default_threads", "drop_pages", "extend_with_zeros", "home", "is_broken_pipe", "lock",
    "make_private", "map_zeros", "open_uncached", "physical", "portable_console", "prefer_huge_pages",
    "prefetch", "process_identity", "read_at", "read_into", "scratch_folder", "stdin_source", "stop_signals",
    "trim_heap", "write_bytes",
]  # fmt: skip
