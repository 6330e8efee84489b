"""Parses tool calls written as XML-like markup, the format of Qwen3-Coder and Qwen3.5:

<tool_call>
<function=weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>

Nothing in a value is escaped, so a tag ends one only if what follows it makes sense.
"""

import json
import logging
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from hybrid.request import Json
from hybrid.text.parse import loose_json
from hybrid.text.parse.loose_json import escaping, quoted
from hybrid.text.parse.stream import (
    AT_END,
    AT_LAST,
    CUT_OFF,
    ENDED,
    LAST,
    SPACE,
    THE_END,
    Reading,
    Sink,
    Stream,
    Tag,
)
from hybrid.text.parse.values import Parameter, Signature, as_list, declared_properties, resolve

log = logging.getLogger("hybrid")

OPENING, CLOSING = "<tool_call>\n<function=", "</function>\n</tool_call>"
STARTS = (Tag("<tool_call>"), Tag("<function", re.compile("[= ]")))
LOOKAHEAD = 2000  # characters after a call's closing tags in which the value may turn out to go on
SHORT = 200  # characters of a value that are held to find its type

NEWLINE = re.compile(r"\n?")
NAME = (re.compile("[=: ]"), re.compile(rf"([^<>\n{LAST}]{{1,200}})"), re.compile(r"[>\n]"))
FUNCTION = Tag("<function", *NAME)
WRAPPED_FUNCTION = Tag("<tool_call>", SPACE, re.compile("<?"), "function", *NAME)
PARAMETER = Tag(SPACE, "<parameter", *NAME)
CLOSERS = (
    Tag(SPACE, "</func", re.compile(rf"[^<>\n{LAST}]{{0,200}}"), ">", SPACE, "</tool_call>"),
    Tag(SPACE, "</function>"),
    Tag(SPACE, "</tool_call>"),
)
JSON_BODY = Tag(SPACE, "{")
NEXT_CALL = Tag(SPACE, "<tool_call>", SPACE, "<function=")
# The output ends here, perhaps part of the way through a tag.
NO_MORE = (Tag(SPACE, AT_LAST), Tag(SPACE, "<", re.compile(rf"[^<>\s{LAST}]{{0,200}}"), AT_LAST))

FRAME, CRLF = Tag("\n"), Tag("\r\n")
EXACT_END = Tag("\n</parameter>\n")
VALUE_END = Tag(NEWLINE, "</parameter>")
MISSPELT_END = Tag("\n</param", re.compile("[a-z ]{0,8}"), re.compile(">|(?=\n)"))
LINE_PARAMETER = Tag("\n<parameter", *NAME)
QUOTED_CALL = Tag("<function=", *NAME[1:], "\n<parameter=")
QUOTED_EMPTY_CALL = Tag("<function=", *NAME[1:], "\n</function>")
FUNCTION_END = Tag(NEWLINE, "</function>")
CALL_END = Tag(NEWLINE, "</tool_call>", SPACE, AT_END)
BROKEN_END = Tag("\n</", re.compile("[a-z]{0,9}"), re.compile(f"(?={CUT_OFF})"))
LATER_END, LATER_CALL = Tag("\n</parameter>"), Tag("<function=")
ENDS = (VALUE_END, MISSPELT_END, LINE_PARAMETER, FUNCTION_END, CALL_END, BROKEN_END)
MARKS = (*ENDS, QUOTED_CALL, QUOTED_EMPTY_CALL)

MAX_PARAMETERS = 64  # bits in a grammar rule's argument
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
}


def name_in(tag: re.Match[str]) -> str:
    """Extracts the name from a tag that has `=x`, `="x"` or ` name="x"`."""
    return re.sub(r"\A\s*(name\s*)?=", "", tag[1]).strip(" \t\r\"'")


def announce(stream: Stream, declared: Container[str]) -> Reading[str | None]:
    """Returns the name of the function that is called here, if one is. Consumes nothing."""
    head = yield from stream.peek(WRAPPED_FUNCTION, FUNCTION)
    if not head or not (yield from stream.peek(PARAMETER, *CLOSERS, JSON_BODY, *NO_MORE, at=head.end())):
        return None
    name, wrapped = name_in(head), head.re is WRAPPED_FUNCTION.whole
    if (yield from stream.peek(*NO_MORE, at=head.end())) and not (wrapped and name in declared):
        return None
    return name if name in declared or (wrapped and re.fullmatch(r"[\w.:-]+", name)) else None


