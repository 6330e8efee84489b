"""Follows Markdown as it is written, to tell whether the next character is quoted or code."""

import re

from hybrid.text.parse.buffer import LAST, Tag

ITEM = r"(?:[-+*]|\d{1,9}[.)]) "
FENCE = re.compile(rf"(?:[ \t>]|{ITEM})*+(`{{3,}}(?!.*`)|~{{3,}})(.*)")
# A fence at the end of a sentence is not Markdown, but models write it.
LATE_FENCE = re.compile(r"(?:: *|[.!?,] +| (?=[`~]+\w))(`{3,}|~{3,})[\w-]*\s*\Z")
INDENTED = re.compile(rf"(?: {{0,3}}{ITEM})*(?: {{4}}| {{0,3}}[\t>])")
SPAN = re.compile(r"(?<![`\\])(`++)(?:.*?(?<!`)\1(?!`)|(?P<open>.*))")
ELEMENTS = "pre|code|samp|kbd|blockquote|script|style|textarea"
HTML = re.compile(rf"(?i)\s*<({ELEMENTS}|think)[ >]")
LATE_HTML = re.compile(rf"(?i)<({ELEMENTS})(?: [^<>]*)?>\r?\Z")
COMMENTS = {"<!--": "-->", "<![CDATA[": "]]>"}  # these open anywhere in a line
OPENING_TAG = re.compile(r"<([\w:-]{1,64})")
MENTION = re.compile(r"(?:[^\s.!?] |[`'\"(\[*\u201c\u2018])\Z")


class MarkdownTracker:
    """Tracks code blocks of every kind, block quotes, code spans, HTML comments and <think> blocks."""

    def __init__(self) -> None:
        self.line = ""  # the last one, so far
        self._block = ""  # the fence or HTML tag that will close the open block
        self._last_span = 0  # its offset in the line
        self._margin = ""  # what stands before that block's opening fence, in its line
        self._thinks = False  # the open block has shown a <think>, and not yet its end
        self._tags: set[str] = set()  # the names of those that earlier lines opened

    def feed(self, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            self.line += line
            self._end_line()
            self.line, self._last_span = "", 0
        self.line += rest

    @property
    def indented(self) -> bool:
        """Whether the line is indented as code, or is part of a block quote."""
        return bool(INDENTED.match(self.line))

    @property
    def closer(self) -> str:
        """The text that would close the block or span that is open; empty if none is."""
        ended = not is_fence(self._block) and self._block in self.line
        return ("" if ended else self._block) or self._opened(self.line) or self._span()

    @property
    def quoting(self) -> bool:
        return self.indented or bool(self.closer)

    @property
    def quoting_reasoning(self) -> bool:
        """Whether a fenced block holds a <think> that the next </think> would pair with."""
        opens, closes = self.line.rfind("<think>"), self.line.rfind("</think>")
        return is_fence(self._block) and (self._thinks if opens == closes else opens > closes)

    def shows(self, name: str) -> bool:
        """Returns whether a closing tag here is text: quoted, part of a sentence, or one of a pair."""
        mentioned = MENTION.search(self.line[-2:]) or name in self._tags or f"<{name}" in self.line
        return bool(mentioned) or self.quoting

    def closing_tag(self) -> Tag:
        """Matches what closes the open block or span."""
        closer = self.closer
        if not (self._block and is_fence(closer)):
            return Tag(closer)
        return Tag(closer, re.compile(rf"[{closer[0]} \t\r]{{0,64}}"), re.compile(rf"(?=[\n{LAST}])"))

    def _span(self) -> str:
        for span in SPAN.finditer(self.line, self._last_span) if "`" in self.line else ():
            self._last_span = span.start()
            if span["open"] is not None:
                return span[1]
        return ""

    def _opened(self, line: str) -> str:
        if fence := FENCE.match(line) or LATE_FENCE.search(line[-64:]):
            return fence[1]
        for opener, closer in COMMENTS.items():
            at = line.rfind(opener)
            if at >= 0 and line.find(closer, at + 2) < 0 and not line.endswith(("`", "'", '"'), 0, at):
                return closer
        tag = LATE_HTML.search(line, len(line) - 128) or HTML.match(line)
        return closer if tag and (closer := f"</{tag[1]}>") not in line[tag.end() :] else ""

    def _end_line(self) -> None:
        self._thinks = self.quoting_reasoning
        line = self.line
        fence = FENCE.match(line)
        margin = line[: fence.start(1)] if fence else ""
        if not self._block:
            self._tags.update(OPENING_TAG.findall(line))
            self._block, self._margin = self._opened(line), margin
        elif not is_fence(self._block):
            _, ended, rest = line.partition(self._block)
            self._block = self._opened(rest) if ended else self._block
        elif fence and fence[1].startswith(self._block) and not fence[2].strip():
            nested = len(margin) > len(self._margin) + 3 or margin.count(">") > self._margin.count(">")
            self._block = self._block if nested or margin.strip(" \t>") else ""


def is_fence(closer: str) -> bool:
    return closer.startswith(("`", "~"))


def closes_open_fence(text: str) -> bool:
    """Returns whether text that starts inside a fenced block closes it, and closes those that it opens."""
    fences = [fence for line in text.split("\n")[1:] if (fence := FENCE.match(line))]
    return len(fences) % 2 == 1 and not fences[0][2].strip()
