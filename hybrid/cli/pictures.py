"""Turns the pictures that users hand in into parts of a message, in the shape that saved chats keep."""

import base64

from hybrid.cli.files import decode, opened
from hybrid.errors import RequestError
from hybrid.request import Json
from hybrid.vision.picture import MAX_BYTES, format_of, open_picture


def read_picture(name: str) -> Json:
    """Reads and checks a picture. The name `-` is standard input."""
    with opened(name) as (stream, shown):
        return as_part(stream.read(MAX_BYTES + 1), shown)


def read_input(name: str) -> str | Json:
    """Reads a picture if the file starts like one, and otherwise text."""
    with opened(name) as (stream, shown):
        if format_of(stream.peek(18)):
            return as_part(stream.read(MAX_BYTES + 1), shown)
        return "".join(decode(stream, shown))


def as_part(data: bytes, name: str) -> Json:
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for a picture")
    url = f"data:{open_picture(data, name=name).media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
