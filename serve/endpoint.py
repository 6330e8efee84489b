"""Carries one request from its body, through the queue, to its last byte."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.errors import RequestError
from hybrid.events import Event, Finished, Token
from hybrid.serve.api_error import ApiError, api_error_of, client_left
from hybrid.serve.body import parse_json, read_body
from hybrid.serve.job import Job
from hybrid.serve.json_response import SEND_BYTES, JsonResponse, error_response, note_failure
from hybrid.serve.limits import TOKEN_BYTES
from hybrid.serve.models import Model
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols.encoder import Encoder
from hybrid.serve.protocols.protocol import Generation, Loading, Route
from hybrid.serve.schemas.base import Body, Reply
from hybrid.serve.validation import report_unused, validate
from hybrid.serve.worker import Worker
from hybrid.session import Session
from hybrid.text.frontend import Prepared

log = logging.getLogger(__name__)

LARGE_BATCH = 200  # events; more are encoded off the event loop
MAX_ECHOED = 20_000_000  # log-probabilities of prompts in one reply, which take 100 bytes each to build
SCORE_BYTES = 30  # of JSON
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def refusal(request: Request, failure: ApiError, encoder: Encoder | None) -> Response:
    """Returns a failure as an error status, or as a stream to a client that understands only that."""
    if encoder and (text := encoder.refusal(failure, request.headers)) is not None:
        note_failure(failure)
        return Response(text, media_type=encoder.media_type)
    return error_response(request.scope["path"], failure)


class Exchange(Response):
    """A response that leaves reading the request and writing the reply to an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


@dataclass(frozen=True)
class Order:
    """A request that is ready for the queue, with the encoder of its events or its ready-made reply."""

    model: Model
    session: Session
    answer: Encoder | Response
    keep: float | None  # seconds that the model should stay loaded afterwards

    def job(self) -> Job:
        if isinstance(self.answer, Encoder):
            return Job(self.model, self.session, self.answer.prompts, self.answer.streamed, self.keep)
        return Job(self.model, self.session, (), False, self.keep)


