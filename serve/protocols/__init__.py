"""The protocols. A module holds one protocol's requests and replies, its handlers and its event encoder."""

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
    ollama_models,
    openai,
    owner,
    rerank,
    responses,
)
from hybrid.serve.protocols.protocol import Route
from hybrid.serve.schema import ReplyBody

MODULES = (
    chat,
    completions,
    responses,
    embeddings,
    anthropic,
    ollama,
    ollama_models,
    apr,
    llama,
    rerank,
    owner,
)
PROTOCOLS = [module.PROTOCOL for module in MODULES]


def all_routes() -> list[Route]:
    """Lists the routes. OpenAI's also answer without `/v1`, where no other protocol has that path."""
    routes = [route for protocol in PROTOCOLS for route in protocol.routes]
    bare = (replace(r, path=r.path.removeprefix("/v1")) for r in routes if r.protocol.name == "OpenAI")
    taken = {route.path for route in routes}
    return routes + [route for route in bare if route.path not in taken]


def error_body(path: str, failure: ApiError) -> ReplyBody:
    """Returns a failure in the shape of the path's protocol, even if there is no such route."""
    return next((each.error for each in PROTOCOLS if path.startswith(each.prefixes)), openai.error)(failure)
