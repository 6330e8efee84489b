"""What a protocol is made of: routes, their handlers, and what a handler returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols.encoder import Encoder
from hybrid.serve.schemas.base import Body, Reply
from hybrid.serve.validation import client_names
from hybrid.session import Session
from hybrid.text.frontend import Prepared


@dataclass(frozen=True)
class Generation:
    """A handler's answer when the model has to run: the requests, and the encoder for their events."""

    requests: Sequence[Request]
    encoder: Encoder
    names: Mapping[str, str]  # the client's names for the fields that the session's errors may blame

    def prepare(self, session: Session) -> list[Prepared]:
        """Renders and tokenises the requests, longest first, since that is the likeliest to be refused."""
        order = sorted(enumerate(self.requests), key=lambda each: -len(each[1].prompt or ()))
        with client_names(self.names):
            prepared = {index: session.prepare(request) for index, request in order}
        return [prepared[index] for index in sorted(prepared)]


@dataclass(frozen=True)
class Loading:
    """A handler's answer to a request that only loads or unloads its model: the reply for afterwards."""

    reply: Reply


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    # Takes a `request` and the session of the model that it names, loaded or not. Its docstring is published.
    handler: Callable[[Any, Any], Generation | Loading | Reply]
    request: type[Body]  # of the body, or of a GET's path parameters
    reply: type[Reply] | None  # None: the route only streams
    events: tuple[type[Reply], ...] = ()  # what a stream is made of
    about_server: bool = False  # the handler takes the server's `Models` in place of a session
    embeds: bool = False  # an unknown name gets the first embedding model


@dataclass(frozen=True)
class Protocol:
    name: str
    routes: tuple[Route, ...]
    prefixes: tuple[str, ...]  # paths that take this protocol's errors
    error: Callable[[ApiError], Reply]
    error_model: type[Reply]
    stream_type: str = "text/event-stream"
