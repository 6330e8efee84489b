"""A runner and its cache, driven as a session drives them."""

import time

import numpy as np

from hybrid.engine.batch import Batcher, Chunk
from hybrid.engine.checkpoints import Checkpoints
from hybrid.engine.multimodal import VisionEncoder
from hybrid.engine.prefill import Prefiller
from hybrid.runtime import memory
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def prefiller_of(runner, weights, settings):
    checkpoints = Checkpoints(runner, weights, settings)
    prefiller = Prefiller(runner, checkpoints, VisionEncoder(runner, None, False), 0)
    return prefiller, Batcher(runner, checkpoints, memory.weights_per_token(weights))


def run_alone(work, prefiller, batcher, leave_at=None):
    """Prefills with no scheduler, and returns the logits. With `leave_at`, stops once that many are read."""
    try:
        while True:
            if isinstance(item := next(work), Chunk):
                for batch in batcher.batches([item]):
                    batcher.run(batch, prefiller.cache.shrink)
            elif item and leave_at is not None and item.read >= leave_at:
                return work.close()
    except StopIteration as end:
        return end.value


class Rig:
    def __init__(self, weights, ram=1 << 28, disk=1 << 28, backend="cpu", kv_type="auto", mtp=False):
        settings = Settings(backend=backend, threads=1, cache_ram=ram, cache_disk=disk)
        self.runner = Runner(weights, open_host_backend(weights, settings), kv_type, mtp)
        self.prefiller, self.batcher = prefiller_of(self.runner, weights, settings)
        self.cache = self.prefiller.cache
        self.logits, self.closed = None, False

    def ask(self, tokens, boundaries=(), reply=(), leave_at=None, urgent=True):
        """Returns how many tokens came from the cache. With `leave_at`, cancels once that many are read."""
        cached = self.prefiller.resume(tokens, (), urgent)
        work = self.prefiller.prefill(tokens, boundaries, urgent)
        self.logits = run_alone(work, self.prefiller, self.batcher, leave_at)
        if reply and self.logits is not None:
            with self.prefiller.checkpoints.stepping({0: len(reply)}):
                self.runner.extend(reply)
        self.prefiller.idle()
        return cached

    def cold(self, tokens):
        self.runner.reset()
        return self.runner.extend(tokens).copy()

    def close(self):
        if not self.closed:
            self.closed = True
            self.prefiller.checkpoints.close()
            self.runner.close()
