"""Keeps checkpoints on disk, as a radix tree whose index is the file names.

    MODEL-POSITION-HASH.state   the recurrent states after the first POSITION tokens, which HASH stands for
    MODEL-POSITION-HASH.kv      an edge: tokens with their keys and values, the first of them token POSITION

MODEL is a hash of the cache key and the model's size, followed by the model's digest. An edge's HASH covers
the prompt up to and including the edge's first token, so a prompt gives the name of its next edge without a
search. A prompt may use only the start of an edge and branch off there, so no position is written twice.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hybrid.cache import policy, records
from hybrid.cache.failures import WARN_SECONDS, log_and_ignore
from hybrid.cache.folder import KV, MAX_FILES, REUSED_NS, STATE, Folder
from hybrid.cache.identity import ModelIdentity
from hybrid.host import FILE_TICK_NS
from hybrid.runtime.layout import Layout
from hybrid.runtime.snapshot import Segment, Snapshot, Tokens, common_prefix
from hybrid.warn import WarnOnce

STATE_NAME = re.compile(r"(\w+)-([0-9]{1,9})-([0-9a-f]{32})\.state")
UNLIKELY_NS = 3600 * 10**9  # an unlikely checkpoint ranks as if it were this much older
DIGEST_FILE_BYTES = 64

Rows = Callable[[int, int], Sequence[Segment]]  # gives the keys and values from a start to a stop
States = Callable[[], Snapshot | None]  # gives a checkpoint's states, if they still exist


@dataclass(frozen=True)
class Edge:
    """The part of a `.kv` file that a prompt uses: positions `start` to `stop`. The file may hold more."""

    name: str
    start: int
    stop: int


class PrefixHasher:
    """Hashes ever longer prefixes, each token once. Users choose the tokens, so the hash is a secure one."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._hash, self._length = tokens, hashlib.sha256(), 0

    def hash(self, length: int) -> str:
        self._hash.update(records.raw(self._tokens[self._length : length]))
        self._length = length
        return self._hash.hexdigest()[:32]


