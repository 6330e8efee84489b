"""Moves sequences between the GPU and the CPU: as they outgrow the GPU, and when it fails under them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar, cast

from hybrid.errors import BackendError, HybridError, UsageError
from hybrid.kernels.gpu import driver
from hybrid.kernels.ops import Backend
from hybrid.kernels.reference import NumpyBackend
from hybrid.kernels.tensor import Floats, ReadError
from hybrid.models.builder import Matrices
from hybrid.models.weights import Weights
from hybrid.runtime.devices import insists_on_gpu, open_host_part, wants_gpu, warn_of_gpu_settings
from hybrid.runtime.offload import Needs, Placement, first_context, next_context
from hybrid.runtime.runner import InputIds, Output, PassCheckpoints, Pick, Result, Runner, sound
from hybrid.runtime.sequence import Sequence
from hybrid.runtime.snapshot import Snapshot
from hybrid.settings import Settings

if TYPE_CHECKING:
    from hybrid.runtime.gpu_load import GpuModel

log = logging.getLogger("hybrid.gpu")
T = TypeVar("T")

FIRST_RETRY, LONGEST_RETRY = 10.0, 1800.0  # seconds; the wait doubles with each failure


def gpu_loader() -> ModuleType:
    """Imports the code that needs torch, which takes seconds."""
    try:
        from hybrid.runtime import gpu_load
    except ModuleNotFoundError as error:
        raise BackendError(f"{error.name} is not installed; {driver.remedy()}") from None
    return gpu_load


def open_gpu(
    weights: Weights,
    settings: Settings,
    needs: Needs,
    held: Matrices,
    spare: int,
    last: "GpuModel | None" = None,
) -> "GpuModel":
    return cast("GpuModel", gpu_loader().GpuModel(weights, settings, needs, held, spare, last))


def describe(error: BaseException) -> str:
    """Sums an error up in one line, since CUDA's and Triton's messages run to pages.

    Triton's begin with the kernel's source. The reason is in `error_message`, or in the error's cause.
    """
    if isinstance(error, HybridError):
        return str(error)
    if error.__cause__:
        return f"{type(error).__name__}, from {describe(error.__cause__)}"
    reason = getattr(error, "error_message", None)
    line = " ".join(reason.split()) if reason else str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


def host_matrices(runner: Runner, placement: Placement) -> Matrices:
    """Lists the matrices that another back end can take over. Streamed experts end with their own."""
    streamed = "_exps" if runner.backend.streaming else ()
    matrices = runner.model.matrices.items()
    return {
        names: m for names, m in matrices if placement.on_cpu(names[0]) and not names[0].endswith(streamed)
    }


class NoBackend(NumpyBackend):
    """Stands in from the GPU's failure until a back end has opened on the host. It runs nothing."""

    name = detail = arithmetic = "none"


class StateLost(BackendError):
    """The GPU failed during a call. The runner has moved to the CPU, where every sequence is empty."""


