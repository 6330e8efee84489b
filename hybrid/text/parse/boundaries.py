"""Finds where a value ends in `qwen3_coder` markup, which escapes nothing, given the rest of the reply.

The tags of a quoted call pair up with each other, so they are text. Of the others, the last well-formed
ending closes the call, and the value runs to that or to the first parameter that is not written again.
"""

import re
from collections.abc import Container

from hybrid.text.parse.buffer import CUT_OFF, LAST
from hybrid.text.parse.values import Parameter, Signature

Mark = re.Match[str]

CLOSE = r"(?:</param[^<>\n]{0,64}>|(?<=\n)</param[a-z ]{0,8}(?=\r?\n))"  # however it is misspelt
OPEN = r"<parameter[=: ](?P<name>[^<>\n]{1,200})[>\n]"
STRAY = r"(?:\s*</(?!param|func|tool_call)[\w:.-]{1,128}>)?"  # a closing tag such as </invoke>
NO_MORE = rf"\s*(?:<[^<>\s{LAST}]*)?[{LAST}]"  # the reply ends, perhaps part of the way through a tag
MARKS = re.compile(
    r"(?=<)(?:(?P<empty><function=[^<>\n]+>\s*</function>)"
    r"|(?P<head>(?:<function=|<tool_call>\s*<function )[^<>\n]+>?(?=\s*<parameter[= ]))"
    rf"|(?P<cut>(?:(?P<closed>{CLOSE}{STRAY})\s*|(?<=\n)|(?=<parameter=[^<>\n]+>\r?\n)){OPEN})"
    rf"|(?P<end>(?P<closer>{CLOSE}{STRAY})(?:\s*</func[^<>\n]*>(?:\s*</tool_call>)?|\s*</tool_call>"
    rf"|(?=\s*<tool_call>\s*<function=|{NO_MORE})))"
    rf"|(?P<unclosed></func[^<>\n]*>\s*</tool_call>|</(?:func[^<>\n]*|tool_call)>(?={NO_MORE})))"
)
WELL_FORMED = re.compile(r"(?<=\n)</parameter>\r?\n</function>\r?\n</tool_call>")
SPARE = re.compile(r"(?:[ \t\r]*\n?[ \t]*</(?:parameter|function|tool_call)>)*[ \t\r]*\n?")
TAGS = re.compile(rf"(?P<open><parameter(?:[= ][^<>\n]*)?(?<!/)>)|{CLOSE}")
WELL_FORMED_CUT = re.compile(r"(?<=\n)</parameter>\r?\n<parameter=[^<>\n]+>\r?\n")
SPARE_CLOSER, NUMBERED = re.compile(r"</parameter[\d/]*>"), re.compile(r"<parameter\d")
NEXT_TAG = re.compile(r"\s*<parameter=")
ENDS_HERE = re.compile(NO_MORE)


def name_in(text: str) -> str:
    """Extracts the name from a tag that has `=x`, `="x"` or ` name="x"`."""
    return re.sub(r"\A\s*(name\s*)?=", "", text).strip(" \t\r\"'")


def value_end(
    text: str, end: Mark | None, cuts: list[Mark], signature: Signature, seen: Container[str], is_text: bool
) -> tuple[int, int]:
    """Returns the offsets at which the value ends and the markup goes on, given what `call_end` found."""
    limit = end.start() if end else len(text) - 1
    closed = unpaired(text, [cut for cut in cuts if cut["closed"]], limit)
    if closed and WELL_FORMED.match(text, limit):  # then tags that pair up as XML need no repair to be text
        elements = element_ends(text, limit)
        closed = [cut for cut in closed if cut.start() not in elements]
    last = {name_in(cut["name"]): cut for cut in closed}
    boundaries = {limit, *(cut.start() for cut in cuts)}
    never_closes = not closed and not (end and end["end"])
    for cut in cuts:
        name = name_in(cut["name"])
        declared = name in signature.properties
        if name in seen or cut["name"] in seen:
            continue
        if last.get(name) is cut and (declared or cut[0].endswith(f"<parameter={cut['name']}>")):
            return without_spare_tags(text, cut.start()), cut.end("closed")
        if cut["closed"] or not declared or name in last:
            continue
        needed = never_closes or not is_text or name in signature.required
        if needed or starts_parameter(text, cut, boundaries, signature.parameter(name)):
            return cut.start(), cut.start()
    if end and end["end"]:
        return without_spare_tags(text, limit), end.end("closer")
    return limit, limit


