"""Back end `cpu` for a mixture of experts that does not fit in memory: it streams the experts from disk.

A program is still one call into C. When a layer has routed its rows, C calls back for the experts, and
computes each batch as it arrives. The packed weights are the same as in memory, and so are the results.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hybrid.display import format_bytes
from hybrid.kernels.cpu import CpuBackend, Mapped, abi
from hybrid.kernels.cpu.executor import Executor
from hybrid.kernels.cpu.expert_reader import ExpertReader, ExpertTensors
from hybrid.kernels.cpu.expert_stream import ExpertStream, Layer
from hybrid.kernels.cpu.program import Program
from hybrid.kernels.cpu.storage import Matrix, make_matrix
from hybrid.kernels.ops import Experts, Step, Streaming
from hybrid.kernels.tensor import Floats, Tensor

Fetch, Poll = ctypes.CFUNCTYPE(ctypes.c_int32), ctypes.CFUNCTYPE(ctypes.c_bool)


@dataclass(frozen=True)
class StreamingPlan:
    expert_bytes: int  # of them all, packed
    budget: int  # for those that are in memory
    keep_free: int  # bytes of memory to leave free, even if the cache must shrink below its budget
    rows: int  # in a step, at most


@dataclass(frozen=True)
class Stop:
    """A place in a program at which C asks for a layer's experts."""

    layer: Layer
    top_k: int
    narrowed: bool  # whether it follows `last_row`, and so needs few experts however long the step
    struct: abi.Streamed


class StreamingProgram(Program):
    def __init__(self, backend: "StreamingBackend") -> None:
        super().__init__(backend.executor, backend._logs)
        self._backend, self._stops = backend, list[Stop]()
        # C writes how many rows use each expert, and reads back the experts of each batch that is ready.
        self._uses, self._ready = np.zeros((2, backend.most_experts), np.int32)
        self._done, self._error = 0.0, list[BaseException]()

    def experts(
        self, out: Floats, x: Floats, route: Floats, shared: Floats, layer: Experts, add: bool = True
    ) -> None:
        super().experts(out, x, route, shared, layer, add)
        if own := self._backend.layer_of(layer):
            struct = abi.Streamed(
                ctypes.addressof(own.tensors.parts), self._uses.ctypes.data, self._ready.ctypes.data
            )
            abi.Experts.from_address(self.ops[-1].layer).streamed = ctypes.addressof(struct)
            self._stops.append(Stop(own, layer.top_k, self._one_row, struct))

    def run(self, step: Step) -> None:
        if not self._stops:
            return super().run(step)
        stream, self._done = self._backend.stream, 0.0
        self.executor.wait()  # a step can be long, and should not spend it on weights that are not packed
        stream.begin()
        fetch = Fetch(self._callback(self._answers(), failure=-1))
        poll = Poll(self._callback(iter(self._report, False), failure=False))
        for stop in self._stops:
            stop.struct.fetch = ctypes.cast(fetch, ctypes.c_void_p)
        self.poll = (
            ctypes.cast(poll, ctypes.c_void_p).value if len(step.tokens) > CpuBackend.max_rows else None
        )
        try:
            return super().run(step)
        except MemoryError:  # which is how any run that C ends early is reported
            if self._error:
                raise self._error.pop() from None
            raise
        finally:
            stream.end()

    def _answers(self) -> Iterator[int]:
        """Gives C the size of each batch that is in `_ready`, and 0 after each layer's last."""
        for index, (stop, after) in enumerate(zip(self._stops, [*self._stops[1:], None], strict=True)):
            uses, given = self._uses[: stop.layer.tensors.count], 0
            following = after.layer if after and not after.narrowed else None
            for batch in self._backend.stream.supply(stop.layer, uses, stop.top_k, following):
                self._ready[: len(batch)], given = batch, given + len(batch)
                self._done = (index + given / int(np.count_nonzero(uses))) / len(self._stops)
                self._report()
                yield len(batch)
            yield 0

    def _report(self) -> bool:
        if on_progress := self._backend.streaming.on_progress:
            on_progress(self._done)
        return True

    def _callback(self, answers: Iterator[int], failure: int) -> Callable[[], int]:
        """Makes a function for C to call, which keeps any exception for `run` to raise.

        It resumes a generator that waits inside `try`. A plain function could get a KeyboardInterrupt before
        its own `try`, and ctypes would then hand C an undefined result.
        """

        def guarded() -> Iterator[int]:
            try:
                yield failure
                yield from answers
            except GeneratorExit:
                raise
            except BaseException as error:
                self._error[:] = [error]
                yield failure

        next(generator := guarded())
        return generator.__next__


class StreamingBackend(CpuBackend):
    streaming: Streaming

    def __init__(
        self, library: ctypes.CDLL, isa: str, threads: int, mapped: Mapped, plan: StreamingPlan
    ) -> None:
        super().__init__(library, isa, threads, mapped)
        self.max_rows, self.streaming = plan.rows, Streaming(plan.expert_bytes, plan.budget)
        self.detail += (
            f", experts: {format_bytes(plan.budget)} in memory and "
            f"{format_bytes(plan.expert_bytes - plan.budget)} streamed"
        )
        self.stream = ExpertStream(
            ExpertReader(partial(Executor, library, isa, 1)), self.streaming, plan.keep_free
        )
        self.most_experts = 0  # in a layer
        self._tensors: dict[int, tuple[Matrix, Tensor]] = {}  # of each streamed matrix, by its id
        self._layers: dict[int, Layer] = {}  # by the id of their gate

    def matrix(self, *tensors: Tensor) -> Matrix:
        if tensors[0].data.ndim < 3:
            return super().matrix(*tensors)
        matrix = make_matrix(self.executor, tensors, None)  # which gives only their types and sizes
        self._tensors[id(matrix)], self.most_experts = (matrix, tensors[0]), tensors[0].shape[0]
        return matrix

    def table(self, tensor: Tensor) -> Matrix:
        """Loads the table, so that no step depends on the file's mapping."""
        return super().table(
            tensor if self.mapped else replace(tensor, data=tensor.data.copy(), mapping=None)
        )

    def layer_of(self, experts: Experts) -> Layer | None:
        """Finds a layer's cache. It has none if an earlier back end has left its experts in memory."""
        key = id(experts.gate)
        if key in self._tensors and key not in self._layers:
            tensors = (self._tensors[id(matrix)][1] for matrix in (experts.gate, experts.up, experts.down))
            self._layers[key] = self.stream.add(ExpertTensors(self.executor, *tensors))
        return self._layers.get(key)

    def program(self) -> Program:
        self.programs.append(StreamingProgram(self))
        return self.programs[-1]

    def close(self) -> None:
        super().close()  # which waits for a run
        self.stream.close()
