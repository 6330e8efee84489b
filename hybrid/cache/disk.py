"""Keeps checkpoints on disk, as a prefix tree whose index is the file names.

    MODEL-POSITION-HASH.state   the recurrent states after the first POSITION tokens, which HASH stands for
    MODEL-POSITION-HASH.kv      an edge: tokens with their keys and values, the first of them token POSITION

MODEL is a hash of the cache key and the model's size, followed by the model's digest. An edge's HASH covers
the prompt up to and including the edge's first token, so a prompt gives the name of its next edge without a
search. A prompt may use only the start of an edge and branch off there, so no position is written twice.
"""

import contextlib
import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybrid.cache import records
from hybrid.cache.folder import KV, STATE, Folder
from hybrid.cache.identity import Identity
from hybrid.cache.plan import NEAR, SHORT
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, clip, common_prefix

log = logging.getLogger(__name__)

STATE_NAME = re.compile(r"(\w+)-([0-9]{1,9})-([0-9a-f]{32})\.state")
UNLIKELY_NS = 3600 * 10**9  # an unlikely checkpoint ranks as if it were this much older
NOTE_BYTES = 64
WARN_SECONDS = 600


@dataclass(frozen=True)
class Edge:
    """The part of a `.kv` file that a prompt uses: positions `start` to `stop`. The file may hold more."""

    name: str
    start: int
    stop: int


