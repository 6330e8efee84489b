"""The routes by which `hybrid run` and `hybrid chat` use a model that this user's server holds.

They are private between equal versions, need the owner's key, and apply none of the server's defaults.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from os import PathLike
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter

from hybrid.events import Event
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import OWNER_PREFIX
from hybrid.serve.protocols.encoder import NDJSON, Encoder, dumps
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.schema import Body, Empty, JsonObject, ModelName, ReplyBody
from hybrid.session import Session


@cache
def request_reader() -> TypeAdapter[Request]:
    return TypeAdapter(Request)


class EventsRequest(Body):
    model: ModelName = None
    request: Annotated[Any, AfterValidator(lambda fields: request_reader().validate_python(fields))]


class OwnerErrorDetail(ReplyBody):
    message: str
    exit_code: int


class OwnerError(ReplyBody):
    error: OwnerErrorDetail


class OwnerModel(ReplyBody):
    name: str
    path: str | None  # of its first file
    settings: JsonObject
    context_length: int
    kind: str
    state: str
    default: bool  # whether it answers a chat that names no model


class OwnerModels(ReplyBody):
    models: list[OwnerModel]


def error(failure: ApiError) -> OwnerError:
    return OwnerError(error=OwnerErrorDetail(message=failure.message, exit_code=failure.exit_code))


PROTOCOL = Protocol("Owner", error, prefixes=(OWNER_PREFIX,), published=False)


@PROTOCOL.get(f"{OWNER_PREFIX}models", OwnerModels)
def models(body: Empty, served: ServedModels) -> OwnerModels:
    listed, default = served.listed(), served.default("chat")
    return OwnerModels(models=[described(model, model is default) for model in listed])


def described(model: ServedModel, default: bool) -> OwnerModel:
    facts, settings = model.facts(), asdict(model.options.settings)
    return OwnerModel(
        name=model.name,
        path=str(facts.path.absolute()) if facts.path else None,
        settings={
            name: str(value) if isinstance(value, PathLike) else value for name, value in settings.items()
        },
        context_length=facts.context_length,
        kind=facts.kind,
        state=model.state,
        default=default,
    )


@PROTOCOL.post(f"{OWNER_PREFIX}events", None)
def events(body: EventsRequest, session: Session) -> Generation:
    return Generation([replace(body.request, open_paths=False)], EventsEncoder(session), {}, defaults=False)


class EventsEncoder(Encoder):
    """Writes each event as a line of JSON under its class's name, and last the session's `RuntimeInfo`."""

    media_type = NDJSON

    def __init__(self, session: Session) -> None:
        super().__init__(session, streamed=True)
        self.session = session

    def feed(self, event: Event) -> Iterator[str]:
        yield line(event)

    def keep_alive(self) -> str:
        return "\n"

    def end(self) -> str:
        return line(self.session.info)

    def fail(self, failure: ApiError) -> str:
        return dumps(error(failure).model_dump()) + "\n"


def line(value: Any) -> str:
    return dumps({"type": type(value).__name__, **asdict(value)}) + "\n"
