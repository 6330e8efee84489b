"""Reads the text that users hand in: UTF-8, UTF-16 or UTF-32, with any line ends."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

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
    text = io.TextIOWrapper(stream, encoding, "surrogateescape")  # so that a fault is met on its own line
    fault = f"is not {encoding.removesuffix('-sig').upper()} text"
    try:
        for number, line in enumerate(text, 1):
            if bad := re.search("[\0\udc80-\udcff]", line):
                byte = "a zero byte" if bad[0] == "\0" else f"the byte {ord(bad[0]) & 0xFF:#x}"
                raise InputError(f"line {number} of {name} {fault}: it holds {byte}; save it as UTF-8")
            yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{name} {fault}: {error.reason}; save it as UTF-8") from None
    finally:
        text.detach()


def read_text(name: str) -> str:
    return "".join(read_lines(name))


def read_json(name: str) -> Any:
    try:
        return json.loads(read_text(name))
    except ValueError as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
