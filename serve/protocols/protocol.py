"""Declares what a protocol is made of: routes, their handlers, and what a handler returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, TypeVar, get_args

from pydantic import BaseModel

from hybrid.errors import ContextLengthError
from hybrid.request import Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.limits import TOKEN_BYTES
from hybrid.serve.models import Kind
from hybrid.serve.protocols.encoder import Encoder, WholeEncoder
from hybrid.serve.schema import Body, ReplyBody
from hybrid.serve.validation import client_names
from hybrid.session import Session
from hybrid.text.frontend import Prepared
from hybrid.text.meter import spend

HELLO = [{"role": "user", "content": "Hello"}]  # for the routes' examples


@dataclass(frozen=True)
class Generation:
    """What a handler returns when the model has to run: the requests, and the encoder for their events."""

    requests: Sequence[Request]  # which differ only in their texts
    encoder: Encoder
    names: Mapping[str, str]  # the client's names for the fields that the session's errors may blame
    defaults: bool = True  # whether the server's defaults and its cap on thinking apply

    def prepare(self, session: Session, max_thinking: int | None = None) -> list[Prepared]:
        """Renders and tokenises the requests, longest first, since that is the likeliest to be refused."""
        prepare = session.prepare if self.defaults else session.front_end.prepare
        order = sorted(enumerate(self.requests), key=lambda each: -len(each[1].prompt or ()))
        prepared: dict[int, Prepared] = {}
        for index, request in order:
            with client_names(self.names_in(index)):
                try:
                    first = prepared.get(order[0][0])
                    prepared[index] = like(first, request, prepare) if first else prepare(request)
                except ContextLengthError as error:
                    error.path = error.path or "prompt"
                    raise
            spend(TOKEN_BYTES * len(prepared[index].prompt.tokens))
        return [
            capped(prepared[index], max_thinking if self.defaults else None) for index in sorted(prepared)
        ]

    def names_in(self, index: int) -> Mapping[str, str]:
        """Returns the client's names for one request, with its index if it is one of a batch."""
        if len(self.requests) == 1:
            return self.names
        return {
            **self.names,
            **{own: f"{self.names.get(own, own)}[{index}]" for own in ("prompt", "document")},
        }


def like(first: Prepared, request: Request, prepare: Callable[[Request], Prepared]) -> Prepared:
    """Prepares another request of a batch. It shares the first's biases and grammar, which may be large."""
    own = prepare(replace(request, constraint=None, sampling=replace(request.sampling, logit_bias={})))
    whole = replace(own.request, constraint=first.request.constraint, sampling=first.request.sampling)
    return replace(own, request=whole, sampling=first.sampling, grammar=first.grammar)


def capped(prepared: Prepared, max_thinking: int | None) -> Prepared:
    """Lowers the thinking budget that the request, its effort or the server's default has given."""
    request = prepared.request
    if max_thinking is None or request.messages is None:
        return prepared
    budget = max_thinking if request.thinking_budget is None else min(request.thinking_budget, max_thinking)
    return replace(prepared, request=replace(request, thinking_budget=budget))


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
    reply: type[BaseModel] | UnionType | None  # None: the route only streams
    events: tuple[type[ReplyBody], ...] = ()  # what a stream is made of
    example: Json | None = None  # a short request that runs, for /docs
    kind: Kind = "chat"  # of the model that answers a request with no name
    one_at_a_time: bool = False  # so that a flood of these takes only one thread

    @property
    def parameters(self) -> list[Any]:
        return [kind for name, kind in inspect.get_annotations(self.handler).items() if name != "return"]

    @property
    def runs_model(self) -> bool:
        """Whether it needs a model of its `kind`. Any model can be described, or tokenise."""
        return inspect.get_annotations(self.handler)["return"] is Generation

    @property
    def replies(self) -> tuple[type[BaseModel], ...]:
        return (self.reply,) if isinstance(self.reply, type) else get_args(self.reply)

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
    published: bool = True  # in /openapi.json
    routes: list[Route] = field(default_factory=list)

    @property
    def error_model(self) -> type[ReplyBody]:
        model: type[ReplyBody] = inspect.get_annotations(self.error)["return"]
        return model

    def post(
        self, path: str, reply: type[BaseModel] | UnionType | None, *, method: str = "POST", **options: Any
    ) -> Callable[[Handler], Handler]:
        """Takes the other fields of `Route` as `options`."""

        def add(handler: Handler) -> Handler:
            self.routes.append(Route(self, method, path, handler, reply, **options))
            return handler

        return add

    def get(self, path: str, reply: type[ReplyBody]) -> Callable[[Handler], Handler]:
        return self.post(path, reply, method="GET")
