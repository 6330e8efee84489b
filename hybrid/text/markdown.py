"""Parses the Markdown that models write, for the terminal and the chat page.

The parser is markdown-it. The rules here add maths, and keep what CommonMark would drop from a reply: the
stars of `2**3`, the backslashes of a Windows path, indentation, and a table row's surplus cells.
"""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

MAX_LEVEL = 16  # of nested blocks. Deeper ones stay text, since markdown-it drops what lies beyond 20.
HIDDEN_PIPE = "\0"  # free for this use, because markdown-it has already replaced the text's own

# Spans are bounded, so that a flood of unmatched delimiters takes linear time.
MATHS = re.compile(
    r"""\$\$(?P<display>(?:\\.|[^\\$`]){1,4000}+)\$\$
      | \\\[(?P<bracketed>(?:\\[^][]|[^\\`]){1,4000}+)\\\]
      | \\\((?P<round>(?:\\[^()]|[^\\`]){1,1000}+)\\\)
      # Prices and shell variables are not maths: $5 or $6, cost ($), $HOME/$USER.
      | (?<![0-9A-Za-z$}])\$(?![\s)])(?P<tight>(?:\\.|[^\\$`\n]){1,1000}+)(?<![\s(])\$(?!(?!th\b)[0-9A-Za-z{])
      | (?<![0-9A-Za-z$])\$[ ](?P<spaced>[A-Za-z]|(?=[^$\n]{0,1000}[\\^_=(])[^$`\n]{1,1000})[ ]\$(?![0-9])""",
    re.VERBOSE | re.DOTALL,
)
SPAN = re.compile(MATHS.pattern + r"| (?<!`)(?P<ticks>`++).{1,1000}?(?<!`)(?P=ticks)(?!`)", MATHS.flags)
OPERAND = "0-9A-Za-z\u00b2-\u052f"  # with Greek and Cyrillic
CJK = re.compile("[\u2e80-\ud7ff\uf900-\ufaff\uff00-\uffef]")  # whose emphasis has no spaces around it
LITERAL_MARKS = re.compile(
    rf"""(?<=[{OPERAND})\]}}])\*++(?=[{OPERAND}(\[{{])  # 2**3, (a+b)*(c+d)
       | (?<=/)\*(?!\*) | (?<=/)\*\*(?=/)               # src/**/*.py
       | (?<!\S)\*++(?=/(?!\S))                         # the end of /** a comment */
       | (?<=[(\[{{])\*++(?=[)\]}},])                   # COUNT(*), f(*, a)
       | (?<=')\*++(?=') | (?<=")\*++(?=")              # "*"
       | __(?:[0-9a-z_]{{1,80}}|[0-9A-Z_]{{1,80}})__    # __init__, __FILE__""",
    re.VERBOSE,
)
WINDOWS_PATH = re.compile(r"(?:\b[A-Za-z]:|%\w+%|(?<![\w.])\.\.?|~|\\\\[\w.$?-]+|\w\\\w+)\\")
ESCAPE = re.compile(r"\\[*_`$#|~<>]")
BACKSLASH = re.compile(r"\\(?:\\|_+|\$|\*(?!\*))?")
DELIMITER_ROW = re.compile(r"(?=.*\|)(?=.*-)[-:|>\s]+")
PIPE = re.compile(r"(?<!\\)\|")


