"""Finds this program's folders, and works on files in the same way on every system."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_int64, sizeof
from ctypes.wintypes import DWORD
from pathlib import Path

if sys.platform == "win32":
    from hybrid.host import windows as win

FILE_TICK_NS = 100 if sys.platform == "win32" else 1  # the resolution of a file's times
seeking = threading.Lock()


def home() -> Path:
    """Returns the folder for models and caches: `HYBRID_HOME`, or one in the user's cache folder."""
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


def data_home() -> Path:
    """Returns the folder for what cannot be made again: `HYBRID_HOME`, or one that no cleaner empties."""
    import platformdirs

    return home() if os.environ.get("HYBRID_HOME") else platformdirs.user_data_path("hybrid", appauthor=False)


def lock(path: Path, wait: bool = True) -> AbstractContextManager[object]:
    """Holds an exclusive lock on the file, waiting for any other holder, or else raising TimeoutError."""
    from filelock import FileLock

    return FileLock(path, blocking=wait)


def make_private(folder: Path) -> None:
    """Makes the folder, or closes an existing one, so that other users cannot read what is put in it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform == "win32":
        win.checked(
            win.advapi32.SetFileSecurityW(str(folder), DWORD(win.PROTECTED_DACL), win.private_access())
        )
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
        times = (c_int64 * 5)()
        with open(file, "rb", 0, closefd=isinstance(file, Path)) as stream:
            handle, size = win.handle(stream.fileno()), sizeof(times)
            win.checked(win.kernel32.GetFileInformationByHandleEx(handle, win.BASIC_INFO, times, size))
        return max(int(times[3]) - win.TICKS_TO_1970, 0) * FILE_TICK_NS or os.stat(file).st_mtime_ns
    return os.stat(file).st_ctime_ns


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Reads bytes at an offset in a file. Threads may share the descriptor."""
    if sys.platform == "win32":
        with seeking, open(descriptor, "rb", 0, closefd=False) as stream:  # which turns off text mode
            stream.seek(offset)
            return stream.read(size)
    return os.pread(descriptor, size, offset)


def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Does `read_at` into a buffer, and returns the number of bytes read."""
    if sys.platform == "win32":
        with seeking, open(descriptor, "rb", 0, closefd=False) as stream:
            stream.seek(offset)
            return stream.readinto(buffer) or 0
    return os.preadv(descriptor, [buffer], offset)


def open_uncached(descriptor: int) -> int:
    """Returns another descriptor for an open file, whose reads bypass the page cache where the system can.

    The offset, the length and the buffer of each read must be multiples of 4,096.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a file system that cannot
            return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
    if sys.platform == "darwin":  # the flag is shared with `descriptor`, and does not affect mappings
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return os.dup(descriptor)


def extend_with_zeros(descriptor: int, size: int) -> None:
    """Lengthens a file to this size, without writing the zeros or taking disk space for them."""
    if sys.platform == "win32":  # whose `ftruncate` writes them
        # A file system with no sparse files refuses this, and then only sets the space aside.
        handle = win.handle(descriptor)
        win.kernel32.DeviceIoControl(handle, win.FSCTL_SET_SPARSE, None, 0, None, 0, byref(DWORD()), None)
        os.lseek(descriptor, size, os.SEEK_SET)
        win.checked(win.kernel32.SetEndOfFile(handle))
        os.lseek(descriptor, 0, os.SEEK_SET)
    else:
        os.ftruncate(descriptor, size)
