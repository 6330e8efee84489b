"""Measures what the prefix cache costs in disk traffic and memory, at a published model's sizes (Linux only).

    python -m bench.models.thin_model 9b thin.gguf
    python -m bench.cache_io thin.gguf [--only PART]

turns     tool turns among title requests, with more KV than --cache-ram holds; then a stop and a restart
one_offs  a batch of requests that nothing resumes from, between two uses of a long system prompt
limit     a long conversation with thinking under `ulimit -d`, across a restart, beside its plan
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bench.agent import MIB, REPLY, Author, ask, stop, written
from bench.peers import Server, hybrid_server, start
from hybrid.cache.disk import STATE_NAME
from hybrid.host import default_threads
from hybrid.models.weights import load_weights
from hybrid.text.tokenizer import Tokenizer

SYSTEM, RESULT, TITLE, FIRST_TURN = 2000, 325, 300, 10_500  # tokens
TITLE_EVERY = 5  # turns
PAUSE_SECONDS = 30
LIMIT = 950 * MIB


def read(server: Server) -> int:
    """Returns the bytes that a server has read from files and sockets."""
    return int(psutil.Process(server.process.pid).io_counters().read_chars)


def furthest_state(home: str) -> int:
    names = (STATE_NAME.fullmatch(path.name) for path in Path(home).rglob("*.state"))
    return max((int(name[2]) for name in names if name), default=0)


def compare_plan(command: list[str], tokens: float, peak: int) -> None:
    """Prints what `serve plan` expects of a server at this length, beside the peak that was measured."""
    arguments = [*command, "--context-length", str(int(tokens)), "--json"]
    plan = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    print(
        f"plan: {plan['total'] / MIB:.0f} MiB with a cache of {plan['cache'] / MIB:.0f} MiB, "
        f"{'fits' if plan['fits'] else 'does not fit'}; peak: {peak / MIB:.0f} MiB "
        f"({plan['total'] / peak - 1:+.1%}; target: within 10%)"
    )


def turns(args: argparse.Namespace, author: Author) -> None:
    flags = ("--threads", str(args.threads), "--cache-ram", str(args.budget * MIB))
    chat, behind, reads = [author.message("system", SYSTEM)], [], []
    with tempfile.TemporaryDirectory() as home:
        with hybrid_server(args.model, *flags, env={"HYBRID_HOME": home}) as server:
            for turn in range(args.turns):
                before = read(server)
                if turn % TITLE_EVERY == 1:
                    ask(server, [author.message("user", TITLE)], 1)
                chat.append(author.message("user", RESULT))
                reply, figures = ask(server, chat, REPLY)
                chat.append(reply)
                behind.append(figures["prompt"] - furthest_state(home))
                reads.append(read(server) - before)
            time.sleep(PAUSE_SECONDS if args.kill else 0)
            peak, total = server.memory(), stop(server, signal.SIGKILL if args.kill else signal.SIGTERM)
        with hybrid_server(args.model, *flags, env={"HYBRID_HOME": home}) as server:
            again = ask(server, chat[:-1], 1)[1]["read"]
    print(
        f"{args.turns} turns to {figures['prompt']} tokens wrote {total / MIB:.0f} MiB (target: 1,000 for 30)"
    )
    print(f"most read in a turn after the second, with its request: {max(reads[2:]) / 1024:.0f} KiB")
    print(f"most tokens that a kill at a reply's end would cost: {max(behind)} (target: 2,048)")
    print(
        f"prefilled again after {'a pause and a kill' if args.kill else 'a clean stop'}: {again} (target: 64)"
    )
    plan = [sys.executable, "-m", "hybrid", "serve", "plan", str(args.model), *flags]
    compare_plan(plan, figures["prompt"] + REPLY, peak)


def one_offs(args: argparse.Namespace, author: Author) -> None:
    system = author.message("system", SYSTEM)
    with hybrid_server(
        args.model, "--threads", str(args.threads), "--cache-ram", str(args.budget * MIB)
    ) as server:
        for _ in range(2):
            ask(server, [system, author.message("user", 20)], 1)
        time.sleep(PAUSE_SECONDS)
        before = written(server)
        for _ in range(args.requests):
            ask(server, [author.message("user", args.tokens)], 1)
        time.sleep(PAUSE_SECONDS)
        each, before = (written(server) - before) / args.requests, read(server)
        again = ask(server, [system, author.message("user", 20)], 1)[1]["read"]
        print(f"{args.requests} one-off requests wrote {each / 1e6:.3f} MB each (target: 5)")
        print(f"a new chat then prefilled {again} tokens, and read {(read(server) - before) / MIB:.0f} MiB")


def limit(args: argparse.Namespace, author: Author) -> None:
    limited = ["sh", "-c", f'ulimit -d {LIMIT // 1024}; exec "$@"', "sh"]
    serve = [*limited, sys.executable, "-m", "hybrid", "serve"]
    flags = [str(args.model), "--threads", str(args.threads)]
    chat, peak = [author.message("user", FIRST_TURN)], 0
    with tempfile.TemporaryDirectory() as home:
        for life in ("first server", "after a restart"):
            with start([*serve, *flags], {"HYBRID_HOME": home}) as server:
                for _ in range(3):
                    reply, figures = ask(server, chat, 100, thinking=True)
                    chat += [reply, author.message("user", 40)]
                    print(f"{life}: prefilled {figures['read']} of {figures['prompt']} tokens")
                peak = max(peak, server.memory())
    compare_plan([*serve, "plan", *flags], figures["prompt"] + 100, peak)


def main() -> None:
    parts = {part.__name__: part for part in (turns, one_offs, limit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--budget", type=int, default=256, help="--cache-ram, in MiB")
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--kill", action="store_true", help="end the turns with a pause and `kill -9`")
    parser.add_argument("--requests", type=int, default=200, help="for one_offs")
    parser.add_argument("--tokens", type=int, default=700, help="in each of those requests")
    args = parser.parse_args()
    tokenizer = Tokenizer(load_weights(args.model).file.metadata)
    for name, part in parts.items():
        if args.only in (None, name):
            part(args, Author(tokenizer, 0))


if __name__ == "__main__":
    main()