def starts_parameter(text: str, cut: Mark, boundaries: Container[int], parameter: Parameter) -> bool:
    """Returns whether a declared parameter's tag, with no </parameter> before it, is markup and not text.

    It is text if the string goes on to close it, or if a list or an object should follow and does not.
    """
    following = TAGS.search(text, cut.end())
    if following and not following["open"] and following.start() not in boundaries:
        return False
    opener = text[cut.end() : cut.end() + 64].lstrip()[:1]
    return bool(parameter.types - {"array", "object", "null"}) or parameter.takes(opener)


def call_end(text: str, settled: bool = False) -> tuple[Mark | None, list[Mark]]:
    """Returns the tags that end the call, if any do, and those before them that may start a parameter.

    `text` runs to the reply's end. If an earlier call has `settled` it, its endings all pair up with heads.
    """
    cuts: list[Mark] = []
    heads: list[int] = []  # for each quoted call that is open, the number of cuts before it
    end = unclosed = previous = None
    unquoted: list[Mark] = []
    for mark in MARKS.finditer(text):
        if end and settled:
            break
        if mark["head"]:
            heads.append(len(cuts))
        elif mark["cut"]:
            cuts.append(mark)
        elif mark["end"] or mark["unclosed"]:
            if end and mark["unclosed"]:
                continue
            if heads:
                start = heads.pop()
                unquoted = cuts[start:]
                del cuts[start:]
            elif mark["unclosed"]:
                unclosed = unclosed or mark
            elif not end or (
                WELL_FORMED.match(text, mark.start()) and not is_spare(text, end, previous or end, mark)
            ):
                end = mark
            previous = mark
    if not end and text[-1] != CUT_OFF:
        end = unclosed
        if not end and previous and ENDS_HERE.match(text, previous.end()):  # a quoted call was left open
            end, cuts = previous, cuts + unquoted
    return end, [cut for cut in cuts if not end or cut.start() < end.start()]


def is_spare(text: str, end: Mark, previous: Mark, mark: Mark) -> bool:
    """Returns whether `mark` only repeats the ending before it, given that the call can stop at `end`."""
    sound = text[end.start() - 1] == "\n" and (previous is end or WELL_FORMED.match(text, end.start()))
    if not (sound and SPARE.fullmatch(text, previous.end(), mark.start())):
        return False
    return bool(WELL_FORMED.match(text, end.start())) or end.start() not in element_ends(text, end.end())


def element_ends(text: str, limit: int) -> set[int]:
    """Returns the offset of each closing tag that ends an XML element in the value."""
    ends, depth, markup = set(), 0, 0
    for tag in TAGS.finditer(text, 0, limit):
        if cut := WELL_FORMED_CUT.match(text, tag.start()):
            depth, markup = 0, cut.end()
        elif tag["open"]:
            depth += tag.start() >= markup
        elif tag[0] != "</parameter>":  # as in </param>, whose opening tag is not looked for
            if not NEXT_TAG.match(text, tag.end()):
                ends.add(tag.start())
        elif depth:
            ends.add(tag.start())
            depth -= 1
    return ends


def unpaired(text: str, cuts: list[Mark], limit: int) -> list[Mark]:
    """Leaves out the cuts whose </parameter> closes a tag in the value, as far as the tags pair up."""
    starts = {cut.start(): cut for cut in cuts}
    found: list[Mark] = []
    depth = 0
    for tag in TAGS.finditer(text, 0, limit):
        if found and tag.start() < found[-1].end():
            continue
        if not depth and tag.start() in starts:
            found.append(starts[tag.start()])
        if text[tag.start() - 1] not in "\n" + LAST or text[tag.end()] not in "\r\n":
            continue  # only a tag on a line of its own is markup that is being shown
        depth = max(0, depth + (1 if tag["open"] else -1))
    return found + [cut for cut in cuts if depth and (not found or cut.start() > found[-1].start())]


def without_spare_tags(text: str, end: int) -> int:
    """Moves a value's end back over each </parameter> that closes nothing and is only written twice."""
    depth, start, last = 0, None, 0
    has_numbered = NUMBERED.search(text, 0, end)
    framed = text[end - 1 : end] == "\n"
    for tag in TAGS.finditer(text, 0, end):
        on_own_line = text[tag.start() - 1] == "\n"
        spare = SPARE_CLOSER.fullmatch(tag[0]) and (tag[0] == "</parameter>" or not has_numbered)
        if depth or not spare or (framed and not on_own_line):
            start = None
        elif start is None or not SPARE.fullmatch(text, last, tag.start()):
            start = tag.start()
        depth, last = max(0, depth + bool(tag["open"]) - (tag[0] == "</parameter>")), tag.end()
    return start if start is not None and text[last:end].strip(" \t\r") in ("", "\n") else end
