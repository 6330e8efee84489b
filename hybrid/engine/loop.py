"""The engine thread: the only one that touches a session's model. It loops over admit, step and idle prefill.

Other threads reach it through one queue, and it answers through each request's `Handle`.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Container
from queue import Empty, SimpleQueue

from hybrid.engine.embed import EmbeddingTask, RerankTask
from hybrid.engine.generation import GenerationTask
from hybrid.engine.handle import Handle
from hybrid.engine.idle_prefill import IdlePrefill
from hybrid.engine.scheduler import Scheduler
from hybrid.engine.scoring import ScoreCache
from hybrid.engine.task import Task
from hybrid.errors import UsageError, memory_errors
from hybrid.events import Event, Finished
from hybrid.text.embedding import EmbeddingRequest, RerankRequest
from hybrid.text.frontend import FrontEnd, Prepared

THREAD_NAME = "hybrid-engine"
UNREAD_SECONDS = 10.0  # after which a stream that nobody reads gives its slot to a request that waits


class Engine:
    """Runs a scheduler on a thread of its own, and closes it at the end. Any thread may call the methods."""

    def __init__(self, scheduler: Scheduler, front_end: FrontEnd, mutex: threading.Lock) -> None:
        self.scheduler, self._front_end, self._mutex = scheduler, front_end, mutex
        self._idle, self._scores = IdlePrefill(scheduler), ScoreCache()
        self._inbox = SimpleQueue[Handle | None]()  # None only wakes the thread
        self._requests: dict[Handle, deque[Task]] = {}  # each one's tasks, in the order of their events
        self._stopping = self.orphaned = False
        self._close_error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def busy(self) -> bool:
        return any(handle.started and not handle.done for handle in list(self._requests))

    def submit(self, handle: Handle) -> None:
        inbox = self._inbox  # so that a handle does not keep the engine alive
        handle.wake_engine = lambda: inbox.put(None)
        inbox.put(handle)
        if self._stopping:  # the thread may have taken its last look at the queue
            handle.abort(UsageError("the session is closed"))
            handle.release()

    def stop(self) -> None:
        """Has the thread stop after this step, save the cache and free the model. It does not wait."""
        self._stopping = True
        self._inbox.put(None)

    def close(self) -> None:
        """Does as `stop`, and waits until that is done."""
        self.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()
            error, self._close_error = self._close_error, None
            if error:
                raise error

    def orphan(self) -> bool:
        """Gives the engine up in a forked child, which lacks its thread. Returns whether it was at rest."""
        at_rest, self.orphaned = not (self._mutex.locked() or self.orphaned), True
        atexit.unregister(self.close)
        self._abort_all("this stream belongs to the parent process; ask again after the fork")
        return at_rest and not (self.scheduler.running or self.scheduler.waiting)

    def _run(self) -> None:
        while not self._stopping:
            try:
                with memory_errors():
                    self._receive(0 if self._wants_step() else None if self._requests else self._idle.delay())
                    with self._mutex:
                        self._iterate()
            except BaseException as error:  # of the loop itself; a task's failure reaches its request alone
                for handle in self._requests:
                    handle.fail(error)
        with self._mutex:
            self._shut_down()

    def _iterate(self) -> None:
        scheduler = self.scheduler
        self._receive(0)  # what came while it waited for the mutex
        if self._requests:
            self._idle.postpone()
        self._publish()
        scheduler.admit()
        if waiting := next((handle for handle in self._requests if not handle.started), None):
            self._cancel_unread(waiting)
        if self._wants_step():
            scheduler.step(self._during_pass)
            self._publish()
        elif not self._requests:
            self._idle.step()

    def _during_pass(self) -> bool:
        """Serves the readers from inside a long pass. Returns whether the pass should go on."""
        self._receive(0)
        self._publish(spare={task.handle for task in self.scheduler.running})
        return not self._stopping

    def _wants_step(self) -> bool:
        return any(handle.wants_step or handle.cancelled for handle in self._requests)

    def _receive(self, timeout: float | None) -> None:
        """Takes all that is in the queue, after waiting up to `timeout` seconds for the first message."""
        while True:
            try:
                handle = self._inbox.get(timeout=timeout)
            except Empty:
                return
            if handle:
                self._requests[handle] = tasks = deque[Task]()
                tasks += (self._task_of(prepared, handle) for prepared in handle.prompts)
                self.scheduler.waiting += tasks
            timeout = 0

    def _task_of(self, prepared: Prepared, handle: Handle) -> Task:
        if isinstance(prepared.request, EmbeddingRequest):
            return EmbeddingTask(handle, prepared.prompt)
        if isinstance(prepared.request, RerankRequest):
            return RerankTask(prepared, handle)
        return GenerationTask(prepared, handle, self._front_end, self._scores)

    def _publish(self, spare: Container[Handle] = ()) -> None:
        """Ends the cancelled requests but those to `spare`, and hands each its next events, in order."""
        for handle, tasks in list(self._requests.items()):
            if handle.cancelled and handle not in spare:
                self.scheduler.cancel(handle)
            if events := take_in_order(tasks):
                handle.put(events)
            if not tasks:
                del self._requests[handle]
                handle.release()

    def _cancel_unread(self, waiting: Handle) -> None:
        """Frees a slot for a waiting request, if the reader of a running stream seems to have left it.

        With one slot, a stream is also given up at once when its reader, the main thread, asks for another.
        """
        blocks_main = len(self.scheduler.slots) == 1 and waiting.reader is threading.main_thread()
        for handle in (task.handle for task in self.scheduler.running):
            unread = time.monotonic() - handle.read_at > UNREAD_SECONDS
            left = unread or (blocks_main and handle.reader is waiting.reader)
            if left and not handle.wants_step:
                message = "this stream was left unread, and a later request has taken the session"
                handle.abort(UsageError(message))
                return

    def _abort_all(self, message: str) -> None:
        self._receive(0)
        for handle in self._requests:
            handle.abort(UsageError(message))
            handle.release()
        self._requests = {}

    def _shut_down(self) -> None:
        try:
            self._abort_all("the session is closed")
            with memory_errors():
                self.scheduler.close()
        except BaseException as error:
            self._close_error = error
        atexit.unregister(self.close)


def take_in_order(tasks: deque[Task]) -> list[Event]:
    """Takes the events that no unfinished task precedes, and drops the finished tasks from the front.

    A task's forks follow it. A prompt's first choice to be cancelled is its last.
    """
    events: list[Event] = []
    while tasks:
        task = tasks[0]
        events += task.events
        task.events.clear()
        if not task.done:
            break
        tasks.popleft()
        tasks.extendleft(reversed(task.forks))
        cancelled = events and isinstance(last := events[-1], Finished) and last.reason == "cancelled"
        while cancelled and tasks and tasks[0].prompt is task.prompt:
            tasks.popleft()
    return events
