"""Serves `POST /markdown` for the chat page. It needs no model, and never enters the queue."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from hybrid.serve import openapi
from hybrid.serve.api_error import api_error_of, client_left
from hybrid.serve.body import parse_json, read_body
from hybrid.serve.json_response import JsonResponse, error_response
from hybrid.serve.limits import Budget
from hybrid.serve.page import MARKDOWN_PATH
from hybrid.serve.page.markup_schema import MarkdownReply, MarkdownRequest
from hybrid.serve.protocols.openai import OpenAIError, error
from hybrid.serve.protocols.protocol import Protocol
from hybrid.serve.validation import validate

OPERATION: dict[str, Any] = {
    "tags": ["Server"],
    "summary": "Turns Markdown into the elements that the chat page shows.",
    "security": openapi.SECURITY,
    "requestBody": {"required": True, "content": openapi.as_json(MarkdownRequest)},
    "responses": {"200": {"description": "The elements", "content": openapi.as_json(MarkdownReply)}}
    | openapi.failures(openapi.ACCESS_ERRORS | openapi.BODY_ERRORS, OpenAIError),
}


class MarkdownEndpoint:
    """Renders one text at a time, off the event loop, so that a flood takes one thread from the API's."""

    def __init__(self, budget: Budget, max_body: int) -> None:
        self.budget, self.max_body = budget, max_body
        self.turn = asyncio.Lock()

    async def respond(self, request: Request) -> Response:
        try:
            with self.budget.account() as charge:
                body = await read_body(request, self.max_body, charge)
                async with self.turn:
                    return await asyncio.to_thread(answer, body)
        except ClientDisconnect:
            return error_response(MARKDOWN_PATH, client_left())
        except Exception as failure:
            return error_response(MARKDOWN_PATH, api_error_of(failure))


def answer(body: bytearray) -> Response:
    return JsonResponse(markdown(validate(MarkdownRequest, parse_json(body))))


PROTOCOL = Protocol("Server", error)


@PROTOCOL.post(MARKDOWN_PATH, MarkdownReply, example={"text": "**Hello**"}, one_at_a_time=True)
def markdown(body: MarkdownRequest) -> MarkdownReply:
    """Turns Markdown into the elements that the chat page shows."""
    # A server whose page is never opened does not load the libraries.
    from hybrid.serve.page.markup import render

    return render(body.text)
