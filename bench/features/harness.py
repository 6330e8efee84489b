"""Runs hybrid and its peers for the benchmark's rows, and keeps what has been measured."""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil

import hybrid
from bench.features.inputs import read_into_page_cache, text, write_model
from bench.features.table import OURS, Entrant, Figures, Results, Row
from bench.peers import OWN, Peer, Server
from hybrid.serve.worker import INDEX_SECONDS

# A peer still resumes from the end of its last request, and pays for no other cache.
PEER_FLAGS = ("--cache-ram", "0", "--ctx-checkpoints", "0", "--no-warmup")

Measure = Callable[[Server, int], Figures]  # takes the round's number


class Timing(NamedTuple):
    """When a request was sent, when its first and last tokens arrived, and how many tokens it prefilled."""

    sent: float
    first: float
    last: float
    prefilled: int


def stream(server: Server, prompt: str | list[int], reply: int, **fields: Any) -> Iterator[dict[str, Any]]:
    body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **fields}
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def complete(server: Server, prompt: str | list[int], reply: int, **fields: Any) -> Timing:
    sent, times, chunk = time.perf_counter(), [], {}
    for chunk in stream(server, prompt, reply, **fields):
        times += [time.perf_counter() for _ in chunk.get("choices", ())]
    usage = chunk.get("usage") or {}
    if usage.get("completion_tokens") != reply:
        raise RuntimeError(f"asked {server.process.args} for {reply} tokens, and its reply ended {chunk}")
    if "timings" in chunk:  # every fork of llama.cpp has these, whatever its usage holds
        prefilled = chunk["timings"]["prompt_n"]
    else:
        prefilled = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return Timing(sent, times[0], times[-1], prefilled)


def post(server: Server, route: str, **body: Any) -> Any:
    return server.client.post(route, json=body).raise_for_status().json()


def first_token(server: Server) -> float:
    return complete(server, text(random.Random("launch"), 8), 3).first


def seconds(work: Callable[..., object], *args: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - start


def settle(pid: int) -> None:
    """Waits for hybrid's background work, such as packing weights, to end."""
    process = psutil.Process(pid)
    while process.cpu_percent(0.1) > 15:
        pass


def medians(rounds: Sequence[Figures]) -> Figures:
    """Gives each figure's median over the rounds that have it."""
    names = {name for figures in rounds for name in figures}
    return {name: median(figures[name] for figures in rounds if name in figures) for name in sorted(names)}


class Bench:
    def __init__(self, models: Path, peers: dict[str, Path], threads: int, record: Path | None) -> None:
        self.models, self.peers, self.threads, self._record = models, peers, threads, record
        self.own_flags = ("--threads", str(threads), "--no-gpu")
        saved = json.loads(record.read_text("utf-8")) if record and record.exists() else {}
        self.rows: dict[str, list[Row]] = saved.get("rows", {})
        self._cells: dict[str, list[Figures]] = saved.get("cells", {})  # each round's figures

    def save(self) -> None:
        if self._record:
            saved = {"version": 1, "rows": self.rows, "cells": self._cells}
            self._record.write_text(json.dumps(saved, indent=1), "utf-8")

    def file(self, name: str) -> Path:
        """Gives a model's file, which it writes if it is missing."""
        path = self.models / f"{name}.gguf"
        if not path.exists():
            write_model(name, f"{path}.part")
            os.replace(f"{path}.part", path)
        return path

    def model(self, name: str) -> Path:
        """Gives a model's file, in the page cache."""
        read_into_page_cache(path := self.file(name))
        return path

    @contextmanager
    def session(self, model: str, **settings: Any) -> Iterator[hybrid.Session]:
        path = model if model == "demo" else str(self.model(model))
        with hybrid.load(path, threads=self.threads, gpu=False, cache_disk=0, **settings) as session:
            settle(os.getpid())
            yield session

    def run(self, home: str, model: str, *flags: str) -> tuple[float, float, str]:
        """Calls `hybrid run`, and returns the seconds to its first byte and to its end, and its output."""
        command = [*OWN, "run", str(self.model(model)), *self.own_flags, "--temperature", "0", *flags]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        start = time.perf_counter()
        with subprocess.Popen(command, bufsize=0, env=os.environ | {"HYBRID_HOME": home}, **pipes) as process:
            head, first = process.stdout.read(1), time.perf_counter() - start
            rest, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"hybrid run failed: {errors.decode()}")
        return first, time.perf_counter() - start, (head + rest).decode()

    def race(
        self,
        work: str,
        entrants: Sequence[Entrant],
        measure: Measure,
        rounds: int,
        ours: Sequence[str] = (),
        theirs: Sequence[str] = ("--ctx-size", "4096"),
        warm_up: Callable[[Server], float] = first_token,
    ) -> Results:
        """Measures the entrants that have not yet done this work. As many as fit in memory take turns.

        `ours` and `theirs` are flags for hybrid and for all peers. `warm_up` returns the time of a server's
        first answer. Each entrant also gets the figures `launch`, in seconds, and `memory`, in bytes.
        """
        cells = {each: " ".join((work, *each)) for each in entrants if each.program in (OURS, *self.peers)}
        waiting = [entrant for entrant, cell in cells.items() if cell not in self._cells]
        ours = (*self.own_flags, "--cache-disk", "0", *ours)
        theirs = ("--threads", str(self.threads), *PEER_FLAGS, *theirs)
        while waiting:
            size = 1.1 * self.file(waiting[0].model).stat().st_size + 400e6
            fit = max(1, int(psutil.virtual_memory().available / size))
            heat, waiting = {entrant: list[Figures]() for entrant in waiting[:fit]}, waiting[fit:]
            with ExitStack() as running:
                servers = {}
                for entrant in heat:
                    peer = Peer(
                        entrant.program, self.peers.get(entrant.program), tuple(entrant.flags.split())
                    )
                    try:
                        server = running.enter_context(peer.serve(self.model(entrant.model), ours, theirs))
                        heat[entrant].append({"launch": warm_up(server) - server.launched})
                    except (RuntimeError, httpx.HTTPError) as error:
                        if entrant.program == OURS:
                            raise
                        print(f"{cells[entrant]} is left out: {str(error)[-300:]}", file=sys.stderr)
                        continue
                    if entrant.program == OURS:  # it indexes its vocabulary once it has been idle
                        time.sleep(INDEX_SECONDS)
                    settle(server.process.pid)
                    servers[entrant] = server
                for number in range(rounds):
                    for entrant, server in servers.items():
                        heat[entrant].append(measure(server, number) | {"memory": server.memory("VmRSS")})
                        if entrant.program == OURS:
                            settle(server.process.pid)
            self._cells |= {cells[entrant]: figures for entrant, figures in heat.items()}
            self.save()
        return {entrant: medians(self._cells[cell]) for entrant, cell in cells.items()}

    def rounds(self, work: str, entrant: Entrant) -> list[Figures]:
        """Gives the figures of each round of a race, which follow those of the launch."""
        return self._cells[" ".join((work, *entrant))][1:]
