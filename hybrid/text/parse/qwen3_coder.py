"""Parses tool calls written as XML-like markup, the format of Qwen3-Coder and Qwen3.5:

<tool_call>
<function=weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>

Nothing in a value is escaped, so from its first tag on a value is held until its end is certain.
"""

import re
from collections.abc import Container
from difflib import get_close_matches

from hybrid.text.parse.arguments import read_arguments
from hybrid.text.parse.boundaries import call_end, name_in, value_end
from hybrid.text.parse.buffer import AT_LAST, CUT_OFF, LAST, SPACE, THE_END, Reading, Sink, Tag, TextBuffer
from hybrid.text.parse.loose_json import CONSTANTS, NUMBER, quoted
from hybrid.text.parse.values import Parameter, Signature

OPENING, CLOSING = "<tool_call>\n<function=", "</function>\n</tool_call>"
STARTS = (Tag("<tool_call>"), Tag("<function", re.compile("[= ]")))
SHORT = 200  # characters that are held to find a value's type, or before a value of one line is closed

RETURN = re.compile(r"\r?")
NEWLINE = (RETURN, re.compile(r"\n?"))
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
# The output ends here, perhaps part of the way through a tag.
NO_MORE = (Tag(SPACE, AT_LAST), Tag(SPACE, "<", re.compile(rf"[^<>\s{LAST}]{{0,200}}"), AT_LAST))

FRAME, CRLF = Tag("\n"), Tag("\r\n")
PYTHON_CONSTANTS = (Tag("True"), Tag("False"), Tag("None"))
# A tag that may close a value in place of </parameter>, if the call's markup goes on after it.
ANY_CLOSER = (*NEWLINE, "<", re.compile(r"[\\/ ]{1,3}"), re.compile(r"[\w. -]{1,64}"), ">", SPACE)
MISNAMED_CLOSER = re.compile(r"\r?\n?(?:<[\\/ ]+([\w.-]+) ?>|<parameter ?/?>)\s*\Z")
CLOSER_NAMES = ("parameter", "param", "argument", "arg", "arg_value", "value")
DOUBTFUL = (
    *(Tag(*NEWLINE, tag) for tag in ("<parameter", "</param", "<function=", "</func", "</tool_call>")),
    *(Tag(*ANY_CLOSER, after) for after in ("<parameter", "</func", "</tool_call>", AT_LAST)),
    Tag("\n</", re.compile("[a-z]{0,9}"), re.compile(f"(?={CUT_OFF})")),
)
VALUE_END = (*NEWLINE, "</parameter>", SPACE)
NEXT_PARAMETER = Tag(*VALUE_END, "<parameter=", NAME[1], ">")
NEXT_CALL = Tag(*VALUE_END, "</function>", SPACE, "</tool_call>", SPACE, "<tool_call>")

# What ends a string under a grammar. These tags must agree with `TEXT_RULES` in schema/xml_tool_grammar.py.
EXACT_END, INLINE_END = Tag("\n</parameter>\n"), Tag("</parameter>\n")
INNER_TAG, FUNCTION_END = Tag("<parameter", re.compile("[ >]")), Tag("</function>")
QUOTED_HEAD = ("<function=", NAME[1], ">", re.compile(r"[ \t\r\n>#]{0,32}"))
QUOTED_CALLS = (Tag(*QUOTED_HEAD, "<parameter="), Tag(*QUOTED_HEAD, "</function>"))


def announce(buffer: TextBuffer, declared: Container[str]) -> Reading[str | None]:
    """Returns the name of the function that is called here, if one is. Consumes nothing."""
    head = yield from buffer.peek(WRAPPED_FUNCTION, FUNCTION)
    if not head or not (yield from buffer.peek(PARAMETER, *CLOSERS, JSON_BODY, *NO_MORE, at=head.end())):
        return None
    name, wrapped = name_in(head[1]), head.re is WRAPPED_FUNCTION.whole
    if (yield from buffer.peek(*NO_MORE, at=head.end())) and not (wrapped and name in declared):
        return None
    return name if name in declared or (wrapped and re.fullmatch(r"[\w.:-]+", name)) else None


def read_call(buffer: TextBuffer, signature: Signature, write: Sink, exact: bool) -> Reading[None]:
    """Consumes the announced call, writing its arguments as a JSON object. `exact`: a grammar wrote it."""
    yield from buffer.take(WRAPPED_FUNCTION, FUNCTION)
    if (yield from buffer.take(JSON_BODY)):
        yield from read_arguments(buffer, signature, write)
        yield from buffer.take(*CLOSERS, *NO_MORE)
        return
    seen: set[str] = set()
    write("{")
    while tag := (yield from buffer.take(PARAMETER)):
        name = tag[1] if tag[1] in signature.properties else name_in(tag[1])
        write(f"{', ' * bool(seen)}{quoted(name)}: ")
        seen.add(name)
        frame = (yield from buffer.take(FRAME, CRLF)) if tag[0].endswith(">") else None
        if (notation := signature.notations.get(name)) == "json":
            yield from read_json(buffer, write)
            continue
        value = Value(name, signature.parameter(name), write)
        if exact:
            yield from read_exact_value(buffer, value.feed, notation != "plain")
        else:
            yield from read_value(buffer, signature, seen, value, frame[0] if frame else "\n")
        value.close()
    if not (yield from buffer.take(*CLOSERS)):
        yield from buffer.take(*NO_MORE)
        buffer.check()
    elif (yield from buffer.peek(NO_MORE[1])):
        yield from buffer.take(NO_MORE[1])
    write("}")


