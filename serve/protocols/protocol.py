"""Declares what a protocol is made of: routes, their handlers, and what a handler returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hybrid.request import Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols.encoder import Encoder, WholeEncoder
from hybrid.serve.schema import Body, ReplyBody
from hybrid.serve.validation import client_names
from hybrid.session import Session
from hybrid.text.frontend import Prepared

HELLO = [{"role": "user", "content": "Hello"}]  # for the routes' examples


@dataclass(frozen=True)
class Generation:
    """What a handler returns when the model has to run: the requests, and the encoder for their events."""

    requests: Sequence[Request]
    encoder: Encoder
    names: Mapping[str, str]  # the client's names for the fields that the session's errors may blame

    def prepare(self, session: Session) -> list[Prepared]:
        """Renders and tokenises the requests, longest first, since that is the likeliest to be refused."""
        order = sorted(enumerate(self.requests), key=lambda each: -len(each[1].prompt or ()))
        with client_names(self.names):
            prepared = {index: session.prepare(request) for index, request in order}
        return [prepared[index] for index in sorted(prepared)]


def load_only(session: Session, reply: ReplyBody) -> Generation:
    """Runs nothing: the model is only loaded, or unloaded for a `keep_alive` of 0."""
    return Generation([], WholeEncoder(session, lambda _: reply), {})


Handler = TypeVar("Handler", bound=Callable[..., Generation | ReplyBody])


@dataclass(frozen=True)
class Route:
    """A route. Its handler's docstring is published, and its annotations say what it is called with.

    The first parameter is the body, or a GET's path parameters. A second one gets the `Session` of the model
    that the request names, loaded or not, or else the server's `ServedModels`.
    """

    protocol: "Protocol"
    method: str
    path: str
    handler: Callable[..., Generation | ReplyBody]
    reply: type[ReplyBody] | None  # None: the route only streams
    events: tuple[type[ReplyBody], ...] = ()  # what a stream is made of
    example: Json | None = None  # a short request that runs, for /docs
    embeds: bool = False  # an unknown name gets the first embedding model
    one_at_a_time: bool = False  # so that a flood of these takes only one thread

    @property
    def parameters(self) -> list[Any]:
        return [kind for name, kind in inspect.get_annotations(self.handler).items() if name != "return"]

    @property
    def request(self) -> type[Body]:
        body: type[Body] = self.parameters[0]
        return body


@dataclass(frozen=True, eq=False)
class Protocol:
    """Routes that give their errors one shape. `get` and `post` are decorators that add a handler's route."""

    name: str
    error: Callable[[ApiError], ReplyBody]
    prefixes: tuple[str, ...] = ()  # of the paths that get this shape and not OpenAI's, routes or not
    stream_type: str = "text/event-stream"
    routes: list[Route] = field(default_factory=list)

    @property
    def error_model(self) -> type[ReplyBody]:
        model: type[ReplyBody] = inspect.get_annotations(self.error)["return"]
        return model

    def post(
        self, path: str, reply: type[ReplyBody] | None, *, method: str = "POST", **options: Any
    ) -> Callable[[Handler], Handler]:
        """Takes the other fields of `Route` as `options`."""

        def add(handler: Handler) -> Handler:
            self.routes.append(Route(self, method, path, handler, reply, **options))
            return handler

        return add

    def get(self, path: str, reply: type[ReplyBody]) -> Callable[[Handler], Handler]:
        return self.post(path, reply, method="GET")
