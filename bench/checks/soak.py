"""Soak-tests one server with mixed requests from many clients, with disconnects, bad input and overload.

    python -m bench.checks.soak [--clients 32] [--requests 5000] [--minutes 20] [--model FILE] [--memory MIB]

The server has few descriptors, nobody reads its log, hundreds of connections go silent, and at the end its
model's file is overwritten. For the 9B's sizes, give it a file from `bench.models.thin_model`.

Each reply is compared with its solo run, made beforehand by a server with no cache and no drafting. The exit
status is 1 if a target is missed. It reads the server's memory from /metrics, which needs Linux.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import os
import random
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

import hybrid

MODEL = "model.gguf"  # the name of the copy that is served
CONTEXT = 16_384
OPEN_FILES, SILENT = 256, 300  # the server's limit, and the connections that never finish a request
SILENT_SECONDS = 60
SETTLE_SECONDS = 2
PATIENCE = 120  # seconds of silence that count as a deadlock
HEALTH_MS = 50
GROWTH = 0.05  # of the resident memory, from the run's second quarter to its last
CHAT = "/v1/chat/completions"
QUESTIONS = ("Hello", "What is 2 + 3?", "Count to 12.", "Tell me a story.", "What is the weather in Paris?")
WORDS = ("one", "river", "café", "🦙", "<|im_end|>", "7", "stone", "the", "\n", "naïve")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}
# What a reply says, in any wire format. Ids, timings and cache counts differ from run to run.
SUBSTANCE = {
    *("content", "text", "delta", "reasoning_content", "thinking", "name", "arguments", "city", "logprob"),
    *("token_logprobs", "token_ids", "token_id", "num_generated", "completion_tokens"),
    *("finish_reason", "stop_reason", "done_reason"),
}


@dataclass(frozen=True)
class Case:
    path: str
    body: bytes
    status: int = 200


def good_case(rng: random.Random) -> Case:
    """Makes a valid request. Conversations share their beginnings, so that they meet in the cache."""
    system = "You are a helpful assistant. " * rng.choice((1, 1, 10, 40))
    question = rng.choice([*QUESTIONS, "Repeat: " + " ".join(rng.choices(WORDS, k=12))])
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]
    turns = [*turns * rng.randrange(4), {"role": "user", "content": question}]
    messages = [{"role": "system", "content": system}, *turns]
    limit, seeded = rng.choice((4, 24, 64)), {"temperature": rng.choice((0, 1.5)), "seed": rng.randrange(99)}
    chat = {"messages": messages, "max_tokens": limit} | seeded
    raw = {"prompt": system + question, "max_tokens": limit, "ignore_eos": True} | seeded
    stream = rng.random() < 0.6
    kinds: list[tuple[str, dict[str, Any]]] = [
        (CHAT, chat),
        (CHAT, chat | {"n": 2, "presence_penalty": 0.5, "stop": ["5", "llama"]}),
        (CHAT, chat | {"logprobs": True, "top_logprobs": 3}),
        (CHAT, chat | {"tools": [TOOL], "tool_choice": rng.choice(("auto", "required"))}),
        (CHAT, chat | {"guided_json": SCHEMA, "chat_template_kwargs": {"enable_thinking": False}}),
        ("/v1/completions", raw),
        (
            "/v1/completions",
            raw | {"prompt": question * 4, "echo": True, "logprobs": 100, "n": 4, "max_tokens": 4},
        ),
        ("/v1/responses", {"input": messages, "max_output_tokens": limit, "temperature": 0}),
        ("/v1/messages", {"system": system, "messages": turns, "max_tokens": limit, "temperature": 0}),
        ("/api/chat", {"messages": messages, "options": {"num_predict": limit} | seeded}),
        ("/stream/generate" if stream else "/generate", raw),
    ]
    path, body = rng.choice(kinds)
    return Case(path, json.dumps(body | {"model": "demo", "stream": stream}).encode())


def bad_cases() -> list[Case]:
    def chat(text: str = "Hello", **fields: Any) -> Case:
        return Case(
            CHAT, json.dumps({"messages": [{"role": "user", "content": text}]} | fields).encode(), 400
        )

    return [
        *(Case(CHAT, body, 400) for body in (b"", b'{"messages": [', b"\xff\xfe", b"[" * 100_000, b"[]")),
        *(chat(text) for text in ("word " * 40_000, "word " * 1_600_000)),
        chat(n=0, **{f"key{index:036}": 1 for index in range(190_000)}),
        chat(temperature=float("nan")),
        chat(n=10**6),
        chat(stop=["x"] * 10_000),
        chat(logit_bias={"99999999": 1}),
        chat(guided_json={"type": "nonsense"}),
        chat(guided_regex="("),
        Case("/v1/completions", b'{"prompt": [-1, 99999999]}', 400),
        Case("/v1/messages", b'{"messages": 7}', 400),
        Case("/nowhere", b"{}", 404),
    ]


def substance(body: bytes) -> dict[str, str]:
    """Joins each field's pieces, so that how a stream was cut makes no difference."""
    found: dict[str, str] = {}

    def walk(key: str, value: Any) -> None:
        if key == "error" and value:
            found["error"] = str(value)
        elif isinstance(value, dict):
            for item in value.items():
                walk(*item)
        elif isinstance(value, list):
            for element in value:
                walk(key, element)
        elif key in SUBSTANCE and value not in (None, ""):
            found[key] = found.get(key, "") + str(value)

    for line in body.splitlines():
        if (line := line.removeprefix(b"data: ")).startswith(b"{"):
            walk("", json.loads(line))
    return found


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE))


