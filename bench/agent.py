"""Measures the prefix cache.

    python -m bench.agent MODEL [--llama LLAMA_CPP/build/bin] [--json OUT] [--only PART]

trace    30 requests of an agent, with edits, a sub-agent and a `kill -9`, beside llama-server;
         also the bytes written to disk (Linux only)
cold     what checkpoints add to a cold prefill
memory   the server's resident memory over 1,000 requests, beside its budget (Linux only)
"""

import argparse
import json
import os
import random
import signal
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import hybrid
from bench.interleave import race
from bench.peers import Server, hybrid_server, llama_server
from hybrid.host import default_threads
from hybrid.models.weights import load_weights
from hybrid.text.tokenizer import Tokenizer

Chat = list[dict[str, str]]

TRACE = (
    *("turn", "title", "turn", "turn", "turn", "regenerate", "turn"),
    *("new sub-agent", "sub-agent", "sub-agent", "sub-agent", "turn", "turn", "turn"),
    *("edit", "turn", "turn", "turn", "restart", "turn", "turn"),
    *("new sub-agent", "sub-agent", "sub-agent", "turn", "turn", "edit", "turn", "turn", "turn"),
)
SYSTEM, SUB_SYSTEM, MESSAGE, REPLY = 3000, 800, (40, 240), 24  # tokens
EDIT_TURNS = 4  # how far back an edit goes; the turns after it are dropped
TOOL_SECONDS, RESTART_SECONDS = 0.5, 30.0  # idle time before a request, and before the kill
MIB = 1 << 20


class Author:
    """Writes messages of a given number of tokens."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self.tokenizer, self.rng = tokenizer, random.Random(seed)

    def message(self, role: str, tokens: int) -> dict[str, str]:
        words = ("".join(self.rng.choices(string.ascii_lowercase, k=5)) for _ in range(tokens))
        return {
            "role": role,
            "content": self.tokenizer.decode(self.tokenizer.encode(" ".join(words))[:tokens]),
        }


def written(server: Server) -> int:
    """Returns the bytes that a server has written to files and sockets."""
    return int(psutil.Process(server.process.pid).io_counters().write_chars)


def stop(server: Server, how: signal.Signals) -> int:
    """Ends a server, and returns all that it wrote, including what it saved on the way out."""
    server.process.send_signal(how)
    os.waitid(os.P_PID, server.process.pid, os.WEXITED | os.WNOWAIT)  # its counters last until it is reaped
    total = written(server)
    server.process.wait()
    return total


def ask(
    server: Server, chat: Chat, reply: int, thinking: bool = False
) -> tuple[dict[str, str], dict[str, float]]:
    """Sends one request, and returns the reply and the request's figures."""
    body = {"messages": chat, "max_tokens": reply, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"enable_thinking": thinking}}
    start, first, text, chunk = time.perf_counter(), None, "", {}
    with server.client.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                first = first or (time.perf_counter() if text else None)
    total, cached = chunk["usage"]["prompt_tokens"], chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
    figures = {"prompt": total, "read": total - cached, "seconds": (first or time.perf_counter()) - start}
    return {"role": "assistant", "content": text}, figures


def play(start: Callable[[], AbstractContextManager[Server]], author: Author) -> Iterator[dict[str, float]]:
    """Yields each request's figures. The server is frozen meanwhile, so it gains no idle time from that.

    Each server gets its own replies back, as it would from a client. `written` is a running total, and the
    last includes a clean stop.
    """
    main, sub = [author.message("system", SYSTEM)], [author.message("system", SUB_SYSTEM)]
    with ExitStack() as servers:
        server, earlier = servers.enter_context(start()), 0
        for step, following in zip_longest(TRACE, TRACE[1:]):
            chat = [] if step == "title" else sub if step.endswith("sub-agent") else main
            if step == "restart":
                earlier += stop(server, signal.SIGKILL)
                server = servers.enter_context(start())
            elif step == "new sub-agent":
                del chat[1:]
            elif step == "edit":
                del chat[-2 * EDIT_TURNS :]
            if step == "regenerate":
                chat.pop()
            else:
                chat.append(author.message("user", author.rng.randint(*MESSAGE)))
            reply, figures = ask(server, chat, REPLY)
            chat.append(reply)
            time.sleep(RESTART_SECONDS if following == "restart" else TOOL_SECONDS)
            figures["written"] = earlier + (written(server) if following else stop(server, signal.SIGTERM))
            server.process.send_signal(signal.SIGSTOP)
            try:
                yield figures
            finally:
                server.process.send_signal(signal.SIGCONT)


