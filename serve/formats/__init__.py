"""The protocols. Each module has its routes' handlers, an event encoder and an error shape."""

from hybrid.serve.failure import Failure
from hybrid.serve.formats import anthropic, apr, chat, completions, embeddings, ollama, openai, responses
from hybrid.serve.schemas.base import Reply

WIRE_FORMATS = (
    chat.WIRE,
    completions.WIRE,
    responses.WIRE,
    anthropic.WIRE,
    ollama.WIRE,
    embeddings.OPENAI_WIRE,
    embeddings.OLLAMA_WIRE,
    apr.WIRE,
)


def error_body(path: str, failure: Failure) -> Reply:
    """Returns a failure in the shape of the path's protocol, even if there is no such route."""
    shape = next((wire.error for wire in WIRE_FORMATS if path.startswith(wire.prefixes)), openai.error)
    return shape(failure)
