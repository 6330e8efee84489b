"""Turns the images that users hand in into parts of a message, in the shape that saved chats keep."""

import base64

from hybrid.cli.files import decode, opened
from hybrid.errors import RequestError
from hybrid.images import MAX_BYTES, format_of, open_image
from hybrid.request import Json


def read_image(name: str) -> Json:
    """Reads and checks an image. The name `-` is standard input."""
    with opened(name) as (stream, shown):
        return as_part(stream.read(MAX_BYTES + 1), shown)


def read_input(name: str) -> str | Json:
    """Reads an image if the file starts like one, and otherwise text."""
    with opened(name) as (stream, shown):
        if format_of(stream.peek(18)):
            return as_part(stream.read(MAX_BYTES + 1), shown)
        return "".join(decode(stream, shown))


def as_part(data: bytes, name: str) -> Json:
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for an image")
    url = f"data:{open_image(data, name=name).media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
