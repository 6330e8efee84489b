"""Draws Markdown on a terminal while it streams, with rich."""

import os
import re
import time
from collections.abc import Iterator
from itertools import takewhile
from typing import ClassVar, Self, TextIO

from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from hybrid.cli import terminal
from hybrid.text.markdown import MarkdownParser, settled

FRAME = 0.03  # the fewest seconds between two drawings
REST = 10  # drawing holds up decoding, so it rests this many times as long as it took
MIN_COLUMN = 6  # characters; a table that has less for each column is shown as written
THEME = Theme({"markdown.code": "cyan"})  # rich's own has a black background, which suits no light terminal
PADDING = re.compile(r" +((?:\x1b\[[0-9;]*m)*)$")
LANGUAGE = re.compile(r"\s*[\w#+-]*\s*")
PARSER = MarkdownParser()


class Code(markdown.CodeBlock):
    """Code without a margin, so that it can be copied, and in the terminal's own colours."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip("\n"), self.lexer_name, theme="ansi_dark", word_wrap=True)


class Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar[dict[str, JustifyMethod]] = {}


class Item(markdown.ListItem):
    """An item with the number that the model gave it."""

    number = 0

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> Self:
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(self, console: Console, options: ConsoleOptions, *_: int, **__: int) -> RenderResult:
        return super().render_number(console, options, self.number, self.number)


class FoldedTable(markdown.TableElement):
    """A table that folds a long word, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Document(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = markdown.Markdown.elements | {
        "fence": Code,
        "code_block": Code,
        "heading_open": Heading,
        "list_item_open": Item,
        "table_open": FoldedTable,
    }

    def __init__(self, tokens: list[Token], style: str) -> None:
        super().__init__("", style=style, hyperlinks=False)
        self.parsed = [token.copy(children=list(spans(token))) for token in tokens]


def spans(token: Token) -> Iterator[Token]:
    """Yields a block's inline tokens, with maths and bare addresses as they were written."""
    for child in token.children or ():
        if child.type == "math":
            yield Token("text", "", 0, content=child.markup)
        elif child.info != "auto":
            yield child


class LiveMarkdown:
    """Prints each finished block once, and redraws the unfinished one below them.

    Lines that have scrolled away cannot be redrawn, so a block that is taller than the screen shows its end
    until it is finished.
    """

    def __init__(self, stream: TextIO, dim: bool) -> None:
        self.stream, self.style = stream, "dim" if dim and not os.environ.get("NO_COLOR") else "none"
        self.console = Console(file=stream, theme=THEME, force_terminal=True, legacy_windows=False)
        self.text = ""  # of the unfinished blocks
        self.shown: list[str] = []  # their lines on the screen
        self.gap: list[str] = []  # the empty line above them, if they need one
        self.due = 0.0

    def write(self, text: str) -> None:
        self.text += text.translate(terminal.VISIBLE)
        if (began := time.monotonic()) >= self.due:
            self.draw()
            self.due = began + max(FRAME, REST * (time.monotonic() - began))

    def draw(self) -> None:
        size = os.get_terminal_size(self.stream.fileno())
        width, height = size.columns or 80, size.lines or 24
        self.console.size = width, height
        tokens, finished = PARSER.parse(self.text), []
        length, count = settled(self.text, tokens, items=True)
        if count:
            finished = self.lines(self.text[:length], width)
            self.text, self.gap = self.text[length:], [""] if tokens[count].level == 0 else []
        self.replace(finished, self.lines(self.text, width, height)[-max(1, height - 1) :])

    def close(self) -> None:
        self.replace(self.lines(self.text, self.console.width), [])

    def lines(self, text: str, width: int, height: int = 0) -> list[str]:
        """Renders text. With `height`, only that many last lines of code are needed, and highlighted."""
        tokens = PARSER.parse(text)
        for token in tokens:
            if token.type == "fence" and not LANGUAGE.fullmatch(token.info):  # such as a file's name
                token.content = f"{token.info.strip()}\n{token.content}"
            if token.tag == "code" and height:
                token.content = "\n".join(token.content.split("\n")[-height - 1 :])
        cramped = sum(token.type == "th_open" for token in tokens) * MIN_COLUMN > width
        with self.console.capture() as captured:
            if cramped:
                self.console.print(text, style=self.style, markup=False, highlight=False, emoji=False)
            else:
                self.console.print(Document(tokens, self.style))
        drawn = "\n".join(PADDING.sub(r"\1", line) for line in captured.get().split("\n")).strip("\n")
        return self.gap + drawn.split("\n") if drawn else []

    def replace(self, finished: list[str], unfinished: list[str]) -> None:
        """Rewrites the screen from the first line that differs, and leaves the cursor below the last."""
        lines = finished + unfinished
        same = sum(takewhile(bool, map(str.__eq__, self.shown, lines)))
        up = f"\x1b[{len(self.shown) - same}A" if len(self.shown) > same else ""
        rewritten = "".join(f"{terminal.ERASE_LINE}{line}\n" for line in lines[same:])
        self.stream.write(f"{up}{rewritten}\r\x1b[J")
        self.stream.flush()
        self.shown = unfinished
