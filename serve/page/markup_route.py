"""Serves `POST /markdown` for the chat page. It needs no model, and never enters the queue."""

from hybrid.serve.page import MARKDOWN_PATH
from hybrid.serve.page.markup_schema import MarkdownReply, MarkdownRequest
from hybrid.serve.protocols import openai
from hybrid.serve.protocols.protocol import Protocol

PROTOCOL = Protocol("Server", openai.error)


@PROTOCOL.post(MARKDOWN_PATH, MarkdownReply, example={"text": "**Hello**"}, one_at_a_time=True)
def markdown(body: MarkdownRequest) -> MarkdownReply:
    """Turns Markdown into the elements that the chat page shows."""
    # A server whose page is never opened does not load the libraries.
    from hybrid.serve.page.markup import render

    return render(body.text)
