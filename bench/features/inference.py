"""Rows for prefill, decoding and start-up."""

import json
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import hybrid
from bench.features.harness import Bench, complete, medians, seconds, settle
from bench.features.inputs import MEDIUM, SMALL, fair_starts, text, tokens
from bench.features.table import (
    BEST,
    IK,
    LLAMA,
    OURS,
    PEERS,
    Entrant,
    Figures,
    Ratio,
    Results,
    Row,
    amount,
    best,
    row,
    versus,
)
from bench.peers import Server, hybrid_server

SPEED = "tokens/s"
TURN = 6  # tokens
DEEP, SPARSE_DEPTHS = 16_384, (4096, 32_768)
MTP_LENGTHS = (1, 2, 3, 4)
KEEPS_UP = 0.95  # the share of a peer's best speed above which a longer draft is tried
MTP_FLAGS = {LLAMA: "--spec-type draft-mtp --spec-draft-n-max {}", IK: "--spec-type mtp:n_max={},p_min=0.0"}

Targets = Mapping[str, float | None] | None


class Case(NamedTuple):
    """A model, the lengths and rounds that it can afford, and its targets."""

    title: str
    model: str
    prompt: int = 541
    reply: int = 40
    rounds: int = 3
    prefill: Targets = None
    decoding: Targets = None
    mtp: Targets = None
    turn: float | None = None  # the most decoding steps that a short turn may take


Q4_0_8B = Case("0.8B Q4_K_M", SMALL, prefill={BEST: 2}, mtp={BEST: 2.6})
Q4_4B = Case("4B Q4_K_M", MEDIUM, 211, 20, 2, prefill={BEST: 2}, mtp={BEST: 3}, turn=1.8)
Q4_MOE = Case("`moe` Q4_K_M", "moe-Q4_K_M-accept", 419, 40, 2, prefill={BEST: 2}, mtp={BEST: 2})
Q4_27B = Case("27B Q4_K_M", "27b-Q4_K_M-accept", 101, 7, 1, prefill={BEST: 2})
FLASH_NEXT = Case(
    "Flash-Next Q4_K_M, 4 layers", "flash-next-Q4_K_M", 307, 24, 2, {LLAMA: 2.5, IK: 1}, {LLAMA: 1.5, IK: 1}
)


def floats(mix: str) -> Case:
    return Case(f"0.8B {mix}", f"0.8b-{mix}", 389, 16, 2, prefill={BEST: 1.2})


def field(model: str, ours: str = "--draft off") -> list[Entrant]:
    flags = ((OURS, ours), (IK, "-rtr"), (IK, ""), (LLAMA, ""))
    return [Entrant(program, model, own) for program, own in flags]


def winners(results: Results, model: str, *figures: str) -> list[Entrant]:
    """Enters each peer for `model` with the flags that gave its best of each figure."""
    found = (best(results, peer, figure) for peer in reversed(PEERS) for figure in figures)
    return list(dict.fromkeys(entrant._replace(model=model) for entrant in found if entrant))


def rates(server: Server, prompt: list[int], reply: int, new: int | None = None) -> Figures:
    """Times one request, of whose tokens `new` should be in no cache."""
    timing, new = complete(server, prompt, reply), new or len(prompt)
    if not new <= timing.prefilled <= new + 2:
        raise RuntimeError(f"{server.process.args} prefilled {timing.prefilled} tokens, and {new} were new")
    decoding = {"decoding": (reply - 1) / (timing.last - timing.first)} if reply > 1 else {}
    return {"prefill": timing.prefilled / (timing.first - timing.sent), **decoding}


def with_reply(prompt: list[int], reply: int) -> list[int]:
    """Adds the reply of a scripted model."""
    return [*prompt, *range(prompt[-1] + 1, prompt[-1] + 1 + reply)]


