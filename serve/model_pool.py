"""Keeps models in memory: each loads on demand, and is unloaded when idle or least recently used."""

import gc
import heapq
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from hybrid import host, hub
from hybrid.engine.admission import can_allocate, growth, reserved_positions
from hybrid.errors import BackendError, HybridError, ModelChangedError, OutOfMemoryError, memory_errors
from hybrid.models.vision import KEPT_BYTES
from hybrid.runtime import memory
from hybrid.runtime.devices import wants_gpu
from hybrid.runtime.offload import Placement
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.session import Session
from hybrid.settings import DRAFT_MODES
from hybrid.text.frontend import Prepared

log = logging.getLogger("hybrid.serve")

T = TypeVar("T")

SMALL_EMBEDDER = 1536 << 20  # bytes of weights; a 0.6B fits in 16 bits, and a 4B not even in 4
TOKENIZER_BYTES = 800  # for each token of the vocabulary, while the tokenizer is being built
SPARE_SECONDS = 10.0  # that an unloaded model's tokenizer is kept for a next request
SWEEP_SECONDS = 1.0  # for the last reply to be sent, and to let go of its model's tokenizer


class ModelPool:
    """Loads and unloads the models. Requests' threads call `open` and `touch`, and the worker the rest."""

    def __init__(self, models: ServedModels, wake: Callable[[], None]) -> None:
        """`wake` tells the worker that `due` has changed."""
        self.models, self.wake = models, wake
        self.running: set[ServedModel] = set()  # which cannot be unloaded
        self._moving = threading.RLock()  # held to load or unload
        self._building = threading.Lock()  # tokenizers are large, so they are built one at a time
        self._spare: Session | None = None  # the last unloaded session that a request has used
        self._sweep_at = math.inf
        self._held: dict[ServedModel, dict[int, int]] = {}  # the KV positions of each one's sequences
        self._with_vision: set[ServedModel] = set()  # those that have loaded their vision encoder
        self._needs_whole_gpu: set[ServedModel] = set()  # those that did not fit on the GPU beside others

    def open(self, model: ServedModel) -> Session:
        """Returns a session that can prepare requests, without loading the weights."""
        if session := model.session:
            return session
        with model.opening:
            session = model.held() or self._attempt(model, model.open)
            if not session.has_front_end:
                with self._building:
                    self._spare = None
                    self._reclaim_memory(model, TOKENIZER_BYTES * session.config.vocab)
                    self._attempt(model, lambda: session.front_end)
        self._spare, self._sweep_at = session, time.monotonic() + SPARE_SECONDS
        self.wake()
        return session

    def fits(self, model: ServedModel, session: Session, prompts: Sequence[Prepared]) -> bool:
        """Tells whether a model can run these prompts beside all that is loaded now."""
        if model.session is session or not prompts:
            return True
        if wants_gpu(session.settings) and not is_small_embedder(model):
            return False  # it may need another model's part of the GPU
        try:
            return can_allocate(self._need(model, session, sequences_for(prompts, session)))
        except (HybridError, OSError):  # `admit` will say why
            return False

    def admit(self, model: ServedModel, session: Session, prompts: Sequence[Prepared]) -> None:
        """Readies a model to run these prompts, unloading others as far as memory needs it."""
        wanted, images = sequences_for(prompts, session), any(each.prompt.images for each in prompts)
        with self._moving:
            session.check_files()
            self.models.in_use = model
            self.running.add(model)
            if any(self._others(model)):
                need = self._attempt(model, partial(self._need, model, session, wanted))
                self._reclaim_memory(model, need + (self._vision_need(model, session) if images else 0))
            if model.session is not session:
                model.loading = True
                try:
                    self.unload(model, "its file has changed")
                    self._attempt(model, partial(self._load, model, session))
                    self.adopt(model, session)
                finally:
                    model.loading = False
            held = self._held.setdefault(model, {})
            held |= {slot: max(length, held.get(slot, 0)) for slot, length in wanted.items()}
            if images:
                self._with_vision.add(model)

    def release(self, model: ServedModel, keep: float | None, idle: bool) -> None:
        """Notes that a request has ended, and for how many seconds it asks that its model stay."""
        model.used = time.monotonic()
        if idle:
            self.running.discard(model)
        if keep is not None and model.session:
            model.keep = keep
        elif keep == 0:
            self._spare, self._sweep_at = None, time.monotonic() + SWEEP_SECONDS

    def touch(self, model: ServedModel, keep: float | None) -> bool:
        """Starts a loaded model's idle time anew. Returns False if it is not loaded."""
        if not model.session:
            return False
        model.used, model.keep = time.monotonic(), model.keep if keep is None else keep
        self.wake()
        return True

    def adopt(self, model: ServedModel, session: Session) -> None:
        """Takes a session that has loaded."""
        model.session, model.failed, model.used = session, False, time.monotonic()
        model.loads += 1
        if self._spare is session:
            self._spare = None
        log.info("%s is ready on %s (%s)", model.name, session.backend, session.backend_detail)

    def unload(self, model: ServedModel, why: str) -> None:
        """Saves the model's cache, and gives its memory back to the system."""
        with self._moving:
            if not (session := model.session):
                return
            model.past_fallbacks += session.fallbacks
            model.session, model.keep = None, model.options.idle_unload
            self._held.pop(model, None)
            self._with_vision.discard(model)
            try:
                session.unload()
            except (HybridError, OSError) as error:
                log.error("%s was not unloaded cleanly: %s", model.name, error)
            if self._spare is session:
                self._spare = None
            del session
            sweep()
            self._sweep_at = min(self._sweep_at, time.monotonic() + SWEEP_SECONDS)
            log.info("%s is unloaded: %s", model.name, why)

    def unload_other(self, model: ServedModel) -> bool:
        """Unloads the least recently used other model, small embedders last. Says if there was one."""
        with self._moving:
            others = sorted(self._others(model), key=lambda each: (is_small_embedder(each), each.used))
            if others:
                self.unload(others[0], f"{model.name} needs the memory")
            return bool(others)

    def due(self, wanted: Collection[ServedModel]) -> float:
        """Returns when `expire` next has work, on the monotonic clock."""
        return min([self._sweep_at, *(model.expires for model in self._idle(wanted))])

    def expire(self, wanted: Collection[ServedModel]) -> None:
        """Unloads the models whose time is up, except those that waiting requests want."""
        for model in self._idle(wanted):
            if model.expires <= time.monotonic():
                self.unload(model, f"it has been idle for {model.keep:g} s")
        if self._sweep_at <= time.monotonic():
            self._spare, self._sweep_at = None, math.inf
            if not all(model.session for model in self.models):
                sweep()

    def close(self) -> None:
        with self._moving:
            for model in self.models:
                if model.session:
                    model.session.close()

    def _idle(self, wanted: Collection[ServedModel]) -> list[ServedModel]:
        return [model for model in self.models if model.session and model not in wanted]

    def _others(self, model: ServedModel) -> list[ServedModel]:
        return [
            each for each in self.models if each.session and each is not model and each not in self.running
        ]

    def _need(self, model: ServedModel, session: Session, wanted: dict[int, int]) -> int:
        """Estimates the bytes of main memory that sequences of the `wanted` lengths add to what is held."""
        config, settings = session.config, session.settings
        layout = memory.host_layout(config, settings, Placement.on_host(config))
        sequences = growth(layout, self._held.get(model, {}), wanted)
        if model.session:
            return 0 if model.on_gpu else sequences
        cache = memory.LEAST_STATES * layout.state_bytes if settings.cache_ram is None else settings.cache_ram
        private = cache + memory.buffer_bytes(config)
        if wants_gpu(settings) and any(each.on_gpu for each in self.models):
            return private
        if is_small_embedder(model):  # better run from the file's mapping than displace the chat model
            return private + sequences
        size = memory.weight_bytes(session.weights)
        if settings.draft not in DRAFT_MODES and not session.weights.head_file:
            size += hub.resolve(settings.draft, offline=True).stat().st_size
        return private + sequences + int(size / memory.PACKED_SHARE)

    def _vision_need(self, model: ServedModel, session: Session) -> int:
        """Estimates the main memory for the vision encoder, which loads with a model's first image."""
        if model in self._with_vision:
            return 0
        on_gpu = session.placement["gpu_tower"]
        return KEPT_BYTES + (0 if on_gpu else memory.vision_bytes(session.vision, session.settings))

    def _reclaim_memory(self, model: ServedModel, need: int) -> None:
        for each in self._others(model):
            if session := each.session:
                session.finish_loading()  # or the free memory would include what it is about to take
        while not can_allocate(need) and self.unload_other(model):
            pass

    def _load(self, model: ServedModel, session: Session) -> None:
        """Loads the weights. Whether they fit on a GPU beside other models shows only by trying."""
        on_gpu = [each for each in self._others(model) if each.on_gpu and not is_small_embedder(each)]
        on_gpu.sort(key=lambda each: each.used)
        while True:
            if on_gpu and model in self._needs_whole_gpu:
                self.unload(on_gpu.pop(0), f"{model.name} needs the GPU")
            session.load()
            if not on_gpu or is_small_embedder(model) or not is_partly_on_cpu(session):
                return
            self._needs_whole_gpu.add(model)
            session.unload()

    def _attempt(self, model: ServedModel, step: Callable[[], T]) -> T:
        """Takes a step of loading. While memory is what it lacks, other models are unloaded."""
        while True:
            try:
                with memory_errors():
                    return step()
            except ModelChangedError:
                raise
            except (HybridError, OSError) as error:
                cause, wants_memory = str(error), isinstance(error, OutOfMemoryError | BackendError)
            if not wants_memory or not self.unload_other(model):
                model.failed = True
                model.forget()
                log.error("%s cannot be loaded: %s", model.name, cause)
                raise ApiError(500, "model_load_failed", f"{model.name} cannot be loaded: {cause}", "model")


def sequences_for(prompts: Sequence[Prepared], session: Session) -> dict[int, int]:
    """Returns the KV positions that each slot may need: the longest choices could all run together."""
    slots = session.settings.parallel
    lengths = (
        reserved_positions(len(each.prompt.tokens), each.max_tokens)
        for each in prompts
        for _ in range(min(each.request.n, slots))
    )
    return dict(enumerate(heapq.nlargest(slots, lengths)))


def is_small_embedder(model: ServedModel) -> bool:
    return model.known.embeds and model.known.size <= SMALL_EMBEDDER


def is_partly_on_cpu(session: Session) -> bool:
    """Tells whether less of the model is on the GPU than its settings ask for."""
    settings, where = session.settings, session.placement
    if session.fallback_reason:
        return True
    chosen = (settings.gpu_layers, settings.cpu_experts, settings.gpu_memory) != (None, None, None)
    split = where["gpu_layers"] < session.config.layers or where["cpu_experts"]
    return session.on_gpu and not chosen and bool(split)


def sweep() -> None:
    """Frees what an unloaded model has left in reference cycles, and returns free pages to the system."""
    frozen = gc.get_freeze_count()  # a model that loaded during the imports was frozen with them
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()
    host.trim_heap()
