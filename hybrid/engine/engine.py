"""Puts together what a loaded model needs to run requests, and takes it apart again."""

import atexit
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import replace

from hybrid.engine.embed import Embedding
from hybrid.engine.generation import GenerationTask
from hybrid.engine.mutex import Mutex
from hybrid.engine.scheduler import Scheduler
from hybrid.engine.speculative import Drafting
from hybrid.events import Event
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.modelfile.weights import Weights
from hybrid.runtime import memory
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd, Prepared


class Engine:
    """Owns the runner, the drafters, the scheduler with its cache, and the mutex that guards them.

    Loading has two halves, so that the caller can build the front end while other threads repack the weights.
    """

    def __init__(self, weights: Weights, settings: Settings, vision: VisionWeights | None = None) -> None:
        """Starts loading the weights. Follow it with `finish_loading`, or with `abandon`."""
        settings = replace(settings, cache_ram=memory.cache_budget(weights, settings))
        self._weights, self._settings, self._opened = weights, settings, ExitStack()
        self._closing = threading.Lock()
        self.drafting = Drafting(weights, settings)
        self._vision, room = vision, memory.vision_bytes(vision, settings)
        self.runner = FallbackRunner(weights, settings, self.drafting.mtp, replay=False, vision_bytes=room)
        self._opened.callback(self.runner.close)

    def finish_loading(self, front_end: FrontEnd, check_files: Callable[[], None]) -> None:
        """Waits for the weights, then opens the drafters and the cache."""
        self._front_end = front_end
        self.runner.backend.wait()
        # Weak, because the cache and its checkpoints refer to each other, and would keep the weights alive.
        runner = weakref.proxy(self.runner)
        self._opened.callback(self.drafting.close)
        self.drafting.open(self.runner)
        self.scheduler = Scheduler(
            runner, self.drafting, self._weights, self._settings, self._vision, check_files
        )
        self._opened.callback(self.scheduler.close)
        self.mutex = Mutex(self.scheduler)

    def abandon(self) -> None:
        """Frees what has been loaded, if loading failed."""
        self._opened.close()

    def serve(self, prepared: Prepared, cancel: threading.Event) -> Generator[Event, None, None]:
        """Yields a request's events, once it has a place."""
        embeds = self._weights.config.pooling
        return self.mutex.hold(
            Embedding(prepared, cancel) if embeds else GenerationTask(prepared, cancel, self._front_end)
        )

    def close(self) -> None:
        """Stops the requests, saves the cache and frees the model. Any thread may call it, more than once.

        Every call returns only once the cache is saved, except from a signal handler that interrupted a step.
        """
        with self._closing:
            if not self.mutex.close():
                return  # the rest is done at exit
            self._opened.close()
            atexit.unregister(self.close)