def read_call(stream: Stream, signature: Signature, write: Sink, exact: bool) -> Reading[None]:
    """Consumes the announced call, writing its arguments as a JSON object. `exact`: a grammar wrote it."""
    yield from stream.take(WRAPPED_FUNCTION, FUNCTION)
    if (yield from stream.peek(JSON_BODY)):
        yield from loose_json.read_value(stream, write)
        yield from stream.take(*CLOSERS, *NO_MORE)
        return
    unseen, separator = set(signature.properties), ""
    write("{")
    while tag := (yield from stream.take(PARAMETER)):
        name = tag[1] if tag[1] in signature.properties else name_in(tag)
        unseen.discard(name)
        write(f"{separator}{quoted(name)}: ")
        separator = ", "
        frame = (yield from stream.take(FRAME, CRLF)) if tag[0].endswith(">") else None
        if exact:
            yield from read_exact_value(stream, signature, name, write)
        else:
            value = Value(parameter := signature.parameter(name), write)
            sink = without_last_return(value.feed) if frame and frame.re is CRLF.whole else value.feed
            yield from read_value(stream, unseen, "string" in parameter.types, sink)
            value.close()
            yield from stream.take(VALUE_END)  # written twice
    if not (yield from stream.take(*CLOSERS)):
        yield from stream.take(*NO_MORE)
        stream.check()
    elif (yield from stream.peek(NO_MORE[1])):
        yield from stream.take(NO_MORE[1])
    write("}")


