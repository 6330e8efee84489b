"""Turns Markdown into elements for the chat page, with code highlighted by Pygments and maths as MathML."""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_all_lexers, get_lexer_by_name

from hybrid.serve.page.markup_schema import ELEMENT_BYTES, Element, MarkdownReply
from hybrid.serve.page.mathml import typeset
from hybrid.text.markdown import MarkdownParser, settled
from hybrid.text.meter import spend

PARSER = MarkdownParser()
MAX_DEPTH = 40  # of elements
# One match of a lexer's pattern holds the GIL, and can take cubic time in a long line or run of white space.
UNSAFE_TO_LEX = re.compile(r"^.{400}|\s{100}", re.MULTILINE)
# A request's time on the CPU for highlighting. Code that is left over is not coloured.
LOADING_SECONDS, CHARACTER_SECONDS = 0.5, 1e-5
MARK = re.compile(r"[\n|*_~`$\\\[>#]|://|[-+.)] ")  # no token or element comes without one
MARK_BYTES = 2000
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


def render(text: str) -> MarkdownReply:
    spend(MARK_BYTES * len(MARK.findall(text)))
    tokens = PARSER.parse(text)
    deadline = time.thread_time() + LOADING_SECONDS + CHARACTER_SECONDS * len(text)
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
        spend()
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
        title = f"{token.attrs.get('title', '')}\n{address}".strip()
        attributes = {"href": address, "title": title, "target": "_blank", "rel": "noopener noreferrer"}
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
            return typeset(token.content, displayed=token.info == "block") or token.markup
        case "hr":
            return wrap("hr")
    return token.content


def highlight(code: str, language: str, deadline: float) -> list[Element | str]:
    """Cuts code into coloured pieces. The colours are given up if the lexer would change any character."""
    if language not in LANGUAGES or time.thread_time() > deadline or UNSAFE_TO_LEX.search(code):
        return [code]

    def lexed() -> Iterator[tuple[str, str]]:
        for _, kind, text in get_lexer_by_name(language).get_tokens_unprocessed(code + "\n"):
            spend(0 if text.isspace() else ELEMENT_BYTES)
            if time.thread_time() > deadline:
                return
            names = (name for family, name in COLOURS.items() if kinds.is_token_subtype(kind, family))
            yield next(names, ""), text

    runs = [(name, "".join(text for _, text in run)) for name, run in groupby(lexed(), lambda each: each[0])]
    if "".join(text for _, text in runs) != code + "\n":
        return [code]
    runs[-1] = runs[-1][0], runs[-1][1][:-1]
    return [wrap("span", text, style=name) if name else text for name, text in runs if text]
