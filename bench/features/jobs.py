"""Rows for the jobs around a model: scoring, retrieval, batches, tools, images and conversion."""

import base64
import json
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import psutil

from bench.features.harness import Bench, complete, medians, post, seconds, settle, stream
from bench.features.inference import SPEED, field
from bench.features.inputs import EMBEDDER, MMPROJ, RERANKER, SMALL, photo, text, tokens
from bench.features.table import LLAMA, OURS, PEERS, Entrant, Figures, Ratio, Row, amount, row, versus
from bench.peers import OWN, Server, hybrid_server
from hybrid import hub

TRAINED = "hf://HuggingFaceTB/SmolLM2-360M-Instruct"


def texts(rng: random.Random, count: int, length: int) -> list[str]:
    return [text(rng, length) for _ in range(count)]


def score(bench: Bench) -> Iterator[Row]:
    """Neither peer scores a prompt."""
    lengths = (131, 709)

    def measure(prefill: Callable[[str], object], choose: Callable[..., object], number: int) -> Figures:
        rng, figures = random.Random(number), {}
        for length in lengths:
            once = seconds(prefill, text(rng, length))
            took = seconds(choose, text(rng, length), texts(rng, 4, 3))
            figures |= {f"{length} s": took, f"{length} prefills": took / once}
        return figures

    def over_http(server: Server, number: int) -> Figures:
        ask = partial(post, server, "/v1/completions", max_tokens=1, temperature=0)

        def choose(context: str, choices: list[str]) -> None:  # as lm-evaluation-harness does
            for choice in choices:
                ask(prompt=context + choice, echo=True, logprobs=1)

        return measure(lambda prompt: ask(prompt=prompt), choose, number)

    ours = Entrant(OURS, SMALL)
    ways = {"HTTP": bench.race("score", [ours], over_http, 2)[ours]}
    with bench.session(SMALL) as session:
        prefill = partial(session.generate, max_tokens=1)
        ways["Python"] = medians([measure(prefill, session.score, number) for number in range(2)])
    for length in lengths:
        for through, figures in ways.items():
            cost = Ratio(figures[f"{length} prefills"], "prefills", most=2)
            work = f"Scoring 4 choices after {length} tokens, 0.8B"
            yield row(work, through, amount(figures[f"{length} s"], "s"), cost)


def embed(bench: Bench) -> Iterator[Row]:
    sizes = {"short": (24, 13), "long": (1, 311)}

    def measure(send: Callable[[list[str]], object], number: int) -> Figures:
        rng = random.Random(number)
        return {
            size: n * length / seconds(send, texts(rng, n, length)) for size, (n, length) in sizes.items()
        }

    def send(server: Server, inputs: list[str]) -> float:
        post(server, "/v1/embeddings", input=inputs)
        return time.perf_counter()

    results = bench.race(
        "embed",
        field(EMBEDDER, ours=""),
        lambda server, number: measure(partial(send, server), number),
        rounds=2,
        theirs=("--embeddings", "--parallel", "8", "-c", "8192"),  # a pass takes one text from each slot
        warm_up=partial(send, inputs=["warm"]),
    )
    with bench.session(EMBEDDER) as session:
        python = medians([measure(session.embed, number) for number in range(3)])
    http, short = (
        next(iter(results.values())),
        "Embedding {} texts of {} tokens, 0.6B".format(*sizes["short"]),
    )

    def slowdown(figures: Figures) -> Ratio:
        return Ratio(figures["long"] / figures["short"], "times as slow as a long text", most=1.3)

    yield versus(f"Embedding a text of {sizes['long'][1]} tokens, 0.6B", results, "long", SPEED)
    yield versus(short, results, "short", SPEED, own=[slowdown(http)])
    yield row(short, "Python", amount(python["short"], SPEED), slowdown(python))


