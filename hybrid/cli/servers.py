"""Talks to running servers: finds this user's, and asks which of them has a model loaded as wanted."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid.cli import registry, terminal
from hybrid.errors import HybridError, NetworkError, NotFoundError, RequestError
from hybrid.settings import Settings
from hybrid.validate import flag
from hybrid.version import __version__

if TYPE_CHECKING:
    from http.client import HTTPResponse

log = logging.getLogger(__name__)

TIMEOUT = 30  # seconds
LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
# The settings that change what a model reads, and those that change only its rounding.
PROMPT_SETTINGS = ("base", "chat_template", "mmproj", "image_tokens", "pooling")
NUMERIC_SETTINGS = ("backend", "kv_type")


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    key: str | None = field(default=None, repr=False)
    version: str = __version__
    lease: str | None = None  # of a server that `launch` started

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def in_use(self) -> AbstractContextManager[None]:
        """Keeps a server that `launch` started from stopping."""
        return registry.recorded(self.lease) if self.lease else nullcontext()

    @contextmanager
    def open(
        self, path: str, body: object = None, timeout: float | None = TIMEOUT
    ) -> "Iterator[HTTPResponse]":
        """Sends a request, a POST if it has a body, and yields a successful response."""
        import http.client  # slow to import, and most runs find no server

        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self.key}"} if self.key else {}
        )
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, timeout=timeout)) as connection:
                connection.request(method, path, data, headers)
                if (response := connection.getresponse()).status != 200:
                    raise self.failure(json.load(response)["error"], response.status)
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise NetworkError(f"no server answers at {self.url} ({error})") from None
        except (ValueError, LookupError, TypeError):
            raise NetworkError(f"what answers at {self.url} is not `hybrid serve`") from None

    def ask(self, path: str, key: str, body: object = None, timeout: float | None = TIMEOUT) -> Any:
        with self.open(path, body, timeout) as response:
            return json.load(response)[key]

    def failure(self, error: Any, status: int) -> HybridError:
        """Makes the error that a local session would have raised, where the server says which that is."""
        message, code = (
            (error["message"], error.get("exit_code")) if isinstance(error, dict) else (error, None)
        )
        if code == RequestError.exit_code:
            return RequestError(message)
        failure = (NotFoundError if status == 404 else NetworkError)(
            f"the server at {self.url} says: {message}"
        )
        failure.exit_code = code or failure.exit_code
        return failure


@dataclass(frozen=True)
class Offer:
    """A model that a running server offers, as `/owner/models` describes it."""

    server: Server
    name: str
    path: str | None
    settings: dict[str, Any]
    context_length: int
    default: bool

    def is_of(self, file: Path | str) -> bool:
        with suppress(OSError):  # the server's file has been removed
            return os.path.samefile(self.path or "", file)
        return False

    def conflicts(self, wanted: Settings, exact: bool) -> list[str]:
        """Names the flags that ask for another load. With `exact`, the prompt must be the same as well."""
        theirs, unset = self.settings | {"context_length": self.context_length}, asdict(Settings())
        return [
            flag(name)
            for name, value in asdict(wanted).items()
            if name != "offline" and (value != unset[name] or (exact and name in PROMPT_SETTINGS))
            if value != theirs[name]
        ]


def running() -> list[Server]:
    found = (Server(**facts) for facts in registry.records(registry.SERVER))
    return sorted(found, key=lambda server: server.lease is not None)


def offers(server: Server) -> list[Offer]:
    keys = ("name", "path", "settings", "context_length", "default")
    return [Offer(server, *(model[key] for key in keys)) for model in server.ask("/owner/models", "models")]


def all_offers() -> Iterator[Offer]:
    for server in running():
        try:
            if server.version != __version__:
                raise HybridError(f"the one at {server.url} has version {server.version}; restart it")
            yield from offers(server)
        except HybridError as error:
            log.warning("a running server is not used: %s", error)


def find_offer(file: Path, wanted: Settings, exact: bool) -> Offer | None:
    """Finds a server that offers this file, with nothing that `wanted` contradicts."""
    passed_over = None
    for offer in all_offers():
        if offer.is_of(file):
            if not (conflicts := offer.conflicts(wanted, exact)):
                return offer
            passed_over = f"the server at {offer.server.url} has another {' and '.join(conflicts)}"
    if passed_over:
        terminal.note(f"hybrid: loading a copy of the model, since {passed_over}")
    return None
