"""The protocols. Each module has its routes' handlers, an event encoder and an error shape."""

from dataclasses import replace

from hybrid.serve.failure import Failure
from hybrid.serve.formats import (
    anthropic,
    apr,
    chat,
    completions,
    embeddings,
    llama,
    ollama,
    openai,
    responses,
)
from hybrid.serve.formats.wire import Wire
from hybrid.serve.schemas.base import Reply

WIRES = (
    chat.WIRE,
    completions.WIRE,
    responses.WIRE,
    anthropic.WIRE,
    ollama.WIRE,
    embeddings.OPENAI_WIRE,
    embeddings.OLLAMA_WIRE,
    apr.WIRE,
    llama.WIRE,
)


def without_version(wire: Wire) -> Wire:
    """Adds a protocol's routes without `/v1`, for a base address that lacks it. `/models` is apr's too."""
    routes = (replace(route, path=route.path.removeprefix("/v1")) for route in wire.routes)
    return replace(wire, routes=(*wire.routes, *(route for route in routes if route.path != "/models")))


WIRE_FORMATS = tuple(without_version(wire) if wire.name == "OpenAI" else wire for wire in WIRES)


def error_body(path: str, failure: Failure) -> Reply:
    """Returns a failure in the shape of the path's protocol, even if there is no such route."""
    shape = next((wire.error for wire in WIRE_FORMATS if path.startswith(wire.prefixes)), openai.error)
    return shape(failure)