def race_plain(bench: Bench, case: Case, entrants: Sequence[Entrant] = ()) -> Results:
    def measure(server: Server, number: int) -> Figures:
        rng = random.Random(number)
        figures = rates(server, prompt := tokens(rng, case.prompt), case.reply)
        if case.turn:  # the reply's last token has yet to be prefilled
            turn = with_reply(prompt, case.reply) + tokens(rng, TURN - 1)
            for figure, sent in {"turn": turn, "short": tokens(rng, TURN)}.items():
                settle(server.process.pid)
                figures[figure] = TURN / rates(server, sent, 1, TURN)["prefill"]
        return figures

    return bench.race("plain", entrants or field(case.model), measure, case.rounds)


def plain_rows(case: Case, results: Results) -> Iterator[Row]:
    yield versus(f"Prefill of {case.prompt} tokens, {case.title}", results, "prefill", SPEED, case.prefill)
    yield versus(f"Plain decoding, {case.title}", results, "decoding", SPEED, case.decoding)


def plain(bench: Bench, case: Case) -> Iterator[Row]:
    results = race_plain(bench, case)
    yield from plain_rows(case, results)
    ours = next(iter(results.values()))
    for figure, work in {"short": "A prompt", "turn": "A turn"}.items() if case.turn else ():
        steps = Ratio(ours[figure] * ours["decoding"], "decoding steps", most=case.turn)
        yield versus(f"{work} of {TURN} tokens, {case.title}", results, figure, "s", own=[steps])


def race_mtp(bench: Bench, case: Case) -> Results:
    """Adds MTP to a peer's best flags for plain decoding, and lengthens its drafts while they keep up."""
    reply = 2 * case.reply
    starts = fair_starts(bench.file(case.model), reply)

    def measure(server: Server, number: int) -> Figures:
        return rates(server, [*tokens(random.Random(number), 10), starts[number]], reply)

    without, ours = race_plain(bench, case), Entrant(OURS, case.model)
    results = {ours: {}} | {entrant: without[entrant] for entrant in without if entrant.program != OURS}
    going = winners(without, case.model, "decoding")
    for length in MTP_LENGTHS:
        drafting = {
            peer: peer._replace(flags=f"{peer.flags} {MTP_FLAGS[peer.program].format(length)}".strip())
            for peer in going
        }
        results |= bench.race("mtp", [ours, *drafting.values()], measure, case.rounds)
        tops = {peer: results[best(results, peer.program, "decoding")]["decoding"] for peer in going}
        going = [peer for peer in going if results[drafting[peer]].get("decoding", 0) > KEEPS_UP * tops[peer]]
    return results


def mtp(bench: Bench, case: Case) -> Iterator[Row]:
    yield versus(
        f"Decoding with the MTP head, {case.title}", race_mtp(bench, case), "decoding", SPEED, case.mtp
    )


def deep(bench: Bench, peers: Sequence[str]) -> Iterator[Row]:
    """A prefill this long takes minutes, so a peer runs only the flags that won the 0.8B's short rows."""
    reply, rounds = 96, 3
    prompt = [*tokens(random.Random(0), DEEP - 1), fair_starts(bench.file(SMALL), rounds * reply)[0]]

    def measure(server: Server, number: int) -> Figures:
        if not number:
            return rates(server, prompt, reply)
        return {"decoding": rates(server, with_reply(prompt, number * (reply + 1)), reply, 2)["decoding"]}

    short = race_plain(bench, Q4_0_8B)
    won = winners(short, SMALL, "prefill") + winners(race_mtp(bench, Q4_0_8B), SMALL, "decoding")
    undrafted, drafted = Entrant(OURS, SMALL, "--draft off"), Entrant(OURS, SMALL)
    entrants = [drafted, undrafted, *(entrant for entrant in won if entrant.program in peers)]
    results = bench.race("deep", entrants, measure, rounds, theirs=("-c", str(DEEP + 512)))
    without = {entrant: results[entrant] for entrant in results if entrant in short}
    title = f"{DEEP:,} tokens, {Q4_0_8B.title}"
    yield versus(f"Prefill of {title}", without, "prefill", SPEED, {BEST: 2.4})
    yield versus(f"Plain decoding after {title}", without, "decoding", SPEED)
    yield versus(f"Decoding with the MTP head after {title}", results, "decoding", SPEED, {BEST: 3})


