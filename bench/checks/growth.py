"""Checks that a request's work and memory before the queue grow no faster than the request does.

    python -m bench.checks.growth [--model FILE] [--only PATTERN] [--seed 0] [--memory MIB]

Each field of each route is sent at a usual size and at ten times that, to the real application under a memory
cap. No weights are loaded: a request is stopped as it reaches the queue. A case fails if it gets a 500, grows
more than linearly, is slow for its size, or takes memory that the byte budget does not count. Then the exit
status is 1. It reads its own memory from /proc, which needs Linux.

The demo has no tokens for filling in or reranking, so those routes are refused early without `--model`.
"""

import argparse
import asyncio
import faulthandler
import gc
import json
import logging
import random
import re
import resource
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from bench.checks.growth_cases import Case, cases
from hybrid import host, hub
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions, ServeOptions
from hybrid.serve.server import Server
from hybrid.settings import Settings

SCALE = 10
LINEAR = 2.5 * SCALE  # the most that a cost may grow by; a quadratic one grows by 100
NOISE_SECONDS, NOISE_BYTES = 0.1, 32 << 20
MOST_SECONDS, MOST_SECONDS_PER_MB = 1.5, 3.0
MOST_UNCOUNTED = 30  # times the counted bytes; parsing and tokenising need several times their input
PATIENCE = 120  # seconds for one case
CONTEXT = 262_144


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float  # of CPU
    memory: int  # the rise in the resident bytes, at its peak
    counted: int  # against --max-queue-bytes


class Probe:
    """A server whose queue takes nothing, and notes what each request was charged."""

    def __init__(self, model: Path, folder: Path) -> None:
        def served(path: Path, name: str, **settings: Any) -> ServedModel:
            return ServedModel(ModelOptions(str(path), name, Settings(context_length=CONTEXT, **settings)))

        reranker = Path(shutil.copy(model, folder / "reranker.gguf"))
        models = [
            served(model, "chat"),
            served(model, "embedder", pooling="last"),
            served(reranker, "reranker"),
        ]
        server = Server(ServedModels(models), ServeOptions())
        self.worker, self.counted = server.worker, 0
        self.sessions = [self.worker.session_of(each) for each in models]  # which keeps their tokenizers
        self.worker.started, self.worker.submit = True, self.submit
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(server.recorder), base_url="http://localhost"
        )

    def submit(self, job: object) -> None:
        self.counted = self.worker.budget.used
        raise ApiError(202, "measured", "the request reached the queue")

    async def cost(self, path: str, body: Any) -> Cost:
        data = json.dumps(body).encode()
        host.trim_heap()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.counted, before, started = len(data), resident("VmRSS"), time.process_time()
        reply = await self.client.post(path, content=data)
        seconds, memory = time.process_time() - started, resident("VmHWM") - before
        return Cost(reply.status_code, seconds, max(memory, 0), self.counted)

    async def measure(self, case: Case, seed: int) -> tuple[Cost, Cost]:
        """Returns the costs at both sizes. Their contents differ, so that no cache serves the second."""
        usual = await self.cost(case.path, case.body(1, random.Random(f"{seed} {case.name}")))
        return usual, await self.cost(case.path, case.body(SCALE, random.Random(f"{seed} {case.name} large")))


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def faults(usual: Cost, large: Cost) -> list[str]:
    checks = {
        "a 500": 500 in (usual.status, large.status),
        "time grows too fast": large.seconds > LINEAR * usual.seconds + NOISE_SECONDS,
        "memory grows too fast": large.memory > LINEAR * usual.memory + NOISE_BYTES,
        "slow for its size": large.seconds > MOST_SECONDS + MOST_SECONDS_PER_MB * large.counted / 1e6,
        "memory is not counted": large.memory > MOST_UNCOUNTED * large.counted + 2 * NOISE_BYTES,
    }
    return [fault for fault, found in checks.items() if found]


async def check(probe: Probe, chosen: list[Case], seed: int) -> int:
    """Prints each case that fails or takes long. Returns how many failed."""
    failed = queued = 0
    for case in chosen:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        if faults(*(costs := await probe.measure(case, seed))):  # a first use imports, and timings vary
            costs = await probe.measure(case, seed + 1)
        (usual, large), found = costs, faults(*costs)
        failed, queued = failed + bool(found), queued + (large.status < 300)
        if found or large.seconds > 0.5:
            figures = (f"{c.status} {c.seconds:6.2f} s {c.memory / 1e6:5.0f} MB" for c in (usual, large))
            print(f"{case.name:<70}", *figures, ", ".join(found) or "ok", sep="  |  ", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(f"{len(chosen)} cases, of which {queued} were accepted at the larger size; {failed} failed")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, default=hub.DEMO, help="for its tokenizer and template")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases whose names match")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", type=int, default=2048, metavar="MIB", help="the cap on the process")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (args.memory << 20,) * 2)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        probe = Probe(args.model, Path(folder))
        gc.freeze()  # as the server does, so that collections cost what they cost there
        chosen = [case for case in cases() if re.search(args.only, case.name)]
        sys.exit(bool(asyncio.run(check(probe, chosen, args.seed))))


if __name__ == "__main__":
    main()
