"""What tests do differently on Windows: signals, permissions, and skipping what it lacks."""

import ctypes
import signal
import sys

import psutil
import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
CLOSE = "close"  # the console's window
CONSOLE_EVENTS = {signal.SIGINT: 0, signal.SIGTERM: 1, CLOSE: 2}  # Ctrl-Break stands for SIGTERM

windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")
needs_links = pytest.mark.skipif(WINE, reason="Wine makes no symbolic links")
changes_open_files = pytest.mark.skipif(
    WINDOWS, reason="Windows refuses to shorten, rename or remove an open model"
)


def needs_posix(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def send(process, what):
    """Sends a signal. On Windows it starts the thread that the console would, in that process alone."""
    if not WINDOWS:
        return process.send_signal(what)
    kernel32, pointer = ctypes.WinDLL("kernel32"), ctypes.c_void_p
    kernel32.OpenProcess.restype = kernel32.CreateRemoteThread.restype = pointer
    # A virtual environment's python.exe starts the real one.
    pythons = [each for each in psutil.Process(process.pid).children() if each.name() == "python.exe"]
    target = pointer(kernel32.OpenProcess(0x1FFFFF, False, [process, *pythons][-1].pid))
    routine, event = ctypes.WinDLL("kernelbase").CtrlRoutine, pointer(CONSOLE_EVENTS[what])
    thread = kernel32.CreateRemoteThread(target, None, pointer(0), routine, event, 0, None)
    assert thread and kernel32.CloseHandle(pointer(thread)) and kernel32.CloseHandle(target)
    return None


def is_private(path):
    """Says whether other users are kept out. Windows' own list must name no group of users."""
    if not WINDOWS:
        return path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    if WINE and path.is_file():  # Windows gives a file its folder's list, and Wine does not
        path = path.parent
    advapi32, access, text = ctypes.WinDLL("advapi32"), ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert advapi32.GetFileSecurityW(str(path), 4, access, len(access), ctypes.byref(ctypes.c_ulong()))
    assert advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        access, 1, 4, ctypes.byref(text), None
    )
    return not any(f";{group})" in text.value for group in ("WD", "BU", "AU", "IU"))
