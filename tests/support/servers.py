"""Starts real servers on loopback: in a thread of the test, or as the command."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions, ServeOptions
from hybrid.serve.server import Server, listen

PATIENCE = 120  # seconds; nothing here is a test of speed


def until(condition):
    """Polls until `condition()` is true, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def answers(client, url):
    try:
        return client.get(url).status_code == 200
    except httpx.TransportError:
        return False


def local_client(**options):
    """`verify=False` only spares loading the certificate store."""
    return httpx.Client(timeout=PATIENCE, trust_env=False, verify=False, **options)


def wait_for_server(url, ready, alive):
    with local_client() as client:
        until(lambda: not alive() or answers(client, url + ("/ready" if ready else "/health/live")))


class OpenedByTest(ServedModel):
    def __init__(self, open_session):
        super().__init__(ModelOptions(""))
        self.open_session = open_session

    def new_session(self, download):
        session = self.open_session()
        self.name = session.name
        return session

    def facts(self):
        return self.known


def server_of(models, **options):
    """Makes a server for `ServedModels`, or for a function that opens its only session."""
    models = models if isinstance(models, ServedModels) else ServedModels([OpenedByTest(models)])
    return Server(models, ServeOptions(**options))


@contextlib.contextmanager
def serving(models, ready=True, **options):
    """Yields the URL of a server in a thread. It closes the sessions when it stops."""
    server = server_of(models, **options)
    with listen(server.options.host, 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for_server(url, ready, thread.is_alive)
        assert thread.is_alive(), f"the server stopped: {server.error!r}"
        try:
            yield url
        finally:
            server.loop.call_soon_threadsafe(server.stop, False)
            thread.join(PATIENCE)
            assert not thread.is_alive(), "the server did not stop"


@contextlib.contextmanager
def launched(model, *flags, env=None, ready=True, **popen):
    """Yields the URL and the process of `hybrid serve`. `env` is added to this process's own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "hybrid", "serve", model, "--port", port, "--threads", 1, *flags]
    root = Path(__file__).resolve().parents[2]
    with subprocess.Popen(
        list(map(str, command)), cwd=root, env=os.environ | (env or {}), **popen
    ) as process:
        try:
            wait_for_server(url, ready, lambda: process.poll() is None)
            assert process.poll() is None, f"the server exited with {process.returncode}"
            yield url, process
        finally:
            process.kill()
