"""Measures what `--parallel` gains, and how long a stream stalls beside a long prefill, over HTTP.

    python -m bench.parallel throughput 4b-Q4_K_M.gguf [--llama LLAMA_CPP/build/bin]
    python -m bench.parallel stall 0.8b-Q4_K_M.gguf

`throughput` counts reply tokens over the whole time, prefill included, with no drafts and no cache. The ways
take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.peers import Server, hybrid_server, llama_server
from bench.speed import complete, words
from hybrid.host import default_threads

PLAIN = ("--no-gpu", "--draft", "off", "--cache-disk", "0")


def rate(server: Server, at_once: int, reply: int, prompts: list[list[int]]) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as clients:
        list(clients.map(lambda prompt: complete(server, prompt, reply), prompts))
    return reply * len(prompts) / (time.perf_counter() - start)


def throughput(args: argparse.Namespace) -> None:
    count, rng = args.parallel, random.Random(0)
    both = ("--threads", str(args.threads), "--parallel", str(count), "--cache-ram", "0")
    with ExitStack() as running:
        servers = [ours := running.enter_context(hybrid_server(args.model, *both, *PLAIN))]
        ways: dict[str, Callable[[list[list[int]]], float]] = {
            f"{count} at once": partial(rate, ours, count, args.reply),
            f"{count} in a row": partial(rate, ours, 1, args.reply),
        }
        if args.llama:
            own = ("--ctx-size", str(count * (args.prompt + args.reply + 256)), "--ctx-checkpoints", "0")
            servers.append(running.enter_context(llama_server(args.llama, args.model, *both, *own)))
            ways[f"llama-server -np {count}"] = partial(rate, servers[-1], count, args.reply)
        for server in servers:
            rate(server, count, 2, [words(rng, 4) for _ in range(count)])
        rounds = []
        for _ in range(args.rounds):
            prompts = [words(rng, args.prompt) for _ in range(count)]
            rounds.append([way(prompts) for way in ways.values()])
    for at, name in enumerate(ways):
        ratio = f"; at once is {median(each[0] / each[at] for each in rounds):.2f}x that" * bool(at)
        print(f"{name}: {median(each[at] for each in rounds):.1f} tokens/s{ratio}")


def stall(args: argparse.Namespace) -> None:
    """Streams one reply for as long as another request's prefill takes."""
    rng, arrivals, done = random.Random(0), list[float](), threading.Event()
    body = {"prompt": words(rng, 8), "max_tokens": 8192, "ignore_eos": True, "stream": True}

    def listen(server: Server) -> None:
        with server.client.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {") and json.loads(line.removeprefix("data: "))["choices"]:
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        return
        raise RuntimeError("the stream ended before the prefill did")

    flags = ("--threads", str(args.threads), "--parallel", "2", *PLAIN)
    with hybrid_server(args.model, *flags) as server, ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen, server)
        while len(arrivals) < 8 and not listening.done():
            time.sleep(0.05)
        start = time.perf_counter()
        seconds = complete(server, words(rng, args.long), 1)[0] - start
        done.set()
        listening.result()
    gaps = [later - earlier for earlier, later in pairwise(arrivals) if later > start]
    print(f"{args.long} tokens were prefilled in {seconds:.1f} s, beside {len(gaps)} of a reply")
    print(f"the reply's gaps: {median(gaps):.2f} s at the median, and {max(gaps):.2f} s at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("throughput", "stall"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="holds llama-server")
    parser.add_argument("--parallel", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=16, help="tokens in each of the parallel prompts")
    parser.add_argument("--reply", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--long", type=int, default=16_384, help="tokens in the long prompt")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    {"throughput": throughput, "stall": stall}[args.measure](args)


if __name__ == "__main__":
    main()