@dataclass(frozen=True)
class Endpoint:
    """Serves one route of a protocol.

    It reads and validates the body itself, because FastAPI would do so on the event loop and without limits.
    """

    route: Route
    worker: Worker
    options: ServeOptions
    reported: set[str] = field(default_factory=set)

    async def respond(self) -> Response:
        """Gives FastAPI a response that reads and answers the request by itself."""
        return Exchange(self.serve)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.worker.budget.account() as charge:
            await self.answer(scope, receive, send, charge)

    async def answer(self, scope: Scope, receive: Receive, send: Send, charge: Callable[[int], None]) -> None:
        request = Request(scope, receive)
        try:
            body = (
                await read_body(request, self.options.max_body, charge) if request.method == "POST" else None
            )
            reply = await self.worker.budget.run(len(body or b""), partial(self.handle, request, body))
            del body  # its text lives on in the prompts, so its bytes stay charged
            if not isinstance(reply, Response):
                job = reply.job()
                charge(TOKEN_BYTES * sum(len(each.prompt.tokens) for each in job.prompts))
                self.worker.submit(job)
        except ClientDisconnect:
            reply = error_response(scope["path"], client_left())
        except Exception as error:
            reply = error_response(scope["path"], api_error_of(error))
        if isinstance(reply, Response):
            await reply(scope, receive, send)
            return
        watcher = asyncio.create_task(self.watch(job, receive))
        try:
            if isinstance(reply.answer, Encoder) and job.streamed:
                await self.stream(job, reply.answer, send)
            else:
                await (await self.collect(job, reply.answer, scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            if not job.done:
                self.worker.abandon(job, client_left())

    def handle(self, request: Request, body: bytearray | None, built: list[Any]) -> Response | Order:
        """Parses, validates, renders and tokenises, off the event loop and without the session's mutex."""
        reply = None
        try:
            self.worker.check_started()
            built.append(data := request.path_params if body is None else parse_json(body))
            built.append(given := validate(self.route.request, data))
            if self.route.about_server:
                return JsonResponse(cast(Reply, self.route.handler(given, self.worker.models)))
            model = self.model_for(request, given)
            session, keep = self.worker.session_of(model), vars(given).get("keep_alive")
            reply = self.route.handler(given, session)
            if isinstance(reply, Generation):
                reply.encoder.begin(reply.prepare(session))
                check_echo(reply.encoder.prompts)
            report_unused(given, request.scope["path"], self.reported)
            if isinstance(reply, Generation):
                return Order(model, session, reply.encoder, keep)
            if not isinstance(reply, Loading):
                return JsonResponse(reply)
            if keep != 0 and self.worker.pool.touch(model, keep):  # no need to wait for a turn
                return JsonResponse(reply.reply)
            return Order(model, session, JsonResponse(reply.reply), keep)
        except Exception as error:  # here, or its traceback would take all that was built to the event loop
            encoder = reply.encoder if isinstance(reply, Generation) else None
            return refusal(request, api_error_of(error), encoder)

    def model_for(self, request: Request, given: Body) -> Model:
        """Picks the model that the body names, or else the address. Any route takes `model`."""
        declared = "model" in type(given).model_fields
        name = vars(given)["model"] if declared else given.given.pop("model", None)
        return self.worker.models.pick(name or request.query_params.get("model"), self.route.embeds)

    async def watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.worker.abandon(job, client_left())

    async def collect(self, job: Job, answer: Encoder | Response, path: str) -> Response:
        events, _ = await job.take(timeout=None)
        try:
            if job.failure:
                return error_response(path, job.failure)
            if isinstance(answer, Response):
                return answer
            size = SCORE_BYTES * (echoed_scores(job.prompts) + len(events) * scores_per_token(job.prompts[0]))
            return await self.worker.budget.run(size, partial(encode_whole, answer, events))
        except Exception as error:
            return error_response(path, api_error_of(error))

    async def stream(self, job: Job, encoder: Encoder, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            timer = job.loop.call_later(self.options.send_timeout, self.unread, job)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            timer.cancel()

        headers = [(b"content-type", encoder.media_type.encode()), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            text, done, due = encoder.start(), False, time.monotonic() + self.options.keep_alive
            scored, decoding = any(map(scores_per_token, job.prompts)), False
            while not done:
                if text or time.monotonic() >= due:
                    await write(text or encoder.keep_alive())
                    due = time.monotonic() + self.options.keep_alive
                events, done = await job.take(timeout=due - time.monotonic())
                # Only a few plain tokens in mid-choice are sure to be cheap. A choice's first event may echo
                # the prompt, and its last may repeat the reply.
                kinds = set(map(type, events))
                if decoding and not scored and Finished not in kinds and len(events) <= LARGE_BATCH:
                    text = encoder.encode(events)
                    continue
                decoding, text, waiting = Token in kinds and Finished not in kinds, "", deque(events)
                while waiting:
                    if text:
                        await write(text)
                    text = await asyncio.to_thread(encode_some, encoder, waiting)
            failure = job.failure
            text += "" if failure else await asyncio.to_thread(encoder.end)
        except Exception as error:
            text, failure = "", api_error_of(error)
        if failure:
            note_failure(failure)
            text += encoder.fail(failure)
        await write(text, more=False)

    def unread(self, job: Job) -> None:
        """Cancels a stream that is not being read. If the client reads on, it gets the rest, then why."""
        if not job.done:
            message = f"the client read nothing for {self.options.send_timeout:g} s (--send-timeout)"
            log.warning("%s, so its reply was cancelled", message)
            self.worker.abandon(job, ApiError(408, "client_not_reading", message))


def encode_whole(encoder: Encoder, events: list[Event], built: list[Any]) -> Response:
    built.append(reply := encoder.whole(events))
    return JsonResponse(reply)


def encode_some(encoder: Encoder, events: deque[Event]) -> str:
    """Takes events off the front and encodes them, until there is enough text to send."""
    text = ""
    while events and len(text) < SEND_BYTES:
        text += encoder.encode([events.popleft()])
    return text


def scores_per_token(prompt: Prepared) -> int:
    return 0 if prompt.request.logprobs is None else 1 + prompt.request.logprobs


def echoed_scores(prompts: Sequence[Prepared]) -> int:
    echoed = (each for each in prompts if each.request.prompt_logprobs)
    return sum(len(each.prompt.tokens) * scores_per_token(each) * each.request.n for each in echoed)


def check_echo(prompts: Sequence[Prepared]) -> None:
    if (count := echoed_scores(prompts)) > MAX_ECHOED:
        message = f"echo would return {count} log-probabilities, over the limit of {MAX_ECHOED}"
        raise RequestError(f"{message}; lower n or logprobs, or send fewer prompts", "echo")