def rerank(bench: Bench) -> Iterator[Row]:
    """ik_llama.cpp does not rerank, and more slots do not speed llama.cpp up."""
    sizes = ((5, 23), (2, 263))

    def measure(send: Callable[[str, list[str]], object], number: int) -> Figures:
        rng = random.Random(number)
        return {str(length): seconds(send, text(rng, 17), texts(rng, n, length)) for n, length in sizes}

    def send(server: Server, query: str, documents: list[str]) -> float:
        post(server, "/v1/rerank", query=query, documents=documents)
        return time.perf_counter()

    results = bench.race(
        "rerank",
        [Entrant(OURS, RERANKER), Entrant(LLAMA, RERANKER)],
        lambda server, number: measure(partial(send, server), number),
        rounds=1,
        theirs=("--reranking", "-ub", "1024", "-c", "8192"),
        warm_up=partial(send, query="warm", documents=["up"]),
    )
    with bench.session(RERANKER) as session:
        session.rerank("warm", ["up"])
        python = measure(session.rerank, 0)
    for count, length in sizes:
        work = f"Reranking {count} documents of {length} tokens, 0.6B"
        yield versus(work, results, str(length), "s")
        yield row(work, "Python", amount(python[str(length)], "s"))


def beside(bench: Bench) -> Iterator[Row]:
    """Times other requests while a reply streams, and that reply's gaps."""
    rng, arrivals, done, long = random.Random(0), list[float](), threading.Event(), 1531
    models, flags = (bench.model(SMALL), str(bench.model(EMBEDDER))), ("--draft", "off", "--parallel", "2")
    with hybrid_server(*models, *bench.own_flags, *flags) as server, ThreadPoolExecutor(1) as pool:

        def query() -> float:
            return seconds(post, server, "/v1/embeddings", model=EMBEDDER, input=text(rng, 13))

        def listen() -> None:
            with closing(stream(server, tokens(rng, 8), 8192, model=SMALL)) as chunks:
                for _ in chunks:
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        return
            raise RuntimeError("the reply ended before the work beside it")

        query()
        complete(server, tokens(rng, 8), 1, model=SMALL)
        settle(server.process.pid)
        alone, listening = median(query() for _ in range(7)), pool.submit(listen)
        try:
            while len(arrivals) < 16 and not listening.done():
                time.sleep(0.05)
            step = median(later - earlier for earlier, later in pairwise(arrivals))
            waited = median(query() for _ in range(7))
            sent = complete(server, tokens(rng, long), 1, model=SMALL).sent
        finally:
            done.set()
        listening.result()
    wait = Ratio((waited - alone) / step, "decoding steps more than alone", most=2)
    yield row("A query's embedding beside a reply, 0.6B and 0.8B", "HTTP", amount(waited * 1000, "ms"), wait)
    gap = max(later - earlier for earlier, later in pairwise(arrivals) if later > sent)
    yield row(f"A reply's longest gap beside a prefill of {long:,} tokens, 0.8B", "HTTP", amount(gap, "s"))


def batches(bench: Bench) -> Iterator[Row]:
    rng, shared, count, length = random.Random(0), 1531, 12, 700
    with TemporaryDirectory() as home:

        def run(content: str, *flags: str) -> tuple[float, str]:
            Path(home, "input.txt").write_text(content)
            return bench.run(home, SMALL, "-i", f"{home}/input.txt", "-n", "4", *flags)[1:]

        took, output = run("\n".join(texts(rng, count, 17)), "--each-line", text(rng, shared))
        results = [json.loads(line) for line in output.splitlines()]
        cached = Ratio(mean(each["cached_tokens"] for each in results[1:]) / shared, "of PROMPT cached", 0.99)
        work = f"{count} lines after a PROMPT of {shared:,} tokens, 0.8B"
        yield row(work, "`run --each-line`", amount(took, "s"), cached)

        before = psutil.Process().io_counters().write_chars  # Linux adds a child's when it ends
        requests = [json.dumps({"id": at, "prompt": text(rng, length)}) for at in range(count)]
        took, _ = run("\n".join(requests), "--each-line", "--jsonl", "-o", f"{home}/results.jsonl")
        written = (psutil.Process().io_counters().write_chars - before) / count / 1e6
        work = f"{count} one-off prompts of {length} tokens, 0.8B"
        yield row(work, "`run --jsonl`", amount(took, "s"), Ratio(written, "MB written for each", most=5))

        document = text(rng, length)
        took, again = [run(document, "--json", text(rng, 9)) for _ in range(2)][1]
        cached = Ratio(json.loads(again)["cached_tokens"] / length, "of the file cached", 0.99)
        yield row(
            f"A second question on a file of {length} tokens, 0.8B", "`run -i`", amount(took, "s"), cached
        )

    with bench.session(SMALL, parallel=4) as session:
        chat = partial(session.generate, max_tokens=32, temperature=0)
        singly = sum(seconds(chat, prompt) for prompt in texts(rng, 8, 29))
        took = seconds(chat, texts(rng, 8, 29))
    gain = Ratio(singly / took, "times as fast as one by one")
    yield row("A list of 8 short prompts with `parallel=4`, 0.8B", "Python", amount(took, "s"), gain)


