"""Reads the text that users hand in: UTF-8, UTF-16 or UTF-32, with any line ends."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hybrid.cli import terminal
from hybrid.errors import InputError, NotFoundError


def read_lines(name: str) -> Iterator[str]:
    """Yields each line as it arrives, ending in `\\n`. The name `-` is standard input."""
    with opened(name) as (stream, shown):
        yield from decode(stream, shown)


@contextmanager
def opened(name: str) -> Iterator[tuple[io.BufferedReader, str]]:
    """Opens a file, or for `-` standard input, and gives its name for errors."""
    if name == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer), "standard input"
        return
    try:
        with open(os.path.expanduser(name), "rb") as file:
            yield file, name
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"there is no file {name}") from None
    except OSError as error:
        reason = "Is a directory" if os.path.isdir(name) else error.strerror  # Windows blames permissions
        raise InputError(f"cannot read {name}: {reason}") from None


def decode(stream: io.BufferedReader, name: str) -> Iterator[str]:
    encoding = json.detect_encoding(stream.peek(4)[:4])  # by the BOM, or by where the zero bytes are
    text = io.TextIOWrapper(stream, encoding)
    try:
        for line in text:
            if "\0" in line:
                raise InputError(f"{name} is not text: it holds a zero byte")
            yield line
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not {encoding.removesuffix('-sig').upper()} text: it holds the byte "
            f"0x{error.object[error.start]:02x}; save it as UTF-8"
        ) from None
    finally:
        text.detach()


def read_text(name: str) -> str:
    return "".join(read_lines(name))


def is_folder(name: str) -> bool:
    return name != "-" and os.path.isdir(os.path.expanduser(name))


def read_folder(name: str) -> dict[str, str]:
    """Reads the text files under a folder, by name. Hidden ones are left out, and others with a warning."""
    texts, top = {}, os.path.expanduser(name)
    for folder, folders, files in os.walk(
        top, onerror=lambda error: leave_out(f"cannot read {error.filename}")
    ):
        folders[:] = [each for each in folders if not each.startswith(".")]
        for path in (Path(folder, file) for file in files if not file.startswith(".")):
            shown = os.fsencode(Path(name, path.relative_to(top)).as_posix()).decode(errors="replace")
            try:
                if not path.is_file():  # opening a pipe would wait for ever
                    raise InputError(f"{shown} is not a regular file")
                texts[shown] = read_text(os.path.join(folder, path.name))
            except InputError as error:
                leave_out(str(error))
    if not texts:
        raise InputError(f"the folder {name} has no text file")
    return dict(sorted(texts.items()))


def leave_out(reason: str) -> None:
    terminal.complain(f"left out of the prompt: {reason}", "warning")


def read_json(name: str) -> Any:
    try:
        return json.loads(read_text(name))
    except ValueError as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
