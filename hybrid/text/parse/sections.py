"""Parses a reply into its sections: reasoning, then answer text and tool calls."""

import re
from dataclasses import replace
from typing import Any

from hybrid.events import Piece, Reasoning, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Request
from hybrid.text.parse import hermes, qwen3_coder
from hybrid.text.parse.stops import Stops
from hybrid.text.parse.stream import CUT_OFF, ENDED, LAST, SPACE, THE_END, CutOff, Reading, Sink, Stream, Tag
from hybrid.text.parse.values import Signature
from hybrid.text.tools import Tools, is_constrained

# A format is a module with OPENING, CLOSING, STARTS, `announce`, `read_call` and `lark`.
TOOL_PARSERS: dict[str, Any] = {"qwen3_coder": qwen3_coder, "hermes": hermes}
LOOKAHEAD = 2000  # characters after a call's start in which it may turn out to be a quotation

OPENINGS = {name: Tag(form.OPENING) for name, form in TOOL_PARSERS.items()}
THINK = Tag(SPACE, "<think>", re.compile(r"\n|(?=<)"))
THINK_END = Tag("</think>")
THINK_END_OF_LINE = Tag("</think>", re.compile(rf"[\n{LAST}]"))
LATE_THINK_END = Tag(SPACE, "</think>")
ANSWER_FOLLOWS = Tag("\n</think>", SPACE, re.compile(rf"[^\s{LAST}]"))
CALL = Tag("<tool_call>")
FENCE = Tag("```")
NEWLINE = Tag("\n")
BLANKS = Tag(re.compile("[ \t]{0,64}"), re.compile("(?=[^ \t])"))
VISIBLE = Tag(re.compile(r"\S"))
GAP = "\n\n"  # between </think> and the answer


