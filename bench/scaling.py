"""Measures how cost follows the prompt's length and the thread count, and what an idle server uses.

    python -m bench.scaling MODEL [--tokens 40960] [--kv-type q8_0]

If only attention grows, the time to prefill one more token is linear in its position, and memory grows
by the keys and values alone.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import psutil

from bench.peers import hybrid_server, resident
from hybrid.host import default_threads
from hybrid.measure.speed import measure, timed
from hybrid.models.weights import Weights, load_weights
from hybrid.runtime.fallback import FallbackRunner
from hybrid.runtime.memory import kv_bytes_per_token
from hybrid.settings import Settings

STAGES, STEPS, IDLE_SECONDS = 10, 16, 10


def length(weights: Weights, settings: Settings, total: int) -> None:
    runner, rng, stage = FallbackRunner(weights, settings), np.random.default_rng(0), total // STAGES
    runner.extend([0] * runner.backend.max_rows)  # touches the buffers
    runner.reset()
    before, costs = resident(os.getpid()), []
    print("  tokens  ms to prefill one  ms to decode one  MB grown  MB of KV")
    for _ in range(STAGES):
        tokens = rng.integers(weights.config.vocab, size=stage).tolist()
        costs.append(timed(runner.extend, tokens[:-STEPS]) * 1000 / (stage - STEPS))
        step = np.median([timed(runner.extend, [token]) for token in tokens[-STEPS:]]) * 1000
        grown = resident(os.getpid()) - before
        kv = len(runner.held(0)) * kv_bytes_per_token(weights.config, settings)
        print(
            f"{len(runner.held(0)):8}{costs[-1]:19.2f}{step:18.1f}{grown / 1e6:10.0f}{kv / 1e6:10.0f}",
            flush=True,
        )
    middles = (np.arange(STAGES) + 0.5) * stage
    slope, base = np.polyfit(middles, costs, 1)
    off = max(abs(costs / (base + slope * middles) - 1))
    c = weights.config
    attention = 2 * c.recurrent.count(False) * c.heads * c.head_size / slope / 1e6
    print(
        f"{base:.2f} ms + {slope * 1000:.3f} ms for each 1,000 before it, within {off:.0%}: "
        f"{attention:.0f} GMAC/s"
    )
    runner.close()


def threads(weights: Weights) -> None:
    cores = default_threads()
    for count in sorted({1, cores, 2 * cores, 8 * cores}):
        rates = measure(weights, Settings(backend="cpu", threads=count), 256, 32)
        print(
            f"{count:3} threads: prefill {rates['prefill_tok_per_sec']:.0f}, "
            f"decode {rates['decode_tok_per_sec']:.1f}"
        )


def idle(model: Path) -> None:
    with hybrid_server(model) as server:
        server.client.post("/v1/completions", json={"prompt": "hello", "max_tokens": 8}).raise_for_status()
        time.sleep(3)
        process = psutil.Process(server.process.pid)
        before = process.cpu_times()
        time.sleep(IDLE_SECONDS)
        after = process.cpu_times()
    print(
        f"idle for {IDLE_SECONDS} s: {after.user + after.system - before.user - before.system:.2f} s of CPU"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=40_960)
    parser.add_argument("--kv-type", default="auto")
    args = parser.parse_args()
    loaded = load_weights(args.model)
    length(loaded, Settings(backend="cpu", kv_type=args.kv_type, draft="off"), args.tokens)
    threads(loaded)
    idle(args.model)
