"""Measures prefill and decode beside native llama.cpp, as an HTTP client sees them.

    python -m bench.speed --llama LLAMA_CPP/build/bin --models FOLDER [--json OUT] [CASE ...]

A case is SIZE-MIX, or SIZE-MIX@DEPTH to start after that many tokens. Missing files are written to FOLDER.
The two servers take turns to start, then on the same prompts. A ratio is the median of the rounds' ratios.
To hold both to AVX2, set HYBRID_ISA=avx2 and give a llama.cpp that was built without AVX-512.
"""

import argparse
import compileall
import json
import random
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import hybrid
from bench import shape_model
from bench.peers import Server, hybrid_server, llama_server
from hybrid.host import default_threads
from hybrid.measure.speed import limits, token_cost
from hybrid.modelfile.weights import load_weights
from hybrid.settings import Settings

CASES = (
    *("0.8b-Q4_K_M", "0.8b-Q4_0", "0.8b-Q8_0", "0.8b-IQ4_XS"),
    *("4b-Q4_K_M", "moe-Q4_K_M", "0.8b-Q4_K_M@8192"),
)
PROMPT, REPLY = 512, 64


def words(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(1000, 200_000) for _ in range(count)]


def complete(server: Server, prompt: list[int], reply: int) -> tuple[float, float, int]:
    """Returns when the first and the last token arrived, and how many prompt tokens were prefilled."""
    body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True, "stream": True}
    times, chunk = [], {}
    with server.client.stream(
        "POST", "/v1/completions", json=body | {"stream_options": {"include_usage": True}}
    ) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                times += [time.perf_counter() for _ in chunk["choices"]]
    usage = chunk["usage"]
    if usage["completion_tokens"] != reply:
        raise RuntimeError(f"asked for {reply} tokens, and got {usage}")
    return times[0], times[-1], len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]


def rates(server: Server, prompt: list[int]) -> tuple[float, float]:
    start = time.perf_counter()
    first, last, read = complete(server, prompt, REPLY)
    if not PROMPT <= read <= 1.25 * PROMPT:
        raise RuntimeError(f"{server.process.args} read {read} tokens of a prompt with {PROMPT} new ones")
    return read / (first - start), (REPLY - 1) / (last - first)


def launch(start: Callable[[], AbstractContextManager[Server]], rng: random.Random) -> dict[str, float]:
    with start() as server:
        first = complete(server, words(rng, 8), 1)[0]
    return {"ready_seconds": server.ready_seconds, "first_token_seconds": first - server.launched}


def run(case: str, args: argparse.Namespace) -> dict[str, Any]:
    name, _, after = case.partition("@")
    depth, model, rng = int(after or 0), args.models / f"{name}.gguf", random.Random(0)
    if not model.exists():
        shape_model.write(*name.split("-"), str(model))
    with model.open("rb") as file:  # into the page cache
        while file.read(1 << 24):
            pass
    threads, context = ("--threads", str(args.threads)), str(depth + 1024)
    # Only a deep case needs the caches, to return to its long prefix in each round.
    ours = ("--context-length", context, "--no-gpu", "--draft", "off", "--cache-disk", "0")
    ours += () if depth else ("--cache-ram", "0")
    theirs = ("--ctx-size", context, "--cache-ram", "0", *(() if depth else ("--ctx-checkpoints", "0")))
    starts = {
        "hybrid": partial(hybrid_server, model, *threads, *ours),
        "llama": partial(llama_server, args.llama, model, *threads, *theirs),
    }
    launches = [{who: launch(start, rng) for who, start in starts.items()} for _ in range(args.rounds)]
    result: dict[str, Any] = {"case": case}
    for who, keys in launches[0].items():
        result[who] = {key: median(each[who][key] for each in launches) for key in keys}
    with starts["hybrid"]() as own, starts["llama"]() as peer:
        servers, prefix = {"hybrid": own, "llama": peer}, words(rng, depth)
        for server in servers.values():
            complete(server, prefix or words(rng, 8), 1)
        prompts = [prefix + words(rng, PROMPT) for _ in range(args.rounds)]
        rounds = [{who: rates(server, prompt) for who, server in servers.items()} for prompt in prompts]
        for who, server in servers.items():
            result[who]["peak_bytes"] = server.memory()
    weights = load_weights(model)
    limit, cost = limits(weights, Settings(threads=args.threads)), token_cost(weights, depth)
    result["probe"] = {"prefill": limit.macs, "decode": limit.bandwidth}
    result["cost"] = {"prefill": cost.macs, "decode": cost.bytes}
    for i, phase in enumerate(("prefill", "decode")):
        for who in servers:
            result[who][phase] = median(each[who][i] for each in rounds)
        result[f"{phase}_ratio"] = median(each["hybrid"][i] / each["llama"][i] for each in rounds)
    return result | {"gb_per_s": result["hybrid"]["decode"] * cost.bytes / 1e9}


def set_limits(results: list[dict[str, Any]]) -> None:
    """Sets each case's limits in tokens/s from the run's best probes, as other load only lowers one."""
    best = {phase: max(result["probe"][phase] for result in results) for phase in ("prefill", "decode")}
    for result in results:
        result["limit"] = {phase: rate / result["cost"][phase] for phase, rate in best.items()}


def show(result: dict[str, Any]) -> str:
    ours, theirs, lines = result["hybrid"], result["llama"], [result["case"]]
    for phase in ("prefill", "decode"):
        lines.append(
            f"  {phase:8}{ours[phase]:7.1f} against {theirs[phase]:6.1f} tokens/s: "
            f"{result[f'{phase}_ratio']:.2f}x,"
            f" {ours[phase] / result['limit'][phase]:.0%} of the limit"
        )
    lines[-1] += f", {result['gb_per_s']:.1f} GB/s"
    for key, unit in {"ready_seconds": 1, "first_token_seconds": 1, "peak_bytes": 1e9}.items():
        lines.append(
            f"  {key.replace('bytes', 'GB'):20}{ours[key] / unit:6.2f} against {theirs[key] / unit:5.2f}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--llama", type=Path, required=True, help="the folder that holds llama-server")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the figures here, for bench.chart")
    args, results = parser.parse_args(), []
    args.models.mkdir(parents=True, exist_ok=True)
    # As an install does. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled at every launch.
    for source in Path(hybrid.__file__).parent.iterdir():  # one by one, since two of the folders are links
        (compileall.compile_dir if source.is_dir() else compileall.compile_file)(source, quiet=1)
    for case in args.cases:
        results.append(run(case, args))
        print(f"measured {case}", file=sys.stderr)
    set_limits(results)
    print(*map(show, results), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
