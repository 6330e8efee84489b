"""The server's life: open the port, load the model behind it, serve, drain, and save the cache."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import uvicorn

from hybrid.errors import InferenceError, UsageError
from hybrid.serve import logs
from hybrid.serve.app import create_app, refuse
from hybrid.serve.guard import Guard
from hybrid.serve.metrics import Metrics
from hybrid.serve.options import ServeOptions
from hybrid.serve.worker import Worker
from hybrid.session import Session

log = logging.getLogger("hybrid.serve")

SEND_BUFFER = 64 << 10  # the kernel's default grows to megabytes, and hides a client that has stopped reading
IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep one, so that they close first
SAVE_SECONDS = 60  # for the step in progress to end and the cache to be written
LAST_BYTES_SECONDS = 2
SWITCH_SECONDS = 0.001  # how long a decode step or a probe waits for the GIL while a large request is parsed


def run(open_session: Callable[[], Session], options: ServeOptions) -> None:
    """Serves until a signal. Raises what `open_session` raises."""
    logs.configure(options.log_format)
    server = Server(open_session, options)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # a full collection holds the GIL, and need not visit every imported module
    with listen(options.host, options.port) as listener:
        server.run([listener])
    if server.stuck:  # an ordinary exit would wait for the session to close
        os._exit(InferenceError.exit_code)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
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
    """Uvicorn, with a main loop that sleeps where its own wakes ten times a second."""

    def __init__(self, open_session: Callable[[], Session], options: ServeOptions) -> None:
        self.options = options
        self.worker = worker = Worker(open_session, options)
        metrics = Metrics(session=lambda: worker.session, queue_depth=lambda: len(worker.waiting))
        self.app = create_app(worker, options, metrics)
        config = uvicorn.Config(
            logs.Recorder(Guard(self.app, options, refuse), metrics, options),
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

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run(sockets)
        if self.error:
            raise self.error

    def stop(self, drain: bool) -> None:
        """On the event loop. A second call cuts the drain short."""
        if self.stopping.is_set() or not drain:
            self.drained.set()
        self.worker.drain()
        self.stopping.set()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        self.loop = asyncio.get_running_loop()
        if threading.current_thread() is threading.main_thread():  # the loop removes them as it closes
            self.loop.add_signal_handler(signal.SIGTERM, self.stop, True)
            self.loop.add_signal_handler(signal.SIGINT, self.stop, False)
        yield

    async def main_loop(self) -> None:
        threading.Thread(target=self.work, name="worker", daemon=True).start()
        await self.stopping.wait()
        if self.worker.session is None:  # nothing to finish, and nothing to save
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
