"""Parses tool calls written as JSON, the format of Hermes, Qwen2.5 and Qwen3:

<tool_call>
{"name": "weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

import json
import re
from collections.abc import Container

from hybrid.text.parse import loose_json
from hybrid.text.parse.arguments import read_arguments
from hybrid.text.parse.buffer import CUT_OFF, ENDED, LAST, SPACE, THE_END, Reading, Sink, Tag, TextBuffer
from hybrid.text.parse.values import Signature

OPENING, CLOSING = '<tool_call>\n{"name": "', "\n</tool_call>"
STARTS = (Tag("<tool_call>"),)
ARGUMENT_KEYS = ("arguments", "parameters")

QUOTE = re.compile("[\"']?")
NAME = re.compile(rf"""([^\n<>"'{LAST}]{{1,128}})""")
OBJECT = Tag("<tool_call>", SPACE, "{")
NAMED = ("<tool_call>", SPACE, "{", SPACE, QUOTE, "name", QUOTE, SPACE, ":", SPACE, QUOTE, NAME, QUOTE, SPACE)
NAME_FIRST = [Tag(*NAMED, ",", SPACE, QUOTE, key, QUOTE, SPACE, ":", SPACE, "{") for key in ARGUMENT_KEYS]
CALL_END = Tag("</tool_call>")


def announce(buffer: TextBuffer, declared: Container[str]) -> Reading[str | None]:
    """Returns the name of the function that is called here, if one is. Consumes nothing."""
    if named := (yield from buffer.peek(*NAME_FIRST)):
        return named[1]
    call = yield from whole_call(buffer)
    return call[0] if call else None


def read_call(buffer: TextBuffer, signature: Signature, write: Sink, exact: bool) -> Reading[None]:
    """Consumes the announced call, writing its arguments as a JSON object."""
    if (yield from buffer.take(*NAME_FIRST)):
        yield from read_arguments(buffer, signature, write)
    elif call := (yield from whole_call(buffer)):
        buffer.consume(call[2])
        TextBuffer(lambda inner: read_arguments(inner, signature, write)).push(call[1][1:] + ENDED)
    yield from buffer.take(CALL_END)


def whole_call(buffer: TextBuffer) -> Reading[tuple[str, str, int] | None]:
    """Returns the name, arguments and length of a call that cannot stream, such as one whose name is last."""
    if not (start := (yield from buffer.peek(OBJECT))):
        return None
    at, tag, found, attempts = start.end() - 1, None, None, loose_json.Attempts()
    while not (found or tag is THE_END or attempts.spent):
        at, tag = yield from buffer.find((CALL_END,), at=at + 1)
        text = buffer.text[start.end() : at]
        found = loose_json.members(text) if attempts.allow(text) else None
    if not found or found[1].strip("} \r\n") or buffer.text[at] == CUT_OFF:
        return None
    call = found[0]
    given = [call[key] for key in ARGUMENT_KEYS if call.get(key, "null") not in ("null", '""')] or ["{}"]
    name = json.loads(call.get("name", "null"))
    arguments = loose_json.read(json.loads(given[0])) if given[0][0] == '"' else given[0]  # encoded twice
    plain = len(given) == 1 and call.keys() <= {"name", "id", "type", *ARGUMENT_KEYS}
    if plain and name and isinstance(name, str) and arguments and arguments[0] == "{":
        return name, arguments, at
    return None
