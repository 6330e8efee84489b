"""One instance of the C library: an instruction set, a thread pool and its working memory."""

import ctypes
import threading
import weakref
from typing import Any

from hybrid.errors import BackendError
from hybrid.kernels.cpu import abi


class Engine:
    def __init__(self, library: ctypes.CDLL, isa: str, threads: int) -> None:
        if isa not in (runnable := abi.runnable_isas(library)):
            raise BackendError(f"this CPU cannot run the instruction set {isa!r}, only {', '.join(runnable)}")
        self.tile: int = library.hybrid_tile(isa.encode())
        self.to_pack: list[tuple[abi.Packing, object, object]] = []  # with the arrays that it points into
        self._library, self._lock = library, threading.Lock()
        self._handle = library.hybrid_open(isa.encode(), threads)
        if not self._handle:
            raise BackendError(f"could not start {threads} threads; lower --threads")
        self._close = weakref.finalize(self, library.hybrid_close, self._handle)
        self._close.atexit = False  # a daemon thread may still be inside a call

    def call(self, name: str, *arguments: Any) -> Any:
        """Runs `hybrid_<name>` without the GIL."""
        with self._lock:
            if not self._close.alive:
                raise BackendError("back end cpu has been closed")
            return getattr(self._library, f"hybrid_{name}")(self._handle, *arguments)

    def finish_packing(self) -> None:
        """One call for all that is queued, so that it goes on while another thread keeps the GIL."""
        queued, self.to_pack = self.to_pack, []
        if queued:
            self.call("pack", (abi.Packing * len(queued))(*(each[0] for each in queued)), len(queued))

    def close(self) -> None:
        with self._lock:
            self._close()