def call(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with connect(port) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()


def scrape(port: int) -> dict[str, float]:
    """Reads `/metrics`: each metric by its name, and the requests by their outcome."""
    values: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(call(port, "/metrics")[1].decode()):
        for sample in family.samples:
            values[sample.labels.get("outcome", sample.name)] += sample.value
    return values


@contextlib.contextmanager
def server(
    home: Path, args: argparse.Namespace, *flags: str
) -> Iterator[tuple[int, subprocess.Popen[bytes]]]:
    """Runs a server on the copy of the model, under the limits. Nobody reads its stderr yet."""

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
        if args.memory:
            resource.setrlimit(resource.RLIMIT_DATA, (args.memory << 20, args.memory << 20))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "hybrid", "serve", str(home / MODEL), "--backend", "cpu"]
    command += ["--port", str(port), "--context-length", str(CONTEXT), *flags]
    command += ["--threads", str(args.threads)] if args.threads else []
    env = os.environ | {"HYBRID_HOME": str(home), "HYBRID_API_KEY": "", "APR_API_KEY": ""}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, preexec_fn=limit) as process:
        try:
            for _ in range(PATIENCE * 10):
                with contextlib.suppress(ConnectionError):
                    if process.poll() is not None or call(port, "/ready")[0] == 200:
                        break
                time.sleep(0.1)
            if process.poll() is not None:
                raise SystemExit(process.communicate()[1].decode())
            yield port, process
        finally:
            process.kill()


def go_silent(port: int, stack: contextlib.ExitStack) -> list[socket.socket]:
    """Opens more connections than the server can hold, and sends nothing, half a header or half a body."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n".encode()
    sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(SILENT)]
    for index, each in enumerate(sockets):
        each.sendall((b"", head[:30], head + b"{")[index % 3])
    return sockets


def all_closed(sockets: list[socket.socket], deadline: float) -> bool:
    """Returns whether the server has closed all of these by the deadline."""
    try:
        for each in sockets:
            each.settimeout(max(0.01, deadline - time.monotonic()))
            with contextlib.suppress(ConnectionError):
                each.recv(1)
    except TimeoutError:
        return False
    return True


def survives_overwriting(port: int, model: Path, case: Case, solo: dict[str, str]) -> bool:
    """Truncates the model's file and writes it again. Only a refusal by name or the right reply may come."""
    time.sleep(SETTLE_SECONDS)  # a file that shrinks in the middle of a step kills any process that maps it
    whole = model.read_bytes()
    os.truncate(model, 1000)
    status, body = call(port, case.path, case.body)
    refused = status == 503 and MODEL.encode() in body
    model.write_bytes(whole)
    give_up = time.monotonic() + PATIENCE
    while (answer := call(port, case.path, case.body))[0] == 503 and time.monotonic() < give_up:
        time.sleep(0.2)
    return refused and substance(answer[1]) == solo


def attempt(port: int, case: Case, solo: dict[str, str], rng: random.Random, tally: list[str]) -> str:
    """Sends one request and names its outcome, in capitals if it is a fault."""
    if case.status == 200 and rng.random() < 0.15:
        with connect(port) as connection:  # leave while sending, while queued, or some way into the reply
            stage = rng.choice(("sending", "waiting", "reading"))
            sent = case.body[:20] if stage == "sending" else case.body
            connection.request("POST", case.path, sent, {"Content-Length": str(len(case.body))})
            if stage == "waiting":
                time.sleep(rng.random() / 5)
            elif stage == "reading":
                with connection.getresponse() as response:
                    response.read(rng.randrange(1000))
        return f"left while {stage}"
    give_up = time.monotonic() + PATIENCE
    while (answer := call(port, case.path, case.body))[0] == 503 and time.monotonic() < give_up:
        tally.append("overloaded, and sent again")
        time.sleep(rng.random() / 2)
    status, body = answer
    if status == case.status != 200:
        return "refused as it should be"
    if status == case.status and substance(body) == solo:
        return "equal to its solo run"
    print(
        f"{case.path} {case.body[:2000]!r}\n  solo: {solo}\n  now: {status} {substance(body)}",
        file=sys.stderr,
    )
    return "DIFFERENT FROM ITS SOLO RUN" if status == case.status else f"STATUS {status}"


