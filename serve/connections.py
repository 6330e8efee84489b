"""Accepts connections within the limit on open files, and drops those whose client has gone silent.

Uvicorn times out only a connection that is idle after a reply, and asyncio accepts until the process has no
descriptor left for the cache or a probe.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from hybrid import host
from hybrid.serve.options import ServeOptions

log = logging.getLogger("hybrid.serve")

SLOWEST_UPLOAD = 1024  # bytes a second; a client that sends less is falling behind, as a silent one is
GRACE_SECONDS = 0.5  # how far behind a client must be before a new connection may replace it
RETRY_SECONDS = 0.05
OWN_FILES = 64  # descriptors kept for the model, the cache and the logs
SPARE_CONNECTIONS = 1024  # beyond those of the queue, if the limit on open files allows
PROBE_CONNECTIONS = 16  # that the queue never takes, so that probes and refusals get through


def capacity(options: ServeOptions) -> tuple[int, int]:
    """Returns how many connections may be open, and how many requests may wait in the queue."""
    wanted = options.max_queue + SPARE_CONNECTIONS
    files = host.allow_open_files(wanted + OWN_FILES)
    connections = min(wanted, max(files - OWN_FILES, 2 * PROBE_CONNECTIONS))
    queue = min(options.max_queue, connections - PROBE_CONNECTIONS)
    if queue < options.max_queue:
        message = "only %d requests can wait, not %d, because `ulimit -n` allows %d open files"
        log.warning(message, queue, options.max_queue, files)
    return connections, queue


class Connection(H11Protocol):
    """Uvicorn's HTTP protocol, with deadlines for the client's sending and reading."""

    def __init__(self, options: ServeOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = options
        self.awaited_since: float | None = None  # None while the server owes the next move
        self.receive_timer: asyncio.TimerHandle | None = None
        self.send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` tells of any unsent byte
        self.await_client(time.monotonic())

    def data_received(self, data: bytes) -> None:
        since = now = time.monotonic()
        if self.receive_timer and self.awaited_since is not None:
            since = min(now, self.awaited_since + len(data) / SLOWEST_UPLOAD)
        super().data_received(data)
        self.await_client(since)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.await_client(time.monotonic(), idle=self.cycle.response_complete and not self.cycle.more_body)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.awaited_since = None
        for timer in filter(None, (self.receive_timer, self.send_timer)):
            timer.cancel()

    def await_client(self, since: float, idle: bool = False) -> None:
        """Sets the deadline for the rest of a request. An `idle` connection has uvicorn's longer one."""
        if self.receive_timer:
            self.receive_timer.cancel()
        self.receive_timer = self.awaited_since = None
        if self.cycle is None or self.cycle.response_complete or self.cycle.more_body:
            self.awaited_since = since
            if not idle:
                left = since + self.options.receive_timeout - time.monotonic()
                self.receive_timer = self.loop.call_later(left, self.drop, "sent no whole request in time")

    def pause_writing(self) -> None:
        super().pause_writing()
        self.await_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.send_timer:
            self.send_timer.cancel()
        self.send_timer = None

    def await_reader(self, unsent: int | None = None) -> None:
        """Drops a client that reads nothing. It has time to read why its stream was cancelled."""
        if (now := self.transport.get_write_buffer_size()) == unsent:
            self.drop("stopped reading its reply")
        else:
            seconds = self.options.send_timeout + self.options.receive_timeout
            self.send_timer = self.loop.call_later(seconds, self.await_reader, now)

    def drop(self, why: str) -> None:
        log.warning("closed the connection of a client that %s (--receive-timeout)", why)
        self.transport.abort()


async def accept(
    listener: socket.socket, connect: Callable[[], Connection], connections: set[Any], limit: int
) -> None:
    """Accepts connections until cancelled. Those beyond the limit wait in the kernel's backlog."""
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            try:
                while len(connections) >= limit:
                    await asyncio.sleep(0 if evict_silent(connections) else RETRY_SECONDS)
                await loop.connect_accepted_socket(connect, client)
            except BaseException:
                client.close()
                raise
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            await asyncio.sleep(RETRY_SECONDS)


def evict_silent(connections: set[Connection]) -> bool:
    """Closes the connection that has waited longest for its client, if any has waited long enough."""
    cutoff = time.monotonic() - GRACE_SECONDS
    silent = [each for each in connections if (each.awaited_since or cutoff) < cutoff and not each.send_timer]
    if silent:
        log.warning("there are too many connections, so those that are silent are being closed")
        min(silent, key=lambda each: each.awaited_since or 0).transport.abort()
    return bool(silent)
