"""Starts `hybrid serve` or llama-server on loopback, for the benchmarks to talk to."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx

READY_SECONDS = 600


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
                    raise RuntimeError(f"{command} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.02)
            yield Server(url, process, client, launched, time.perf_counter() - launched)
        finally:
            process.terminate()
            process.wait()


def healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").status_code == 200
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def hybrid_server(model: Path | str, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Starts `hybrid serve` with an empty HYBRID_HOME of its own, unless `env` names one."""
    command = [sys.executable, "-m", "hybrid", "serve", str(model), *flags]
    with (
        tempfile.TemporaryDirectory() as home,
        start(command, {"HYBRID_HOME": home, **(env or {})}) as server,
    ):
        yield server


def llama_server(folder: Path, model: Path | str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    """Starts llama-server from `folder`, which holds llama.cpp's programs."""
    return start([str(folder / "llama-server"), "--model", str(model), "--parallel", "1", *flags], {})
