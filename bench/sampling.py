"""Measures the cost of sampling one token from a 248,320-entry vocabulary. The target is under 0.3 ms.

python -m bench.sampling
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from hybrid.engine.sampling import Sampler, score
from hybrid.kernels.tensor import Floats
from hybrid.request import Sampling

VOCAB, CONTEXT, PROMPT, ROWS = 248_320, 4096, 3072, 8
TARGET_MS = 0.3
CASES = {
    "greedy": Sampling(temperature=0),
    "top-k 20, top-p 0.8 (default)": Sampling(temperature=0.7, top_k=20, top_p=0.8),
    "top-k 20, top-p 0.95 (thinking)": Sampling(temperature=1, top_k=20, top_p=0.95),
    "top-k 40, three penalties, bias": Sampling(
        temperature=0.7,
        top_k=40,
        top_p=0.8,
        presence_penalty=1.5,
        frequency_penalty=0.2,
        repeat_penalty=1.1,
        logit_bias={5: -100},
    ),
    "temperature alone": Sampling(temperature=0.7),
    "top-p 0.95, no top-k": Sampling(temperature=1, top_p=0.95),
    "top-p 0.8, no top-k": Sampling(temperature=0.7, top_p=0.8),
    "min-p 0.05, no top-k": Sampling(temperature=1, min_p=0.05),
    "top-p and min-p, no top-k": Sampling(temperature=1, top_p=0.95, min_p=0.05),
}


def make_logits(random: np.random.Generator) -> dict[str, Floats]:
    """Makes logits like a trained model's, where a few tokens dominate, and like an untrained one's."""
    flat = random.normal(0, 2, (ROWS, VOCAB)).astype(np.float32)
    peaked = flat.copy()
    for row in peaked:
        row[random.choice(VOCAB, 200, replace=False)] = 20 - 2 * np.log(np.arange(1, 201))
    return {"peaked": peaked, "flat": flat}


def milliseconds(work: Callable[[Floats, int], object], rows: Floats, tokens: int) -> float:
    """Returns the mean CPU time of a call, in the median of five rounds."""
    rounds = []
    for _ in range(5):
        start = time.thread_time()
        for at in range(tokens):
            work(rows[at % ROWS], at)
        rounds.append((time.thread_time() - start) / tokens * 1e3)
    return statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200, help="tokens in each round")
    tokens = parser.parse_args().tokens
    random = np.random.default_rng(0)
    logits, context = make_logits(random), random.integers(0, VOCAB, CONTEXT + tokens)

    def picker(sampling: Sampling) -> Callable[[Floats, int], object]:
        sampler = Sampler(sampling, 0, PROMPT)
        return lambda row, at: sampler.pick(row, context[: CONTEXT + at])

    print(f"{'ms a token':36}" + "".join(f"{shape:>9}" for shape in logits))
    works = {name: picker(sampling) for name, sampling in CASES.items()}
    for name, work in (works | {"20 log-probabilities (extra)": lambda row, at: score(row, at, 20)}).items():
        times = [milliseconds(work, rows, tokens) for rows in logits.values()]
        verdict = "  over the target" if name in CASES and max(times) > TARGET_MS else ""
        print(f"{name:36}" + "".join(f"{ms:9.3f}" for ms in times) + verdict)


if __name__ == "__main__":
    main()
