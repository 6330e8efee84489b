"""Turns the files that users hand in into parts of a message: texts, and images as saved chats keep them."""

import base64
import io
import os
from collections.abc import Iterator
from pathlib import Path

from hybrid.cli import terminal
from hybrid.cli.files import decode, opened
from hybrid.errors import InputError, RequestError
from hybrid.images import HEAD_BYTES, MAX_BYTES, format_of, open_image
from hybrid.request import Json
from hybrid.text.documents import document_text, is_pdf


def read_image(name: str) -> Json:
    """Reads and checks an image. The name `-` is standard input."""
    with opened(name) as (stream, shown):
        return as_part(stream.read(MAX_BYTES + 1), shown)


def read_input(name: str) -> str | Json:
    """Reads an image if the file starts like one, and otherwise a document's text."""
    with opened(name) as (stream, shown):
        if format_of(stream.peek(HEAD_BYTES)):
            return as_part(stream.read(MAX_BYTES + 1), shown)
        return "".join(document_lines(stream, shown))


def read_document(name: str) -> Iterator[str]:
    """Yields the lines of a text file as they arrive, or those of a PDF."""
    with opened(name) as (stream, shown):
        yield from document_lines(stream, shown)


def document_lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    if not is_pdf(stream.peek(HEAD_BYTES)):
        return decode(stream, name)
    try:
        return io.StringIO(document_text(stream.read(), name))
    except RequestError as error:
        raise InputError(str(error)) from None


def is_image(name: str) -> bool:
    try:
        if os.path.isfile(path := os.path.expanduser(name)):
            with open(path, "rb") as file:
                return bool(format_of(file.read(HEAD_BYTES)))
    except OSError:
        pass
    return False


def as_part(data: bytes, name: str) -> Json:
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB for an image")
    url = f"data:{open_image(data, name=name).media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def is_folder(name: str) -> bool:
    return name != "-" and os.path.isdir(os.path.expanduser(name))


def read_folder(name: str) -> dict[str, str]:
    """Reads the documents under a folder, by name. Hidden ones are left out, and others with a warning."""
    texts, top = {}, os.path.expanduser(name)
    for folder, folders, files in os.walk(top, onerror=lambda e: leave_out(f"cannot read {e.filename}")):
        folders[:] = [each for each in folders if not each.startswith(".")]
        for path in (Path(folder, file) for file in files if not file.startswith(".")):
            shown = os.fsencode(Path(name, path.relative_to(top)).as_posix()).decode(errors="replace")
            try:
                if not path.is_file():  # opening a pipe would wait for ever
                    raise InputError(f"{shown} is not a regular file")
                if is_image(file := os.path.join(folder, path.name)):
                    raise InputError(f"{shown} is an image; --image sends it")
                texts[shown] = "".join(read_document(file))
            except InputError as error:
                leave_out(str(error))
    if not texts:
        raise InputError(f"the folder {name} has no text file")
    return dict(sorted(texts.items()))


def leave_out(reason: str) -> None:
    terminal.complain(f"left out of the prompt: {reason}", "warning")
