"""Reads a call's arguments where they are written as one JSON object.

A string streams for as long as it is valid JSON. From any other point the text is held until the call ends.
"""

import json
import re

from hybrid.text.parse import loose_json
from hybrid.text.parse.buffer import CUT_OFF, LAST, SPACE, THE_END, CutOff, Reading, Sink, Tag, TextBuffer
from hybrid.text.parse.loose_json import quoted
from hybrid.text.parse.values import Signature

HEX = re.compile("[0-9a-fA-F]")
KEY = (SPACE, '"', re.compile(rf'([^"\\\n{LAST}]{{1,200}})'), '"', SPACE, ":")
ANY_MEMBER = Tag(*KEY)
STRING_MEMBER = Tag(*KEY, SPACE, '"')
WORD_MEMBER = Tag(*KEY, SPACE, re.compile(r"([-+.\w]{1,64})"), SPACE, ",")
STRING_END = Tag('"', SPACE, ",", *KEY)
SPECIAL = Tag(re.compile(r'["\\]'))
ESCAPES = (
    Tag("\\", re.compile(r'["\\/bfnrt]')),
    Tag("\\u", re.compile("[dD]"), re.compile("[89abAB]"), HEX, HEX, "\\u", HEX, HEX, HEX, HEX),
    Tag("\\u", HEX, HEX, HEX, HEX),
)
CALL_START = Tag("<tool_call>")
ENDS = (Tag("</tool_call>"), Tag("</function>"), CALL_START)
# What may follow the arguments: the call's other keys, closing braces, and the start of a closing tag.
TAIL = re.compile(
    r"""(\s*,\s*["'](id|type|name)["']\s*:\s*["'][^"'\n]*["'])*(\s*,?\s*\})*\s*(</?[a-z_]*\Z)?"""
)


def read_arguments(buffer: TextBuffer, signature: Signature, write: Sink) -> Reading[None]:
    """Consumes an object from after its opening brace, and writes it as valid JSON."""
    write("{")
    seen: list[str] = []
    opened, raw, sent = "", "", ""  # the key tag of a string that is partly written, and that part
    while (tag := (yield from buffer.peek(STRING_MEMBER, WORD_MEMBER))) and (key := tag[1]) not in seen:
        parameter = signature.parameter(key)
        if tag.re is STRING_MEMBER.whole and "string" not in parameter.types:
            break
        write(f"{', ' * bool(seen)}{quoted(key)}: ")
        seen.append(key)
        buffer.consume(tag.end())
        if tag.re is WORD_MEMBER.whole:
            write(parameter.typed(loose_json.read(tag[2]) or quoted(tag[2])))
            continue
        raw, sent = yield from stream_string(buffer, write)
        if not (yield from buffer.peek(STRING_END)):
            opened = tag[0]
            break
        buffer.consume(buffer.text.index(",") + 1)
        write('"')
        raw = ""

    values, unread = yield from read_members(buffer, opened + raw)
    if values is None:
        values = unreadable(unread, signature)
    else:
        values = {key: signature.parameter(key).typed(text) for key, text in values.items()}
    if opened:
        value = json.loads(values[seen[-1]])
        if isinstance(value, str) and value.startswith(sent):
            write(quoted(value[len(sent) :])[1:])
            del values[seen[-1]]
        else:  # what was sent cannot be taken back, but of two equal keys the later counts
            write('"')
    for index, (key, text) in enumerate(values.items()):
        write(f"{', ' * bool(seen or index)}{quoted(key)}: {text}")
    write("}")


def stream_string(buffer: TextBuffer, write: Sink) -> Reading[tuple[str, str]]:
    """Writes a string up to its first bare quote or unknown escape. Returns that part, raw and decoded."""
    parts: list[tuple[str, str]] = []

    def send(raw: str, text: str) -> None:
        parts.append((raw, text))
        write(quoted(text)[1:-1])

    write('"')
    while True:
        yield from buffer.until((SPECIAL,), lambda text: send(text, text))
        if not (escape := (yield from buffer.take(*ESCAPES))):
            return "".join(raw for raw, _ in parts), "".join(text for _, text in parts)
        send(escape[0], loose_json.string(f'"{escape[0]}"'))


def read_members(buffer: TextBuffer, begun: str = "") -> Reading[tuple[dict[str, str] | None, str]]:
    """Consumes the rest of an object, up to the first closing tag before which it can be read.

    Returns its values as JSON, or else None and its text. `begun` is the part that was consumed already.
    """
    at, depth, first = 0, begun.count("<tool_call>") - begun.count("</tool_call>"), None
    attempts = loose_json.Attempts()
    while True:
        at, tag = yield from buffer.find(ENDS, at=at)
        text, cut_off = begun + buffer.text[:at], buffer.text[at] == CUT_OFF
        if (attempts.allow(text) or tag is THE_END) and (found := loose_json.members(text)):
            values, rest = found
            tail = TAIL.match(rest)
            assert tail
            prose = rest[tail.end() :]
            if not (cut_off and "}" not in rest) and not re.search(r'["}\]]|\A,', prose):
                buffer.consume(at - len(prose))
                return values, ""
        if first is None and depth <= 0 and tag in ENDS[:2]:
            first = at
        if tag is THE_END or (attempts.spent and first is not None):
            if first is None and cut_off:
                raise CutOff
            return None, begun + buffer.consume(at if first is None else first)
        depth += (tag is CALL_START) - (tag is ENDS[0])
        at += 1


def unreadable(text: str, signature: Signature) -> dict[str, str]:
    """Hands over the text of members that cannot be read, in a type that their tool will refuse."""
    head = ANY_MEMBER.whole.match(text) or re.match(r"""\s*["']?([\w-]+)["']?\s*:""", text)
    key, raw = (head[1], text[head.end() :]) if head else ("arguments", text)
    raw = raw.strip().removesuffix("}").rstrip().removesuffix("}").rstrip()
    return {key: f"[{quoted(raw)}]" if "string" in signature.parameter(key).types else quoted(raw)}
