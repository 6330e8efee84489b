"""Parses the Markdown that models write, for the terminal and the chat page.

The rule: where markup is doubtful, show the characters. CommonMark does the opposite, and would drop the
stars of `char *p; int* q` and the backslash of `src\\*.py`. So the parser is markdown-it, with our own rules
wherever its rules drop a character that was not meant as markup. Time and tokens are linear in the text.
"""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from hybrid.text.markdown import blocks, emphasis, maths
from hybrid.text.meter import spend


def report_progress(*_: object) -> bool:
    """A rule that matches nothing. It lets a server abandon the parse."""
    spend()
    return False


class MarkdownParser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("gfm-like", {"html": False})
        # Each of these would drop or change characters. Without `image`, an image is a link.
        self.disable(["reference", "lheading", "entity", "newline", "image", "emphasis", "strikethrough"])
        self.core.ruler.disable("linkify")  # the inline rule of that name finds every http:// and https://
        block, inline = self.block.ruler, self.inline.ruler
        block.before("table", "report_progress", report_progress, {"alt": ["paragraph", "blockquote"]})
        block.at("table", blocks.table, {"alt": ["paragraph"]})
        block.at("fence", blocks.fence, {"alt": ["paragraph", "blockquote", "list"]})
        block.before("blockquote", "plain", blocks.plain)
        block.before("paragraph", "maths", blocks.displayed_maths, {"alt": ["paragraph"]})
        inline.before("text", "report_progress", report_progress)
        inline.before("escape", "maths", maths.span)
        inline.at("escape", emphasis.escape)
        inline.before("link", "marks", emphasis.marks)
        self.inline.ruler2.at("balance_pairs", emphasis.pair_marks)
        self.parse("[a](http://a) http://a")  # the rules compile on first use, which must not race

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLinkText(self, link: str) -> str:
        return link


def settled(text: str, tokens: Sequence[Token], items: bool = False) -> tuple[int, int]:
    """Returns how many characters and tokens of a growing text no later text can change.

    They end where the last block starts whose first line is complete. With `items`, a list's item counts as
    a block.
    """
    starts = [0, *(found.end() for found in re.finditer(r"\r\n|\n|\r(?!\Z)", text))]
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        item = items and token.level == 1 and token.type == "list_item_open"
        later_item = item and tokens[index - 1].nesting < 0
        if token.map and (token.level == 0 or later_item) and token.map[0] + 1 < len(starts):
            return starts[token.map[0]], index
    return 0, 0