def largest(bench: Bench) -> Iterator[Row]:
    """Each of these servers takes most of a minute, so a peer runs only the flags that won on the 4B."""
    case = Q4_27B
    peers = winners(race_plain(bench, Q4_4B), case.model, "prefill", "decoding")
    results = race_plain(bench, case, [Entrant(OURS, case.model, "--draft off"), *peers])
    yield from plain_rows(case, results)
    yield launch_row(bench, case, target=1)


def launch_row(bench: Bench, case: Case, target: float) -> Row:
    flags = ((OURS, ""), (IK, ""), (LLAMA, "--no-repack"))
    entrants = [Entrant(program, case.model, own) for program, own in flags]
    rounds = [bench.race(f"launch {number}", entrants, lambda *_: {}, 0) for number in range(3)]
    results = {entrant: medians([each[entrant] for each in rounds]) for entrant in rounds[0]}
    return versus(f"Launch to first token, {case.title}", results, "launch", "s", {IK: target})


def launch(bench: Bench) -> Iterator[Row]:
    yield launch_row(bench, Q4_4B, target=0.72)

    def first_byte(home: str) -> float:
        prompts = [text(random.Random(number), 8) for number in range(2)]
        return median(bench.run(home, MEDIUM, "--raw", "-n", "1", prompt)[0] for prompt in prompts)

    with TemporaryDirectory() as home:
        local = first_byte(home)
        with hybrid_server(bench.model(MEDIUM), *bench.own_flags, env={"HYBRID_HOME": home}) as server:
            settle(server.process.pid)
            served = first_byte(home)
    yield row(f"Launch to first token, {Q4_4B.title}", "`run`", amount(local, "s"))
    yield row(
        "The same, beside a running server",
        "`run`",
        amount(served, "s"),
        Ratio(local / served, "times as fast"),
    )


def interfaces(bench: Bench) -> Iterator[Row]:
    """Times the 0.8B at its defaults, which draft with the MTP head, through each interface."""
    case, reply = Q4_0_8B, 128
    prompts = [text(random.Random(number), case.prompt) for number in range(case.rounds)]

    def in_python(session: hybrid.Session, prompt: str) -> Figures:
        sent, events = (
            time.perf_counter(),
            session.generate(prompt, max_tokens=reply, temperature=0, stream=True),
        )
        times = [time.perf_counter() for event in events if isinstance(event, hybrid.Token)]
        return {"prefill": case.prompt / (times[0] - sent), "decoding": (reply - 1) / (times[-1] - times[0])}

    def in_command(home: str, prompt: str) -> Figures:
        said = json.loads(bench.run(home, SMALL, "--raw", "--json", "-n", str(reply), prompt)[2])
        prefill = said["inference_time_ms"] / 1000 - (reply - 1) / said["tok_per_sec"]
        return {"prefill": case.prompt / prefill, "decoding": said["tok_per_sec"]}

    with bench.session(SMALL) as session, TemporaryDirectory() as home:
        ids = [session.tokenizer.encode(prompt) for prompt in prompts]
        ways = {"Python": medians([in_python(session, prompt) for prompt in prompts])}
        ways["`run`"] = medians([in_command(home, prompt) for prompt in prompts])
    ours = Entrant(OURS, SMALL)
    http = bench.race("text", [ours], lambda server, at: rates(server, ids[at], reply), len(ids))[ours]
    for figure, work in (
        ("prefill", f"Prefill of {case.prompt} tokens"),
        ("decoding", "Decoding with the MTP head"),
    ):
        for through, figures in ways.items():
            share = Ratio(figures[figure] / http[figure], "times HTTP")
            yield row(f"{work}, {case.title}", through, amount(figures[figure], SPEED), share)


