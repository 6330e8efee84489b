"""Measures a mixture of experts that does not fit in memory, beside other servers. Linux only.

    python -m bench.models.shape_model 35b Q4_K_M 35b.gguf --accept 0.7
    python -m bench.streaming 35b.gguf --free 13 --peer hybrid=self --peer 'ik=IK/build/bin -b 2048 -ub 2048'

A process of its own holds all the memory but `--free` GB. Each server starts alone, with the file out of the
page cache, and is warmed by one prompt. All get the same tokens, and the file scripts their replies.

"uniform" tokens choose their experts at random, which is the worst case for any cache. "local" ones have a
trained model's locality: see `bench.models.shape_model`. Drafts are off.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.features.harness import complete
from bench.features.inputs import tokens
from bench.features.table import markdown
from bench.models.shape_model import FIRST, LOCAL_FIRST
from bench.peers import OWN, Peer, Server, parse_peer
from hybrid import host

WARM_UP, PROMPT, TURN, REPLY = 64, 2048, 30, 32
HOLD = """
import sys
from hybrid.kernels.pages import allocate
held = allocate(int(sys.argv[1]))
held[::4096] = 1
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def leaving_free(size: int) -> Iterator[None]:
    command = [sys.executable, "-c", HOLD, str(max(1, host.physical() - size))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise RuntimeError("could not take the rest of the memory")
        yield


def bytes_read(server: Server) -> int:
    return int(Path(f"/proc/{server.process.pid}/io").read_text().split("read_bytes:")[1].split()[0])


def measure(peer: Peer, model: Path, threads: int) -> dict[str, float]:
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rng, both, figures = random.Random(0), ("--threads", str(threads)), dict[str, float]()
    ours = (*both, "--context-length", "4096", "--no-gpu", "--draft", "off", "--cache-disk", "0")
    theirs = (*both, "--ctx-size", "4096", "--cache-ram", "0", "--ctx-checkpoints", "0", "--no-warmup")
    if peer.path is None:
        plan = subprocess.check_output([*OWN, "serve", "plan", str(model), "--json", *ours])
        figures["planned GB"] = json.loads(plan)["total"] / 1e9
    with peer.serve(model, ours, theirs) as server:
        complete(server, tokens(rng, WARM_UP), 1)
        before, start = bytes_read(server), time.perf_counter()
        figures["prefill"] = PROMPT / (complete(server, tokens(rng, PROMPT), 1).first - start)
        figures["GB read"] = (bytes_read(server) - before) / 1e9
        for routing, first in (("uniform", FIRST), ("local", LOCAL_FIRST)):
            start, began, ended, _ = complete(server, list(range(first, first + TURN)), REPLY)
            figures[f"turn, {routing}"] = TURN / (began - start)
            figures[f"decode, {routing}"] = (REPLY - 1) / (ended - began)
            print(peer.name, figures, file=sys.stderr, flush=True)  # a whole run takes minutes
        return figures | {"peak GB": server.memory() / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--free", type=float, default=13, help="GB of memory to leave")
    parser.add_argument("--peer", type=parse_peer, action="append", help="NAME=self|FOLDER, then its flags")
    parser.add_argument("--threads", type=int, default=host.default_threads())
    args = parser.parse_args()
    with leaving_free(int(args.free * 1e9)):
        results = {
            peer.name: measure(peer, args.model, args.threads) for peer in args.peer or [Peer("hybrid")]
        }
    names = dict.fromkeys(name for figures in results.values() for name in figures)
    rows = [
        [name, *(f"{each[name]:.1f}" if name in each else "" for each in results.values())] for name in names
    ]
    print(markdown(["Tokens/s", *results], rows))


if __name__ == "__main__":
    main()