def act(bench: Bench) -> Iterator[Row]:
    """Uses `demo`, since random weights call no tool. It is so small that the loop's own cost shows."""

    def get_weather(city: str) -> str:
        return f"sunny in {city}"

    question, options = "What is the weather in Oslo?", {"tools": [get_weather], "thinking": False}

    def by_hand() -> None:
        messages = session.chat(question, **options).messages
        session.chat([*messages, {"role": "tool", "content": get_weather("Oslo")}], **options)

    with bench.session("demo") as session:
        if "sunny" not in session.act(question, **options).text:
            raise RuntimeError("demo did not call its tool")
        rounds = [
            {"act": seconds(session.act, question, **options), "chat": seconds(by_hand)} for _ in range(9)
        ]
    took = medians(rounds)
    cost = Ratio(took["act"] / took["chat"], "times as long as two `chat` calls")
    yield row("`act` with one tool call, `demo`", "Python", amount(took["act"] * 1000, "ms"), cost)


def image(bench: Bench) -> Iterator[Row]:
    sizes = {(416, 288): None, (1024, 768): {LLAMA: 2.5}}

    def ask(server: Server, size: tuple[int, int]) -> float:
        url = f"data:image/jpeg;base64,{base64.b64encode(photo(0, *size)).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        post(server, "/v1/chat/completions", messages=[{"role": "user", "content": parts}], max_tokens=1)
        return time.perf_counter()

    flags = ("--mmproj", str(bench.model(MMPROJ)))
    results = bench.race(
        "image",
        [Entrant(program, SMALL) for program in (OURS, *PEERS)],  # -rtr slows this file's prefill
        lambda server, _: {str(size): seconds(ask, server, size) for size in sizes},
        rounds=1,
        ours=flags,
        theirs=(*flags, "-c", "4096", "--jinja"),
        warm_up=partial(ask, size=(96, 96)),
    )
    for size, least in sizes.items():
        yield versus("First token about a {} by {} image, 0.8B".format(*size), results, str(size), "s", least)


def convert(bench: Bench) -> Iterator[Row]:
    """hybrid starts from safetensors, and `llama-quantize` from hybrid's BF16 file of them."""
    call, source = partial(subprocess.run, check=True, capture_output=True), hub.resolve(TRAINED)
    with TemporaryDirectory() as folder:
        took = seconds(call, [*OWN, "convert", TRAINED, f"{folder}/ours.gguf", "--type", "q4_k_m"])
        results = {Entrant(OURS, TRAINED): {"convert": took}}
        for peer, programs in bench.peers.items():
            if (program := programs / "llama-quantize").exists():
                took = seconds(call, [program, source, f"{folder}/theirs.gguf", "Q4_K_M", str(bench.threads)])
                results[Entrant(peer, TRAINED)] = {"convert": took}
    yield versus("Converting SmolLM2-360M to Q4_K_M", results, "convert", "s", through="`convert`")
