"""Typesets LaTeX as MathML, with math-core. What it would refuse or pass over is not typeset at all."""

import html
import re
from xml.etree import ElementTree

from math_core import LatexError, LatexToMathML

from hybrid.serve.page.markup_schema import ELEMENT_BYTES, Element
from hybrid.text.meter import spend

CONVERTER = LatexToMathML(
    fancy_error=False,
    allow_unreliable_rendering=True,  # \widetilde
    macros={
        **dict.fromkeys(("mbox", "hbox", "textnormal", "textup"), r"\text{#1}"),
        "pmb": r"\boldsymbol{#1}",
        "substack": r"\begin{subarray}{c}#1\end{subarray}",
    },
)
# Environments that math-core lacks, or in which it would invent equation numbers or ignore a line break.
ENVIRONMENTS = {
    **{name: f"{name}*" for name in ("align", "gather", "multline")},
    **dict.fromkeys(("equation", "equation*"), "gather*"),
    "split": "aligned",
    "smallmatrix": "matrix",
}
# math-core recurses without a limit, and the process would die at about 500 levels on a stack of 1 MiB.
MAX_COMMANDS, MAX_DEPTH = 250, 60
MARK = re.compile(r"\\[A-Za-z]+|\\.|[{}&]")
REFUSED = re.compile(
    r"""\\(?:[egx]?def|let|(?:new|renew|provide)command)(?![A-Za-z])  # a macro can grow exponentially
      | \\tag(?:[^\\]|\\(?!\\|tag))*+\\tag                          # the second would replace the first""",
    re.VERBOSE,
)
ROW_SPACING = re.compile(r"\\\\\*?\[-?[\d.]+ ?(?:pt|em|ex|mm|cm|in)\]")
COLOUR = re.compile(r"(?<![-\w])color: ?([^;]+)")
TOP_RULE = re.compile(r"border-top:([^;]+;)")
DRAWN = re.compile("box|diagonalstrike")
DROPPED_ATTRIBUTES = ("class", "id")  # the page's own must not be imitated


def typeset(latex: str, displayed: bool) -> Element | None:
    """Returns a `math` element, or None unless all of the LaTeX is understood."""
    if REFUSED.search(latex):
        return None
    try:
        mathml = CONVERTER.convert_with_local_state(standardised(latex), displaystyle=displayed)
        mathml = re.sub(r"&[A-Z]\w+;", lambda entity: html.unescape(entity[0]), mathml)  # XML lacks these
        for table in (root := ElementTree.fromstring(mathml)).iter("mtable"):
            extend_last_rule(table)
        math = from_xml(root, depth=0)
    except (LatexError, ElementTree.ParseError, ValueError):
        return None
    math.attributes["alttext"] = latex.strip()
    return math


def standardised(latex: str) -> str:
    """Rewrites what models write as math-core needs it. Loose rows and tags get an environment."""
    latex = re.sub(r"\\.|%", lambda mark: r"\%" if mark[0] == "%" else mark[0], latex)  # never a comment
    latex = ROW_SPACING.sub(lambda _: r"\\", latex)
    latex = re.sub(
        r"(\\(?:begin|end))\s*\{(.*?)\}", lambda m: f"{m[1]}{{{ENVIRONMENTS.get(m[2], m[2])}}}", latex
    )
    outside = marks_outside_environments(latex)
    if not outside & {r"\\", r"\newline", r"\tag", "&"}:
        return latex
    name = ("align" if "&" in outside else "gather") + ("*" if r"\tag" in outside else "ed")
    return rf"\begin{{{name}}}{latex}\end{{{name}}}"


def marks_outside_environments(latex: str) -> set[str]:
    outside, braces, environments, commands = set(), 0, 0, 0
    for mark in MARK.findall(latex):
        braces += (mark == "{") - (mark == "}")
        environments += (mark == r"\begin") - (mark == r"\end")
        commands += mark[1:].isalpha()
        if braces > MAX_DEPTH or commands > MAX_COMMANDS:
            raise ValueError("too large")
        if not environments:
            outside.add(mark)
    return outside


def extend_last_rule(table: ElementTree.Element) -> None:
    """Draws a final `\\hline` under the whole table. math-core draws it over one empty cell."""
    cells = list(table[-1]) if len(table) else []
    if len(cells) == 1 and not len(cells[0]) and (rule := TOP_RULE.search(cells[0].get("style", ""))):
        table.set("style", f"{table.get('style', '')}border-bottom:{rule[1]}")
        del table[-1]


def from_xml(node: ElementTree.Element, depth: int) -> Element:
    if depth > MAX_DEPTH or not node.tag.startswith("m") or not DRAWN.search(node.get("notation", "box")):
        raise ValueError("too deep, a link, or an enclosure that the page cannot draw")
    tag = "mrow" if node.tag == "menclose" else node.tag  # which only some browsers draw, so style.css does
    spend(ELEMENT_BYTES)
    attributes = {name: value for name, value in node.attrib.items() if name not in DROPPED_ATTRIBUTES}
    if style := attributes.get("style"):  # any colour must be legible in both themes
        attributes["style"] = COLOUR.sub(r"color: color-mix(in srgb, \1 55%, var(--text))", style)
    children = [from_xml(child, depth + 1) for child in node]
    return Element(tag=tag, attributes=attributes, children=[node.text] if node.text else [*children])
