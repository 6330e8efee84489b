"""Turns Markdown into elements for the chat page, with code highlighted by Pygments and maths as MathML."""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_all_lexers, get_lexer_by_name

from hybrid.serve.page.markup_schema import Element, MarkdownReply
from hybrid.text.markdown import MarkdownParser, settled

PARSER = MarkdownParser()
MAX_DEPTH = 40  # of elements
# One match of a lexer's pattern holds the GIL, and can take cubic time in a long line or run of white space.
UNSAFE_TO_LEX = re.compile(r"^.{400}|\s{100}", re.MULTILINE)
LEXING_SECONDS = 2.0  # for one request; code that is left over is not coloured
LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}
COLOURS = {  # style.css has a class for each; the first match counts
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.Name.Tag: "keyword",
    kinds.String: "string",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "deleted",
    kinds.Number: "number",
    **dict.fromkeys(
        (kinds.Name.Function, kinds.Name.Class, kinds.Name.Builtin, kinds.Name.Attribute), "name"
    ),
}
# Those that only lay maths out: no link, style or colour.
MATH_ATTRIBUTES = re.compile(
    "display|displaystyle|mathvariant|stretchy|fence|form|accent|accentunder|movablelimits|largeop|"
    "linethickness|linebreak|lspace|rspace|minsize|maxsize|scriptlevel|width|notation|columnalign"
)


def render(text: str) -> MarkdownReply:
    tokens, deadline = PARSER.parse(text), time.monotonic() + LEXING_SECONDS
    length, count = settled(text, tokens)
    first, rest = Element(tag="div"), Element(tag="div")
    build(first, tokens[:count], deadline)
    build(rest, tokens[count:], deadline)
    return MarkdownReply(
        blocks=[block for block in first.children + rest.children if isinstance(block, Element)],
        settled_blocks=len(first.children),
        settled_length=len(text[:length].encode("utf-16-le")) // 2,
    )


def build(root: Element, tokens: Sequence[Token], deadline: float) -> None:
    """Adds the tokens' elements to `root`."""
    stack = [root]
    for token in (each for block in tokens for each in block.children or [block]):
        siblings = stack[-1].children
        if token.nesting < 0:
            stack.pop()
        elif token.nesting > 0 and len(stack) > MAX_DEPTH:
            stack.append(stack[-1])
        elif token.nesting > 0:
            stack.append(element := container(token))
            siblings.append(wrap("div", element, style="table") if token.tag == "table" else element)
        elif leaf := content(token, deadline):
            siblings.append(leaf)


def wrap(tag: str, *children: Element | str, style: str = "") -> Element:
    return Element(tag=tag, attributes={"class": style} if style else {}, children=list(children))


def container(token: Token) -> Element:
    tag, attributes = token.tag, {}
    if tag == "a":
        address = str(token.attrs["href"])
        attributes = {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}
    elif tag == "li" and token.info:
        attributes = {"value": token.info}  # the number that the model wrote
    elif tag in ("th", "td") and token.attrs:
        attributes = {"class": str(token.attrs["style"]).removeprefix("text-align:")}
    elif tag == "p":
        attributes = {"dir": "auto"}
    elif token.type == "heading_open":
        tag, attributes = f"h{min(6, int(tag[1]) + 1)}", {"dir": "auto"}  # h1 is the page's own
    return Element(tag=tag, attributes=attributes)


def content(token: Token, deadline: float) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            language = token.info.strip().partition(" ")[0]
            code = wrap("code", *highlight(token.content.removesuffix("\n"), language.lower(), deadline))
            return wrap("figure", wrap("figcaption", wrap("span", token.info.strip())), wrap("pre", code))
        case "code_inline":
            return wrap("code", token.content)
        case "math":
            return typeset(token)
        case "hr":
            return wrap("hr")
    return token.content


def highlight(code: str, language: str, deadline: float) -> list[Element | str]:
    """Cuts code into coloured pieces. The colours are given up if the lexer would change any character."""
    if language not in LANGUAGES or UNSAFE_TO_LEX.search(code):
        return [code]

    def lexed() -> Iterator[tuple[str, str]]:
        for _, kind, text in get_lexer_by_name(language).get_tokens_unprocessed(code + "\n"):
            if time.monotonic() > deadline:
                return
            names = (name for family, name in COLOURS.items() if kinds.is_token_subtype(kind, family))
            yield next(names, ""), text

    runs = [(name, "".join(text for _, text in run)) for name, run in groupby(lexed(), lambda each: each[0])]
    if "".join(text for _, text in runs) != code + "\n":
        return [code]
    runs[-1] = runs[-1][0], runs[-1][1][:-1]
    return [wrap("span", text, style=name) if name else text for name, text in runs if text]


def typeset(token: Token) -> Element | str:
    """Returns maths as MathML, or as it was written if it cannot be typeset whole."""
    latex = re.sub(r"(?<!\\)%", r"\\%", token.content)  # a model means per cent, not a comment
    latex = re.sub(r"(\\(?:begin|end))\{(?:aligned|align|gathered|gather\*?)\}", r"\1{align*}", latex)
    if not balanced(latex) or re.search(r"\\(?:def|(?:re)?new|Declare)(?!line)", latex):  # macros can explode
        return token.markup
    try:
        math = from_xml(convert_to_element(latex, display=token.info), depth=0)
    except Exception:  # latex2mathml's errors have no common base
        return token.markup
    math.attributes["alttext"] = token.content.strip()
    return math


def balanced(latex: str) -> bool:
    depth = 0
    for mark in re.findall(r"\\.|[{}]", latex):
        depth += (mark == "{") - (mark == "}")
        if depth < 0:
            break
    return depth == 0


def from_xml(node: ElementTree.Element, depth: int) -> Element:
    if depth > MAX_DEPTH:
        raise RecursionError
    text = re.sub(r"&#x([0-9A-F]{4,5});", lambda found: chr(int(found[1], 16)), node.text or "")
    if node.tag == "mtext":  # latex2mathml leaves the escapes in \text{}
        text = re.sub(r"\\([%$_&#{}])", r"\1", text)
    return Element(
        tag=node.tag,
        attributes={name: value for name, value in node.attrib.items() if MATH_ATTRIBUTES.fullmatch(name)},
        children=[*([text] if text else []), *(from_xml(child, depth + 1) for child in node)],
    )
