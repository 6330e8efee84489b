"""What a protocol is made of: routes, their handlers, and what a handler returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.request import Request
from hybrid.serve.failure import Failure
from hybrid.serve.formats.encoder import Encoder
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
class Route:
    method: str
    path: str
    handler: Callable[[Any, Session], Generation | Reply]  # takes a `request`; its docstring is published
    request: type[Body]  # of the body, or of a GET's path parameters
    reply: type[Reply] | None  # None: the route only streams
    events: tuple[type[Reply], ...] = ()  # what a stream is made of


@dataclass(frozen=True)
class Wire:
    name: str
    routes: tuple[Route, ...]
    prefixes: tuple[str, ...]  # paths that take this protocol's errors
    error: Callable[[Failure], Reply]
    error_model: type[Reply]
    stream_type: str = "text/event-stream"
