"""Binds the parts of Windows' API that the other modules of `host` call. Only Windows imports it."""

import ctypes
import functools
import io
import msvcrt
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, LPWSTR

assert sys.platform == "win32"  # so that mypy skips the rest on other systems

CTRL_C, CTRL_BREAK = 0, 1  # any other event ends the process when its handler returns, or after 5 s
CONTROL_SEQUENCES = 0x5  # ENABLE_PROCESSED_OUTPUT and ENABLE_VIRTUAL_TERMINAL_PROCESSING
MEM_COMMIT_AND_RESERVE, MEM_RELEASE, READWRITE = 0x3000, 0x8000, 0x4
TOKEN_QUERY, TOKEN_USER, PROTECTED_DACL, BASIC_INFO = 0x8, 1, 0x80000004, 0
FSCTL_SET_SPARSE = 0x900C4
TICKS_TO_1970 = 116_444_736 * 10**9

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
    """Registers `console_event`, and never removes it.

    Removing a handler waits for any call of it, and a call may be waiting for this process to exit.
    """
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
