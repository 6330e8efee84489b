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
from dataclasses import dataclass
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
    fresh = httpx.Limits(max_keepalive_connections=0)  # llama-server may close one just as it is reused
    client = httpx.Client(base_url=url, timeout=3600, trust_env=False, limits=fresh)
    with tempfile.TemporaryFile() as log, client:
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
            yield Server(url, process, client, launched)
        finally:
            process.terminate()
            process.wait()


def healthy(client: httpx.Client, path: str = "/health") -> bool:
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def hybrid_server(model: Path | str, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Starts `hybrid serve` with an empty HYBRID_HOME of its own, unless `env` names one."""
    command = [*OWN, "serve", str(model), *flags]
    with (
        tempfile.TemporaryDirectory() as home,
        start(command, {"HYBRID_HOME": home, **(env or {})}) as server,
    ):
        yield server


def llama_server(folder: Path, model: Path | str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    """Starts llama-server from `folder`, which holds the programs of llama.cpp or of a fork."""
    return start([str(folder / "llama-server"), "--model", str(model), "--parallel", "1", *flags], {})


@dataclass(frozen=True)
class Peer:
    """A server to measure, with the flags that are its own."""

    name: str
    path: Path | None = None  # a folder that holds llama-server; None is this checkout
    flags: tuple[str, ...] = ()

    def serve(
        self, model: Path, hybrid_flags: Sequence[str], llama_flags: Sequence[str]
    ) -> contextlib.AbstractContextManager[Server]:
        if self.path is None:
            return hybrid_server(model, *hybrid_flags, *self.flags)
        return llama_server(self.path, model, *llama_flags, *self.flags)


def parse_peer(text: str) -> Peer:
    """Parses `NAME=FOLDER [FLAG ...]`, where the folder `self` is this checkout."""
    name, _, rest = text.partition("=")
    folder, *flags = shlex.split(rest) or [""]
    if not name or not (folder == "self" or Path(folder, "llama-server").expanduser().is_file()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=self, or NAME=FOLDER with llama-server in it")
    return Peer(name, None if folder == "self" else Path(folder).expanduser(), tuple(flags))
