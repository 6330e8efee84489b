"""Alternates requests between three models, on a server whose memory limit holds two.

    python -m bench.model_swap [--requests 200]

The models are small and random, with the 0.8B's recurrent state. Each first answers its requests on a server
of its own. The limit is a `ulimit -d`, halfway between what two loaded models take and what three would,
plus the margin that the server leaves free. The exit status is 1 if a target is missed. It needs Linux.
"""

import argparse
import contextlib
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.models import thin_model
from bench.peers import healthy
from hybrid.serve.model_pool import MARGIN

NAMES = ("red", "green", "blue")
FLAGS = ("--backend", "cpu", "--threads", "1", "--context-length", "512", "--cache-ram", "0")
GROWTH = 0.05  # of the resident memory, from the run's second quarter to its last
MIB = 1 << 20


@contextlib.contextmanager
def server(
    folder: Path, names: tuple[str, ...], limit: int | None = None
) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Runs a server with an empty disk cache."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    models = [str(folder / f"{name}.gguf") for name in names]
    command = [sys.executable, "-m", "hybrid", "serve", *models, "--port", str(port), *FLAGS]
    env = os.environ | {"HYBRID_HOME": tempfile.mkdtemp(dir=folder), "HYBRID_API_KEY": "", "APR_API_KEY": ""}
    restrict = (lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))) if limit else None
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=env, stderr=log, preexec_fn=restrict) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while not healthy(client, "/ready"):
                if process.poll() is not None:
                    raise SystemExit((folder / "log").read_text())
                time.sleep(0.1)
            yield client, psutil.Process(process.pid)
        finally:
            process.kill()


def ask(client: httpx.Client, name: str, number: int) -> Any:
    """Returns a seeded request's text and log-probabilities, or else the error."""
    body = {"model": name, "prompt": f"Request {number}", "max_tokens": 4, "seed": number, "logprobs": 1}
    reply = client.post("/v1/completions", json=body | {"temperature": 1, "ignore_eos": True}).json()
    return reply.get("choices") or reply


def limit_for_two(folder: Path) -> int:
    with server(folder, NAMES) as (client, process):
        sizes = []
        for name in NAMES:
            ask(client, name, 0)
            sizes.append(process.memory_info().data)
    print("One, two and three models take", ", ".join(f"{size // MIB}" for size in sizes), "MiB.")
    if (limit := (sizes[1] + sizes[2]) // 2 + MARGIN) >= sizes[2]:
        raise SystemExit("The models are too small for a limit to tell two from three.")
    return int(limit)


def main(requests: int) -> bool:
    chance, order = random.Random(0), [NAMES[0]]
    while len(order) < requests:
        order.append(chance.choice([name for name in NAMES if name != order[-1]]))
    with tempfile.TemporaryDirectory() as scratch:
        folder, solo = Path(scratch), {}
        for seed, name in enumerate(NAMES):
            thin_model.write("0.8b", folder / f"{name}.gguf", seed)
            with server(folder, (name,)) as (client, _):
                solo |= {at: ask(client, name, at) for at, each in enumerate(order) if each == name}
        limit, equal, memory, loaded = limit_for_two(folder), 0, [], []
        with server(folder, NAMES, limit) as (client, process):
            for at, name in enumerate(order):
                equal += isinstance(reply := ask(client, name, at), list) and reply == solo[at]
                loaded.append(len(client.get("/api/ps").json()["models"]))
                memory.append(process.memory_info().rss / MIB)
        loads = (folder / "log").read_text().count(" is ready on ")
    quarter = requests // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    flat = late <= early * (1 + GROWTH)
    targets = {
        f"{equal} of {requests} replies equal their solo runs": equal == requests,
        f"two models stay loaded under {limit // MIB} MiB, over {loads} loads": set(loaded[1:]) == {2},
        f"flat memory: {early:.0f} MiB, then {late:.0f} MiB, at most {max(memory):.0f}": flat,
    }
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return all(targets.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=200)
    sys.exit(not main(parser.parse_args().requests))