class Prefixes:
    """Hashes ever longer prefixes, each token once. Users choose the tokens, so the hash is a secure one."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._hash, self._length = tokens, hashlib.sha256(), 0

    def hash(self, length: int) -> str:
        self._hash.update(records.raw(self._tokens[self._length : length]))
        self._length = length
        return self._hash.hexdigest()[:32]


class Disk:
    """Saves and loads the checkpoints of one model and cache key. Failures raise OSError: see `tolerant`."""

    def __init__(self, paths: Sequence[Path], layout: Layout, key: str, budget: int | None) -> None:
        self._layout, self._folder = layout, Folder(budget)
        self._identity = Identity(paths, self._folder)
        self._warned: dict[object, float] = {}
        self.key = key

    @contextlib.contextmanager
    def tolerant(self) -> Iterator[None]:
        """Turns a failure into a warning. One that persists is repeated only now and then."""
        try:
            yield
        except OSError as error:
            kind, now = (type(error), error.errno), time.monotonic()
            if isinstance(error, records.DamageError) or now >= self._warned.get(kind, now):
                self._warned[kind] = now + WARN_SECONDS
                reason = error.strerror or error
                log.warning(
                    "disk cache %s: %s; some prompts will be prefilled again", self._folder.path, reason
                )

    def find(self, tokens: Tokens, beyond: int) -> list[int]:
        """Lists the positions past `beyond` that have states on disk, the furthest first.

        The model is read for its digest only if a model of the same size has left a match.
        """
        if self._identity.known is None and not self._states(self._family(), tokens, beyond):
            return []
        return self._states(self._model(), tokens, beyond)

    def known(self, tokens: Tokens) -> int:
        """Returns the length of the longest prefix of the tokens that a saved prompt shares."""
        edges = self._follow(tokens) if self._identity.known else []
        return edges[-1].stop if edges else 0

    def load(self, tokens: Tokens, shared: tuple[Segment, ...] = ()) -> Snapshot:
        """Loads the checkpoint after the tokens, reading only the keys and values that follow `shared`."""
        layout, segments = self._layout, shared
        for edge in self._follow(tokens):
            if edge.stop > (covered := segments[-1].stop if segments else 0):
                with self._open(edge.name) as reader:
                    if common_prefix(reader.tokens, tokens[edge.start :]) < edge.stop - edge.start:
                        raise FileNotFoundError(edge.name)  # evicted, and written anew for another prompt
                    rows = len(reader.tokens)
                    layers = reader.arrays([(rows, *layout.kv_row)] * layout.kv_layers, layout.kv_dtype)
                segments += clip([Segment(edge.start, edge.start + rows, layers)], covered, edge.stop)
        if not segments or segments[-1].stop < len(tokens):
            raise FileNotFoundError("the keys and values have been evicted")
        with self._open(self._name(Prefixes(tokens), len(tokens), STATE)) as reader:
            states = reader.arrays(layout.states, np.float32)
        return Snapshot(tokens.copy(), tuple(state.view(np.float32) for state in states), segments)

    def save(
        self,
        tokens: Tokens,
        likely: bool,
        take: Callable[[int], Snapshot | None],
        pause: Callable[[], object] = lambda: None,
    ) -> None:
        """Writes the checkpoint after the tokens if it is worth its bytes, or else renews the one before it.

        `take(position)` gives the states, and the keys and values from that position on, if they still exist.
        """
        if len(tokens) <= SHORT:
            return
        self._identity.digest(pause)
        self._identity.check()
        model, edges = self._model(), self._follow(tokens)
        covered = edges[-1].stop if edges else 0
        before = next(iter(self._states(model, tokens[:covered], 0)), 0)
        rank = time.time_ns() - (0 if likely else UNLIKELY_NS)
        for edge in edges:
            self._folder.promote(edge.name, edge_rank(rank, edge.start))
        if len(tokens) - before <= NEAR:
            self._folder.promote(self._name(Prefixes(tokens), before, STATE), rank)
        else:
            starts = range(covered, len(tokens), records.MAX_TOKENS)
            size = self._layout.state_bytes + (len(tokens) - covered) * self._layout.token_bytes
            size += (1 + len(starts)) * records.OVERHEAD + NOTE_BYTES
            if not self._folder.make_room(size, 2 + len(starts), rank):
                return
            if (snapshot := take(covered)) and len(snapshot.tokens) == len(tokens):
                self._write(snapshot, starts, rank)
        self._identity.note(edge_rank(rank, 0))

    def _write(self, snapshot: Snapshot, starts: range, rank: int) -> None:
        """Writes the edges and then the states, so that states are never found without keys and values."""
        tokens, prefixes = snapshot.tokens, Prefixes(snapshot.tokens)
        for start in starts:
            name, stop = self._name(prefixes, start + 1, KV), start + starts.step
            record = records.encode(name, tokens[start:stop], self._rows(snapshot.segments, start, stop))
            self._folder.write(name, record, edge_rank(rank, start))
        name = self._name(prefixes, len(tokens), STATE)
        self._folder.write(name, records.encode(name, tokens[:0], snapshot.states), rank)

    def _rows(self, segments: Sequence[Segment], start: int, stop: int) -> Iterable[records.Array]:
        inside = [segment for segment in segments if segment.start < stop and segment.stop > start]
        for layer in range(self._layout.kv_layers):
            for segment in inside:
                yield segment.layers[layer][max(0, start - segment.start) : stop - segment.start]

    def _family(self) -> str:
        """Returns the first part of MODEL, which is known without reading the model."""
        return hashlib.sha256(f"{self._identity.size} {self.key}".encode()).hexdigest()[:16]

    def _model(self) -> str:
        return self._family() + self._identity.digest()

    def _name(self, prefixes: Prefixes, position: int, suffix: str) -> str:
        return f"{self._model()}-{position}-{prefixes.hash(position)}{suffix}"

    def _states(self, model: str, tokens: Tokens, beyond: int) -> list[int]:
        matches = (STATE_NAME.fullmatch(name) for name in self._folder.names() if name.startswith(model))
        saved = sorted({(int(m[2]), m[3]) for m in matches if m and beyond < int(m[2]) <= len(tokens)})
        prefixes = Prefixes(tokens)
        return [position for position, digest in saved if prefixes.hash(position) == digest][::-1]

    def _follow(self, tokens: Tokens) -> list[Edge]:
        """Lists the edges along the tokens, up to the first that is missing or damaged."""
        edges, prefixes, at = [], Prefixes(tokens), 0
        with self.tolerant(), contextlib.suppress(FileNotFoundError):
            while at < len(tokens):
                with self._open(name := self._name(prefixes, at + 1, KV)) as reader:
                    if not (alike := common_prefix(reader.tokens, tokens[at:])):
                        raise records.DamageError(Path(name), "it holds other tokens")
                edges.append(Edge(name, at, at := at + alike))
        return edges

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[records.Reader]:
        """Opens a cache file. A damaged one is removed, so that it can be written again."""
        path = self._folder.path / name
        try:
            with path.open("rb") as stream:
                yield records.Reader(path, stream)
        except records.DamageError:
            with contextlib.suppress(OSError):
                self._folder.remove(name)
            raise


def edge_rank(rank: int, start: int) -> int:
    """Ranks an edge just above the states and later edges that need it, so that it is evicted after them."""
    return rank + max(1, (1 << 21) - start)
