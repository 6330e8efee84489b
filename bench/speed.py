"""Measures prefill and decode beside other servers, as an HTTP client sees them.

    python -m bench.speed --llama LLAMA_CPP/build/bin --models FOLDER [--json OUT] [CASE ...]
        [--peer 'ik_llama.cpp=IK/build/bin -rtr'] [--peer before=OLD/bin/hybrid]

A case is SIZE-MIX, which prefills 512 tokens and decodes 64. Missing files are written to FOLDER.
    0.8b-Q4_K_M@8192                   starts after that many cached tokens
    0.8b-Q4_K_M,prompt=16384,rounds=1  prefills a cold prompt of that length, in so many rounds

A peer is NAME=[VARIABLE=VALUE ...] PATH [FLAG ...]. Its path is a folder that holds any build of
llama-server, the `hybrid` program of another install, or `self` for this checkout.

The servers take turns to start, then on the same prompts. A ratio is the median of the rounds' ratios.
To hold all to AVX2, set HYBRID_ISA=avx2 and give peers that were built without AVX-512.
"""

import argparse
import compileall
import json
import random
import re
import shlex
import sys
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import hybrid
from bench.models import shape_model
from bench.peers import Peer, Server, parse_peer
from hybrid.host import default_threads
from hybrid.measure.speed import limits, token_cost
from hybrid.models.weights import load_weights
from hybrid.settings import Settings

CASES = (
    *("0.8b-Q4_K_M", "0.8b-Q4_0", "0.8b-Q8_0", "0.8b-IQ4_XS", "0.8b-IQ3_S", "0.8b-IQ2_XXS"),
    *("4b-Q4_K_M", "moe-Q4_K_M", "0.8b-Q4_K_M@8192", "0.8b-Q4_K_M,prompt=16384,rounds=1"),
)
PROMPT, REPLY = 512, 64
PHASES = ("prefill", "decode")
OURS = "hybrid"

Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    size: str
    mix: str
    depth: int = 0
    prompt: int = PROMPT
    rounds: int | None = None

    def __str__(self) -> str:
        cold = f", a prompt of {self.prompt:,}" * (self.prompt != PROMPT)
        return f"{self.size.replace('b', 'B')} {self.mix}{cold}" + f" after {self.depth:,}" * bool(self.depth)


def parse_case(text: str) -> Case:
    found = re.fullmatch(r"([^-]+)-(\w+)(?:@(\d+))?((?:,(?:prompt|rounds)=[1-9]\d*)*)", text)
    if not found or found[1] not in shape_model.SHAPES or found[2] not in shape_model.MIXES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not SIZE-MIX[@DEPTH][,prompt=N][,rounds=N]; the sizes are "
            f"{', '.join(shape_model.SHAPES)}, and the mixes {', '.join(shape_model.MIXES)}"
        )
    options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", found[4])}
    return Case(found[1], found[2], int(found[3] or 0), **options)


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
    usage = chunk.get("usage") or {}
    if usage.get("completion_tokens") != reply:
        raise RuntimeError(f"asked {server.process.args} for {reply} tokens, and its reply ended {chunk}")
    if "timings" in chunk:  # every fork of llama.cpp has these, whatever its usage holds
        return times[0], times[-1], chunk["timings"]["prompt_n"]
    return times[0], times[-1], len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]


def rates(server: Server, prompt: list[int], new: int) -> dict[str, float]:
    start = time.perf_counter()
    first, last, read = complete(server, prompt, REPLY)
    if not new <= read <= new + PROMPT // 4:
        raise RuntimeError(f"{server.process.args} prefilled {read} tokens of a prompt with {new} new ones")
    return {"prefill": read / (first - start), "decode": (REPLY - 1) / (last - first)}


def serve(peer: Peer, model: Path, case: Case, threads: int) -> AbstractContextManager[Server]:
    both, context = ("--threads", str(threads)), str(case.depth + case.prompt + 512)
    ours = (*both, "--context-length", context, "--no-gpu", "--draft", "off", "--cache-disk", "0")
    theirs = (*both, "--ctx-size", context, "--cache-ram", "0")
    if case.depth:  # only a deep case needs the caches, to return to its long prefix in each round
        return peer.serve(model, ours, theirs)
    return peer.serve(model, (*ours, "--cache-ram", "0"), (*theirs, "--ctx-checkpoints", "0"))


def launch(starting: AbstractContextManager[Server], rng: random.Random) -> dict[str, float]:
    with starting as server:
        first = complete(server, words(rng, 8), 1)[0]
    return {"ready_seconds": server.ready_seconds, "first_token_seconds": first - server.launched}


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {key: median(each[key] for each in rounds) for key in rounds[0]} if rounds else {}


def model_file(case: Case, folder: Path) -> Path:
    """Writes the case's file if it is missing, and brings it into the page cache."""
    model = folder / f"{case.size}-{case.mix}.gguf"
    if not model.exists():
        shape_model.write(case.size, case.mix, str(model.with_suffix(".part")))
        model.with_suffix(".part").replace(model)
    with model.open("rb") as file:
        while file.read(1 << 24):
            pass
    return model


