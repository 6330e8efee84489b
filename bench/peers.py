"""Starts `hybrid serve` or a build of llama-server on loopback, for the benchmarks to talk to."""

import argparse
import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx

READY_SECONDS = 600
OWN = (sys.executable, "-m", "hybrid")


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    client: httpx.Client  # with `url` as its base
    launched: float  # on `time.perf_counter`
    ready_seconds: float

    def memory(self, field: str = "VmHWM") -> int:
        return resident(self.process.pid, field)


def resident(pid: int, field: str = "VmRSS") -> int:
    """Returns a process's bytes in memory now, or with "VmHWM", at their peak. Linux only."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


@contextlib.contextmanager
def start(command: list[str], env: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log, httpx.Client(base_url=url, timeout=3600, trust_env=False) as client:
        launched = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--port", str(port)], env=os.environ | env, stdout=log, stderr=log
        )
        try:
            while not healthy(client):
                if process.poll() is not None or time.perf_counter() - launched > READY_SECONDS:
                    log.seek(0)
                    raise RuntimeError(
                        f"{command} did not start:\n{log.read().decode(errors='replace')[-2000:]}"
                    )
                time.sleep(0.02)
            yield Server(url, process, client, launched, time.perf_counter() - launched)
        finally:
            process.terminate()
            process.wait()


def healthy(client: httpx.Client, path: str = "/health") -> bool:
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def hybrid_server(
    model: Path | str, *flags: str, env: Mapping[str, str] | None = None, program: Sequence[str] = OWN
) -> Iterator[Server]:
    """Starts `hybrid serve` with an empty HYBRID_HOME of its own, unless `env` names one."""
    command = [*program, "serve", str(model), *flags]
    with (
        tempfile.TemporaryDirectory() as home,
        start(command, {"HYBRID_HOME": home, **(env or {})}) as server,
    ):
        yield server


def llama_server(
    folder: Path, model: Path | str, *flags: str, env: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Server]:
    """Starts llama-server from `folder`, which holds the programs of llama.cpp or of a fork."""
    return start([str(folder / "llama-server"), "--model", str(model), "--parallel", "1", *flags], env or {})


@dataclass(frozen=True)
class Peer:
    """A server to measure, with the flags and the environment that are its own."""

    name: str
    path: Path | None = None  # a folder that holds llama-server, or a `hybrid` program; None is this checkout
    flags: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def serve(
        self, model: Path, hybrid_flags: Sequence[str], llama_flags: Sequence[str]
    ) -> contextlib.AbstractContextManager[Server]:
        if self.path is None:
            return hybrid_server(model, *hybrid_flags, *self.flags, env=self.env)
        if self.path.is_dir():
            return llama_server(self.path, model, *llama_flags, *self.flags, env=self.env)
        env = {"PYTHONPATH": "", **self.env}  # or another install might import this checkout
        return hybrid_server(model, *hybrid_flags, *self.flags, env=env, program=[str(self.path)])


def parse_peer(text: str) -> Peer:
    """Parses `NAME=[VARIABLE=VALUE ...] PATH [FLAG ...]`, where the path `self` is this checkout."""
    name, _, rest = text.partition("=")
    words, env = shlex.split(rest), {}
    while words and (setting := words[0].partition("="))[1] and setting[0].isidentifier():
        env[setting[0]] = setting[2]
        words.pop(0)
    if not name or not words:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    path = None if words[0] == "self" else Path(words[0]).expanduser().absolute()
    if path and path.name == "llama-server":
        path = path.parent
    if path and not (path.is_file() or (path / "llama-server").is_file()):
        raise argparse.ArgumentTypeError(f"{path} is neither a hybrid program nor a folder with llama-server")
    return Peer(name, path, tuple(words[1:]), env)
