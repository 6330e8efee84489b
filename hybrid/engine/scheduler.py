"""Continuous batching: up to `--parallel` tasks advance in each step, and they join and leave between steps.

admit   a waiting task gets a free slot, if there is memory for it beside the running ones
step    each task asks for a chunk of rows, one pass runs them all, and each task samples its own logits
preempt if memory runs short, the latest task gives its sequence up, and later prefills it again
"""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile

from hybrid.engine.admission import REPLY_TOKENS, FreeSlots, reserved_positions
from hybrid.engine.batch import SHARED_SECONDS, Batcher, Chunk, Interrupted, Work
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.handle import Handle
from hybrid.engine.multimodal import VisionEncoder
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafting
from hybrid.engine.task import Slot, Task
from hybrid.errors import memory_errors
from hybrid.events import Progress
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.models.weights import Weights
from hybrid.runtime import memory
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import POOLINGS, Settings

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5  # between a long pass's reports of progress
PACKED_TEXTS = 16  # the most short texts that an embedding model takes in one pass


class Scheduler:
    """Owns a loaded model: its runner, drafters, slots and prefix cache. One thread at a time may use it."""

    def __init__(
        self,
        weights: Weights,
        vision: VisionWeights | None,
        settings: Settings,
        check_files: Callable[[], None],
        meanwhile: Callable[[], object],
    ) -> None:
        """Loads the model, and calls `meanwhile` while other threads repack the weights.

        `check_files` raises if the weights are no longer safe to read, and is called around each pass.
        """
        settings = replace(settings, cache_ram=memory.cache_budget(weights, settings))
        self._check_files, self._vision_bytes = check_files, memory.vision_bytes(vision, settings)
        with ExitStack() as opened:
            self.drafting = drafting = Drafting(weights, settings)
            self.runner = FallbackRunner(weights, settings, drafting.mtp, vision_bytes=self._vision_bytes)
            opened.callback(self.runner.close)
            meanwhile()
            opened.callback(drafting.close)
            drafting.open(self.runner)
            for each in filter(None, (self.runner, drafting.model)):
                if each.on_triton:  # the CPU answers from the file's mapping while it packs its weights
                    each.backend.wait()
            # Weak, or the cycle between the cache and its checkpoints would keep the weights alive.
            runner = weakref.proxy(self.runner)
            self.checkpoints = checkpoints = Checkpoints(runner, weights, settings)
            opened.callback(checkpoints.close)
            self._encoder = encoder = VisionEncoder(runner, vision, checkpoints.cache.on_disk)
            opened.callback(encoder.close)
            self._opened = opened.pop_all()
        self._batcher = Batcher(runner, checkpoints, memory.weights_per_token(weights))
        self._parallel, embeds = settings.parallel, weights.config.pooling in POOLINGS
        self.slots = [
            Slot(index, Prefiller(runner, checkpoints, encoder, index), drafting.drafter(index))
            for index in range(max(settings.parallel, PACKED_TEXTS * embeds))
        ]
        self._free = FreeSlots(self.slots, runner, checkpoints, settings)
        self.waiting = deque[Task]()  # in order of arrival, after the forks of running requests
        self.running: list[Task] = []  # in order of admission
        self._blocked: set[Task] = set()  # for which memory has been found short since a task last ended

    def admit(self) -> None:
        """Resumes the preempted tasks, and then starts the waiting ones, for as long as there is room.

        None overtakes another, since a later task may be waiting for an earlier one's prefill.
        """
        for task in self.running:
            if task.preempted:
                if not self._allocate(task, task.slot):
                    return
                task.preempted = False
        while self.waiting and self._has_slot(task := self.waiting[0]) and task not in self._blocked:
            slot = self._free.choose(self._encoder.keyed(task.prompt.tokens, task.prompt.images))
            task.reserved = reserved_positions(len(task.prompt.tokens), task.max_tokens)
            if not self._allocate(task, slot):
                return
            if task.prefilling:  # a later choice leaves the first one's next turn in place
                slot.next_turn = None
            self.start(self.waiting.popleft(), slot)

    def start(self, task: Task, slot: Slot) -> None:
        self._free.slots.remove(slot)
        task.slot, task.work = slot, self._work(task)
        self.running.append(task)
        task.handle.start()

    def step(self, go_on: Callable[[], bool] = lambda: True) -> None:
        """Advances every task. New ones first get a step with no pass, so that they join the next.

        A pass that streams experts from disk can be long, and asks `go_on` now and then whether to finish.
        """
        if new := [task for task in self.running if not task.begun]:
            for task in new:
                task.begun = True
                self._resume(task)
            return
        self._grow_reservations()
        active, alone = self._active(), self._batcher.takes_turns
        full = not alone and any(task.prefilling for task in active)
        self.drafting.plan(1 if alone else max(len(active), 1), full)
        for task in active:
            if not task.chunk:
                self._resume(task)

        asking = [task for task in self._active() if task.chunk]
        self._run({task.chunk: task for task in asking if task.chunk}, go_on)
        for task in asking:
            task.chunk = None
            self._resume(task)

    def cancel(self, handle: Handle) -> None:
        """Ends a request's tasks, wherever they are."""
        tasks = [task for task in (*self.running, *self.waiting) if task.handle is handle]
        self.waiting = deque(task for task in self.waiting if task.handle is not handle)
        for task in tasks:
            self._end(task, cancelled=True)

    def close(self) -> None:
        """Ends the running tasks, saves the cache and frees the model."""
        with self._opened:
            for task in list(self.running):
                self._end(task)

    def reclaim_memory(self) -> bool:
        """Frees memory after a pass ran out of it. Returns False if there is none to free."""
        return self.checkpoints.cache.shrink() or self._free.free_oldest() or self.preempt()

    def preempt(self) -> bool:
        """Takes the latest task's memory for the others. Returns False if it is the only one."""
        if len(active := self._active()) < 2:
            return False
        latest = [task for task in active if task.slot.index != self._encoder.user][-1]
        message = "memory is short, so a request is paused until one of the other %d ends"
        latest.context.run(log.warning, message, len(active) - 1)
        latest.preempted = True
        self._blocked.add(latest)
        self.checkpoints.free_slot(latest.slot.index)
        return True

    def _has_slot(self, task: Task) -> bool:
        """Tells whether a task may have a slot. Beyond `--parallel`, all prompts must fit in one pass."""
        if len(self.running) < self._parallel:
            return True
        if not (self._free.slots and self._batcher.rows_are_independent):
            return False
        return sum(len(each.prompt.tokens) for each in (task, *self.running)) <= self.runner.backend.max_rows

    def _active(self) -> list[Task]:
        return [task for task in self.running if not task.preempted]

    def _work(self, task: Task) -> Work[None]:
        if not task.background:
            self.runner.retry_gpu()
            self.runner.reserve_context(len(task.prompt.tokens))
        yield from task.run(self.slots)

    def _run(self, tasks: dict[Chunk, Task], go_on: Callable[[], bool]) -> None:
        """Runs a step's passes, and tells the vision encoder and the drafters how long they took."""
        self._encoder.seconds = 0.0
        for batch in self._batcher.batches([*tasks], any(task.background for task in tasks.values())):
            with self._reporting({chunk: tasks[chunk] for chunk in batch}, go_on):
                self._batcher.run(batch, self.reclaim_memory)
            if not all(chunk.decodes for chunk in batch):
                self._encoder.seconds = min(batch[0].seconds, SHARED_SECONDS / 2)
            elif len(batch) == self.drafting.cost_model.sequences and all(chunk.seconds for chunk in batch):
                self.drafting.timed(sum(len(chunk.rows) - 1 for chunk in batch), batch[0].seconds)

    @contextmanager
    def _reporting(self, tasks: dict[Chunk, Task], go_on: Callable[[], bool]) -> Iterator[None]:
        """Reports the prompts' progress from inside a pass that streams experts, and may interrupt it."""
        streaming, due = self.runner.backend.streaming, time.monotonic() + REPORT_SECONDS
        if not streaming or all(chunk.decodes for chunk in tasks):
            yield
            return

        def report(share: float) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + REPORT_SECONDS
                for chunk, task in tasks.items():
                    if task.prefilling:
                        read = chunk.start + int(share * (len(chunk.rows) - 1))
                        task.events.append(Progress(read, len(task.prompt.tokens)))
                if not go_on() or all(task.handle.cancelled for task in tasks.values()):
                    raise Interrupted

        before, streaming.on_progress = streaming.on_progress, report
        try:
            yield
        finally:
            streaming.on_progress = before

    def _resume(self, task: Task) -> None:
        """Runs a task until it asks for a chunk, waits for the next step, or ends."""
        if task.done or task.preempted:
            return
        forked = len(task.forks)
        try:
            with memory_errors():
                self._check_files()
                while not isinstance(item := task.context.run(next, task.work), Chunk | None):
                    task.events.append(item)
            task.chunk = item
        except StopIteration:
            self._end(task)
        except BaseException as error:  # a panic in a Rust library is no Exception
            task.handle.fail(error)
            self._end(task)
        for fork in task.forks[forked:]:  # after earlier forks, and before any new prompt
            self.waiting.insert(len([*takewhile(lambda each: not each.prefilling, self.waiting)]), fork)

    def _end(self, task: Task, cancelled: bool = False) -> None:
        task.done, running = True, task in self.running
        if running:
            self.running.remove(task)
            self._free.slots.append(task.slot)
        self._blocked.clear()
        try:
            with memory_errors():
                if running:
                    task.work.close()
                    task.context.run(task.end)
                task.events += task.cancellation() if cancelled else ()
        except BaseException as error:
            task.handle.fail(error)

    def _allocate(self, task: Task, slot: Slot) -> bool:
        """Returns whether memory lets a task run in a slot beside the others. Alone, it always does."""
        if task in self._blocked:
            return False
        others = self._active()
        sees = any(each.prefilling and each.prompt.images for each in (task, *others))
        wanted = self._reservations() | {slot.index: task.reserved}
        if self._free.reserve(wanted, self._vision_bytes if sees else 0) or not others:
            return True
        message = "memory is short, so a request waits for one of the %d that are running"
        task.context.run(log.warning, message, len(others))
        self._blocked.add(task)
        return False

    def _reservations(self) -> dict[int, int]:
        return {task.slot.index: task.reserved for task in self._active()}

    def _grow_reservations(self) -> None:
        """Finds more memory for the replies that have used up theirs."""
        for task in self._active():
            if len(task.slot.prefiller.tokens) > task.reserved:
                task.reserved += REPLY_TOKENS
                while not self._free.reserve(self._reservations()) and self.preempt():
                    pass
