"""Implements `hybrid launch`: runs a coding agent on a server, and stops the server if it started it."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hybrid import hub
from hybrid.cli import flags, registry, terminal
from hybrid.cli.agents import AGENTS, Target, output_limit
from hybrid.cli.servers import Offer, Server, all_offers, find_offer, offers, running
from hybrid.errors import HybridError, NetworkError, NotFoundError, UsageError
from hybrid.hub.catalog import text_models
from hybrid.models.weights import load_weights

# The default. An agent fills the context that it is given, and a file's 262,144 tokens outgrow a laptop.
CONTEXT_LENGTH = 65_536
POLL = 0.05  # seconds


def launch(args: Namespace) -> int:
    if not (program := shutil.which(args.agent)):
        raise NotFoundError(
            f"{args.agent} is not on PATH; `npm install -g {AGENTS[args.agent].package}` installs it"
        )
    with ExitStack() as stack:
        offer = stack.enter_context(serving(args))
        server, folder = offer.server, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        target = Target(server.url, server.key or "", offer.name, offer.context_length, folder)
        arguments, env = AGENTS[args.agent].set_up(target)
        direct = ",".join(filter(None, [os.environ.get("NO_PROXY"), os.environ.get("no_proxy"), server.host]))
        terminal.note(
            f"hybrid: {args.agent} uses {offer.name} ({offer.context_length} tokens) at {server.url}"
        )
        return run_agent(
            [program, *arguments, *args.passed_on], env | {"NO_PROXY": direct, "no_proxy": direct}
        )


def run_agent(command: list[str], env: dict[str, str]) -> int:
    """Runs the agent to its end, and returns its exit code as a shell would. Ctrl-C is the agent's alone."""
    with subprocess.Popen(command, env=os.environ | env) as agent, ExitStack() as handlers:
        for number, handler in (
            (signal.SIGINT, signal.SIG_IGN),
            (signal.SIGTERM, lambda *_: agent.terminate()),
        ):
            handlers.callback(signal.signal, number, signal.signal(number, handler))
        code = agent.wait()
    return code if code >= 0 else 128 - code


@contextmanager
def serving(args: Namespace) -> Iterator[Offer]:
    """Yields the model on a running server, or else on one that is started for it."""
    settings, words = flags.settings_of(args), [*args.words]
    words.remove(args.agent)
    if not (model := args.model):
        default = next((each for each in all_offers() if each.default), None)
        words.append(model := (default and default.path) or only_model())
    weights, _ = hub.load(model, settings)
    if weights.config.pooling:
        raise UsageError(f"{model} writes no text, so it cannot run an agent")
    if args.max_thinking is None and (offer := find_offer(weights.file.paths[0], settings, exact=False)):
        with offer.server.in_use():
            yield offer
        return
    length = settings.context_length or min(weights.config.context_length, CONTEXT_LENGTH)
    limits = ["--context-length", str(length), "--max-thinking", str(output_limit(length) // 2)]
    with started([*limits, *words]) as server:  # the user's flags come later, and so win
        yield offers(server)[0]


def only_model() -> str:
    """Returns the one model on this machine that can run an agent."""
    names = []
    for each in text_models():
        with suppress(HybridError, OSError):
            if each.name != "demo" and (each.path.is_dir() or not load_weights(each.path).config.pooling):
                names.append(each.name)
    if len(names) != 1:
        raise UsageError(f"name a MODEL, such as {' or '.join(names[:8]) or 'qwen3.5:9b'}")
    return names[0]


@contextmanager
def started(words: list[str]) -> Iterator[Server]:
    """Runs `hybrid serve` on a free port. It stops once no live process holds its lease."""
    lease = secrets.token_hex(8)
    command = [sys.executable, "-P", "-m", "hybrid", "serve", "--port", "0", "--lease", lease, *words]
    log = registry.folder() / f"{lease}.log"
    with ExitStack() as held:
        held.enter_context(registry.recorded(lease))
        with log.open("wb") as output:
            # In a group of its own, so that Ctrl-C in the agent does not reach it.
            group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=group,
            )
        try:
            terminal.note(f"hybrid: starting a server; its log is {log}")
            yield wait_until_ready(process, lease, log)
        finally:
            held.close()
            if registry.is_leased(lease):
                terminal.note("hybrid: the server goes on until the other commands that use it have ended")
            elif process.wait() == 0:
                log.unlink(missing_ok=True)


def wait_until_ready(process: "subprocess.Popen[bytes]", lease: str, log: Path) -> Server:
    while process.poll() is None:
        for server in (each for each in running() if each.lease == lease):
            with suppress(NetworkError):
                server.ask("/health/ready", "status")
                return server
        time.sleep(POLL)
    reason = log.read_text("utf-8", "replace").strip().rpartition("\n")[2].removeprefix("hybrid: error: ")
    error = HybridError(f"the server did not start: {reason}")
    error.exit_code = max(process.returncode, 1)
    raise error
