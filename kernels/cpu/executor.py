"""Calls one instance of the C library: an instruction set, a thread pool and its working memory.

Weights are packed in the background, on the same pool. Calls pause the packing, and read what is not packed
yet from the file's mapping, which gives the same bits. So a model answers while it loads.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from hybrid.errors import BackendError
from hybrid.kernels.cpu import abi

# After a step, the packing goes on for this many times the step's length before another step may pause it.
# Steps are slow until it is done, and would otherwise leave it no time.
PACKING_TURN = 2
WAITING_TURN = 0.1  # seconds, after which `wait` lets other threads call

Queued = tuple[abi.Packing, object]  # with the memory that it points into


def close_own(library: ctypes.CDLL, handle: int, pid: int) -> None:
    """Closes a pool that this process opened. A forked child has its parent's pool without its threads."""
    if pid == os.getpid():
        library.hybrid_close(handle)


class Packer:
    """Packs tensors in one background call, which goes on while another thread keeps the GIL."""

    def __init__(self, pack: Callable[..., None], queued: list[Queued]) -> None:
        self._work = (abi.Packing * len(queued))(*(packing for packing, _ in queued))
        self._memory, self._pause = [memory for _, memory in queued], ctypes.c_bool()
        self._pid, self._stopped = os.getpid(), threading.Event()
        # The target is a method, so the thread keeps this object alive, and with it the memory.
        threading.Thread(target=self._run, args=[pack], name="hybrid-pack", daemon=False).start()

    @property
    def done(self) -> bool:
        return bool(self._work[-1].part[0].packed)

    def stop(self, not_before: float) -> list[Queued]:
        """Lets it go on until a time, and returns what is left."""
        if self._pid == os.getpid():  # a forked child does not have the thread
            self._stopped.wait(max(0, not_before - time.monotonic()))
            self._pause.value = True
            self._stopped.wait()
        return [each for each in zip(self._work, self._memory, strict=True) if not each[0].part[0].packed]

    def _run(self, pack: Callable[..., None]) -> None:
        try:
            pack(self._work, len(self._work), self._pause)
        finally:
            self._stopped.set()


class Executor:
    def __init__(self, library: ctypes.CDLL, isa: str, threads: int) -> None:
        if isa not in (runnable := abi.runnable_isas(library)):
            raise BackendError(f"this CPU cannot run the instruction set {isa!r}, only {', '.join(runnable)}")
        self.tile: int = library.hybrid_tile(isa.encode())
        self._library, self._isa, self._threads, self._lock = library, isa, threads, threading.Lock()
        self._queue: list[Queued] = []  # not yet handed to a packer
        self._packer: Packer | None = None
        self._turn_ends = 0.0
        self._open()

    def _open(self) -> None:
        self._pid, self._handle = os.getpid(), self._library.hybrid_open(self._isa.encode(), self._threads)
        if not self._handle:
            raise BackendError(f"could not start {self._threads} threads; lower --threads")
        self._close = weakref.finalize(self, close_own, self._library, self._handle, self._pid)
        self._close.atexit = False  # a daemon thread may still be inside a call

    @property
    def packing(self) -> bool:
        """Whether some weights have yet to be packed."""
        packer = self._packer
        return bool(self._queue or (packer and not packer.done))

    def packed_bytes(self, kind: int, columns: int) -> int:
        """Gives the bytes in a packed row, or 0 for a type that has no kernel."""
        return int(self._library.hybrid_packed_bytes(self._isa.encode(), kind, columns))

    def call(self, name: str, *arguments: Any) -> Any:
        """Runs `hybrid_<name>` without the GIL."""
        with self._pool():
            return getattr(self._library, f"hybrid_{name}")(self._handle, *arguments)

    def run(self, *arguments: Any) -> bool:
        """Runs `hybrid_run` without the GIL, once the packing has had its turn."""
        with self._pool(self._turn_ends):
            began = time.monotonic()
            done: bool = self._library.hybrid_run(self._handle, *arguments)
            self._turn_ends = began + (1 + PACKING_TURN) * (time.monotonic() - began)
            return done

    def queue_packing(self, packing: abi.Packing, memory: object) -> None:
        with self._lock:
            self._queue.append((packing, memory))

    def start_packing(self) -> None:
        """Starts on what is queued. It takes one thread until the next call, as loading needs a core too."""
        if self._queue:
            with self._pool(then=self._pack_alone):
                pass

    def wait(self) -> None:
        """Returns once all weights are packed."""
        while self.packing:
            with self._pool(time.monotonic() + WAITING_TURN):
                pass

    def close(self) -> None:
        with self._lock:
            if self._packer:
                self._packer.stop(0)
            self._packer, self._queue = None, []
            self._close()

    @contextmanager
    def _pool(self, not_before: float = 0, then: Callable[..., None] | None = None) -> Iterator[None]:
        """Takes the pool from the packing, and afterwards gives it back."""
        with self._lock:
            if not self._close.alive:
                raise BackendError("back end cpu has been closed")
            if self._packer:
                self._queue[:0], self._packer = self._packer.stop(not_before), None
            if self._pid != os.getpid():
                self._open()
            try:
                yield
            finally:
                if self._queue:
                    self._packer, self._queue = Packer(then or self._pack, self._queue), []

    def _pack(self, *arguments: Any) -> None:
        self._library.hybrid_pack(self._handle, *arguments)

    def _pack_alone(self, *arguments: Any) -> None:
        with closing(Executor(self._library, self._isa, 1)) as alone:
            alone.call("pack", *arguments)
