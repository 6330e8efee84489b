"""Advances up to `--parallel` tasks in each step. One at a time is the case of one place.

admit   a task gets a free place, if there is memory for it beside the others
plan    each task runs until it asks for a chunk of rows
run     the chunks go through the model together, and each task samples its own logits
report  each task turns what it sampled into events
"""

import logging
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from hybrid.engine.admission import REPLY_TOKENS, has_room
from hybrid.engine.batch import SHARED_SECONDS, Batcher, Chunk, Work
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.idle_prefill import History, ReadAhead
from hybrid.engine.multimodal import VisionEncoder
from hybrid.engine.prefill import Prefiller
from hybrid.engine.speculative import Drafting
from hybrid.engine.task import Slot, Task
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.modelfile.weights import Weights
from hybrid.runtime import memory
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.kv_ranges import holding
from hybrid.runtime.snapshot import Tokens
from hybrid.settings import Settings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Running:
    """A task in its place."""

    task: Task
    slot: Slot
    work: Work[None]
    length: int  # the tokens for which memory has been found
    begun: bool = False  # whether it has had its first step
    chunk: Chunk | None = None  # that it has asked for
    suspended: bool = False  # whether it has given its memory to earlier tasks, and waits to get it back
    forks: int = 0  # how many of the task's have been queued