def maths(state: StateInline, silent: bool) -> bool:
    """Makes a `math` token, whose `content` is the LaTeX and whose `markup` has the delimiters too."""
    if not (found := MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content, token.markup = found[found.lastgroup or 0], found[0]
        token.info = "block" if found.lastgroup in ("display", "bracketed") else "inline"
    state.pos = found.end()
    return True


def literal(state: StateInline, silent: bool) -> bool:
    """Takes as text the stars, underscores and backslashes that are not meant as Markdown."""
    text, at = state.src, state.pos
    found = LITERAL_MARKS.match(text, at, state.posMax)
    if text[at] == "\\":
        near = max(0, at - 260)  # the longest path of Windows
        in_path = WINDOWS_PATH.search(text, max(near, text.rfind("\n", near, at)), at + 1)
        if not ESCAPE.match(text, at) or (in_path and not text[at - 1].isspace()):
            found = BACKSLASH.match(text, at, state.posMax)
    if not found:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def stars(state: StateInline, silent: bool) -> bool:
    """Lets stars mark emphasis between CJK text and punctuation, and keeps a regex's `.*` from opening it."""
    start, known = state.pos, len(state.delimiters)
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[max(0, start - 1) : start].strip(), state.src[state.pos : state.pos + 1].strip()
    for delimiter in state.delimiters[known:]:
        if before and after and CJK.search(before + after):
            delimiter.open = delimiter.close = True
        elif before == "." and delimiter.length == 1:
            delimiter.open = False
    return True


def maths_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps the lines of displayed maths in one paragraph, so that `- 3x` does not start a list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]

    if not (opener := re.search(r"\$\$|(?<!\\)\\\[", SPAN.sub("", line(start)))):
        return False
    if silent:
        return state.sCount[start] >= state.blkIndent
    closer, stop = "$$" if opener[0] == "$$" else r"\]", start + 1
    while stop < end and line(stop) and not line(stop).startswith("```"):
        stop += 1
        if closer in line(stop - 1):
            break
    state.push("paragraph_open", "p", 1).map = [start, stop]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = state.getLines(start, stop, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    state.line = stop
    return True


def too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level >= MAX_LEVEL and paragraph(state, start, end, silent)


def hide_pipes(state: StateCore) -> None:
    """Hides from the table rule each `|` that does not end a cell."""
    lines, columns = state.src.split("\n"), 0
    for number, line in enumerate(lines):
        if number and not columns and DELIMITER_ROW.fullmatch(line):
            columns = len(re.findall("-+", line))
            lines[number - 1] = fit_row(lines[number - 1], columns, header=True)
        elif columns and line.strip():
            lines[number] = fit_row(line, columns)
        else:
            columns = 0
    state.src = "\n".join(lines)


def fit_row(row: str, columns: int, header: bool = False) -> str:
    """Hides the pipes in maths and code if the row has too many cells. Any surplus joins the last cell."""

    def surplus() -> list[re.Match[str]]:
        first, last = len(row) - len(row.lstrip("> \t")), len(row.rstrip()) - 1
        return [pipe for pipe in PIPE.finditer(row) if first < pipe.start() < last][columns - 1 :]

    crowded = bool(surplus())

    def hide(span: re.Match[str]) -> str:
        norm = r"\|" in span[0] and not span["ticks"]  # LaTeX's double bar, not an escaped pipe
        return span[0].replace("|", HIDDEN_PIPE) if crowded or norm else span[0]

    row = SPAN.sub(hide, row)
    if not header and (extra := surplus()):
        first, last = extra[0].start(), extra[-1].end()
        row = row[:first] + PIPE.sub(HIDDEN_PIPE, row[first:last]) + row[last:]
    return row


def show_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content, token.info = (text.replace(HIDDEN_PIPE, "|") for text in (token.content, token.info))


class MarkdownParser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("gfm-like", {"html": False})
        # Each of these would drop or change characters. Without `image`, an image is a link.
        self.disable(["reference", "lheading", "entity", "newline", "image"])
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not a site
        self.core.ruler.before("block", "hide_pipes", hide_pipes)
        self.core.ruler.after("block", "show_pipes", show_pipes)
        self.block.ruler.before("table", "too_deep", too_deep)
        self.block.ruler.before("paragraph", "maths_lines", maths_lines, {"alt": ["paragraph"]})
        self.inline.ruler.before("escape", "maths", maths)
        self.inline.ruler.before("escape", "literal", literal)
        self.inline.ruler.before("emphasis", "stars", stars)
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
