"""Runs what the running requests ask of one step, in as few passes over the weights as can be."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from hybrid.engine.checkpoints import Checkpoints
from hybrid.errors import InferenceError
from hybrid.events import Event
from hybrid.kernels.tensor import Floats
from hybrid.models.builder import VERIFY_ROWS
from hybrid.runtime.fallback import FallbackRunner, StateLost
from hybrid.runtime.layout import PASS_CHECKPOINTS
from hybrid.runtime.runner import InputIds, Output, PassCheckpoints
from hybrid.settings import HOST_BACKENDS

T = TypeVar("T")

# How long a step's prefill may take: with nothing beside it, beside a reply, and in the idle prefill.
# A cancellation, the others' next tokens and a new request each wait for that long.
ALONE_SECONDS, SHARED_SECONDS, IDLE_SECONDS = 1.5, 0.5, 0.1
OVERRUN = 4 / 3  # of ALONE_SECONDS, that a step may take so as not to leave a few rows for another pass
PASS_ROWS = 5  # a chunk of any size streams all the weights, which takes as long as this many more rows
FIRST_GUESS = 2e11  # rows x weight bytes a second, until a chunk has been timed


@dataclass(eq=False)
class Chunk:
    """Rows that one request wants run in the next step.

    A step may shorten a chunk, or lose the sequence's state instead of running it. So whoever asks finds out
    how far it went from the sequence's length.
    """

    slot: int
    start: int  # the sequence's length, which the rows continue
    rows: InputIds
    output: Output
    take: Callable[[Floats], int | None]  # is given the output; for "all", returns how many rows to keep
    checkpoints: PassCheckpoints = field(default_factory=dict)  # the most useful first
    decodes: bool = False  # a reply's last token and any draft; otherwise a part of a prompt
    seconds: float = 0.0  # that its pass took, if it was timed
    error: BaseException | None = None

    def shorten(self, count: int) -> None:
        if count < len(self.rows):
            self.rows, self.output = self.rows[:count], "none" if self.output == "last" else self.output
            self.checkpoints = {at: take for at, take in self.checkpoints.items() if at < count}

    def run(self) -> "Work[None]":
        """Waits for the step, and raises what went wrong in it."""
        yield self
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # or it and its traceback would keep each other alive


# A request's work. It yields events for its reader, a chunk to have it run, and None to wait for a step.
Work = Generator[Event | Chunk | None, None, T]


class Interrupted(BaseException):
    """Ends a long pass early, which empties its sequences. No handler of the runner's failures catches it."""


