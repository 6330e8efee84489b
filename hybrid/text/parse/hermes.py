"""Parses tool calls written as JSON, the format of Hermes, Qwen2.5 and Qwen3:

<tool_call>
{"name": "weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

import json
import re
from collections.abc import Container

from hybrid.request import Json
from hybrid.text.parse import loose_json
from hybrid.text.parse.loose_json import OPENERS, QUOTES, escaping, quoted
from hybrid.text.parse.stream import AT_END, ENDED, LAST, SPACE, Reading, Sink, Stream, Tag
from hybrid.text.parse.values import Signature

OPENING, CLOSING = '<tool_call>\n{"name": "', "\n</tool_call>"
STARTS = (Tag("<tool_call>"),)
ARGUMENT_KEYS = ("arguments", "parameters")
MAX_UNNAMED = 100_000  # characters held while waiting for a name that follows the arguments

QUOTE = re.compile("[\"']?")
NAME = re.compile(rf"""(?:([^\s<>"',}}{LAST}]{{1,128}}))""")
OBJECT = Tag("<tool_call>", SPACE, "{")
NAMED = (SPACE, QUOTE, "name", QUOTE, SPACE, ":", SPACE, QUOTE, NAME, QUOTE, SPACE)
NAME_FIRST = [Tag(*NAMED, ",", SPACE, QUOTE, key, QUOTE, SPACE, ":") for key in ARGUMENT_KEYS]
OBJECT_END = (Tag("}", SPACE, "</tool_call>"), Tag("}", SPACE, AT_END))
CALL_END = Tag(SPACE, re.compile(r"\}{0,4}"), SPACE, "</tool_call>")
CUT_SHORT = Tag(
    SPACE, re.compile(r"\}{0,4}"), SPACE, re.compile(r"(?:</?[tolca_]{0,9})?"), re.compile(f"(?=[{LAST}])")
)


def announce(stream: Stream, declared: Container[str]) -> Reading[str | None]:
    """Returns the name of the function that is called here, if one is. Consumes nothing."""
    if not (start := (yield from stream.peek(OBJECT))):
        return None
    if named := (yield from stream.peek(*NAME_FIRST, at=start.end())):
        return named[1]
    end, tag = yield from stream.find((*OBJECT_END, OBJECT), MAX_UNNAMED, start.end())
    text = loose_json.repair(stream.text[start.end() - 1 : end + 1]) if tag in OBJECT_END else None
    call = json.loads(text or "{}", parse_int=float)
    plain = isinstance(name := call.get("name"), str) and call.keys() <= {
        "name",
        "id",
        "type",
        *ARGUMENT_KEYS,
    }
    return name if plain and name else None


def read_call(stream: Stream, signature: Signature, write: Sink, exact: bool) -> Reading[None]:
    """Consumes the announced call, writing its arguments as a JSON object."""
    written = False

    def discard(text: str) -> None:
        pass

    def member(key: str) -> Reading[None]:
        nonlocal written
        first = yield from stream.visible()
        if key not in ARGUMENT_KEYS or written or first not in "{" + QUOTES:
            yield from loose_json.read_value(stream, discard)
        elif first == "{":
            written = True
            yield from read_arguments(stream, signature, write)
        elif (text := (yield from loose_json.read_text(stream)).strip()).startswith("{"):  # encoded twice
            written = True
            Stream(lambda inner: read_arguments(inner, signature, write)).push(text + ENDED)

    stream.consume(stream.text.index("{"))
    yield from loose_json.read_object(stream, discard, member)
    write("" if written else "{}")
    yield from stream.take(CALL_END, CUT_SHORT)


def read_arguments(stream: Stream, signature: Signature, write: Sink) -> Reading[None]:
    def member(key: str) -> Reading[None]:
        parameter, first = signature.parameter(key), (yield from stream.visible())
        is_text = parameter.types - {"null"} == {"string"}
        if first in OPENERS and is_text:
            write('"')
            yield from loose_json.read_value(stream, escaping(write))
            write('"')
        elif first in OPENERS or (first in QUOTES and "string" in parameter.types):
            yield from loose_json.read_value(stream, write)
        else:
            word = yield from loose_json.read_text(stream)
            write("null" if word == "null" else parameter.json(word))

    yield from loose_json.read_object(stream, write, member)


def lark(rule: str, name: str, schema: Json, options: Json) -> str:
    """Writes the Lark rule for what lies between OPENING and CLOSING in a call with these arguments."""
    head = quoted(f'{name}", "arguments": ')
    return f'{rule}: {head} %json {json.dumps({**schema, **options})} "}}"\n'