def watch(port: int, stop: Path) -> tuple[list[float], list[float]]:
    """Samples /health's latency and the server's memory, from a process whose GIL the clients don't share."""
    latencies, memory = [], []
    while not stop.exists():
        start = time.perf_counter()
        status, body = call(port, "/health")
        latencies.append((time.perf_counter() - start) * 1000)
        if status != 200:
            raise RuntimeError(f"/health answered {status}: {body!r}")
        if len(latencies) % 10 == 1:
            memory.append(scrape(port)["process_resident_memory_bytes"] / 2**20)
        time.sleep(0.02)
    return latencies, memory


def soak(args: argparse.Namespace, home: Path) -> dict[str, bool]:
    rng, bad = random.Random(args.seed), bad_cases()
    good = [good_case(rng) for _ in range(args.cases)]
    shutil.copyfile(args.model, home / MODEL)
    solos = {}
    with server(home, args, "--cache-ram", "0", "--cache-disk", "0", "--draft", "off") as (port, _):
        for case in good:
            status, body = call(port, case.path, case.body)
            solos[case] = substance(body)
            if status != 200 or not solos[case] or "error" in solos[case]:
                raise SystemExit(f"a solo run failed: {case.path} {case.body!r} gave {status} {body!r}")

    # Budgets this small fill early, so that eviction runs all along and memory has no reason to grow.
    flags = (
        "--cache-ram",
        args.cache_ram,
        "--cache-disk",
        args.cache_disk,
        "--max-queue",
        str(args.clients * 3 // 4 - args.parallel + 1),
        "--parallel",
        str(args.parallel),
    )
    tally: list[str] = []
    with (
        server(home, args, *flags) as (port, process),
        contextlib.ExitStack() as stack,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as watcher,
    ):
        silent = go_silent(port, stack)
        closing = stack.enter_context(ThreadPoolExecutor(1)).submit(
            all_closed, silent, time.monotonic() + SILENT_SECONDS
        )
        live = call(port, "/health/live")[0] == 200
        for _ in range(200):  # fills the pipe
            call(port, "/" + "%C3%A9" * 100)
        watching = watcher.submit(watch, port, home / "stop")
        start = time.monotonic()

        def send(index: int) -> None:
            rng = random.Random(f"{args.seed} {index}")
            case = rng.choice(bad if rng.random() < 0.1 else good)
            try:
                late = time.monotonic() - start > args.minutes * 60
                tally.append("OUT OF TIME" if late else attempt(port, case, solos.get(case, {}), rng, tally))
            except (OSError, http.client.HTTPException) as error:
                tally.append(type(error).__name__.upper())

        try:
            with ThreadPoolExecutor(args.clients) as clients:
                list(clients.map(send, range(args.requests)))
        finally:
            (home / "stop").touch()
        seconds = time.monotonic() - start
        latencies, memory = watching.result()
        right_after = substance(call(port, good[0].path, good[0].body)[1]) == solos[good[0]]
        closed = closing.result()
        reloaded = survives_overwriting(port, home / MODEL, good[0], solos[good[0]])
        metrics = scrape(port)
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1].decode()

    counts = Counter(tally)
    print(f"{args.requests} requests from {args.clients} clients in {seconds:.0f} s")
    for outcome, count in counts.most_common():
        print(f"{count:8} {outcome}")
    print(
        ", ".join(
            f"{metrics[f'hybrid_tokens_{k}_total']:.0f} tokens {k}" for k in ("read", "cached", "generated")
        )
    )
    tracebacks = log.count("Traceback")
    slow = statistics.quantiles(latencies, n=100)[-1]
    quarter = max(1, len(memory) // 4)
    early, late = (
        statistics.median(memory[quarter : 2 * quarter] or memory),
        statistics.median(memory[-quarter:]),
    )
    return {
        "every request ended as it should": not any(outcome.isupper() for outcome in counts),
        "the queue overflowed": counts["overloaded, and sent again"] > 0,
        f"no 500: {metrics['error']:.0f} errors, {tracebacks} tracebacks": not metrics["error"] + tracebacks,
        "no deadlock: right, idle and stoppable afterwards": (
            right_after and not metrics["hybrid_queue_depth"] and process.returncode == 0
        ),
        f"live beside {SILENT} silent connections, all closed within {SILENT_SECONDS} s": live and closed,
        "an overwritten model is refused by name, then loaded again": reloaded,
        f"flat memory: {early:.0f} MiB, then {late:.0f} MiB, at most {max(memory):.0f}": 0
        < late
        <= early * (1 + GROWTH),
        f"/health under {HEALTH_MS} ms at the 99th percentile: {slow:.1f} ms": slow < HEALTH_MS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--cases", type=int, default=240, help="different valid requests")
    parser.add_argument("--model", type=Path, default=Path(hybrid.__file__).with_name("data") / "demo.gguf")
    parser.add_argument("--memory", type=int, help="the server's `ulimit -d`, in MiB")
    parser.add_argument("--cache-ram", default="8M")
    parser.add_argument("--cache-disk", default="32M")
    parser.add_argument("--minutes", type=float, default=20, help="no request starts later than this")
    parser.add_argument("--threads", type=int, help="the server's")
    parser.add_argument("--parallel", type=int, default=1, help="the server's; solo runs use 1")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as home:
        targets = soak(parser.parse_args(), Path(home))
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':>8} {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
