"""Serves one route of a protocol, from the first byte of its body up to the queue."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.serve import openapi
from hybrid.serve.api_error import ApiError, api_error_of, client_left
from hybrid.serve.body import parse_json, read_body
from hybrid.serve.job_response import JobResponse, check_echo
from hybrid.serve.json_response import JsonResponse, error_response, note_failure
from hybrid.serve.limits import TOKEN_BYTES
from hybrid.serve.models import ServedModel
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols.encoder import Encoder
from hybrid.serve.protocols.protocol import Generation, Route
from hybrid.serve.schema import Body, ReplyBody
from hybrid.serve.validation import report_unused, validate
from hybrid.serve.worker import Worker
from hybrid.session import Session
from hybrid.warn import WarnOnce


class Endpoint(APIRoute):
    """Reads and validates its own body, which FastAPI would do on the event loop and without limits."""

    def __init__(self, route: Route, worker: Worker, options: ServeOptions) -> None:
        super().__init__(
            route.path,
            lambda: None,
            name=route.handler.__name__,
            methods=[route.method],
            response_class=Response,
            openapi_extra=openapi.operation(route),
        )
        self.app, self.route, self.worker, self.options = self.serve, route, worker, options
        self.turn = asyncio.Lock() if route.one_at_a_time else contextlib.nullcontext()
        self.warned = WarnOnce()

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.worker.budget.account() as charge:
            try:
                response = await self.read(Request(scope, receive), charge)
            except ClientDisconnect:
                response = error_response(scope["path"], client_left())
            except Exception as error:
                response = error_response(scope["path"], api_error_of(error))
            await response(scope, receive, send)

    async def read(self, request: Request, charge: Callable[[int], None]) -> ASGIApp:
        """Reads the body and answers it. Its bytes stay charged, since its text lives on in the prompts."""
        body = await read_body(request, self.options.max_body, charge) if request.method == "POST" else None
        async with self.turn:
            response = await self.worker.budget.run(len(body or b""), partial(self.answer, request, body))
        if isinstance(response, JobResponse):
            charge(TOKEN_BYTES * sum(len(each.prompt.tokens) for each in response.encoder.prompts))
        return response

    def answer(self, request: Request, body: bytearray | None, built: list[Any]) -> ASGIApp:
        """Parses, validates, renders and tokenises, off the event loop and without the session's mutex."""
        path, reply, (_, *needs) = request.scope["path"], None, self.route.parameters
        try:
            if needs:
                self.worker.check_started()
            built.append(data := request.path_params if body is None else parse_json(body))
            built.append(given := validate(self.route.request, data))
            if needs != [Session]:
                return JsonResponse(
                    cast(ReplyBody, self.route.handler(given, *(self.worker.models for _ in needs)))
                )
            model = self.model_for(request, given)
            session, keep = self.worker.session_of(model), vars(given).get("keep_alive")
            reply = self.route.handler(given, session)
            if isinstance(reply, Generation):
                reply.encoder.begin(reply.prepare(session))
                check_echo(reply.encoder.prompts)
            report_unused(given, path, self.warned)
            if not isinstance(reply, Generation):
                return JsonResponse(reply)
            if not reply.requests and keep != 0 and self.worker.pool.touch(model, keep):  # loaded already
                return JsonResponse(reply.encoder.whole([]))
            return JobResponse(self.worker, self.options, model, session, reply.encoder, keep)
        except Exception as error:  # here, or its traceback would take all that was built to the event loop
            return refusal(
                request, api_error_of(error), reply.encoder if isinstance(reply, Generation) else None
            )

    def model_for(self, request: Request, given: Body) -> ServedModel:
        """Picks the model that the body names, or else the address. Any route takes `model`."""
        declared = "model" in type(given).model_fields
        name = vars(given)["model"] if declared else given.given.pop("model", None)
        return self.worker.models.pick(name or request.query_params.get("model"), self.route.embeds)


def refusal(request: Request, failure: ApiError, encoder: Encoder | None) -> Response:
    """Returns a failure as an error status, or as a stream to a client that understands only that."""
    if encoder and (text := encoder.refusal(failure, request.headers)) is not None:
        note_failure(failure)
        return Response(text, media_type=encoder.media_type)
    return error_response(request.scope["path"], failure)
