"""Feeds text that arrives in chunks to parsers that are written as if they had it all.

A parser is a generator, which yields when it needs more text. No method here answers until more
text could not change the answer, so every chunking of an output parses alike.
"""

import re
import sys
from collections.abc import Callable, Generator
from functools import cache, cached_property
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

# The last character of every text. Decoded text never holds a surrogate.
ENDED, CUT_OFF = "\ud800", "\ud801"
LAST = ENDED + CUT_OFF

SPACE = re.compile(r"\s{0,64}")
AT_LAST = re.compile(f"(?=[{LAST}])")


class CutOff(Exception):
    """The output hit its limit inside a tool call."""


class Tag:
    """Markup: a sequence of literal strings and patterns, which also knows its own beginnings.

    A pattern is one character, a lookahead at one, or a bounded run of a class. The last part is no run.
    """

    def __init__(self, *parts: str | re.Pattern[str]) -> None:
        self._atoms: list[str] = []
        for part in parts:
            self._atoms += map(re.escape, part) if isinstance(part, str) else [f"(?:{part.pattern})"]

    # Compiled on first use: all the tags together would hold up every start.
    @cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile("".join(self._atoms))

    @cached_property
    def beginning(self) -> re.Pattern[str]:
        return re.compile("".join(rf"(?:{atom}|\Z)" for atom in self._atoms) + r"\Z")


THE_END = Tag(AT_LAST)


@cache
def first_of(tags: tuple[Tag, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"{tag.whole.pattern}|{tag.beginning.pattern}" for tag in tags))


class TextBuffer:
    """Holds text for one parser. `text` has arrived and is not yet consumed; offsets count from there."""

    def __init__(self, parser: Callable[["TextBuffer"], Reading[object]]) -> None:
        self.text = ""
        self.consumed = 0
        self.settled = sys.maxsize  # the parser has read ahead from this count on, and found nothing in doubt
        self._parser: Reading[object] | None = parser(self)

    def push(self, text: str) -> None:
        for start in range(0, len(text), 256):  # consuming copies the buffer, so keep it short
            if self._parser is None:
                return
            held, self.text = self.text, ""  # with one reference left, a long text grows in place
            held += text[start : start + 256]
            self.text = held
            del held
            try:
                next(self._parser)
            except StopIteration:
                self._parser = None

    def consume(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.consumed += len(taken)
        return taken

    def peek(self, *tags: Tag, at: int = 0) -> Reading[re.Match[str] | None]:
        """Matches the first of `tags` that stands at this offset. Consumes nothing."""
        for tag in tags:
            while not (match := tag.whole.match(self.text, at)) and tag.beginning.match(self.text, at):
                yield
            if match:
                return match
        return None

    def take(self, *tags: Tag) -> Reading[re.Match[str] | None]:
        if match := (yield from self.peek(*tags)):
            self.consume(match.end())
        return match

    def until(self, tags: tuple[Tag, ...], sink: Sink) -> Reading[Tag]:
        """Consumes text into `sink` as it comes, up to one of `tags` or THE_END, and says which."""
        while True:
            at, tag = self._search((*tags, THE_END), 0)
            if at:
                sink(self.consume(at))
            if tag:
                return tag
            yield

    def find(self, tags: tuple[Tag, ...], at: int = 0) -> Reading[tuple[int, Tag]]:
        """Finds where one of `tags` or THE_END next stands. Consumes nothing."""
        while True:
            at, tag = self._search((*tags, THE_END), at)
            if tag:
                return at, tag
            yield

    def wait_for(self, count: int = sys.maxsize) -> Reading[bool]:
        """Waits for more than `count` characters, or the end. Returns whether that many came."""
        while len(self.text) <= count and not self.text.endswith((ENDED, CUT_OFF)):
            yield
        return len(self.text) > count

    def check(self) -> None:
        if self.text == CUT_OFF:
            raise CutOff

    def _search(self, tags: tuple[Tag, ...], at: int) -> tuple[int, Tag | None]:
        """Returns the first offset at which a tag may stand, and the tag if that is already certain."""
        found = first_of(tags).search(self.text, at)
        at = found.start() if found else len(self.text)
        for tag in tags:
            if tag.whole.match(self.text, at):
                return at, tag
            if tag.beginning.match(self.text, at):
                break
        return at, None
