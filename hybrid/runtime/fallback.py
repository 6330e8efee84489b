"""Chooses between GPU and CPU, and moves a sequence to the CPU when the GPU fails under it."""

import contextlib
import ctypes
import logging
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from hybrid.errors import BackendError, HybridError, UsageError
from hybrid.kernels.ops import Backend
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.weights import Weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.runtime.snapshot import Segment, Snapshot
from hybrid.settings import Settings

log = logging.getLogger("hybrid.gpu")
T = TypeVar("T")

FIRST_RETRY, LONGEST_RETRY = 10.0, 1800.0  # seconds; the wait doubles with each failure
CUDA_STUB_LIBRARY, CUDA_NO_DEVICE = 34, 100


def card_present() -> bool:
    """Asks the NVIDIA driver, which honours CUDA_VISIBLE_DEVICES. Importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) not in (CUDA_STUB_LIBRARY, CUDA_NO_DEVICE)


def open_gpu(weights: Weights, settings: Settings, mtp: bool) -> Runner:
    try:
        from hybrid.runtime.gpu_check import checked_gpu_runner
    except ModuleNotFoundError as error:
        raise BackendError(f"{error.name} is not installed; install the extra hybrid[gpu]") from None
    return checked_gpu_runner(weights, settings, mtp)


def describe(error: Exception) -> str:
    """Sums an error up in one line, since CUDA's and Triton's messages run to pages."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, HybridError) else f"{type(error).__name__}: {line}"


class StateLost(Exception):
    """The GPU failed during a call. The runner has moved to the CPU, where its state is empty."""

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(f"the state after {len(tokens)} tokens was lost with the GPU")
        self.tokens = tokens  # what the state held before the call


class FallbackRunner:
    """A `Runner` that moves to the CPU when the GPU fails. Any thread may read its attributes.

    The state is lost with the GPU. With `replay`, the failed call prefills every token again and goes on.
    Without it, the call raises `StateLost`, so that a caller with checkpoints can rebuild the state from one.
    """

    backend: Backend

    def __init__(self, weights: Weights, settings: Settings, mtp: bool = False, replay: bool = True) -> None:
        self.config, self.kv_type, self.mtp = weights.config, settings.kv_type, mtp
        self.fallback_reason: str | None = None  # why it is on the CPU, while it is
        self.fallbacks = 0
        self._weights, self._settings, self._replay = weights, settings, replay
        self._runner: Runner | None = None
        self.on_triton = False
        self._verified: list[int] = []
        self._wait, self._retry_at = FIRST_RETRY, 0.0

        insists = settings.gpu or settings.backend == "cuda"
        refuses = settings.gpu is False or settings.backend not in ("auto", "cuda")
        if insists or (not refuses and card_present()):
            try:
                self._use_gpu(open_gpu(weights, settings, mtp))
                return
            except UsageError:
                raise
            except Exception as error:
                if insists:
                    raise BackendError(f"the GPU cannot be used: {describe(error)}") from error
                self._leave_gpu(f"at load: {describe(error)}")
        else:
            if settings.device:
                log.warning("--device %d has no effect: this model runs on the CPU", settings.device)
            self.backend = open_host_backend(weights, settings)
        self._current()

    @property
    def tokens(self) -> list[int]:
        runner = self._runner
        return runner.tokens if runner else []

    def advance(self, tokens: Sequence[int]) -> None:
        self._call("in prefill", lambda runner: runner.advance(tokens))

    def extend(self, tokens: Sequence[int]) -> Floats:
        stage = "in prefill" if len(tokens) > 1 else "in decoding"
        return self._call(stage, lambda runner: runner.extend(tokens))

    def verify(self, tokens: Sequence[int]) -> Floats:
        logits = self._call("in decoding", lambda runner: runner.verify(tokens))
        self._verified = list(tokens)
        return logits

    def commit(self, count: int) -> None:
        def again(runner: Runner) -> None:
            runner.extend(self._verified[:count])

        self._call("in decoding", lambda runner: runner.commit(count), again)

    def propose(self, token: int, count: int) -> list[int]:
        return self._call("in drafting", lambda runner: runner.propose(token, count))

    def snapshot(self, shared: tuple[Segment, ...] = ()) -> Snapshot:
        return self._call("on taking a checkpoint", lambda runner: runner.snapshot(shared))

    def restore(self, snapshot: Snapshot) -> None:
        self._call("on restoring a checkpoint", lambda runner: runner.restore(snapshot), needs_state=False)

    def reset(self) -> None:
        if self._runner:
            self._runner.reset()

    def retry_gpu(self) -> None:
        """Moves the sequence back to the GPU, if it left one and has waited long enough."""
        if self.fallback_reason is None or time.monotonic() < self._retry_at:
            return
        host, gpu = self.backend, None
        try:
            gpu = open_gpu(self._weights, self._settings, self.mtp)
            if self.tokens:
                gpu.restore(self.snapshot())
        except Exception as error:
            if gpu:
                gpu.close()
            log.info("the GPU is still unusable: %s", describe(error))
            self._back_off()
            return
        self._use_gpu(gpu)
        host.close()
        log.info("back on the GPU, %s", gpu.backend.detail)

    def close(self) -> None:
        self._runner, self.on_triton = None, False
        self.backend.close()

    def _current(self) -> Runner:
        """Returns the runner. The CPU's is made on demand, so a failure to make it costs one request."""
        if self._runner is None:
            self._runner = Runner(self._weights, self.backend, self.kv_type, self.mtp)
        return self._runner

    def _call(
        self,
        stage: str,
        step: Callable[[Runner], T],
        again: Callable[[Runner], T] | None = None,
        needs_state: bool = True,
    ) -> T:
        """Runs `step`. If the GPU fails, moves to the CPU, replays, and runs `again` (or `step`) there."""
        runner = self._current()
        if not self.on_triton:
            return step(runner)
        held, count = runner.tokens, len(runner.tokens)
        try:
            return step(runner)
        except Exception as error:
            if isinstance(error, ValueError) and runner.tokens is held:  # refused before any work
                raise
            reason = f"{stage}: {describe(error)}"
        self._leave_gpu(reason)
        runner = self._current()
        if needs_state and not self._replay:
            raise StateLost(held[:count])
        if needs_state and count:
            runner.extend(held[:count])
        return (again or step)(runner)

    def _use_gpu(self, runner: Runner) -> None:
        self._runner, self.on_triton = runner, True
        self.backend, self.fallback_reason = runner.backend, None

    def _leave_gpu(self, reason: str) -> None:
        """Switches to the CPU. The attributes change first, so that `/health` shows it during the move."""
        failed, self._runner, self.on_triton = self._runner, None, False
        self.fallback_reason = f"the GPU failed {reason}"
        self.fallbacks += 1
        self.backend = open_host_backend(self._weights, self._settings)
        log.warning("%s; continuing on the CPU", self.fallback_reason)
        if failed:
            with contextlib.suppress(Exception):  # a lost card may refuse even this
                failed.close()
        self._back_off()

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._wait
        self._wait = min(2 * self._wait, LONGEST_RETRY)