class Batcher:
    def __init__(self, runner: FallbackRunner, checkpoints: Checkpoints, weight_bytes: int) -> None:
        self._runner, self._checkpoints, self._chunking = runner, checkpoints, Chunking(weight_bytes)

    @property
    def takes_turns(self) -> bool:
        """Whether each sequence gets a pass of its own. A GPU replays a graph only for one at a time."""
        return self._runner.backend.name not in HOST_BACKENDS

    @property
    def rows_are_independent(self) -> bool:
        """Whether a row's results are the same to the bit, whatever else is in its pass."""
        return self._runner.backend.name == "cpu"

    def batches(self, chunks: Sequence[Chunk], background: bool = False) -> Iterator[list[Chunk]]:
        """Shares a step's rows out among the chunks, and groups those that one pass can run.

        A pass advances the states, verifies drafts, or scores prompts. A lone token can go with either of the
        first two.
        """
        replies = [chunk for chunk in chunks if chunk.decodes]
        prompts = [chunk for chunk in chunks if not chunk.decodes]
        seconds = SHARED_SECONDS if replies else IDLE_SECONDS if background else ALONE_SECONDS
        taken = sum(len(chunk.rows) for chunk in replies)
        # A short prompt's first token should not wait for a long chunk of another prompt.
        shortest = min((len(chunk.rows) for chunk in prompts), default=0)
        enough = max(self._chunking.rows(SHARED_SECONDS), shortest * len(prompts))
        rows, streams = self._runner.backend.max_rows - taken, self._runner.backend.streaming is not None
        in_time = self._chunking.rows(seconds)
        if seconds == ALONE_SECONDS and sum(len(chunk.rows) for chunk in prompts) <= OVERRUN * in_time:
            in_time = rows
        # Where experts are streamed, a pass of any length reads them all, so none is cut short to save time.
        share(prompts, rows if streams else min(in_time, enough, rows))
        # Other back ends round by a pass's length, so there a prompt is cut wherever a later one may resume.
        inside = min(PASS_CHECKPOINTS, VERIFY_ROWS - len(chunks)) if self.rows_are_independent else 0
        limit_checkpoints(prompts, inside, cut=not (streams and inside))
        if self.takes_turns:
            yield from ([chunk] for chunk in (*replies, *prompts))
            return
        lone = [chunk for chunk in replies if chunk.output != "all"]
        verified = [chunk for chunk in replies if chunk.output == "all"]
        scored = [chunk for chunk in prompts if chunk.output == "rows"]
        plain = [chunk for chunk in prompts if chunk.output != "rows"]
        yield from filter(None, (verified + lone, plain, scored) if verified else (lone + plain, scored))

    def run(self, batch: Sequence[Chunk], reclaim_memory: Callable[[], bool]) -> None:
        """Runs one pass, and hands each chunk its output or its error."""
        batch = [chunk for chunk in batch if chunk.start == len(self._runner.held(chunk.slot))]
        try:
            if batch:
                self._run(batch)
        except (StateLost, Interrupted):
            pass
        except BaseException as error:
            if not (isinstance(error, MemoryError) and reclaim_memory()):
                for chunk in batch:
                    chunk.error = chunk.error or error

    def _run(self, batch: Sequence[Chunk]) -> None:
        wanted = {chunk.output for chunk in batch}
        # Reading a GPU's logits is cheap, and shows a failure before a checkpoint can keep it.
        output: Output = "last" if self.takes_turns else "none"
        output = next((each for each in OUTPUTS if each in wanted), output)
        counts, kept = {chunk.slot: len(chunk.rows) for chunk in batch}, dict[int, int]()
        inside = {chunk.slot: chunk.checkpoints for chunk in batch if chunk.checkpoints}

        loading = self._runner.backend.loading
        with self._checkpoints.stepping(counts):
            began = time.perf_counter()
            results = self._runner.forward({chunk.slot: chunk.rows for chunk in batch}, output, inside)
            seconds = time.perf_counter() - began
        for chunk, result in zip(batch, results, strict=True):
            if isinstance(result, InferenceError):
                chunk.error = result
            elif chunk.output != "none" and (count := hand_over(chunk, result)):
                kept[chunk.slot] = count
        if output == "all" and kept:
            with self._checkpoints.stepping(kept):
                began = time.perf_counter()
                self._runner.keep(kept)
                seconds += time.perf_counter() - began

        if loading:  # its time says nothing of later passes'
            return
        for chunk in batch:
            chunk.seconds = seconds
        if output != "all" and not all(chunk.decodes for chunk in batch):
            self._chunking.record(sum(counts.values()), seconds)


OUTPUTS: tuple[Output, ...] = ("all", "rows", "hidden", "last")  # a pass gives the first that any chunk wants


def hand_over(chunk: Chunk, output: Floats) -> int | None:
    """Gives a chunk its output. A failure in one request's sampling is that request's alone."""
    try:
        return chunk.take(output)
    except BaseException as error:  # a panic in a Rust library is no Exception
        chunk.error = error
        return None


def share(chunks: Sequence[Chunk], rows: int) -> None:
    """Shortens the chunks to about `rows` in all. Each gets an equal part, or less if it needs less."""
    for done, chunk in enumerate(sorted(chunks, key=lambda chunk: len(chunk.rows))):
        chunk.shorten(max(1, rows // (len(chunks) - done)))
        rows -= len(chunk.rows)


def limit_checkpoints(chunks: Sequence[Chunk], most: int, cut: bool) -> None:
    """Leaves `most` checkpoints inside a pass. A chunk is `cut` at the next, or loses the others."""
    for chunk in chunks:
        if cut and len(chunk.checkpoints) > most:
            chunk.shorten(sorted(chunk.checkpoints)[most])
        chunk.checkpoints = dict(islice(chunk.checkpoints.items(), most))
        most -= len(chunk.checkpoints)


class Chunking:
    """Chunked prefill: sizes a step's share of the prompts by how long the last ones took."""

    def __init__(self, weight_bytes: int) -> None:
        self._row_seconds = weight_bytes / FIRST_GUESS

    def rows(self, seconds: float) -> int:
        """Returns how many rows take about that long, in whole tiles of the kernels."""
        step = 32 if seconds >= ALONE_SECONDS else 8
        return max(step, int(seconds / self._row_seconds - PASS_ROWS) // step * step)

    def record(self, rows: int, seconds: float) -> None:
        """Learns from a pass's time. One stall at most halves the next."""
        measured = max(seconds, 1e-6) / (rows + PASS_ROWS)
        self._row_seconds = min(measured, 2 * self._row_seconds)
