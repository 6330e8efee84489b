"""Takes a sequence's states off the device while the next step already runs.

They are first copied to a spare buffer on the device, which takes next to no time. A thread then brings that
over on the second stream, and only a reader of the values waits for it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hybrid.errors import BackendError
from hybrid.kernels.gpu.device import STAGED_BYTES, Device
from hybrid.kernels.pages import allocate_together
from hybrid.kernels.tensor import Floats


class Transfer:
    """Work that is done once: by a thread of its own, or by whoever first needs it done."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock, self._failure = threading.Lock(), ""
        with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
            threading.Thread(target=self.finish, name="hybrid-checkpoint").start()

    def finish(self) -> None:
        with self._lock:
            try:
                if self._work:
                    self._work()
            except Exception as error:
                self._failure = f"a checkpoint was lost on its way from the GPU: {error!r:.200}"
            self._work = None

    def check(self) -> None:
        self.finish()
        if self._failure:
            raise BackendError(self._failure)


class Arriving(tuple[Floats, ...]):
    """Arrays that a transfer may still be filling. Reading one waits for it; counting and joining do not."""

    transfer: Transfer

    def __new__(cls, arrays: Sequence[Floats], transfer: Transfer) -> "Arriving":
        made = super().__new__(cls, arrays)
        made.transfer = transfer
        return made

    def __iter__(self) -> Iterator[Floats]:
        self.transfer.check()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.transfer.check()
        return super().__getitem__(index)

    def __add__(self, others: tuple[Any, ...]) -> "Arriving":
        return Arriving([*super().__iter__(), *others], self.transfer)

    def __radd__(self, others: tuple[Floats, ...]) -> "Arriving":
        return Arriving([*others, *super().__iter__()], self.transfer)


def take(device: Device, states: Sequence[torch.Tensor]) -> Arriving:
    """Starts to copy the states. The last transfer must have finished, since all use one spare buffer."""
    sizes = [state.numel() for state in states]
    (block,), spare = allocate_together([(sum(sizes),)], np.float32), device.scratch("checkpoint", sum(sizes))
    with device.active():
        torch.cat([state.flatten() for state in states], out=spare)
        copied = device.mark()

    def bring() -> None:
        copied()
        device.gather(([piece] for piece in torch.split(spare, STAGED_BYTES // 4)), block)

    arrays = np.split(block, np.cumsum(sizes[:-1], dtype=int))
    return Arriving(
        [own.reshape(state.shape) for own, state in zip(arrays, states, strict=True)], Transfer(bring)
    )
