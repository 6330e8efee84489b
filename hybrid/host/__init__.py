"""Hides the differences between systems: folders and files, memory, cores, the console and signals.

Each library is imported by the function that uses it, so that a verb does not wait for the others.
"""

import atexit
import ctypes
import errno
import functools
import io
import mmap
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

FILE_TICK_NS = 100 if sys.platform == "win32" else 1  # the least difference that a file's time keeps
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
PROC, CGROUPS, CPUS = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/cpu")

# Windows' constants
CTRL_C, CTRL_BREAK = 0, 1  # any other event ends the process when its handler returns, or after 5 s
CONTROL_SEQUENCES = 0x5  # ENABLE_PROCESSED_OUTPUT and ENABLE_VIRTUAL_TERMINAL_PROCESSING
MEM_COMMIT_AND_RESERVE, MEM_RELEASE, PAGE_READWRITE = 0x3000, 0x8000, 0x4
TOKEN_QUERY, TOKEN_USER, PROTECTED_DACL, FILE_BASIC_INFO = 0x8, 1, 0x80000004, 0
FSCTL_SET_SPARSE = 0x900C4
TICKS_TO_1970 = 116_444_736 * 10**9

if sys.platform == "win32":
    import msvcrt
    from ctypes import byref, c_size_t, c_void_p
    from ctypes.wintypes import BOOL, DWORD, LPWSTR

    kernel32, advapi32 = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
    kernel32.VirtualAlloc.restype = kernel32.GetCurrentProcess.restype = c_void_p

    def checked(result: int) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    def handle(descriptor: int) -> c_void_p:
        return c_void_p(msvcrt.get_osfhandle(descriptor))

    @functools.cache
    def private_access() -> c_void_p:
        """Makes a security descriptor that admits this user and the system alone, and is inherited."""
        token, user, sid, access = c_void_p(), (c_void_p * 32)(), LPWSTR(), c_void_p()
        checked(advapi32.OpenProcessToken(c_void_p(kernel32.GetCurrentProcess()), TOKEN_QUERY, byref(token)))
        checked(advapi32.GetTokenInformation(token, TOKEN_USER, user, ctypes.sizeof(user), byref(DWORD())))
        kernel32.CloseHandle(token)
        checked(advapi32.ConvertSidToStringSidW(c_void_p(user[0]), byref(sid)))
        text = f"D:P(A;OICI;FA;;;{sid.value})(A;OICI;FA;;;SY)"
        checked(advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, byref(access), None))
        return access

    console_handlers: list[Callable[[int], bool]] = []

    @ctypes.WINFUNCTYPE(BOOL, DWORD)
    def console_event(event: int) -> bool:
        """Offers an event to each handler, the latest first. Windows calls it on a new thread."""
        return any(handler(event) for handler in console_handlers[::-1])

    @contextmanager
    def handling_console(handler: Callable[[int], bool]) -> Iterator[None]:
        listen_to_console()
        console_handlers.append(handler)
        try:
            yield
        finally:
            console_handlers.remove(handler)

    @functools.cache
    def listen_to_console() -> None:
        """Registers for good: removing a handler would wait for a call of it that waits for our exit."""
        checked(kernel32.SetConsoleCtrlHandler(console_event, True))

    class Device(io.TextIOWrapper):
        """A device such as NUL, which Windows' C library takes for a terminal."""

        def isatty(self) -> bool:
            return False

    def set_up_stream(name: str) -> None:
        stream, mode = getattr(sys, name), DWORD()
        if not isinstance(stream, io.TextIOWrapper):
            return
        if not stream.isatty():
            if name != "stdin":  # the same bytes as on other systems
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
        elif not kernel32.GetConsoleMode(console := handle(stream.fileno()), byref(mode)):
            setattr(sys, name, Device(stream.buffer, "utf-8", stream.errors))
        elif name != "stdin" and not kernel32.SetConsoleMode(console, mode.value | CONTROL_SEQUENCES):
            os.environ["TERM"] = "dumb"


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


def make_private(folder: Path) -> None:
    """Makes the folder, or closes an existing one, so that other users cannot read what is put in it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform == "win32":
        checked(advapi32.SetFileSecurityW(str(folder), DWORD(PROTECTED_DACL), private_access()))
    elif (mode := folder.stat().st_mode) & 0o077:
        folder.chmod(mode & 0o700)


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Makes a temporary folder whose files may stay mapped. Windows keeps those until we exit."""
    import shutil
    import tempfile

    folder = tempfile.mkdtemp()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if os.path.exists(folder):
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


def changed_ns(file: Path | int) -> int:
    """Returns when a file or its attributes last changed. Unlike the mtime, it cannot be set back."""
    if sys.platform == "win32":  # where `st_ctime` is the time of creation
        times = (ctypes.c_int64 * 5)()
        with open(file, "rb", 0, closefd=isinstance(file, Path)) as stream:
            checked(
                kernel32.GetFileInformationByHandleEx(
                    handle(stream.fileno()), FILE_BASIC_INFO, times, ctypes.sizeof(times)
                )
            )
        return (max(int(times[3]), TICKS_TO_1970) - TICKS_TO_1970) * FILE_TICK_NS or os.stat(file).st_mtime_ns
    return os.stat(file).st_ctime_ns