def low_bit(bench: Bench, mix: str) -> Iterator[Row]:
    case = Case(f"27B {mix}, 8 layers", f"27b-8layers-{mix}", 97, 12, 2, {LLAMA: 2}, {LLAMA: 1.5})
    yield from plain(bench, case)
    whole = Entrant(OURS, f"27b-{mix}", "--draft off --cache-ram 0")
    memory = bench.race("memory", [whole], lambda *_: {}, 1)[whole]["memory"]
    share = Ratio(memory / bench.file(whole.model).stat().st_size, "times the file", most=1.15)
    yield row(f"Memory with no prefix cache, 27B {mix}", "HTTP", amount(memory / 1e9, "GB"), share)


def rotation(bench: Bench) -> Iterator[Row]:
    def measure(server: Server, number: int) -> Figures:
        return rates(server, tokens(random.Random(number), 139), 12)

    entrants = [Entrant(OURS, f"27b-8layers-Q2_0{kind}", "--draft off") for kind in ("", "-rotated")]
    _, rotated = bench.race("rotation", entrants, measure, 5).values()
    pairs = list(zip(*(bench.rounds("rotation", entrant) for entrant in entrants), strict=True))
    for figure in ("prefill", "decoding"):  # round by round, as the machine drifts by more than the target
        cost = Ratio(
            median(without[figure] / with_it[figure] for without, with_it in pairs),
            "times as long as without",
            most=1.05,
        )
        yield row(f"Rotated {figure}, 27B Q2_0, 8 layers", "HTTP", amount(rotated[figure], SPEED), cost)


def sparse(bench: Bench) -> Iterator[Row]:
    prompt = tokens(random.Random(0), max(SPARSE_DEPTHS))

    def measure(server: Server, _: int) -> Figures:
        timings = {depth: complete(server, prompt[:depth], 33) for depth in SPARSE_DEPTHS}
        return {str(depth): 32 / (timing.last - timing.first) for depth, timing in timings.items()}

    ours = Entrant(OURS, "flash-next-Q2_0", "--draft off")
    figures = bench.race("sparse", [ours], measure, 3)[ours]
    near, far = (figures[str(depth)] for depth in SPARSE_DEPTHS)
    cost = Ratio(near / far, f"times as long as after {SPARSE_DEPTHS[0]:,}", most=1.3)
    work = f"Plain decoding after {SPARSE_DEPTHS[1]:,} tokens, Flash-Next Q2_0, 4 layers"
    yield row(work, "HTTP", amount(far, SPEED), cost)


def parallel(bench: Bench) -> Iterator[Row]:
    clients, reply = 4, 40

    def measure(server: Server, number: int) -> Figures:
        rng = random.Random(number)
        prompts = [tokens(rng, 19) for _ in range(clients)]
        with ThreadPoolExecutor(clients) as pool:
            took = seconds(lambda: list(pool.map(lambda prompt: complete(server, prompt, reply), prompts)))
        return {"replies": clients * reply / took}

    flags = ("--parallel", str(clients))
    results = bench.race("parallel", field(SMALL), measure, 2, flags, (*flags, "-c", "4096"))
    yield versus(f"{clients} requests at once with `--parallel`, {Q4_0_8B.title}", results, "replies", SPEED)


def numpy(bench: Bench) -> Iterator[Row]:
    def measure(server: Server, number: int) -> Figures:
        return rates(server, tokens(random.Random(number), 157), 9)

    entrants = [Entrant(OURS, SMALL, f"--draft off --backend {backend}") for backend in ("numpy", "cpu")]
    slow, fast = bench.race("numpy", entrants, measure, 2).values()
    for figure in ("prefill", "decoding"):
        share = Ratio(slow[figure] / fast[figure], "times `cpu`", least=0.1)
        yield row(f"`numpy` {figure}, {Q4_0_8B.title}", "HTTP", amount(slow[figure], SPEED), share)
