"""Allocates host memory straight from the system, to which it goes back the moment it is dropped."""

import math
import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hybrid import host

Bytes = NDArray[np.uint8]
Element = TypeVar("Element", bound=np.generic)

HUGE_PAGE = 2 << 20


def allocate(size: int) -> Bytes:
    """Allocates zeros that cost nothing until touched; on huge pages, if there are enough to fill one."""
    huge = size >= HUGE_PAGE
    try:
        mapping = host.map_zeros(size + (HUGE_PAGE if huge else 1))
    except OSError as error:
        raise MemoryError(f"could not allocate {size} bytes: {error.strerror}") from None
    data = np.frombuffer(mapping, np.uint8)
    start = -data.ctypes.data % HUGE_PAGE if huge else 0
    if huge:
        host.prefer_huge_pages(mapping, start, size // HUGE_PAGE * HUGE_PAGE)
    return data[start : start + size]


class Prefaulted:
    """Keeps one allocation ready, as large as the last that was taken.

    A page's first use can cost ten times what copying into it does, above all in a virtual machine.
    """

    def __init__(self) -> None:
        self._size, self._ready = 0, list[Bytes]()

    def take(self, size: int) -> Bytes:
        self._size = size
        block = self._ready.pop() if self._ready else None
        return block if block is not None and len(block) == size else allocate(size)

    def refill(self) -> None:
        """Touches the next allocation's pages in the background."""
        if size := self._size:
            self._size = 0
            with suppress(RuntimeError):  # Python starts no thread while it exits
                threading.Thread(
                    target=self._touch, args=[size], name="hybrid-prefault", daemon=False
                ).start()

    def _touch(self, size: int) -> None:
        with suppress(MemoryError):  # then `take` will raise it
            block = allocate(size)
            block[:: mmap.PAGESIZE] = 0
            self._ready[:] = [block]


def allocate_together(
    shapes: Sequence[tuple[int, ...]], dtype: type[Element], source: Callable[[int], Bytes] = allocate
) -> tuple[NDArray[Element], ...]:
    """Makes unset arrays in one allocation, which lasts as long as any of them."""
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    size = ends[-1] * np.dtype(dtype).itemsize
    block = (source(size) if size >= HUGE_PAGE else np.empty(size, np.uint8)).view(dtype)
    return tuple(block[a:b].reshape(shape) for shape, (a, b) in zip(shapes, pairwise(ends), strict=True))
