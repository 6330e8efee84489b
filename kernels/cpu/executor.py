"""Calls one instance of the C library: an instruction set, a thread pool and its working memory."""

import ctypes
import os
import threading
import weakref
from concurrent import futures
from typing import Any

from hybrid.errors import BackendError
from hybrid.kernels.cpu import abi


def close_own(library: ctypes.CDLL, handle: int, pid: int) -> None:
    """Closes a pool that this process opened. A forked child has its parent's pool without its threads."""
    if pid == os.getpid():
        library.hybrid_close(handle)


class Executor:
    def __init__(self, library: ctypes.CDLL, isa: str, threads: int) -> None:
        if isa not in (runnable := abi.runnable_isas(library)):
            raise BackendError(f"this CPU cannot run the instruction set {isa!r}, only {', '.join(runnable)}")
        self.tile: int = library.hybrid_tile(isa.encode())
        self.to_pack: list[tuple[abi.Packing, object, object]] = []  # with the arrays that it points into
        self._library, self._isa, self._threads, self._lock = library, isa, threads, threading.Lock()
        self._packing: futures.Future[None] | None = None
        self._open()

    def _open(self) -> None:
        self._pid, self._handle = os.getpid(), self._library.hybrid_open(self._isa.encode(), self._threads)
        if not self._handle:
            raise BackendError(f"could not start {self._threads} threads; lower --threads")
        self._close = weakref.finalize(self, close_own, self._library, self._handle, self._pid)
        self._close.atexit = False  # a daemon thread may still be inside a call

    def call(self, name: str, *arguments: Any) -> Any:
        """Runs `hybrid_<name>` without the GIL, after any packing that has been started."""
        self.wait()
        return self._call(name, *arguments)

    def _call(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            if not self._close.alive:
                raise BackendError("back end cpu has been closed")
            if self._pid != os.getpid():
                self._open()
            return getattr(self._library, f"hybrid_{name}")(self._handle, *arguments)

    def start_packing(self) -> None:
        """Packs all that is queued in one background call, which goes on while a thread keeps the GIL."""
        queued, self.to_pack = self.to_pack, []

        def pack() -> None:
            self._call("pack", (abi.Packing * len(queued))(*(each[0] for each in queued)), len(queued))

        if queued:
            self.wait()
            packer = futures.ThreadPoolExecutor(1, "hybrid-pack")
            self._packing = packer.submit(pack)
            packer.shutdown(wait=False)

    def wait(self) -> None:
        """Waits for the packing. If it failed, raises its error every time: the weights would be zeros."""
        if packing := self._packing:
            packing.result()
            self._packing = None

    def close(self) -> None:
        if packing := self._packing:
            futures.wait([packing])
        with self._lock:
            self._close()
