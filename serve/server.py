"""Runs the server: opens the port, loads the models behind it, serves, drains, and saves the cache."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import Receive, Scope, Send

from hybrid.errors import InferenceError, UsageError
from hybrid.host import stop_signals
from hybrid.serve import connections, logs
from hybrid.serve.auth import AuthMiddleware
from hybrid.serve.metrics import Metrics
from hybrid.serve.models import ServedModels
from hybrid.serve.options import ServeOptions
from hybrid.serve.worker import Worker

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger("hybrid.serve")

SEND_BUFFER = 64 << 10  # the kernel's default grows to megabytes, and hides a client that has stopped reading
IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep one, so that they close first
SAVE_SECONDS = 60  # for the step in progress to end and the cache to be written
BACKLOG = 4096  # connections that the kernel holds until they are accepted
LAST_BYTES_SECONDS = 2
SWITCH_SECONDS = 0.001  # how long a decode step or a probe waits for the GIL while a large request is parsed


def run(
    models: ServedModels, options: ServeOptions, listening: Callable[[int], object] = lambda port: None
) -> None:
    """Serves until a signal. Raises the error of a start that leaves no model to serve."""
    logs.configure(options.log_format)
    server = Server(models, options, imported=freeze_imports)
    sys.setswitchinterval(SWITCH_SECONDS)
    with listen(options.host, options.port) as listener:
        listening(listener.getsockname()[1])
        server.run([listener])
    if server.stuck:  # an ordinary exit would wait for the session to close
        os._exit(InferenceError.exit_code)


def freeze_imports() -> None:
    """Hides the imported modules from the garbage collector, whose full collections hold the GIL."""
    gc.freeze()
    gc.enable()  # `hybrid serve` turns it off while it imports


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {host}, port {port}: {error}; choose another --host or --port"
        ) from None
    # Connections inherit both.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
    return listener


class Server(uvicorn.Server):
    """Uvicorn, with a main loop that sleeps until a signal. Uvicorn's own wakes ten times a second."""

    def __init__(
        self,
        models: ServedModels,
        options: ServeOptions,
        imported: Callable[[], None] = lambda: None,
    ) -> None:
        self.options = options
        self.imported = imported  # called once the application has been imported
        self.max_connections, max_queue = connections.capacity(options)
        self.worker = Worker(models, replace(options, max_queue=max_queue))
        self.metrics = Metrics()
        self.recorder = logs.Recorder(AuthMiddleware(self.dispatch, options), self.metrics, options)
        config = uvicorn.Config(
            self.recorder,
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=LAST_BYTES_SECONDS,
        )
        super().__init__(config)
        self.stopping = asyncio.Event()
        self.drained = asyncio.Event()  # the worker has finished, or is not to be waited for
        self.finished = asyncio.Event()
        self.error: BaseException | None = None
        self.stuck = False

    @cached_property
    def app(self) -> "FastAPI":
        """The application. FastAPI is imported only here, so that the model can load meanwhile."""
        from hybrid.serve.app import create_app

        return create_app(self.worker, self.options, self.metrics)

    async def dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        threading.Thread(target=self.work, name="worker", daemon=True).start()
        _ = self.app
        self.imported()
        await super().startup([])  # with no socket: `connections.accept` takes its place
        state = self.server_state
        connect = partial(
            connections.Connection, self.options, config=self.config, server_state=state, app_state={}
        )
        self.accepting = [
            asyncio.create_task(
                connections.accept(listener, connect, state.connections, self.max_connections)
            )
            for listener in sockets or ()
        ]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self.accepting:
            task.cancel()
        await asyncio.gather(*self.accepting, return_exceptions=True)
        await super().shutdown(sockets)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run(sockets)
        for writer in self.recorder.writers.values():
            writer.flush()
        if self.error:
            raise self.error

    def stop(self, drain: bool) -> None:
        """Begins the shutdown; call it on the event loop. A second call cuts the drain short."""
        if self.stopping.is_set() or not drain:
            self.drained.set()
        self.worker.drain()
        self.stopping.set()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        self.loop = asyncio.get_running_loop()
        with stop_signals(self.loop, self.stop):
            yield

    async def main_loop(self) -> None:
        await self.stopping.wait()
        if not self.worker.started:  # nothing to finish, and nothing to save
            return
        log.info("shutting down")
        await within(self.options.drain_timeout, self.drained)
        self.worker.abandon_all()
        self.stuck = self.worker.status == "stalled" or not await within(SAVE_SECONDS, self.finished)
        if self.stuck:
            log.error("the worker did not stop, so the cache may lack the latest conversation")

    def work(self) -> None:
        try:
            self.worker.run()
        except BaseException as error:
            self.error = error
        with contextlib.suppress(RuntimeError):  # the loop has closed without waiting
            self.loop.call_soon_threadsafe(self.finished.set)
            self.loop.call_soon_threadsafe(self.stop, False)


async def within(seconds: float, event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
