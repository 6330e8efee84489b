"""Builds the responses that are not streamed: a reply's JSON, or a failure in its protocol's shape."""

import asyncio
import json

import numpy as np
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hybrid.serve import logs
from hybrid.serve.api_error import CLIENT_LEFT, ApiError
from hybrid.serve.json_pieces import json_pieces
from hybrid.serve.protocols import error_body

RETRY_SECONDS = 2
SEND_BYTES = 256 << 10  # at a time

unescaped_dumps = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=np.ndarray.tolist
).encode


class JsonResponse(Response):
    """A reply's JSON, which is written and sent in parts so that a large one holds nothing up."""

    media_type = "application/json"

    def __init__(self, value: BaseModel, status: int = 200) -> None:
        self.parts = parts = [bytearray()]
        for piece in json_pieces(value, unescaped_dumps):
            if len(parts[-1]) > SEND_BYTES:
                parts.append(bytearray())
            parts[-1] += piece.encode(errors="backslashreplace")
        super().__init__(None, status, {"content-length": str(sum(map(len, parts)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while self.parts:
            part = bytes(self.parts.pop(0))
            await send({"type": "http.response.body", "body": part, "more_body": bool(self.parts)})
            if self.parts:
                await asyncio.sleep(0)  # `send` does not yield to a client that keeps up


def error_response(path: str, failure: ApiError) -> Response:
    """Returns a failure in the shape that the clients of `path` expect."""
    note_failure(failure)
    response = JsonResponse(error_body(path, failure), failure.status)
    if failure.status == 503:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def note_failure(failure: ApiError) -> None:
    """Notes a failure in the request's record, for the logs and the metrics."""
    if failure.status == 500:
        logs.current().failure = True
    elif failure.status != CLIENT_LEFT:
        logs.current().refusal = failure.code
