"""Serves one route of a protocol, from the first byte of its body up to the queue."""

import asyncio
import contextlib
from functools import partial
from typing import Any, cast

from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.serve import openapi
from hybrid.serve.api_error import ApiError, api_error_of, client_left
from hybrid.serve.body import parse_json, read_body
from hybrid.serve.job_response import JobResponse, on_disconnect, reserve_reply
from hybrid.serve.json_response import JsonResponse, error_response, note_failure
from hybrid.serve.limits import Account
from hybrid.serve.models import ServedModel
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols.encoder import Encoder
from hybrid.serve.protocols.protocol import Generation, Route
from hybrid.serve.schema import Body, ReplyBody
from hybrid.serve.validation import report_unused, validate
from hybrid.serve.worker import Worker
from hybrid.session import Session
from hybrid.text.meter import meter, sharer, spend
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
            include_in_schema=route.protocol.published,
            openapi_extra=openapi.operation(route, next((model.name for model in worker.models), "demo")),
        )
        self.app, self.route, self.worker, self.options = self.serve, route, worker, options
        self.turn = asyncio.Lock() if route.one_at_a_time else contextlib.nullcontext()
        self.warned = WarnOnce()

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(Account(self.worker.budget)) as account:
            try:
                response = await self.read(Request(scope, receive), account)
            except ClientDisconnect:
                response = error_response(scope["path"], client_left())
            except Exception as error:
                response = error_response(scope["path"], api_error_of(error))
            await response(scope, receive, send)

    async def read(self, request: Request, account: Account) -> ASGIApp:
        """Reads the body and answers it. Its bytes stay charged, since its text lives on in the prompts."""
        body = (
            await read_body(request, self.options.max_body, account.charge)
            if request.method == "POST"
            else None
        )
        with on_disconnect(request.receive, account.interrupt):
            async with self.turn:
                return await self.worker.budget.run(
                    len(body or b""), partial(self.answer, request, body, account)
                )

    def answer(self, request: Request, body: bytearray | None, account: Account, built: list[Any]) -> ASGIApp:
        """Parses, validates, renders and tokenises, off the event loop and without the session's mutex."""
        path, reply, (_, *needs) = request.scope["path"], None, self.route.parameters
        meter.set(account.charge)  # for this call alone: the engine's work outlasts the account
        sharer.set(account.share)
        try:
            spend()
            if needs:
                self.worker.check_started()
            built.append(data := request.path_params if body is None else parse_json(body))
            built.append(given := validate(self.route.request, data))
            spend()
            if needs != [Session]:
                return JsonResponse(
                    cast(ReplyBody, self.route.handler(given, *(self.worker.models for _ in needs)))
                )
            keep = vars(given).get("keep_alive")
            model, session = self.open_model(request, given, exact=keep == 0)
            reply = self.route.handler(given, session)
            if isinstance(reply, Generation):
                reply.encoder.begin(reply.prepare(session, model.options.max_thinking))
                reserve_reply(reply.encoder.prompts)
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

    def open_model(self, request: Request, given: Body, exact: bool) -> tuple[ServedModel, Session]:
        """Opens the model that the body names, or else the address. Any route takes `model`."""
        field = next((each for each in ("model", "model_id") if each in type(given).model_fields), None)
        name = (vars(given)[field] if field else given.given.pop("model", None)) or request.query_params.get(
            "model"
        )
        models, failures = self.worker.models, []
        kind = models.only.known.kind if models.only and not self.route.runs_model else self.route.kind
        for model in models.candidates(str(name or "")[:500], kind, exact):
            try:
                return model, self.worker.session_of(model)
            except ApiError as failure:
                if not model.failed:
                    raise
                failures.append(failure)
        raise failures[0]


def refusal(request: Request, failure: ApiError, encoder: Encoder | None) -> Response:
    """Returns a failure as an error status, or as a stream to a client that understands only that."""
    if encoder and (text := encoder.refusal(failure, request.headers)) is not None:
        note_failure(failure)
        return Response(text, media_type=encoder.media_type)
    return error_response(request.scope["path"], failure)