def read_value(
    buffer: TextBuffer, signature: Signature, seen: Container[str], value: "Value", frame: str
) -> Reading[None]:
    """Consumes a value and its closing tag. `frame` is the line break that the markup puts around values."""
    if (yield from buffer.until(DOUBTFUL, value.feed)) is THE_END:
        buffer.check()
        return
    # A value that is not a file's text may be closed early, so that a long one after it can stream.
    early = not (value.is_text and value.has_lines) and (yield from buffer.peek(NEXT_PARAMETER, NEXT_CALL))
    if early and not value.is_text:
        end = early[0].index("<")
        resume = end + len("</parameter>")
    elif early and (yield from buffer.wait_for(SHORT)):
        text = buffer.text[:SHORT] + CUT_OFF
        end, resume = value_end(text, *call_end(text), signature, seen, value.is_text)
    else:
        end = resume = len(buffer.text)
    if not early or end > len("\r\n"):
        yield from buffer.wait_for()
        ending, cuts = call_end(buffer.text, buffer.consumed > buffer.settled)
        if ending:
            buffer.settled = min(buffer.settled, buffer.consumed + ending.end())
        end, resume = value_end(buffer.text, ending, cuts, signature, seen, value.is_text)
    text = buffer.consume(resume)[:end]
    if end == resume:  # there was no </parameter>
        text = value.without_closer(text)
    value.feed(text.removesuffix(frame if text.endswith(frame) else "\n"))
    buffer.check()


def read_exact_value(buffer: TextBuffer, sink: Sink, may_quote: bool) -> Reading[None]:
    """Consumes text that was written under a grammar, and its closing tag."""
    ends: tuple[Tag, ...] = (EXACT_END, INLINE_END)
    inner = (*QUOTED_CALLS, INNER_TAG) if may_quote else ()
    while (tag := (yield from buffer.until((*ends, *inner), sink))) in inner:
        ends = (EXACT_END,)
        sink(buffer.consume(1))
        if tag in QUOTED_CALLS:
            yield from buffer.until((FUNCTION_END,), sink)
    buffer.check()
    yield from buffer.take(*ends)


def read_json(buffer: TextBuffer, write: Sink) -> Reading[None]:
    """Consumes a value that a grammar holds to JSON or to one of Python's constants, and its closing tag."""
    if constant := (yield from buffer.take(*PYTHON_CONSTANTS)):
        write(CONSTANTS[constant[0]])
    yield from buffer.until((EXACT_END, DOUBTFUL[-1]), write)
    yield from buffer.take(EXACT_END, *NO_MORE)
    buffer.check()


class Value:
    """Writes a value's text as JSON: as it comes once it can only be a string, otherwise at its end."""

    def __init__(self, name: str, parameter: Parameter, write: Sink) -> None:
        self.is_text, self.has_lines = "string" in parameter.types, False
        self._name, self._parameter, self._write = name, parameter, write
        self._fed: list[str] = []
        self._held: str | None = ""
        if parameter.types == {"string"}:
            self._start_string()

    def feed(self, text: str) -> None:
        self.has_lines |= "\n" in text
        self._fed.append(text)
        if self._held is None:
            self._write(quoted(text)[1:-1])
            return
        self._held += text
        if self.is_text and len(self._held) > SHORT:
            first = self._held[:SHORT].lstrip()[:1]
            if first and not self._parameter.takes(first) and not NUMBER.fullmatch(self._held[:SHORT]):
                self._start_string()

    def without_closer(self, rest: str) -> str:
        """Drops a tag such as </city> or </argument> from the value's end, unless the value opened it."""
        if not (tag := MISNAMED_CLOSER.search(rest, max(0, len(rest) - SHORT))):
            return rest
        name, before = tag[1] or "parameter/", rest[: tag.start()]
        closes = name == self._name or get_close_matches(name.lower(), CLOSER_NAMES, cutoff=0.8)
        return f"{before}\n" if closes and f"<{name}" not in "".join([*self._fed, before]) else rest

    def close(self) -> None:
        self._write('"' if self._held is None else self._parameter.json(self._held))

    def _start_string(self) -> None:
        self._write(quoted(self._held or "")[:-1])
        self._held = None