def trace(args: argparse.Namespace, tokenizer: Tokenizer) -> dict[str, Any]:
    """Plays the trace on the servers in turn, request by request, so that both meet the same load."""
    with tempfile.TemporaryDirectory() as home, ExitStack() as plays:
        flags = ("--threads", str(args.threads))
        servers = {"hybrid": partial(hybrid_server, args.model, *flags, env={"HYBRID_HOME": home})}
        if args.llama:
            servers["llama-server"] = partial(llama_server, args.llama, args.model, *flags, "-c", "16384")
        players = [
            plays.enter_context(closing(play(start, Author(tokenizer, 0)))) for start in servers.values()
        ]
        steps = [[next(player) for player in players] for _ in TRACE]
    runs = dict(zip(servers, zip(*steps, strict=True), strict=True))
    totals = {
        name: {key: sum(row[key] for row in rows) for key in ("prompt", "read", "seconds")}
        | {"written": rows[-1]["written"]}
        for name, rows in runs.items()
    }
    print(f"{'':14}" + "".join(f"{name + ': read, of, first token':>38}" for name in runs))
    for step, *rows in [*zip(TRACE, *runs.values(), strict=True), ("total", *totals.values())]:
        print(f"{step:14}" + "".join(f"{r['read']:20} {r['prompt']:7} {r['seconds']:7.2f} s" for r in rows))
    for name, total in totals.items():
        print(f"{name} wrote {total['written'] / MIB:.0f} MiB")
    if args.llama:
        share = totals["hybrid"]["seconds"] / totals["llama-server"]["seconds"]
        print(f"time to first token: {share:.3f} of llama-server's (target: at most 0.2)")
    return {"steps": TRACE, "requests": runs, "totals": totals}


def cold(args: argparse.Namespace, tokenizer: Tokenizer) -> dict[str, Any]:
    """Times a cold prefill with checkpoints and without, in turns, chunk by chunk.

    The disk cache is off, because another thread writes it.
    """
    author, results = Author(tokenizer, 1), {}
    turns = [("user", 160), ("assistant", 160)] * 8
    cases = {
        "512 tokens": [("user", 512)],
        "2,048 tokens": [("user", 2048)],
        "8 turns": [("system", 160), *turns[:-1]],
    }
    load = partial(hybrid.load, args.model, threads=args.threads, cache_disk=0)
    with load(cache_ram=0) as plain, load() as caching:
        for session in (plain, caching):
            session.chat([author.message("user", 3000)], max_tokens=0)  # grows the runner's own KV
        for name, sizes in cases.items():
            ratios = []
            for _ in range(args.rounds):
                chat = [author.message(role, tokens) for role, tokens in sizes]
                without, with_ = race(
                    [each.chat(chat, max_tokens=0, stream=True) for each in (plain, caching)]
                )
                ratios.append(with_.prefill_seconds / without.prefill_seconds - 1)
            results[name] = ratios
            spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
            print(
                f"checkpoints on a cold prefill of {name}: {median(ratios):+.1%} ({spread}; target: under 5%)"
            )
    return results


def crowd(server: Server, author: Author, requests: int) -> list[int]:
    """Sends short turns, edits and new chats in a dozen conversations; returns the RSS after each."""
    rng, system, resident = author.rng, author.message("system", 64), []
    ask(server, [author.message("user", 1024)], 1)  # the runner's own KV grows no further than this
    chats = [[system] for _ in range(12)]
    for chat in rng.choices(chats, k=requests):
        if len(chat) > 20 or rng.random() < 0.1:
            del chat[rng.randrange(1, len(chat) + 1, 2) :]
        chat.append(author.message("user", 16))
        chat.append(ask(server, chat, 1)[0])
        resident.append(server.memory("VmRSS"))
    return resident


def memory(args: argparse.Namespace, tokenizer: Tokenizer) -> dict[str, Any]:
    flags = (args.model, "--threads", str(args.threads), "--cache-ram")
    with hybrid_server(*flags, "0", "--cache-disk", "0") as server:
        base = max(crowd(server, Author(tokenizer, 2), 10))
    with hybrid_server(*flags, str(args.budget * MIB), "--cache-disk", str(1024 * MIB)) as server:
        resident = crowd(server, Author(tokenizer, 2), args.requests)
    size = -(-len(resident) // 4)
    peaks = [(max(resident[at : at + size]) - base) / MIB for at in range(0, len(resident), size)]
    print(
        f"memory above a cacheless server ({base / MIB:.0f} MiB), by quarter of {args.requests} requests: "
        f"{', '.join(f'{peak:.0f}' for peak in peaks)} MiB (budget: {args.budget} MiB)"
    )
    return {"base_mib": base / MIB, "budget_mib": args.budget, "peaks_mib": peaks}


def main() -> None:
    parts = {part.__name__: part for part in (trace, cold, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, help="the folder of llama-server")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5, help="of each cold prefill")
    parser.add_argument("--requests", type=int, default=1000, help="for memory")
    parser.add_argument("--budget", type=int, default=512, help="for memory, in MiB")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    tokenizer = Tokenizer(load_weights(args.model).file.metadata)
    results = {name: part(args, tokenizer) for name, part in parts.items() if args.only in (None, name)}
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
