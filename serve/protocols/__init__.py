"""The protocols. Each module has its routes' handlers, an event encoder and an error shape."""

from dataclasses import replace

from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import (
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
from hybrid.serve.protocols.protocol import Protocol
from hybrid.serve.schemas.base import Reply

PROTOCOLS = (
    chat.PROTOCOL,
    completions.PROTOCOL,
    responses.PROTOCOL,
    anthropic.PROTOCOL,
    ollama.PROTOCOL,
    embeddings.OPENAI_WIRE,
    embeddings.OLLAMA_WIRE,
    apr.PROTOCOL,
    llama.PROTOCOL,
)


def without_version(protocol: Protocol) -> Protocol:
    """Adds a protocol's routes without `/v1`, for a base address that lacks it. `/models` is apr's too."""
    routes = (replace(route, path=route.path.removeprefix("/v1")) for route in protocol.routes)
    return replace(
        protocol, routes=(*protocol.routes, *(route for route in routes if route.path != "/models"))
    )


WIRE_FORMATS = tuple(
    without_version(protocol) if protocol.name == "OpenAI" else protocol for protocol in PROTOCOLS
)


def error_body(path: str, failure: ApiError) -> Reply:
    """Returns a failure in the shape of the path's protocol, even if there is no such route."""
    shape = next(
        (protocol.error for protocol in WIRE_FORMATS if path.startswith(protocol.prefixes)), openai.error
    )
    return shape(failure)