def run(case: Case, peers: list[Peer], args: argparse.Namespace) -> Result:
    """Measures a case. A peer that does not start on the file has no figures in it."""
    model, rng, count = model_file(case, args.models), random.Random(0), case.rounds or args.rounds
    with ExitStack() as running:
        servers, prefix = {}, words(rng, case.depth)
        for peer in peers:
            try:
                server = running.enter_context(serve(peer, model, case, args.threads))
            except RuntimeError as error:
                if peer.name == OURS:
                    raise
                print(f"{case}: {peer.name} is left out, since {error}", file=sys.stderr)
                continue
            complete(server, prefix or words(rng, 8), 1)
            servers[peer.name] = server
        prompts = [prefix + words(rng, case.prompt) for _ in range(count)]
        rounds = [{who: rates(servers[who], prompt, case.prompt) for who in servers} for prompt in prompts]
        figures = {who: {"peak_bytes": server.memory()} for who, server in servers.items()}
    launches = [
        {p.name: launch(serve(p, model, case, args.threads), rng) for p in peers if p.name in figures}
        for _ in range(count if args.launches is None else args.launches)
    ]
    for who, own in figures.items():
        own |= medians([each[who] for each in rounds]) | medians([each[who] for each in launches])
        own |= {f"{p}_ratio": median(each[OURS][p] / each[who][p] for each in rounds) for p in PHASES}
    weights = load_weights(model)
    limit = limits(weights, Settings(threads=args.threads))
    midway, end = (token_cost(weights, case.depth + done) for done in (case.prompt // 2, case.prompt))
    return {
        "case": str(case),
        "rounds": rounds,
        "servers": {peer.name: figures.get(peer.name) for peer in peers},
        "probe": {"prefill": limit.macs, "decode": limit.bandwidth},
        "cost": {"prefill": midway.macs, "decode": end.bytes},
        "gb_per_s": figures[OURS]["decode"] * end.bytes / 1e9,
    }


def set_limits(results: list[Result]) -> None:
    """Sets each case's limits in tokens/s from the run's best probes, as other load only lowers one."""
    best = {phase: max(result["probe"][phase] for result in results) for phase in PHASES}
    for result in results:
        result["limit"] = {phase: rate / result["cost"][phase] for phase, rate in best.items()}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def cell(figures: dict[str, float] | None, form: str) -> str:
    return form.format(**figures, gb=figures["peak_bytes"] / 1e9) if figures else "did not start"


def speed_table(results: list[Result]) -> str:
    """Gives prefill / decode in each cell: every server's tokens/s, and our ratio to each peer."""
    peers, rows = [who for who in results[0]["servers"] if who != OURS], []
    speeds, ratios = "{prefill:.0f} / {decode:.1f}", "**{prefill_ratio:.2f} / {decode_ratio:.2f}**"
    for result in results:
        servers = result["servers"]
        beside = [cell(servers[who], form) for who in peers for form in (speeds, ratios)]
        shares = " / ".join(f"{servers[OURS][phase] / result['limit'][phase]:.0%}" for phase in PHASES)
        rows.append([result["case"], cell(servers[OURS], speeds), *beside, shares])
    titles = [title for who in peers for title in (who, "Ratio")]
    return markdown(["Prefill / decode, tokens/s", OURS, *titles, "Share of the limit"], rows)


def launch_table(results: list[Result]) -> str:
    form = "{ready_seconds:.2f} / {first_token_seconds:.2f} / {gb:.2f}"
    rows = [[each["case"], *(cell(own, form) for own in each["servers"].values())] for each in results]
    return markdown(["Ready, s / first token, s / peak, GB", *results[0]["servers"]], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", type=parse_case, default=[*map(parse_case, CASES)])
    parser.add_argument(
        "--llama",
        help="short for --peer llama.cpp=FOLDER",
        metavar="FOLDER",
        type=lambda folder: parse_peer(f"llama.cpp={shlex.quote(folder)}"),
    )
    parser.add_argument("--peer", type=parse_peer, action="append", default=[], help="may be repeated")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5, help="for a case that names none")
    parser.add_argument("--launches", type=int, help="to time start-up: one a round by default, or 0 to skip")
    parser.add_argument("--json", type=Path, help="write the figures here, for bench.chart")
    args, results = parser.parse_args(), []
    peers = [Peer(OURS), *([args.llama] if args.llama else []), *args.peer]
    if len({peer.name for peer in peers}) < len(peers):
        parser.error(f"each peer needs a name of its own, and not {OURS}")
    if args.rounds < 1 or (args.launches or 0) < 0:
        parser.error("--rounds must be at least 1, and --launches at least 0")
    args.models.mkdir(parents=True, exist_ok=True)
    # As an install does. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled at every launch.
    for source in Path(hybrid.__file__).parent.iterdir():  # one by one, since two of the folders are links
        (compileall.compile_dir if source.is_dir() else compileall.compile_file)(source, quiet=1)
    for case in args.cases:
        results.append(run(case, peers, args))
        set_limits(results)
        print(speed_table(results).splitlines()[-1], file=sys.stderr)
        if args.json:  # after every case, so that an interrupted run keeps what it has measured
            args.json.write_text(json.dumps(results, indent=1))
    print(speed_table(results))
    if args.launches != 0:
        print(f"\n{launch_table(results)}")


if __name__ == "__main__":
    main()