class Disk:
    """Saves and loads the checkpoints of one model and cache key. Its failures raise OSError."""

    def __init__(self, paths: Sequence[Path], layout: Layout, key: str, budget: int | None) -> None:
        self._layout, self._folder = layout, Folder(budget)
        self._identity = ModelIdentity(paths, self._folder)
        self._edges: dict[str, tuple[tuple[int, int], Tokens]] = {}  # each file's inode and size, and tokens
        warned = WarnOnce(WARN_SECONDS)
        self.ignoring_errors = partial(log_and_ignore, f"disk cache {self._folder.path}", warned)
        self.key = key

    def find(self, tokens: Tokens, beyond: int) -> list[int]:
        """Lists the positions past `beyond` that have states on disk, the furthest first.

        It hashes the model, which is slow, only if some model of the same size has a matching file.
        """
        if self._identity.known is None and not self._states(self._model_prefix(), tokens, beyond):
            return []
        return self._states(self._model(), tokens, beyond)

    def states(self, tokens: Tokens) -> Snapshot:
        """Loads the states after the tokens, without keys and values."""
        with self._open(self._name(PrefixHasher(tokens), len(tokens), STATE)) as reader:
            states = tuple(state.view(np.float32) for state in reader.arrays(self._layout.states, np.float32))
        return Snapshot(tokens.copy(), states, (), int(reader.tokens[0]))

    def edges(self, tokens: Tokens) -> list[Edge]:
        """Lists the edges along the tokens, up to the first that is missing or damaged."""
        edges, prefixes, at = [], PrefixHasher(tokens), 0
        with self.ignoring_errors():
            while self._identity.known and at < len(tokens):
                name = self._name(prefixes, at + 1, KV)
                if not (alike := common_prefix(self._tokens_in(name), tokens[at:])):
                    raise records.DamageError(Path(name), "it holds other tokens")
                edges.append(Edge(name, at, at := at + alike))
        return edges

    def rows(self, tokens: Tokens, edge: Edge) -> Segment:
        """Loads the keys and values of one edge along the tokens."""
        layout = self._layout
        with self._open(edge.name) as reader:
            if common_prefix(reader.tokens, tokens[edge.start :]) < edge.stop - edge.start:
                self._edges.pop(edge.name, None)
                raise FileNotFoundError(edge.name)  # evicted, and written anew for another prompt
            count, kinds = len(reader.tokens), zip(layout.kv_rows, layout.kv_dtypes, strict=True)
            shapes = [(count, *row, np.dtype(dtype).itemsize) for row, dtype in kinds]
            stored = zip(reader.arrays(shapes, np.uint8), layout.kv_dtypes, strict=True)
        layers = tuple(data.view(dtype)[..., 0] for data, dtype in stored)
        return Segment(edge.start, edge.start + count, layers).view(edge.start, edge.stop)

    def save(
        self, tokens: Tokens, rank: int, rows: Rows, states: States | None, gap: int = policy.NEAR
    ) -> int:
        """Writes the checkpoint after the tokens, unless one on disk lies at most `gap` tokens before it.

        Without `states` it writes only keys and values, if more than `gap` tokens lack them. Returns how
        many of the tokens have their keys and values on disk.
        """
        if len(tokens) <= policy.SHORT:
            return 0
        model = self._model()
        self._identity.check()
        edges = self.edges(tokens)
        covered = edges[-1].stop if edges else 0
        before = next(iter(self._states(model, tokens[:covered], 0)), 0)
        self._promote(edges, tokens[:before] if len(tokens) - before <= policy.NEAR else None, rank)
        if len(tokens) - (before if states else covered) > gap:
            starts = range(covered, len(tokens), records.MAX_TOKENS)
            size = self._layout.state_bytes + (len(tokens) - covered) * self._layout.token_bytes
            size += (1 + len(starts)) * records.OVERHEAD + DIGEST_FILE_BYTES
            if not self._folder.evict_to_fit(size, 2 + len(starts), rank, {edge.name for edge in edges}):
                return covered
            self._write(tokens, starts, rank, rows, states)
            covered = len(tokens)
        if covered:  # otherwise no file needs the digest, and the folder may not exist yet
            self._identity.save(edge_rank(rank, 0))
        return covered

    def renew(self, tokens: Tokens, edges: Sequence[Edge]) -> None:
        """Ranks the checkpoint after the tokens, and its edges, as reused just now."""
        self._promote(edges, tokens, rank_now(len(tokens), likely=True, reused=True))

    def _promote(self, edges: Sequence[Edge], checkpoint: Tokens | None, rank: int) -> None:
        for edge in edges:
            self._folder.promote(edge.name, edge_rank(rank, edge.start))
        if checkpoint is not None:
            self._folder.promote(self._name(PrefixHasher(checkpoint), len(checkpoint), STATE), rank)

    def _write(self, tokens: Tokens, starts: range, rank: int, rows: Rows, states: States | None) -> None:
        """Writes the edges and then the states, so that states are never found without keys and values."""
        prefixes = PrefixHasher(tokens)
        for start in starts:
            stop = min(start + starts.step, len(tokens))
            segments = rows(start, stop)  # before the name is made: copying from a GPU changes the cache key
            name = self._name(prefixes, start + 1, KV)
            arrays = (each.layers[layer] for layer in range(self._layout.kv_layers) for each in segments)
            record = records.encode(name, tokens[start:stop], arrays)
            if inode := self._folder.write(name, record, edge_rank(rank, start)):
                size = records.OVERHEAD + (stop - start) * self._layout.token_bytes
                self._remember(name, (inode, size), tokens[start:stop].copy())
            segments = ()  # freed before the next are copied
        if states and (snapshot := states()):
            name = self._name(prefixes, len(tokens), STATE)
            mrope_offset = np.array([snapshot.mrope_offset], np.int32)
            self._folder.write(name, records.encode(name, mrope_offset, snapshot.states), rank)

    def _model_prefix(self) -> str:
        """Returns the first part of MODEL, which is known without reading the model."""
        return hashlib.sha256(f"{self._identity.size} {self.key}".encode()).hexdigest()[:16]

    def _model(self) -> str:
        return self._model_prefix() + self._identity.digest()

    def _name(self, prefixes: PrefixHasher, position: int, suffix: str) -> str:
        return f"{self._model()}-{position}-{prefixes.hash(position)}{suffix}"

    def _states(self, model: str, tokens: Tokens, beyond: int) -> list[int]:
        matches = (STATE_NAME.fullmatch(name) for name in self._folder.names() if name.startswith(model))
        saved = sorted({(int(m[2]), m[3]) for m in matches if m and beyond < int(m[2]) <= len(tokens)})
        prefixes = PrefixHasher(tokens)
        return [position for position, digest in saved if prefixes.hash(position) == digest][::-1]

    def _tokens_in(self, name: str) -> Tokens:
        """Returns an edge's tokens. A file is read once, so following a known prompt reads nothing."""
        status = os.stat(self._folder.path / name)
        signature, known = (status.st_ino, status.st_size), self._edges.get(name)
        if known and known[0] == signature:
            return known[1]
        with self._open(name) as reader:
            self._remember(name, signature, reader.tokens)
            return reader.tokens

    def _remember(self, name: str, signature: tuple[int, int], tokens: Tokens) -> None:
        if len(self._edges) > MAX_FILES:
            self._edges = {}
        self._edges[name] = signature, tokens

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


def rank_now(length: int, likely: bool, reused: bool) -> int:
    """Returns the rank (see `folder`) of a checkpoint that is in use now, after `length` tokens."""
    if reused and likely and length >= policy.COSTLY:
        return time.time_ns() + REUSED_NS
    return time.time_ns() - (0 if likely else UNLIKELY_NS)


def edge_rank(rank: int, start: int) -> int:
    """Ranks an edge just above the states and later edges that need it, so that it is evicted after them."""
    return rank + max(1, (1 << 21) - start) * FILE_TICK_NS