def without_last_return(sink: Sink) -> Sink:
    """Wraps a sink to drop a value's last carriage return, which belongs to the CRLF that frames it."""
    held = ""

    def feed(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\r" * text.endswith("\r")
        sink(text.removesuffix("\r"))

    return feed


def read_value(stream: Stream, unseen: Container[str], is_text: bool, sink: Sink) -> Reading[None]:
    """Consumes a value and its closing tag, or stops at what shows that the tag was left out."""
    quoting = False  # the value holds a call of its own, as a file of documentation may
    while (mark := (yield from stream.until(MARKS, sink))) is not THE_END:
        tag = yield from stream.peek(mark)
        assert tag
        certain = not is_text and tag[0].startswith("\n")  # JSON has no line break inside a string
        if mark in (VALUE_END, MISSPELT_END) and (
            certain or (yield from is_end(stream, tag.end(), unseen, quoting))
        ):
            stream.consume(tag.end())
            return
        if mark is LINE_PARAMETER and not quoting and name_in(tag) in unseen:
            return
        if mark is FUNCTION_END and not quoting:
            last = yield from stream.peek(CLOSERS[0])
            if (last or (yield from stream.peek(NO_MORE[0], at=tag.end()))) and (
                yield from is_end(stream, 0, unseen, False)
            ):
                return
        if mark is CALL_END and not quoting:
            return
        text = stream.consume(tag.end() - (mark is LINE_PARAMETER))
        sink("" if mark is BROKEN_END else text)
        quoting = mark is QUOTED_CALL or (quoting and mark is not FUNCTION_END)
    stream.check()


def is_end(stream: Stream, at: int, unseen: Container[str], quoting: bool) -> Reading[bool]:
    """Returns whether what stands at this offset may follow a value."""
    closer = yield from stream.peek(*CLOSERS, at=at)
    if (yield from stream.peek(*NO_MORE, at=closer.end() if closer else at)):
        return True
    if quoting:
        return False
    if closer:
        return not (yield from goes_on(stream, at))
    if following := (yield from stream.peek(PARAMETER, at=at)):  # <parameter name="x"> is also common XML
        return "<parameter=" in following[0] or name_in(following) in unseen
    return bool((yield from stream.peek(NEXT_CALL, at=at)))


def goes_on(stream: Stream, at: int) -> Reading[bool]:
    """Returns whether this offset lies in a value that is yet to be closed."""
    _, tag = yield from stream.find((LATER_END, LATER_CALL), at + LOOKAHEAD, at)
    return tag is LATER_END


def read_exact_value(stream: Stream, signature: Signature, name: str, write: Sink) -> Reading[None]:
    if bare_text(signature.properties.get(name, [None])[0], signature.schema) is None:
        yield from loose_json.read_value(stream, write)
    else:
        value = Value(signature.parameter(name), write)
        yield from stream.until((EXACT_END,), value.feed)
        stream.check()
        value.close()
    yield from stream.take(EXACT_END, *NO_MORE)


class Value:
    """Writes a value's text as JSON: as it comes once its type is plain, otherwise at its end."""

    def __init__(self, parameter: Parameter, write: Sink) -> None:
        self._parameter, self._write = parameter, write
        self._held: list[str] = []
        self._size = 0
        self._sink: Sink = self._held.append
        self._finish: Callable[[], object] = lambda: write(parameter.json("".join(self._held)))
        if parameter.types == {"string"}:
            self._stream_string()

    def feed(self, text: str) -> None:
        self._sink(text)
        was_short, self._size = self._size <= SHORT, self._size + len(text)
        if was_short and self._size > SHORT and self._held:
            first = "".join(self._held)[:SHORT].lstrip()[:1]
            if "string" not in self._parameter.types and self._parameter.takes(first):
                self._stream_container()
            elif "string" in self._parameter.types and not self._parameter.takes(first):
                self._stream_string()

    def close(self) -> None:
        self._finish()

    def _stream_string(self) -> None:
        self._write('"')
        self._sink, self._finish = escaping(self._write), lambda: self._write('"')
        self._sink("".join(self._held))

    def _stream_container(self) -> None:
        def parser(stream: Stream) -> Reading[None]:
            yield from loose_json.read_value(stream, self._write)
            if (yield from stream.visible()) != ENDED:
                log.warning("dropped the text that followed the JSON in a tool call's argument")

        inner = Stream(parser)
        self._sink, self._finish = inner.push, lambda: inner.push(ENDED)
        self._sink("".join(self._held))


def lark(rule: str, name: str, schema: Json, options: Json) -> str:
    """Writes the Lark rules for what lies between OPENING and CLOSING in a call with these arguments."""
    head, properties = quoted(f"{name}>\n"), declared_properties(schema)
    if (  # only as one JSON object can these arguments be held to the schema
        properties is None
        or len(properties) > MAX_PARAMETERS
        or not all(
            re.fullmatch(NAME[1], key) and isinstance(each, Mapping) for key, each in properties.items()
        )
    ):
        return f'{rule}: {head} %json {json.dumps({**schema, **options})} "\\n"\n'
    if not properties:
        return f"{rule}: {head}\n"

    # The rule's argument has a bit for each parameter written, so that they come once each, in any order.
    bits = [f"bit_set({index})" for index, key in enumerate(properties) if key in schema.get("required", ())]
    rules = f'{rule}: {head} {rule}_rest::0x0\n{rule}_rest::_ : "" %if {all_of(bits)}\n'
    for index in range(len(properties)):
        rules += f"  | {rule}_{index} {rule}_rest::set_bit({index}) %if bit_clear({index})\n"
    end = quoted("\n</parameter>\n")
    for index, (key, value) in enumerate(properties.items()):
        rules += f"{rule}_{index}: {quoted(f'<parameter={key}>' + chr(10))} "
        if (text := bare_text(value, schema)) is not None:
            rules += f"{rule.upper()}_{index}\n{rule.upper()}_{index}: ({text}) {end}\n"
        else:
            rules += f"%json {json.dumps({**standalone(value, schema), **options})} {end}\n"
    return rules


def all_of(conditions: list[str]) -> str:
    if len(conditions) < 2:
        return conditions[0] if conditions else "true"
    return f"and({all_of(conditions[::2])}, {all_of(conditions[1::2])})"


def bare_text(schema: Any, root: Json, depth: int = 0) -> str | None:
    """Writes a Lark terminal for a string that can follow its schema unquoted; None for other values."""
    if not isinstance(schema, Mapping) or depth > 3:
        return None
    keys, types = schema.keys() - ANNOTATIONS, as_list(schema.get("type"))
    if keys == {"$ref"}:
        return bare_text(resolve(schema["$ref"], root), root, depth + 1)
    if keys == {"anyOf"} and 0 < len(branches := as_list(schema["anyOf"])) <= 8:
        texts = [text for branch in branches if (text := bare_text(branch, root, depth + 1))]
        return " | ".join(texts) if len(texts) == len(branches) else None
    if not all(kind in ("string", "null") for kind in types):
        return None
    if keys - {"type"} in ({"enum"}, {"const"}):
        values = as_list(schema["enum"]) if "enum" in keys else [schema["const"]]
        plain = all(isinstance(value, str) and "</parameter>" not in value for value in values)
        return " | ".join(map(quoted, values)) if values and plain and types != ["null"] else None
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not types or not keys <= {"type", "minLength", "maxLength"} or not f"{least}{most}".isdecimal():
        return None
    text = rf"(/(?s:.{{{least},{most}}})/ & ~/(?s:.*)\n<\/parameter>(?s:.*)/)"
    return " | ".join(text if kind == "string" else '"null"' for kind in types)


def standalone(schema: Json, root: Json) -> Json:
    """Makes a part of `root` a schema of its own, in which its references still hold."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    part, whole = json.loads(json.dumps([schema, inner]).replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return {**part, "$defs": {"root": whole}}
