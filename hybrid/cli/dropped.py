"""Reads the paths in a chat's lines, which a terminal quotes in its own way when a file is dropped on it."""

import os
import re
import shlex
from contextlib import suppress
from urllib.parse import urlsplit

from hybrid.cli.inputs import is_image
from hybrid.errors import UsageError

# A word that starts as a path does, with its quoted and escaped spaces. A bare name in a sentence is text.
PATH = re.compile(
    r"""(?<!\S)(?=['"]?(?:[/\\]|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|file://))(?:'[^'\n]*'|"[^"\n]*"|\\.|\S)+"""
)


def file_name(argument: str, example: str) -> str:
    """Reads a command's file name."""
    if (name := unquoted(argument)) in ("", "-"):
        raise UsageError(f"name a file, as in {example}")
    return name


def unquoted(word: str) -> str:
    name = re.sub(r"""^(['"])(.*)\1$""", r"\2", word)
    with suppress(ValueError):  # several words, or a quote that is part of the name
        if name.startswith("file://"):
            from urllib.request import url2pathname  # slow to import

            return url2pathname(urlsplit(name).path)
        (dropped,) = shlex.split(word)
        if os.name == "posix" and os.path.exists(os.path.expanduser(dropped)) and not os.path.exists(name):
            return dropped
    return name


def dropped_images(text: str) -> tuple[str, list[str]]:
    """Returns a message without the images' paths at its two ends, and the names of all images in it.

    A path within a sentence stays, since the sentence refers to it.
    """
    if is_image(whole := unquoted(text.strip())):
        return "", [whole]
    found = {}
    for word in PATH.finditer(text):
        if name := next(filter(is_image, map(unquoted, (word[0], word[0].rstrip("?!.,;:")))), None):
            found[word.span()] = name, name == unquoted(word[0])
    start, end = 0, len(text)
    for (first, last), (_, bare) in found.items():
        start = last if bare and not text[start:first].strip() else start
    for (first, last), (_, bare) in reversed(found.items()):
        end = first if bare and not text[last:end].strip() else end
    return text[start:end].strip() if found else text, list(dict.fromkeys(name for name, _ in found.values()))