class ReplyParser:
    """Turns one choice's text into pieces, the same ones however it is chunked.

    `in_reasoning` and `in_tool_call` say where the text fed so far ends. `stop` is the stop string that
    matched and `calls` the number of finished calls. Once `done`, further text is ignored. `closed_by` is
    the text from the tag that ended the reasoning onwards, which a grammar's matcher starts from.
    Whoever ends the reasoning for the model sets `interrupted`, so that the model's own ending is dropped.
    """

    def __init__(self, request: Request, tools: Tools, tool_format: str, in_reasoning: bool) -> None:
        self.in_reasoning = in_reasoning
        self.in_tool_call = False
        self.calls = 0
        self.closed_by = ""
        self.interrupted = False
        self._request = request
        self._tools = tools.callable
        self._exact = is_constrained(request, tools)  # under a grammar, no markup is a slip to mend
        self._format = TOOL_PARSERS[tool_format]
        self._starts = (OPENINGS[tool_format],) if self._exact else self._format.STARTS
        self._stops = Stops(request.stop)
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # white space that is dropped if markup follows it
        self._spoken = False  # this part of the reply has had visible text
        self._line, self._last, self._fenced = "", "\n", False
        self._stream = Stream(self._reply)

    @property
    def stop(self) -> str | None:
        return self._stops.matched

    @property
    def done(self) -> bool:
        return self.stop is not None or (self.calls > 0 and not self._request.parallel_tool_calls)

    def feed(self, text: str) -> list[Piece]:
        self._stream.push(text)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, cut_off: bool) -> list[Piece]:
        """Releases what was held back. A call that is `cut_off` gets no end; any other is closed."""
        return self.feed(CUT_OFF if cut_off else ENDED)

    def _reply(self, stream: Stream) -> Reading[None]:
        if self._request.messages is not None:
            if (self.in_reasoning or not self._exact) and (yield from stream.take(THINK)):
                self.in_reasoning = True
            if self.in_reasoning:
                yield from self._reasoning(stream)
        if not self._tools:
            yield from self._until(stream, (), self._text)
        else:
            try:
                yield from self._answer(stream)
            except CutOff:
                return
        self._emit(Text(self._stops.flush()))

    def _reasoning(self, stream: Stream) -> Reading[None]:
        starts = () if not self._tools else (CALL,) if self._exact else self._starts
        while (tag := (yield from stream.until((THINK_END, *starts), self._prose))) is not THE_END:
            if tag is THINK_END:
                ends = self._last not in " `'\"(" or (
                    not self._exact and (yield from stream.peek(THINK_END_OF_LINE))
                )
            elif self._exact:
                ends = self._last == "\n" and not self._fenced
            else:
                ends = bool((yield from self._announce(stream)))
            if ends:
                self.in_reasoning, self.closed_by = False, stream.text
                self._space, self._spoken, self._line, self._last, self._fenced = [], False, "", "\n", False
                if tag is THINK_END:
                    yield from self._gap(stream)
                return
            self._prose(stream.consume(1))

    def _gap(self, stream: Stream) -> Reading[None]:
        """Consumes </think> and the blank lines after it; under a grammar, only as many as it allows."""
        yield from stream.take(THINK_END)
        if not self._exact:
            yield from stream.take(BLANKS)
        for _ in range(len(GAP) if self._exact else 64):
            if not (yield from stream.take(NEWLINE)):
                break

    def _until(self, stream: Stream, tags: tuple[Tag, ...], sink: Sink) -> Reading[Tag]:
        """Consumes answer text up to one of `tags`, dropping a </think> that follows a forced one."""
        late = (THINK_END_OF_LINE,) if self.interrupted and self._request.constraint is None else ()
        while (tag := (yield from stream.until((*tags, *late), sink))) in late:
            yield from self._gap(stream)
        return tag

    def _answer(self, stream: Stream) -> Reading[None]:
        sink = self._prose if self._request.constraint is None else self._text
        while (yield from self._until(stream, self._starts, sink)) is not THE_END:
            if not (call := (yield from self._announce(stream))):
                sink(stream.consume(1))
                continue
            yield from self._call(stream, *call)
            if self.done:
                return
            if self.closed_by and not self.closed_by.startswith("</think>"):
                yield from stream.take(LATE_THINK_END)
            after: list[str] = []
            yield from stream.until((VISIBLE,), after.append)
            self._space = (self._space or after) if self._spoken else []
            self._line, self._last = "", "\n"
            if stream.text in LAST:
                return
        self._text("".join(self._space))

    def _announce(self, stream: Stream) -> Reading[tuple[str, Any] | None]:
        """Returns the name and format of the call that starts here; None if its markup is only mentioned."""
        if self._last == "`" and not self._exact:
            return None
        self.in_tool_call = True
        # Models that were taught the XML form fall back on the JSON one that they knew before.
        for form in dict.fromkeys([self._format, hermes]):
            if name := (yield from form.announce(stream, self._tools)):
                break
        if name and not self._exact and (yield from self._is_quotation(stream, name)):
            name = None
        self.in_tool_call = bool(name)
        return (name, form) if name else None

    def _is_quotation(self, stream: Stream, name: str) -> Reading[bool]:
        """Returns whether the call that starts here is only quoted.

        It is if it names an undeclared function in mid-line or in the reasoning, or if a code block or the
        reasoning around it goes on to close.
        """
        if name not in self._tools and (self._line or self.in_reasoning):
            return True
        closers = (FENCE,) * self._fenced + (ANSWER_FOLLOWS,) * self.in_reasoning
        at, tag = (yield from stream.find(closers, LOOKAHEAD)) if closers else (0, None)
        if tag not in closers:
            return False
        in_value = stream.text.rfind("<parameter=", 0, at) > stream.text.rfind("</parameter>", 0, at)
        return not (in_value and (yield from qwen3_coder.goes_on(stream, at)))

    def _call(self, stream: Stream, name: str, form: Any) -> Reading[None]:
        if self.done:
            return
        self._emit(Text(self._stops.flush()))
        self._emit(ToolStart(self.calls, name))
        signature = Signature(self._tools.get(name, {}))
        yield from form.read_call(
            stream, signature, lambda text: self._emit(ToolArguments(self.calls, text)), self._exact
        )
        self._emit(ToolEnd(self.calls))
        self.calls += 1
        self.in_tool_call = False

    def _prose(self, text: str) -> None:
        """Emits reasoning or answer text. Trailing white space is held, and dropped if markup follows."""
        *lines, rest = text.split("\n")
        for line in lines:
            self._fenced ^= (self._line + line).lstrip().startswith("```")
            self._line = ""
        self._line, self._last = (self._line + rest).lstrip()[:3], text[-1]

        if visible := text.rstrip():
            whole, self._space = "".join(self._space) + visible, []
            if self.in_reasoning:
                self._emit(Reasoning(whole if self._spoken else whole.lstrip()))
            else:
                self._text(whole)
            self._spoken = True
        if space := text[len(visible) :]:
            self._space.append(space)

    def _text(self, text: str) -> None:
        self._emit(Text(self._stops.feed(text)))

    def _emit(self, piece: Piece) -> None:
        if isinstance(piece, Reasoning | Text | ToolArguments):
            if not piece.text:
                return
            if self._pieces and type(last := self._pieces[-1]) is type(piece) and len(last.text) < 4096:
                self._pieces[-1] = replace(piece, text=last.text + piece.text)
                return
        self._pieces.append(piece)
