"""The wire formats. Each module has request parsers, an event encoder, and an error shape."""

from hybrid.request import Json
from hybrid.serve.failure import Failure
from hybrid.serve.formats import anthropic, apr, chat, completions, ollama, openai, responses

WIRE_FORMATS = (chat.WIRE, completions.WIRE, responses.WIRE, anthropic.WIRE, ollama.WIRE, apr.WIRE)


def error_body(path: str, failure: Failure) -> Json:
    """In the shape of the format that the path belongs to, even if there is no such route."""
    return next((wire.error for wire in WIRE_FORMATS if path.startswith(wire.prefixes)), openai.error)(
        failure
    )
