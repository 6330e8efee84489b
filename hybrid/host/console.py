"""Makes the standard streams and the signals that stop a program behave alike on every system."""

import atexit
import errno
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref
from ctypes.wintypes import DWORD
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
if sys.platform == "win32":
    from hybrid.host import windows as win


@contextmanager
def portable_console(exit_code: int) -> Iterator[None]:
    """Makes Windows' standard streams behave as others do, and exits on Ctrl-Break or a closed console.

    The main thread may be in a wait that nothing interrupts, so the event's own thread runs the exit
    functions, which close every session.
    """
    if sys.platform == "win32":

        def leave(event: int) -> bool:
            if event == win.CTRL_C:  # Python makes it a KeyboardInterrupt
                return False
            atexit._run_exitfuncs()
            os._exit(exit_code)

        for name in ("stdin", "stdout", "stderr"):
            win.set_up_stream(name)
        with win.handling_console(leave):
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
            loop.call_soon_threadsafe(stop, event == win.CTRL_BREAK)
            if event not in (win.CTRL_C, win.CTRL_BREAK):
                threading.Event().wait()  # until the main thread exits
            return True

        with win.handling_console(notify):
            yield
    else:  # the loop removes them as it closes
        loop.add_signal_handler(signal.SIGTERM, stop, True)
        loop.add_signal_handler(signal.SIGINT, stop, False)
        yield


def can_read(stream: TextIO, seconds: float) -> bool:
    """Waits until the stream has data or has ended. Returns False if the time runs out first."""
    if sys.platform == "win32":  # its `select` takes only sockets
        deadline, pipe, size = time.monotonic() + seconds, win.handle(stream.fileno()), DWORD()
        # Peeking fails on a file, and on a pipe that has ended.
        while win.kernel32.PeekNamedPipe(pipe, None, 0, None, byref(size), None) and not size.value:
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