seeking = threading.Lock()


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Reads bytes from a place in a file. Threads may share the descriptor."""
    if sys.platform == "win32":
        with seeking, open(descriptor, "rb", 0, closefd=False) as stream:  # which turns off text mode
            stream.seek(offset)
            return stream.read(size)
    return os.pread(descriptor, size, offset)


def extend_with_zeros(descriptor: int, size: int) -> None:
    """Lengthens a file to this size, without writing the zeros or taking disk space for them."""
    if sys.platform == "win32":  # whose `ftruncate` writes them
        # A file system with no sparse files refuses this, and then only sets the space aside.
        kernel32.DeviceIoControl(handle(descriptor), FSCTL_SET_SPARSE, None, 0, None, 0, byref(DWORD()), None)
        os.lseek(descriptor, size, os.SEEK_SET)
        checked(kernel32.SetEndOfFile(handle(descriptor)))
        os.lseek(descriptor, 0, os.SEEK_SET)
    else:
        os.ftruncate(descriptor, size)


def map_zeros(size: int) -> memoryview:
    """Takes private pages from the system, which get memory once touched, and go back once dropped."""
    if sys.platform == "win32":  # its anonymous `mmap` is shared memory
        address = checked(kernel32.VirtualAlloc(None, c_size_t(size), MEM_COMMIT_AND_RESERVE, PAGE_READWRITE))
        pages = (ctypes.c_char * size).from_address(address)
        weakref.finalize(
            pages, kernel32.VirtualFree, c_void_p(address), c_size_t(0), MEM_RELEASE
        ).atexit = False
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

        kernel32.VirtualUnlock(c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data), c_size_t(len(mapping)))
    else:
        with suppress(OSError):  # locked pages cannot be dropped, and need not be
            mapping.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Returns the C library's free memory to the system. glibc would keep it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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


def at_fork(**hooks: Callable[[], object]) -> None:
    """Does `os.register_at_fork`, on a system that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


@contextmanager
def console(exit_code: int) -> Iterator[None]:
    """Makes Windows' standard streams behave as others do, and exits on Ctrl-Break or a closed console.

    The main thread may be in a wait that nothing interrupts, so the event's own thread runs the exit
    functions, which close every session.
    """
    if sys.platform == "win32":

        def leave(event: int) -> bool:
            if event == CTRL_C:  # Python makes it a KeyboardInterrupt
                return False
            atexit._run_exitfuncs()
            os._exit(exit_code)

        for name in ("stdin", "stdout", "stderr"):
            set_up_stream(name)
        with handling_console(leave):
            yield
    else:
        yield


@contextmanager
def stop_signals(loop: "AbstractEventLoop", stop: Callable[[bool], None]) -> Iterator[None]:
    """Calls `stop(drain)` on the main thread's loop at a signal. SIGTERM and Ctrl-Break ask to drain."""
    if threading.current_thread() is not threading.main_thread():
        yield
    elif sys.platform == "win32":

        def notify(event: int) -> bool:
            loop.call_soon_threadsafe(stop, event == CTRL_BREAK)
            if event not in (CTRL_C, CTRL_BREAK):
                threading.Event().wait()  # until the main thread exits
            return True

        with handling_console(notify):
            yield
    else:  # the loop removes them as it closes
        loop.add_signal_handler(signal.SIGTERM, stop, True)
        loop.add_signal_handler(signal.SIGINT, stop, False)
        yield


def can_read(stream: TextIO, seconds: float) -> bool:
    """Waits until the stream has data or has ended. Returns False if the time runs out first."""
    if sys.platform == "win32":  # its `select` takes only sockets
        deadline, pipe, size = time.monotonic() + seconds, handle(stream.fileno()), DWORD()
        # Peeking fails on a file, and on a pipe that has ended.
        while kernel32.PeekNamedPipe(pipe, None, 0, None, byref(size), None) and not size.value:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True
    return bool(select.select([stream], [], [], seconds)[0])


def write_bytes(descriptor: int, data: bytes) -> int:
    """Does `os.write` for UTF-8, which Windows' console would otherwise show in its own code page."""
    if sys.platform == "win32":
        with open(descriptor, "wb", 0, closefd=False) as stream:
            return stream.write(data)
    return os.write(descriptor, data)


def is_broken_pipe(error: BaseException) -> bool:
    """Says whether a write failed because its reader has gone. Windows reports an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and not (error.filename or error.winerror):
        return error.errno in (errno.EINVAL, errno.EPIPE)
    return isinstance(error, BrokenPipeError)


def words(*paths: Path) -> list[str]:
    return [word for path in paths for word in read(path).split()]


def read(path: Path) -> str:
    """Reads one of the kernel's files. One that is absent or closed to us counts as empty."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
