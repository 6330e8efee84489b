"""Reads prompts into the runner, from the best checkpoint on, and leaves checkpoints behind."""

import contextlib
import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hybrid.cache import plan
from hybrid.cache.disk import Disk
from hybrid.cache.tree import Tree
from hybrid.cache.writer import DiskWriter
from hybrid.events import Progress
from hybrid.kernels.tensor import Floats, kv_as
from hybrid.modelfile.weights import Weights
from hybrid.runtime import footprint
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.layout import snapshot_layout
from hybrid.runtime.runner import Runner
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix
from hybrid.settings import HOST_BACKENDS, Settings
from hybrid.version import __version__

LOAD_TOKENS = 8  # loading a checkpoint from disk takes about as long as reading this many


class PromptCache:
    """One thread at a time drives this and the runner. Only `busy` may be called from any."""

    def __init__(self, runner: Runner | FallbackRunner, weights: Weights, settings: Settings) -> None:
        self._runner, self._chunking = runner, plan.Chunking(footprint.weights_per_token(weights))
        self._layout = layout = snapshot_layout(
            weights.config, runner.backend.name, runner.kv_type, runner.mtp
        )
        self._tree = Tree(
            layout, footprint.default_ram_budget() if settings.cache_ram is None else settings.cache_ram
        )
        self._disk: Disk | None = None
        self._writer: DiskWriter | None = None
        if settings.cache_disk != 0:
            self._disk = Disk(weights.file.paths, layout, self._flavour(), settings.cache_disk)
            self._writer = DiskWriter(self._tree, self._disk)

    @property
    def nbytes(self) -> int:
        """The memory in use, of the budget."""
        return self._tree.nbytes

    def holds(self, length: int) -> bool:
        """Whether a checkpoint after this many tokens has anywhere to go."""
        return self._disk is not None or self._tree.fits(length)

    def resume(self, tokens: Sequence[int], urgent: bool = True) -> int:
        """Puts the runner at the longest prefix to be had, and returns its length.

        What is `urgent` needs the last token's logits, so that token is always left to read.
        """
        prompt, held = np.array(tokens, np.int32), self._held()
        prefix = prompt[:-1] if urgent else prompt
        continued = len(held) if common_prefix(held, prefix) == len(held) else 0
        self._keep_held()
        if urgent:
            self._tree.visit(prompt)
        elif not continued:  # the next turn will not hold the reply as it was written
            self._tree.dismiss(held)
        if not self._load(prefix, max(continued, self._tree.match(prefix)[0])):
            if (snapshot := self._tree.nearest(prefix)) and len(snapshot.tokens) > continued:
                self._runner.restore(snapshot)
            elif not continued:
                self._runner.reset()
        return len(self._runner.tokens)

    def read(
        self,
        tokens: Sequence[int],
        boundaries: Sequence[int],
        cancel: threading.Event | None,
        urgent: bool = True,
    ) -> Generator[Progress, None, Floats | None]:
        """Reads the tokens after those that `resume` found. Returns the last logits, or None if cancelled.

        What is not `urgent` is read in chunks so small that a request can interrupt it at once.
        """
        runner, logits = self._runner, None
        stops = self._stops(np.array(tokens, np.int32), boundaries, urgent)
        for stop in (*stops, len(tokens)):
            while (at := len(runner.tokens)) < stop:
                if cancel and cancel.is_set():
                    return None
                rows = min(stop - at, runner.backend.max_rows, self._chunking.rows(urgent))
                began = time.perf_counter()
                # A GPU's logits are cheap, and reading them shows a failure before a checkpoint can keep it.
                if at + rows == len(tokens) or runner.backend.name not in HOST_BACKENDS:
                    logits = runner.extend(tokens[at : at + rows])
                else:
                    runner.advance(tokens[at : at + rows])
                self._chunking.record(rows, time.perf_counter() - began)
                if at + rows in stops:
                    self._keep(stops[stop])
                yield Progress(at + rows, len(tokens))
        return logits

    def decoded(self, count: int) -> None:
        """The runner has read `count` more tokens of a reply. A long one gets checkpoints at intervals."""
        if len(self._runner.tokens) % plan.INTERVAL < count:
            self._keep_held(plan.UNLIKELY)

    def checkpoint(self) -> Snapshot:
        """The runner as it stands, whether or not the budget has room for it."""
        return self._tree.add(self._held(), plan.POSSIBLE, self._snapshot) or self._snapshot()

    def nearest(self, tokens: Sequence[int]) -> Snapshot | None:
        """The last checkpoint along the tokens. Leaves the runner alone."""
        prefix = np.array(tokens, np.int32)
        if disk := self._disk:
            for position in self._on_disk(prefix, self._tree.match(prefix)[0]):
                with disk.tolerant(), contextlib.suppress(FileNotFoundError):
                    return disk.load(prefix[:position])
        return self._tree.nearest(prefix)

    def busy(self) -> None:
        """A request has arrived: the disk waits."""
        if self._writer:
            self._writer.busy()

    def idle(self) -> None:
        """A request has ended, in whatever way: keeps the runner's state, and lets the disk catch up."""
        self._keep_held()
        if self._writer:
            self._writer.idle()

    def close(self) -> None:
        """Saves what is worth saving, and frees the memory."""
        if self._writer:
            self._keep_held()
            self._writer.flush()
        self._tree.clear()
        self._disk = self._writer = None

    def _held(self) -> Tokens:
        return np.array(self._runner.tokens, np.int32)

    def _stops(self, prompt: Tokens, boundaries: Sequence[int], urgent: bool) -> dict[int, float]:
        """Those at which a checkpoint would have somewhere to go."""
        held = len(self._runner.tokens)
        start = max(self._tree.match(prompt[:held])[0], held - plan.NEAR)  # the last checkpoint: see `resume`
        if urgent:
            known = self._tree.match(prompt)[1]
            if self._disk and len(prompt) - known > plan.NEAR:
                known = max(known, self._disk.known(prompt))
            stops = plan.prompt_stops(start, len(prompt), boundaries, known)
            # Each request renews the end of the system prompt, and the checkpoint that a retry would need.
            system = min((at for at in boundaries if at > 0), default=start + 1)
            if system <= start:
                self._tree.favour(prompt[:system], plan.POSSIBLE)
            if not any(at > held and odds == plan.LIKELY for at, odds in stops.items()):
                self._tree.favour(prompt[:start], plan.LIKELY)
        else:
            stops = plan.message_stops(start, len(prompt), boundaries)
        return {at: odds for at, odds in stops.items() if at > held and self.holds(at)}

    def _keep_held(self, odds: float = plan.LIKELY) -> None:
        held = self._held()
        if len(held) - self._tree.match(held)[0] > plan.NEAR:
            self._keep(odds)

    def _keep(self, odds: float) -> None:
        """A checkpoint too large for the whole budget goes straight to disk, or nowhere."""
        held = self._held()
        if self._tree.fits(len(held)):
            self._tree.add(held, odds, self._snapshot)
        elif self._disk:
            with self._disk.tolerant():
                self._disk.save(held, odds > 0, lambda start: self._snapshot((Segment(0, start, ()),)))

    def _on_disk(self, tokens: Tokens, beyond: int) -> list[int]:
        if self._disk and len(tokens) > beyond + LOAD_TOKENS:
            with self._disk.tolerant():
                return self._disk.find(tokens, beyond + LOAD_TOKENS)
        return []

    def _load(self, tokens: Tokens, beyond: int) -> bool:
        """Restores the furthest sound checkpoint on disk that is well past `beyond`, if there is one."""
        if disk := self._disk:
            for position in self._on_disk(tokens, beyond):
                prefix = tokens[:position]
                with disk.tolerant(), contextlib.suppress(FileNotFoundError):
                    load = partial(disk.load, prefix)
                    self._runner.restore(self._tree.add(prefix, plan.POSSIBLE, load) or load())
                    return True
        return False

    def _flavour(self) -> str:
        backend = self._runner.backend
        return f"{__version__} {backend.name} {backend.detail.split(',')[0]}"

    def _snapshot(self, shared: tuple[Segment, ...] = ()) -> Snapshot:
        """The back end may have changed since the start, so this sees to the layout and the flavour."""
        if self._disk and self._runner.backend.name not in HOST_BACKENDS:
            self._disk.flavour = self._flavour()  # for good: what builds on a GPU's work has other bits
        snapshot = self._runner.snapshot(shared)
        for new in snapshot.segments[len(shared) :]:
            layers = tuple(kv_as(layer, self._layout.kv_dtype) for layer in new.layers)
            shared += (replace(new, layers=layers),)
        return replace(snapshot, segments=shared)
