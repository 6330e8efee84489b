"""Reads JSON as models write it and writes valid JSON, a piece at a time.

It takes Python's quotes and constants, bare words, raw newlines, and missing or extra commas. What
is still open at a `<` or at the end is closed.
"""

import json
import re
from collections.abc import Callable

from hybrid.text.parse.stream import ENDED, LAST, SPACE, Reading, Sink, Stream, Tag

MAX_DEPTH = 64
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null", "": "null"}
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
QUOTES, OPENERS, CLOSERS = "\"'", "{[(", "}])"

HEX = re.compile("[0-9a-fA-F]")
BACKSLASH = Tag("\\")
ESCAPE = Tag("\\", re.compile(r"""["'\\/bfnrt]"""))
UNICODE = Tag("\\u", HEX, HEX, HEX, HEX)
LOW_SURROGATE = Tag("\\u", re.compile("[dD]"), re.compile("[c-fC-F]"), HEX, HEX)
# A quote that no punctuation follows is one that the model forgot to escape.
STRING_END = {
    quote: Tag(quote, re.compile("[ \t]{0,64}"), re.compile(rf"[\r\n,:}}\]){LAST}]")) for quote in QUOTES
}
KEY_END, WORD_END = Tag(re.compile(r"[:=\n,}\])<]")), Tag(re.compile(r"[\n,}\])<]"))
COLON = Tag(SPACE, re.compile("[:=]"))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(write: Sink) -> Sink:
    """Wraps a sink, escaping text for the inside of a JSON string."""
    return lambda text: write(quoted(text)[1:-1])


def read_value(stream: Stream, write: Sink, depth: int = 0) -> Reading[None]:
    first = yield from stream.visible()
    if first == "{" and depth < MAX_DEPTH:
        yield from read_object(stream, write, lambda key: read_value(stream, write, depth + 1))
    elif first in OPENERS and depth < MAX_DEPTH:
        yield from read_items(stream, write, "[]", lambda: read_value(stream, write, depth + 1))
    elif first in QUOTES:
        write('"')
        yield from read_string(stream, escaping(write))
        write('"')
    else:
        word = yield from read_text(stream)
        write(word if NUMBER.fullmatch(word) else CONSTANTS.get(word.lower()) or quoted(word))


def read_object(stream: Stream, write: Sink, read_member: Callable[[str], Reading[None]]) -> Reading[None]:
    """Reads an object from its opening brace. `read_member` reads and writes the given key's value."""

    def member() -> Reading[None]:
        key = yield from read_text(stream, KEY_END)
        yield from stream.take(COLON)
        write(f"{quoted(key)}: ")
        yield from read_member(key)

    yield from read_items(stream, write, "{}", member)


def read_items(
    stream: Stream, write: Sink, brackets: str, read_item: Callable[[], Reading[None]]
) -> Reading[None]:
    stream.consume(1)
    write(brackets[0])
    separator = ""
    while (first := (yield from stream.visible())) not in CLOSERS + "<" + ENDED:
        if first == ",":
            stream.consume(1)
            continue
        write(separator)
        separator = ", "
        yield from read_item()
    stream.consume(first in CLOSERS)
    write(brackets[1])


def read_text(stream: Stream, end: Tag = WORD_END) -> Reading[str]:
    """Reads a whole string, or a bare word."""
    parts: list[str] = []
    if stream.text[0] in QUOTES:
        yield from read_string(stream, parts.append)
        return "".join(parts)
    yield from stream.until((end,), parts.append)
    stream.check()
    return "".join(parts).strip()


def read_string(stream: Stream, sink: Sink) -> Reading[None]:
    """Reads a string from its opening quote. `sink` gets the characters that it stands for."""
    end = STRING_END[stream.consume(1)]
    while (tag := (yield from stream.until((BACKSLASH, end), sink))) is BACKSLASH:
        if escape := (yield from stream.take(ESCAPE)):
            sink(ESCAPES[escape[0][1]])
        elif escape := (yield from stream.take(UNICODE)):
            low = (
                (yield from stream.take(LOW_SURROGATE)) if 0xD800 <= int(escape[0][2:], 16) < 0xDC00 else None
            )
            units = bytes.fromhex(escape[0][2:] + (low[0][2:] if low else ""))
            sink(units.decode("utf-16-be", errors="replace"))
        else:  # a regex or a Windows path, written without doubling
            sink(stream.consume(1))
    stream.check()
    stream.consume(tag is end)


def repair(text: str) -> str | None:
    """Rewrites `text` as valid JSON; None if it holds more than one value."""
    parts: list[str] = []
    whole = False

    def parser(stream: Stream) -> Reading[None]:
        nonlocal whole
        yield from read_value(stream, parts.append)
        whole = (yield from stream.visible()) == ENDED

    Stream(parser).push(text + ENDED)
    return "".join(parts) if whole else None
