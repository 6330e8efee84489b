"""Block rules that keep what CommonMark's would drop or misplace."""

import re

from markdown_it import rules_block
from markdown_it.rules_block import StateBlock

from hybrid.text.markdown import maths
from hybrid.text.meter import spend

MAX_LEVEL = 16  # of nested blocks. Deeper ones stay text, since markdown-it drops what lies beyond 20.
PLAIN = re.compile(
    r""">[^\s>] | >>                   # >= 5, >>> x
      | \*(?:[ ][*\d][*\d/,-]*){4}     # a line of a crontab
      | (?:\d+[.)]|[-+*\#])\s*$        # a marker with nothing after it, such as the answer "42." """,
    re.VERBOSE,
)
ITEM = re.compile(r"(?:\d{1,9}[.)]|[-+*])[ \t]")
CODE_INDENT = 4  # from which a line is code, not a fence or a row
ALIGNMENT = re.compile(r"(:?)-+(:?)")
ALIGNMENTS = {("", ""): "", (":", ""): "left", ("", ":"): "right", (":", ":"): "center"}
PIPE = re.compile(r"(?<!\\)\|(?!$)")  # that ends a cell and starts another
ESCAPED_PIPE = re.compile(maths.DELIMITED.pattern + r"| \\\|", maths.DELIMITED.flags)  # in maths, a norm
CODE_SPAN = re.compile(r"(?<!`)(`++).{1,1000}?(?<!`)\1(?!`)")
SPAN_START = re.compile(r"[$`\\]")
DISPLAY_OPENER = re.compile(r"(?:^|(?<=\s)(?=..\s*+(?:$|\\)))(?:\$\$(?!\$)|\\\[)")


def line_of(state: StateBlock, number: int) -> str:
    """Returns a line without its indentation, or the markers of the blocks around it."""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def plain(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Makes a paragraph of what only looks like a list, quotation, heading or rule."""
    doubtful = state.level >= MAX_LEVEL or PLAIN.match(line_of(state, start))
    return bool(doubtful) and rules_block.paragraph(state, start, end, silent)


def fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Takes code up to its closing fence, even lines that are indented less than the list item around it.

    The next item does end a fence that the model forgot to close, if all the code so far was indented.
    """
    if not (opens := rules_block.fence(state, start, end, True)) or silent:
        return opens
    opening = line_of(state, start)
    info = opening.lstrip(opening[0])
    marker, indent = opening.removesuffix(info), state.sCount[start]
    stop, closed, has_code = start + 1, False, False
    while stop < end and state.sCount[stop] >= 0:  # a quotation gives -1 to a line without its marker
        if line := line_of(state, stop).rstrip():
            depth = state.sCount[stop]
            closed = (
                line.startswith(marker)
                and not line.strip(marker[0])
                and depth < state.sCount[start] + CODE_INDENT
            )
            if closed or (has_code and depth < state.blkIndent <= indent and ITEM.match(line)):
                break
            indent, has_code = min(indent, depth), True
        stop += 1
    state.line = stop + closed
    token = state.push("fence", "code", 0)
    token.info, token.markup, token.map = info, marker, [start, state.line]
    token.content = state.getLines(start + 1, stop, indent, True)
    return True


def table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parses a table. A row gets only the cells that it has, since padding would take quadratic memory.

    Surplus cells join the last, where CommonMark drops them.
    """

    def is_row(number: int) -> bool:
        inside = number < end and 0 <= state.sCount[number] - state.blkIndent < CODE_INDENT
        return inside and not state.isEmpty(number)

    def ends_table(number: int) -> bool:
        return any(rule(state, number, end, True) for rule in state.md.block.ruler.getRules("blockquote"))

    def add_row(number: int, tag: str, row: list[str]) -> None:
        state.push("tr_open", "tr", 1)
        for cell, alignment in zip(row, alignments, strict=False):
            spend()
            state.push(f"{tag}_open", tag, 1).attrs = (
                {"style": f"text-align:{alignment}"} if alignment else {}
            )
            inline = state.push("inline", "", 0)
            inline.content, inline.children = cell.strip(), []
            state.push(f"{tag}_close", tag, -1)
        state.push("tr_close", "tr", -1)

    if not (
        is_row(start) and is_row(start + 1) and (alignments := read_alignments(line_of(state, start + 1)))
    ):
        return False
    header = line_of(state, start)
    if "|" not in header or len(titles := cells(header, len(alignments))) != len(alignments):
        return False
    if silent:
        return True
    opening, stop = state.push("table_open", "table", 1), start + 2
    state.push("thead_open", "thead", 1)
    add_row(start, "th", titles)
    state.push("thead_close", "thead", -1)
    state.push("tbody_open", "tbody", 1)
    parent, state.parentType = state.parentType, "table"
    while is_row(stop) and not ends_table(stop):
        row, last = cells(line_of(state, stop), len(alignments)), len(alignments) - 1
        add_row(stop, "td", [*row[:last], "|".join(row[last:])] if row[last:] else row)
        stop += 1
    state.push("tbody_close", "tbody", -1)
    state.push("table_close", "table", -1)
    opening.map, state.line, state.parentType = [start, stop], stop, parent
    return True


def read_alignments(row: str) -> list[str]:
    """Returns each column's alignment, or nothing if the line is not a table's second row."""
    if not row.startswith(("|", ":", "--", "-|", "-:")):
        return []
    found = [ALIGNMENT.fullmatch(cell.strip()) for cell in row.strip().strip("|").split("|")]
    return [ALIGNMENTS[each[1], each[2]] for each in found if each] if all(found) else []


def cells(row: str, columns: int) -> list[str]:
    """Splits a row at its pipes. If that gives too many cells, those in maths and code do not count."""
    row = row.strip().removeprefix("|")
    if len(PIPE.findall(row)) >= columns:
        row = without_pipes_in_spans(row)
    found = PIPE.split(row)
    found[-1] = re.sub(r"(?<!\\)\|$", "", found[-1])
    unescaped = (ESCAPED_PIPE.sub(lambda mark: mark[0] if mark.lastgroup else "|", cell) for cell in found)
    return [cell.replace("\0", "|") for cell in unescaped]


def without_pipes_in_spans(row: str) -> str:
    """Puts NUL for each pipe in maths or code. markdown-it has already replaced the text's own NULs."""
    characters, at = list(row), 0
    while mark := SPAN_START.search(row, at):
        span = CODE_SPAN.match(row, mark.start()) or maths.match(row, mark.start(), len(row))
        at = span.end() if span else mark.end()
        characters[mark.start() : at] = re.sub(r"(?<!\\)\|", "\0", row[mark.start() : at])
    return "".join(characters)


def displayed_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps the lines of displayed maths in one paragraph, so that `- 3x` does not start a list."""

    def goes_on(number: int) -> bool:
        line = line_of(state, number)
        next_item = state.sCount[number] < state.blkIndent and ITEM.match(line)
        return bool(line) and not line.startswith("```") and not next_item

    outside_spans = maths.DELIMITED.sub("=", CODE_SPAN.sub("=", line_of(state, start)))
    if not (opener := DISPLAY_OPENER.search(outside_spans)):
        return False
    if silent:
        return state.sCount[start] >= state.blkIndent
    closer, stop = "$$" if opener[0] == "$$" else r"\]", start + 1
    while stop < end and goes_on(stop):
        stop += 1
        if closer in line_of(state, stop - 1):
            break
    state.push("paragraph_open", "p", 1).map = [start, stop]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = state.getLines(start, stop, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    state.line = stop
    return True
