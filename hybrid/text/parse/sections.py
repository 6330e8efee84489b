"""Parses a reply into its sections: reasoning, then answer text and tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hybrid.events import Piece, Reasoning, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Request
from hybrid.text.parse import hermes, qwen3_coder
from hybrid.text.parse.buffer import CUT_OFF, ENDED, LAST, SPACE, THE_END, CutOff, Reading, Tag, TextBuffer
from hybrid.text.parse.quoting import MarkdownTracker, closes_open_fence
from hybrid.text.parse.stops import Stops
from hybrid.text.parse.values import Signature
from hybrid.text.schema.xml_tool_grammar import notations
from hybrid.text.tools import Tools

# A format is a module with OPENING, CLOSING, STARTS, `announce` and `read_call`.
TOOL_PARSERS: dict[str, Any] = {"qwen3_coder": qwen3_coder, "hermes": hermes}

OPENINGS = {name: Tag(form.OPENING) for name, form in TOOL_PARSERS.items()}
THINK = Tag(SPACE, "<think>", re.compile(r"(?=[\r\n<\w])"))
THINK_END = Tag("</think>")
THINK_END_OF_LINE = Tag("</think>", re.compile(rf"[\n{LAST}]"))
CLOSING_TAG = Tag("</", re.compile(r"([\w:.-]{1,128})"), re.compile("/?"), ">")
MARKUP_NAMES = re.compile(r"(?i)think\Z|(.*:)?(func|tool|call|invo|param|arg)")  # and as they are misspelt
CALL_MARKS = re.compile(
    r"(?P<start><function=[^<>\n]+>|<tool_call>\s*\{)|(?<![`'\"])</function>|\}\s*</tool_call>"
)
AFTER_CALL = re.compile(r"\s*(</?(tool|func)\w*>\s*)*(<[^>]*)?")  # nothing but more markup
NEWLINE = Tag(re.compile("\r?"), "\n")
BLANKS = Tag(re.compile("[ \t]{0,64}"), re.compile("(?=[^ \t])"))
VISIBLE = Tag(re.compile(r"\S"))
MENTIONING = tuple(" `'\"(")  # a tag that follows one of these in its line is being talked about
GAP = "\n\n"  # between </think> and the answer


class ReplyParser:
    """Turns one choice's text into pieces, the same ones however it is chunked.

    `in_reasoning` says where the text fed so far ends. `stop` is the stop string that matched and `calls`
    the number of finished calls. Once `done`, further text is ignored. `closed_by` is the text from the tag
    that ended the reasoning onwards, which a grammar's matcher starts from. `fits` says whether that grammar
    allows some calls, for those that were written where it did not bind.
    """

    def __init__(
        self,
        request: Request,
        tools: Tools,
        tool_format: str,
        in_reasoning: bool,
        fits: Callable[[str], bool] | None = None,
        ends: Sequence[str] = (),
    ) -> None:
        self.in_reasoning = in_reasoning
        self.calls = 0
        self.closed_by = ""
        self._request, self._tools, self._tool_format, self._fits = request, tools, tool_format, fits
        self._exact = tools.constrained  # under a grammar, no markup is a slip to mend
        self._is_prose = request.messages is not None and request.constraint is None
        self._bound = request.constraint is not None or tools.required  # from the answer's first character
        self._format = TOOL_PARSERS[tool_format]
        starts = (OPENINGS[tool_format],) if self._exact else self._format.STARTS
        self._starts: tuple[Tag, ...] = starts if tools.callable else ()
        self._stops = Stops([*request.stop, *ends])
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # white space that is dropped if markup follows it
        self._spoken = False  # this part of the reply has had visible text
        self._markdown = MarkdownTracker()
        self._in_doubt = False  # the buffer starts at a call that may be only quoted
        self._last_calls: int | None = None  # the offset of the calls that no text has followed yet
        self._is_trial = False
        self._starts_in_reasoning = in_reasoning
        self._fed: list[str] = []
        self._buffer = TextBuffer(self._reply)

    @property
    def stop(self) -> str | None:
        return self._stops.matched if self._stops.matched in self._request.stop else None

    @property
    def stopped(self) -> bool:
        """Whether a stop string or one of `ends` has matched."""
        return self._stops.matched is not None

    @property
    def done(self) -> bool:
        return self.stopped or (self.calls > 0 and not self._request.parallel_tool_calls)

    @property
    def quoting(self) -> bool:
        """Whether the answer is in a code block or quotation, where a grammar must leave markup alone."""
        return self._is_prose and self._markdown.quoting

    @property
    def may_be_calling(self) -> bool:
        """Whether the reasoning has come to a call, and no words have followed that yet."""
        text = self._buffer.text
        if not self._in_doubt:
            return text.startswith(("<tool_call>", "<function"))
        end = max((mark.end() for mark in CALL_MARKS.finditer(text)), default=0)
        return not end or open_calls(text) > 0 or bool(AFTER_CALL.fullmatch(text, end))

    def would_end_in_reasoning(self) -> bool:
        """Returns whether a reply that ended here would have no answer or call after its reasoning."""
        if not self.in_reasoning:
            return False
        trial = ReplyParser(
            self._request, self._tools, self._tool_format, self._starts_in_reasoning, self._fits
        )
        trial.feed("".join(self._fed) + ENDED)
        return trial.in_reasoning

    def feed(self, text: str) -> list[Piece]:
        self._fed.append(text)
        self._buffer.push(text)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, cut_off: bool) -> list[Piece]:
        """Releases what was held back. A call that is `cut_off` gets no end; any other is closed."""
        return self.feed(CUT_OFF if cut_off else ENDED)

    def _reply(self, buffer: TextBuffer) -> Reading[None]:
        if self._request.messages is not None:
            if (self.in_reasoning or not self._bound) and (yield from buffer.take(THINK)):
                self.in_reasoning = True
            if self.in_reasoning:
                yield from self._reasoning(buffer)
        try:
            yield from self._answer(buffer)
        except CutOff:
            return
        self._emit(Text(self._stops.flush()))

    def _reasoning(self, buffer: TextBuffer) -> Reading[None]:
        """Consumes the reasoning. Calls at its very end are left for the answer, if no other follows."""
        while (tag := (yield from buffer.until((THINK_END, *self._starts), self._thought))) is not THE_END:
            if tag is THINK_END:
                if (yield from self._closes_reasoning(buffer, 0)):
                    self._leave_reasoning(buffer.text)
                    break
            elif (yield from self._announce(buffer)):
                if (yield from self._call_in_reasoning(buffer)):
                    return
                break
            self._thought(buffer.consume(1))
        self._space, self._spoken, self._markdown = [], False, MarkdownTracker()
        if (yield from buffer.take(THINK_END)):
            yield from self._gap(buffer)

    def _leave_reasoning(self, closed_by: str) -> None:
        self.in_reasoning, self.closed_by = False, closed_by

    def _closes_reasoning(self, buffer: TextBuffer, at: int) -> Reading[bool]:
        if not (at or self._bound) and self._markdown.quoting_reasoning:
            return not (yield from self._is_quoted_end(buffer))
        if not (buffer.text[at - 1] if at else self._markdown.line).endswith(MENTIONING):
            return True
        return not self._bound and bool((yield from buffer.peek(THINK_END_OF_LINE, at=at)))

    def _is_quoted_end(self, buffer: TextBuffer) -> Reading[bool]:
        """Returns whether this </think> belongs to a <think> in a fenced block, and is not the real one.

        It does if the real one follows, or if the block is closed. Else the reply's end decides.
        """
        at, depth = 0, 0
        while True:
            start = at
            at, tag = yield from buffer.find((THINK_END,), at=start + 1)
            if tag is THE_END:
                answer = buffer.text[len("</think>") : at]
                unfit = self._fits and buffer.text[at] == ENDED and not self._fits(answer)
                return closes_open_fence(answer) or bool(unfit)
            depth += buffer.text.count("<think>", start, at)
            if not depth and not buffer.text.endswith(MENTIONING, 0, at):
                return True
            depth = max(0, depth - 1)

    def _call_in_reasoning(self, buffer: TextBuffer) -> Reading[bool]:
        """Consumes the rest of the reasoning, up to any calls that count. Returns whether some do."""
        end = yield from self._quotation_end(buffer, THINK_END)
        after, markdown = end, self._markdown
        if (yield from buffer.peek(THINK_END, at=end)):
            self._leave_reasoning(buffer.text[end:])
            self._markdown = MarkdownTracker()
            after, _ = yield from buffer.find((VISIBLE,), at=end + len("</think>"))
        self._markdown = markdown
        start = self._final_calls(buffer.text[:end]) if buffer.text[after] == ENDED else None
        self._thought(buffer.consume(end if start is None else start))
        if start is not None:
            self.in_reasoning, self._space, self._spoken, self._markdown = False, [], False, MarkdownTracker()
        return start is not None

    def _quotation_end(self, buffer: TextBuffer, closer: Tag) -> Reading[int]:
        """Finds the tag that closes the reasoning or code around this call, or else the reply's end.

        A tag inside a call's arguments is passed over if the call goes on to close. Under a grammar the
        first one counts, since the grammar has to bind what follows it.
        """
        self._in_doubt = True
        at, first, counted, depth = 0, None, 0, 0
        while True:
            at, tag = yield from buffer.find((closer,), at=at + 1)
            if tag is THINK_END and not (yield from self._closes_reasoning(buffer, at)):
                continue
            depth, counted = open_calls(buffer.text[counted:at], depth), at
            inside = depth and not self._exact
            if tag is THE_END or not inside:
                self._in_doubt = False
                return (first or at) if inside else at
            first = first or at

    def _final_calls(self, text: str) -> int | None:
        """Returns the offset of the calls with which `text` ends, if it does and the grammar allows them."""
        if self._is_trial:
            return None
        request = replace(self._request, stop=(), parallel_tool_calls=True)
        trial = ReplyParser(request, self._tools, self._tool_format, False)
        trial._is_trial = True
        trial.feed(text + ENDED)
        start = trial._last_calls
        return None if start is None or (self._fits and not self._fits(text[start:].rstrip())) else start

    def _gap(self, buffer: TextBuffer) -> Reading[None]:
        """Consumes the blank lines after </think>; under a constraint, only as many as it allows."""
        if not self._bound:
            yield from buffer.take(BLANKS)
        for _ in range(len(GAP) if self._bound else 64):
            if not (yield from buffer.take(NEWLINE)):
                break

    def _answer(self, buffer: TextBuffer) -> Reading[None]:
        while not self.done:
            spare = (CLOSING_TAG if self.calls else THINK_END,) if self._is_prose else ()
            if (tag := (yield from buffer.until((*self._starts, *spare), self._prose))) is THE_END:
                self._text("".join(self._space) if self._last_calls is None else "")
                return
            if tag in spare:
                name = buffer.text[2 : buffer.text.index(">")].rstrip("/")
                if not (MARKUP_NAMES.match(name) or name in self._tools.callable) or self._markdown.shows(
                    name
                ):
                    self._prose(buffer.consume(1))
                    continue
                yield from buffer.take(tag)
                if not self._markdown.line.strip():
                    yield from self._gap(buffer)
            elif not (call := (yield from self._announce(buffer))):
                self._prose(buffer.consume(1))
            elif self.quoting:
                yield from self._call_in_code(buffer)
            else:
                yield from self._call(buffer, *call)

    def _call_in_code(self, buffer: TextBuffer) -> Reading[None]:
        """Consumes code as text, unless it is never closed and the reply ends with its calls."""
        end = yield from self._quotation_end(buffer, self._markdown.closing_tag())
        if buffer.text[end] == ENDED and self._final_calls(buffer.text[:end]) == 0:
            self._markdown = MarkdownTracker()
        else:
            self._prose(buffer.consume(end))

    def _announce(self, buffer: TextBuffer) -> Reading[tuple[str, Any] | None]:
        """Returns the name and format of the call that starts here; None if its markup is only mentioned."""
        if self._markdown.indented:
            return None
        # Models that were taught the XML form fall back on the JSON one that they knew before.
        for form in dict.fromkeys([self._format, hermes]):
            if name := (yield from form.announce(buffer, self._tools.callable)):
                in_passing = self.in_reasoning or self._markdown.line.strip()
                return None if name not in self._tools.callable and in_passing else (name, form)
        return None

    def _call(self, buffer: TextBuffer, name: str, form: Any) -> Reading[None]:
        if self.done:
            return
        if self._last_calls is None:
            self._last_calls = buffer.consumed
        self._emit(Text(self._stops.flush()))
        self._emit(ToolStart(self.calls, name))
        signature = Signature(self._tools.callable.get(name, {}), notations(self._tools.enforced.get(name)))
        yield from form.read_call(
            buffer, signature, lambda text: self._emit(ToolArguments(self.calls, text)), self._exact
        )
        self._emit(ToolEnd(self.calls))
        self.calls += 1
        self._markdown = MarkdownTracker()
        if not self.done:
            after: list[str] = []
            yield from buffer.until((VISIBLE,), after.append)
            self._space = (self._space or after) if self._spoken else []

    def _thought(self, text: str) -> None:
        if whole := self._hold_space(text):
            self._emit(Reasoning(whole if self._spoken else whole.lstrip()))
            self._spoken = True

    def _prose(self, text: str) -> None:
        if not self._is_prose:
            self._last_calls = None if text.strip() else self._last_calls
            self._text(text)
        elif not self._starts:
            self._markdown.feed(text)
            self._text(text)
        elif whole := self._hold_space(text):
            self._text(whole)
            self._spoken, self._last_calls = True, None

    def _hold_space(self, text: str) -> str:
        """Returns the text that can be sent. Trailing white space is held, and dropped if markup follows."""
        self._markdown.feed(text)
        whole = visible = text.rstrip()
        if visible:
            whole, self._space = "".join(self._space) + visible, []
        self._space += filter(None, [text[len(visible) :]])
        return whole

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


def open_calls(text: str, depth: int = 0) -> int:
    """Counts the calls that are open after `text`, given how many were before it."""
    for mark in CALL_MARKS.finditer(text):
        depth = max(0, depth + (1 if mark["start"] else -1))
    return depth
