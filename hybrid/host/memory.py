"""Measures the memory that this process may still use, and takes and returns pages."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ctypes import c_size_t, c_void_p

from hybrid.host.cpu import cgroups, sysctl, words

if sys.platform == "win32":
    from hybrid.host import windows as win


def available() -> int:
    """Returns the bytes that this process can still allocate without swapping or passing a limit."""
    return max(0, min([physical(), *free_under_rlimits()]))


def physical() -> int:
    """Returns the bytes of RAM that are left for allocations and mapped files together."""
    import psutil

    free = free_on_macos() if sys.platform == "darwin" else None
    return max(0, min([psutil.virtual_memory().available if free is None else free, *free_under_cgroups()]))


def free_on_macos() -> int | None:
    """Counts the free, file-backed and purgeable pages, which macOS gives up without swapping.

    psutil counts inactive pages instead, which include programs' own memory and leave out files in use.
    """
    names = ("page_free_count", "page_pageable_external_count", "page_purgeable_count")
    pages = [sysctl(f"vm.{name}") for name in names]
    return sum(int.from_bytes(count, "little") for count in pages) * mmap.PAGESIZE if all(pages) else None


def free_under_rlimits() -> Iterator[int]:
    """Yields the bytes left under `ulimit -v` and `ulimit -d`, which only Linux enforces."""
    import psutil

    if sys.platform == "linux":
        process = psutil.Process()
        memory = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def free_under_cgroups() -> Iterator[int]:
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


def map_zeros(size: int) -> memoryview:
    """Takes private pages from the system, which get memory once touched, and go back once dropped."""
    if sys.platform == "win32":  # its anonymous `mmap` is shared memory
        address = win.kernel32.VirtualAlloc(None, c_size_t(size), win.MEM_COMMIT_AND_RESERVE, win.READWRITE)
        pages = (ctypes.c_char * size).from_address(win.checked(address))
        release = (c_void_p(address), c_size_t(0), win.MEM_RELEASE)
        weakref.finalize(pages, win.kernel32.VirtualFree, *release).atexit = False
        return memoryview(pages)
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def prefer_huge_pages(zeros: memoryview, start: int, size: int) -> None:
    """Asks for huge pages under part of what `map_zeros` returned. Only Linux gives them on request."""
    if sys.platform == "linux" and isinstance(zeros.obj, mmap.mmap):
        with suppress(OSError):  # a kernel without huge pages
            zeros.obj.madvise(mmap.MADV_HUGEPAGE, start, size)


def drop_pages(mapping: mmap.mmap) -> None:
    """Takes a mapped file out of this process's resident memory. It stays readable."""
    if sys.platform == "win32":  # unlocking pages that are not locked does that, and reports a failure
        import numpy as np

        start = np.frombuffer(mapping, np.uint8).ctypes.data
        win.kernel32.VirtualUnlock(c_void_p(start), c_size_t(len(mapping)))
    else:
        with suppress(OSError):  # locked pages cannot be dropped, and need not be
            mapping.madvise(mmap.MADV_DONTNEED)


def prefetch(mapping: mmap.mmap, offsets: Iterable[int], size: int) -> None:
    """Asks the system to start reading `size` bytes at each offset of a mapped file, and returns at once."""
    if sys.platform == "win32":
        import numpy as np

        start = np.frombuffer(mapping, np.uint8).ctypes.data
        ranges = np.array([(start + int(offset), size) for offset in offsets], np.uintp)
        count, entries = c_size_t(len(ranges)), c_void_p(ranges.ctypes.data)
        win.kernel32.PrefetchVirtualMemory(c_void_p(win.kernel32.GetCurrentProcess()), count, entries, 0)
    else:
        with suppress(OSError):  # it is only advice
            for offset in offsets:
                into_page = offset % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, offset - into_page, into_page + size)


def trim_heap() -> None:
    """Returns the C library's free memory to the system. glibc would keep it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