class FallbackRunner:
    """A `Runner` that moves to the CPU when the GPU fails. Any thread may read its attributes.

    The sequences' state is lost with the GPU. The failed call raises `StateLost`, and its caller prefills
    again, from a checkpoint if it has one.
    """

    backend: Backend

    def __init__(
        self, weights: Weights, settings: Settings, mtp: bool = False, vision_bytes: int = 0
    ) -> None:
        """`vision_bytes` is the memory that a vision encoder needs, if it is to run on the GPU."""
        self.config, self.kv_type, self.mtp = weights.config, settings.kv_type, mtp
        self.fallback_reason: str | None = None  # why it is on the CPU, while it is
        self.fallbacks = 0
        self.backend, self.placement = NoBackend(), Placement.on_host(self.config)
        self._weights, self._settings = weights, settings
        self._needs = Needs(first_context(self.config, settings), mtp, vision_bytes)
        self._runner: Runner | None = None
        self._gpu: GpuModel | None = None
        self._held: Matrices = {}  # the host's part of the last model, until the next has taken it over
        self._spare = 0  # bytes of the GPU to leave unplanned, since it ran out with fewer
        self._wait, self._retry_at = FIRST_RETRY, 0.0

        if wants_gpu(settings):
            if settings.cpu_experts and not self.config.experts:
                log.warning("--cpu-experts has no effect: this model has no experts")
            try:
                self._use_gpu(open_gpu(weights, settings, self._needs, {}, self._spare))
                return
            except UsageError:
                raise
            except Exception as error:
                if insists_on_gpu(settings):
                    raise BackendError(f"the GPU cannot be used: {describe(error)}") from error
                self._leave_gpu(f"at load: {describe(error)}")
        else:
            warn_of_gpu_settings(settings)
        self._current()

    @property
    def on_triton(self) -> bool:
        return self._gpu is not None

    @property
    def sequences(self) -> Mapping[int, Sequence]:
        runner = self._runner
        return runner.sequences if runner else {}

    @property
    def lock(self) -> "threading.RLock":
        return self._current().lock

    def sequence_at(self, slot: int) -> Sequence:
        return self._current().sequence_at(slot)

    def held(self, slot: int) -> list[int]:
        return sequence.tokens if (sequence := self.sequences.get(slot)) else []

    def attempt(self, stage: str, work: Callable[[], T]) -> T:
        """Does other work on the back end. If the GPU fails in it, this raises `StateLost` too."""
        return self._call(stage, lambda runner: work())

    def forward(
        self,
        chunks: Mapping[int, InputIds],
        output: Output,
        checkpoints: Mapping[int, PassCheckpoints] | None = None,
    ) -> list[Result]:
        def run(runner: Runner) -> list[Result]:
            results = runner.forward(chunks, output, checkpoints)
            return [*map(sound, results)] if self._gpu else results  # the CPU may do better

        prefills = output != "all" and any(len(chunk) > 1 for chunk in chunks.values())
        return self._call("in prefill" if prefills else "in decoding", run, self._after(chunks))

    def logits(self, hidden: Floats) -> Floats:
        return self._call("in scoring", lambda runner: runner.logits(hidden))

    def keep(self, counts: Mapping[int, int]) -> None:
        self._call("in decoding", lambda runner: runner.keep(counts))

    def extend(self, tokens: InputIds, slot: int = 0) -> Floats:
        stage = "in prefill" if len(tokens) > 1 else "in decoding"
        return self._call(stage, lambda runner: runner.extend(tokens, slot), self._after({slot: tokens}))

    def verify(self, tokens: InputIds, slot: int = 0) -> Floats:
        return sound(*self.forward({slot: tokens}, "all"))

    def draft(self, token: int, pick: Pick, slot: int = 0) -> list[int]:
        return self._call("in drafting", lambda runner: runner.draft(token, pick, slot))

    def snapshot(self, slot: int = 0) -> Snapshot:
        return self._call("on taking a checkpoint", lambda runner: runner.snapshot(slot))

    def restore(self, snapshot: Snapshot, slot: int = 0) -> None:
        """Restores a snapshot, on the CPU if the GPU fails in doing so."""
        stage = "on restoring a checkpoint"
        # The states are read outside `_call`: if their copy to the host failed, this GPU is not at fault.
        snapshot = replace(snapshot, states=tuple(snapshot.states))
        try:
            self._call(stage, lambda runner: runner.restore(snapshot, slot), len(snapshot.tokens))
        except StateLost:
            self._current().restore(snapshot, slot)

    def reset(self, slot: int = 0) -> None:
        if self._runner:
            self._runner.reset(slot)

    def free(self, slot: int) -> None:
        """Frees a sequence on the host. A GPU's placement has set its memory aside for good."""
        if self._runner and not self._gpu:
            self._runner.free(slot)

    def reserve_context(self, tokens: int) -> None:
        """Readies the GPU for a sequence of this length, in one move. A failure may empty the states."""
        if self._gpu:
            with contextlib.suppress(StateLost):
                self._call("on growing the KV cache", lambda runner: None, tokens)

    def retry_gpu(self) -> None:
        """Moves the sequences back to the GPU, if they left one and have waited long enough."""
        if self.fallback_reason is None or time.monotonic() < self._retry_at:
            return
        host, gpu = self._runner, None
        try:
            self.backend.wait()
            longest = max((len(sequence.tokens) for sequence in self.sequences.values()), default=0)
            context = max(self._needs.context, next_context(self.config, self._settings, longest))
            held = host_matrices(host, self.placement) if host else self._held
            gpu = open_gpu(
                self._weights, self._settings, replace(self._needs, context=context), held, self._spare
            )
            for slot in filter(self.held, self.sequences):
                gpu.runner.restore(self.snapshot(slot), slot)
        except Exception as error:
            if gpu:
                gpu.runner.close()
            log.info("the GPU is still unusable: %s", describe(error))
            self._back_off()
            return
        self._use_gpu(gpu)
        if host:
            host.close()
        log.info("back on the GPU, %s", self.backend.detail)

    def close(self) -> None:
        self._runner, self._gpu, self._held = None, None, {}
        self.backend.close()

    def _current(self) -> Runner:
        """Returns the runner. The CPU's is made on demand, so a failure to make it costs one request."""
        if self._runner is None:
            if isinstance(self.backend, NoBackend):
                self.backend = open_host_part(
                    self._weights, self._settings, self.placement.on_cpu, self._held
                )
            self._runner = Runner(self._weights, self.backend, self.kv_type, self.mtp, self._held)
            self._held = {}
        return self._runner

    def _after(self, chunks: Mapping[int, InputIds]) -> int:
        """Returns the length of the longest sequence, once the chunks have been added."""
        return max(len(self.held(slot)) + len(chunk) for slot, chunk in chunks.items())

    def _call(self, stage: str, step: Callable[[Runner], T], length: int = 0) -> T:
        """Runs `step`, which may take a sequence to `length` tokens. If the GPU fails, moves to the CPU."""
        runner, gpu = self._current(), self._gpu
        if gpu is None:
            return step(runner)
        before = {slot: runner.held(slot) for slot in runner.sequences}
        try:
            if length > self.placement.gpu_context:
                self._grow(gpu, length)
            return step(self._current())
        except (MemoryError, ReadError):  # the host's, which more of the model would only make worse
            raise
        except Exception as error:
            if isinstance(error, ValueError) and all(runner.held(at) is before[at] for at in before):
                raise  # refused before any work
            if self._gpu is None:  # it has left the GPU already
                raise
            self._spare = self._gpu.spare_after(error)
            self._leave_gpu(f"{stage}: {describe(error)}")
        self._current()
        raise StateLost(self.fallback_reason)

    def _grow(self, gpu: "GpuModel", tokens: int) -> None:
        """Grows the GPU's KV cache for a longer sequence, moving weights to the CPU if it must."""
        context = next_context(self.config, self._settings, tokens)
        if gpu.extend_context(context):
            self.placement = gpu.placement
            return
        log.warning("growing the KV cache to %d tokens: more of the model moves to the CPU", context)
        snapshots = {slot: gpu.runner.snapshot(slot) for slot in filter(self.held, self.sequences)}
        self._close_gpu()
        try:
            needs = replace(self._needs, context=context)
            self._use_gpu(open_gpu(self._weights, self._settings, needs, self._held, self._spare, gpu))
        except Exception as error:
            self._leave_gpu(f"on growing the KV cache: {describe(error)}")
        while snapshots:
            slot, snapshot = snapshots.popitem()
            self._current().restore(snapshot, slot)

    def _use_gpu(self, gpu: "GpuModel") -> None:
        self._runner, self._gpu, self._held, self._spare = gpu.runner, gpu, {}, gpu.spare
        self.backend, self.placement, self.fallback_reason = gpu.runner.backend, gpu.placement, None
        whole = not (gpu.placement.cpu_layers or gpu.placement.cpu_experts)
        log.log(logging.INFO if whole else logging.WARNING, "%s", gpu.placement)

    def _close_gpu(self) -> None:
        """Frees the GPU, and keeps the matrices that the host holds."""
        gpu, self._gpu, self._runner = self._gpu, None, None
        if gpu:
            self._held = host_matrices(gpu.runner, gpu.placement)
            with contextlib.suppress(Exception):  # a lost GPU may refuse even this
                gpu.runner.close()

    def _leave_gpu(self, reason: str) -> None:
        """Gives up the GPU. The attributes change first, so that `/health` shows it during the move."""
        self.backend, self.placement = NoBackend(), Placement.on_host(self.config)
        self.fallback_reason = f"the GPU failed {reason}"
        self.fallbacks += 1
        log.warning("%s; continuing on the CPU", self.fallback_reason)
        self._close_gpu()
        self._back_off()

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._wait
        self._wait = min(2 * self._wait, LONGEST_RETRY)