class Scheduler:
    """One thread at a time may use it."""

    def __init__(
        self,
        runner: FallbackRunner,
        drafting: Drafting,
        weights: Weights,
        settings: Settings,
        vision: VisionWeights | None,
        check_files: Callable[[], None],
    ) -> None:
        """`check_files` raises if the weights are no longer safe to read, and is called around each pass."""
        self._runner, self._drafting, self._check_files = runner, drafting, check_files
        self.checkpoints = checkpoints = Checkpoints(runner, weights, settings)
        self._vision_encoder = vision_encoder = VisionEncoder(runner, vision, checkpoints.cache.on_disk)
        self._batcher = Batcher(runner, checkpoints, memory.weights_per_token(weights))
        self._vision_bytes = memory.vision_bytes(vision, settings)
        self.slots = [
            Slot(Prefiller(runner, checkpoints, vision_encoder, index), drafting.drafter(index))
            for index in range(settings.parallel)
        ]
        self._free = list(self.slots)  # the least recently used first
        self.running: list[Running] = []  # in order of admission
        self._forks: deque[Task] = deque()  # they came with their request, and so go before any new one
        self._short: set[Task] = set()  # for which memory has been found short since a task last ended
        self._histories: dict[Prefiller, History] = {}
        self.ahead: ReadAhead | None = None
        self._resting = True

    @property
    def busy(self) -> bool:
        return bool(self.running or self._forks)

    def admit(self, waiting: Iterable[Task]) -> Iterator[Task]:
        """Starts as many of the tasks as it can, in their order, and yields each once it has its place."""
        blocked = False  # a later task may be waiting for an earlier one's prefill, so none overtakes
        for each in self.running:
            if each.suspended and not each.task.cancel.is_set():
                blocked = blocked or not self._has_room(each.task, each.slot, each.length)
                each.suspended = blocked
            else:
                each.suspended = False
        while not blocked and self._forks and self._start(self._forks[0]):
            self._forks.popleft()
        if not (blocked or self._forks):
            yield from takewhile(self._start, waiting)

    def step(self) -> None:
        """Advances every task. New ones first get a step with no pass, so that they join the next."""
        if new := [each for each in self.running if not each.begun]:
            for each in new:
                each.begun = True
                self._resume(each)
            return
        self._keep_room()
        active, alone = self._active(), self._batcher.takes_turns
        position = sum(len(each.slot.prefiller.tokens) for each in active)
        full = not alone and any(each.task.prefilling for each in active)
        self._drafting.plan(1 if alone else max(len(active), 1), position, full)
        for each in active:
            if not each.chunk:
                self._resume(each)

        asked = {each: each.chunk for each in self._active() if each.chunk}
        for each in asked:
            each.chunk = None
        self._vision_encoder.seconds = 0.0
        for batch in self._batcher.batches([*asked.values()]):
            self._batcher.run(batch, self._relieve)
            if not all(chunk.decodes for chunk in batch):
                self._vision_encoder.seconds = min(batch[0].seconds, SHARED_SECONDS / 2)
            if len(batch) == self._drafting.cost_model.sequences and all(
                c.decodes and c.seconds for c in batch
            ):
                self._drafting.timed(sum(len(chunk.rows) - 1 for chunk in batch), batch[0].seconds)

        for each in asked:
            self._resume(each)

    def stop(self, task: Task) -> None:
        """Ends a task and its forks, wherever they are."""
        tasks = [task, *task.forks]
        self._forks = deque(fork for fork in self._forks if fork not in tasks)
        for each in [each for each in self.running if each.task in tasks]:
            self._end(each)

    def rest(self) -> None:
        """Starts to read the next turns ahead, if no task is left."""
        if not self.busy and not self._resting:
            self._resting = True
            if self._histories:
                self.ahead = ReadAhead(self._histories, self._batcher, self._check_files)

    def close(self) -> None:
        """Stops reading ahead, and saves the cache."""
        if self.ahead:
            self.ahead.interrupt()
            self.ahead.thread.join()
        self.ahead, self._histories = None, {}
        self._vision_encoder.close()
        self.checkpoints.close()

    def _active(self) -> list[Running]:
        return [each for each in self.running if not each.suspended]

    def _start(self, task: Task) -> bool:
        if not self._free or task in self._short:
            return False
        if self.ahead:
            self.ahead.interrupt()
        prompt, slot = task.prepared.prompt, self._free[0]
        # A sequence is made only when all that exist are in use, so a lone user's memory does not grow.
        if made := [each for each in self._free if each.index in self._runner.sequences]:
            slot = made[0]
        if len(made) > 1:
            keys = self._vision_encoder.keyed(prompt.tokens, prompt.images)
            slot = min(made, key=lambda each: self._cost(each, keys))
        length = len(prompt.tokens) + min(task.prepared.max_tokens, REPLY_TOKENS)
        if not self._has_room(task, slot, length):
            return False
        self._free.remove(slot)
        if not task.forked:
            self._histories.pop(slot.prefiller, None)
        self.running.append(Running(task, slot, self._work(task, slot), length))
        task.started, self._resting = True, False
        return True

    def _cost(self, slot: Slot, keys: Tokens) -> int:
        """Counts the rows that a prompt would overwrite in a place, less those that it finds there."""
        sequence = self._runner.sequences[slot.index]
        found = sum(stop - start for start, stop in holding(sequence.runs(), keys))
        return min(len(keys), sequence.capacity) - 2 * found

    def _work(self, task: Task, slot: Slot) -> Work[None]:
        self._runner.retry_gpu()
        self._runner.make_room(len(task.prepared.prompt.tokens))
        yield from task.run(slot, self.slots)

    def _resume(self, each: Running) -> None:
        """Runs a task until it asks for a chunk, waits for the next step, or ends."""
        if (task := each.task).done or each.suspended:
            return
        try:
            self._check_files()
            while not isinstance(item := task.context.run(next, each.work), Chunk | None):
                task.events.append(item)
            each.chunk = item
        except StopIteration:
            self._end(each)
        except BaseException as error:  # a panic in a Rust library is no Exception
            task.events.append(error)
            self.stop(task)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            return
        self._forks += task.forks[each.forks :]
        each.forks = len(task.forks)

    def _end(self, each: Running) -> None:
        try:
            each.work.close()
            if history := each.task.context.run(each.task.end, each.slot):
                self._histories[each.slot.prefiller] = history
        except Exception as error:
            each.task.events.append(error)
        finally:
            self.running.remove(each)
            self._free.append(each.slot)
            each.task.done = True
            self._short.clear()

    def _has_room(self, task: Task, slot: Slot, length: int) -> bool:
        """Returns whether a task may run beside the others. Alone, it always may."""
        others = [each.task for each in self._active()]
        sees = any(each.prefilling and each.prepared.prompt.images for each in (task, *others))
        extra = self._vision_bytes if sees else 0
        if task not in self._short and not self._make_room({slot.index: length}, extra) and others:
            message = "memory is short, so a request waits for one of the %d that are running"
            task.context.run(log.warning, message, len(others))
            self._short.add(task)
        return task not in self._short

    def _keep_room(self) -> None:
        """Finds more memory for the replies that have used up theirs."""
        for each in self._active():
            if len(each.slot.prefiller.tokens) > each.length:
                each.length += REPLY_TOKENS
                while not self._make_room({}) and self._suspend():
                    pass

    def _make_room(self, more: dict[int, int], extra: int = 0) -> bool:
        """Frees idle sequences until the running ones and `more` have room. Returns whether they have."""
        lengths = {each.slot.index: each.length for each in self._active()} | more
        while len(lengths.keys() | self._runner.sequences.keys()) > 1:
            if has_room(self._runner, self.checkpoints.cache, lengths, extra):
                break
            if not self._free_idle(but=lengths):
                return False
        return True

    def _relieve(self) -> bool:
        """Frees memory after a pass ran out of it. Returns False if there is none to free."""
        return self.checkpoints.cache.shrink() or self._free_idle() or self._suspend()

    def _free_idle(self, but: Container[int] = ()) -> bool:
        """Frees the least recently used sequence that no task is using, if there is one."""
        idle = [each for each in self._free if each.index not in but and each.index in self._runner.sequences]
        if idle:
            self._histories.pop(idle[0].prefiller, None)
            self.checkpoints.vacate(idle[0].index)
        return bool(idle) and idle[0].index not in self._runner.sequences

    def _suspend(self) -> bool:
        """Takes the latest task's memory for the others. It rebuilds its state when it goes on."""
        if len(active := self._active()) < 2:
            return False
        latest = [each for each in active if each.slot.index != self._vision_encoder.user][-1]
        message = "memory is short, so a request is paused until one of the other %d ends"
        latest.task.context.run(log.warning, message, len(active) - 1)
        latest.suspended = True
        self._short.add(latest.task)
        self.checkpoints.vacate(latest.slot.index)
        return True
