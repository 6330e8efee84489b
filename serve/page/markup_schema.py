"""Models of `/markdown`, which the chat page calls to draw a reply."""

from pydantic import Field

from hybrid.serve.schema import Body, ReplyBody

MAX_CHARACTERS = 200_000  # static/markdown.js has this figure too
ELEMENT_BYTES = 800  # in memory


class MarkdownRequest(Body):
    text: str = Field(max_length=MAX_CHARACTERS)


class Element(ReplyBody):
    """An element of HTML or MathML. A string among its children is text, never markup."""

    tag: str
    attributes: dict[str, str] = Field(default_factory=dict)
    children: "list[str | Element]" = Field(default_factory=list)


class MarkdownReply(ReplyBody):
    blocks: list[Element]
    settled_blocks: int = Field(description="How many of the blocks no later text can change.")
    settled_length: int = Field(description="The length of those blocks' text, in UTF-16 code units.")
