"""Carries one request from its body, through the queue, to its last byte."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.events import PromptScored
from hybrid.serve import logs
from hybrid.serve.body import parse_json, read_body
from hybrid.serve.failure import Failure, failure_of
from hybrid.serve.formats import error_body
from hybrid.serve.formats.encoder import Encoder
from hybrid.serve.formats.wire import Generation, Route
from hybrid.serve.options import ServeOptions
from hybrid.serve.schemas.base import Reply
from hybrid.serve.validation import report_unused, validate
from hybrid.serve.worker import Job, Worker
from hybrid.session import Session

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it; nobody receives it but the log
RETRY_SECONDS = 2
LARGE_BATCH = 200  # events; more are encoded off the event loop
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_response(value: Reply, status: int = 200) -> Response:
    text = json.dumps(value.model_dump(), ensure_ascii=False, separators=(",", ":"))
    return Response(text.encode(errors="backslashreplace"), status, media_type="application/json")


def error_response(path: str, failure: Failure) -> Response:
    """Returns a failure in the shape that the clients of `path` expect."""
    note(failure)
    response = json_response(error_body(path, failure), failure.status)
    if failure.status == 503:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def note(failure: Failure) -> None:
    if failure.status == 500:
        logs.current().failed()
    elif failure.status != CLIENT_LEFT:
        logs.current().refused(failure.code)


def client_left() -> Failure:
    return Failure(CLIENT_LEFT, "client_left", "the client closed the connection")


class Exchange(Response):
    """A response that leaves reading the request and writing the reply to an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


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
        """The function that FastAPI calls."""
        return Exchange(self.serve)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await read_body(request, self.options.max_body) if request.method == "POST" else None
            reply = await asyncio.to_thread(self.handle, request, body, self.worker.loaded())
            del body  # up to --max-body for each request in the queue
            if isinstance(reply, Encoder):
                job = Job(reply.prompts, reply.streamed)
                self.worker.submit(job)
        except ClientDisconnect:
            reply = error_response(scope["path"], client_left())
        except Exception as error:
            reply = error_response(scope["path"], failure_of(error))
        if isinstance(reply, Response):
            await reply(scope, receive, send)
            return
        watcher = asyncio.create_task(self.watch(job, receive))
        try:
            if reply.streamed:
                await self.stream(job, reply, send)
            else:
                await (await self.collect(job, reply, scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            if not job.done:
                self.worker.abandon(job, client_left())

    def handle(self, request: Request, body: bytearray | None, session: Session) -> Encoder | Response:
        """Parses, validates, renders and tokenises, off the event loop and without the session's mutex."""
        given = validate(self.route.request, request.path_params if body is None else parse_json(body))
        reply = self.route.handler(given, session)
        if isinstance(reply, Generation):
            reply.encoder.begin(reply.prepare(session))
        report_unused(given, request.scope["path"], self.reported)
        return reply.encoder if isinstance(reply, Generation) else json_response(reply)

    async def watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.worker.abandon(job, client_left())

    async def collect(self, job: Job, encoder: Encoder, path: str) -> Response:
        events, _ = await job.take(timeout=None)
        try:
            if job.failure:
                return error_response(path, job.failure)
            return await asyncio.to_thread(lambda: json_response(encoder.whole(events)))
        except Exception as error:
            return error_response(path, failure_of(error))

    async def stream(self, job: Job, encoder: Encoder, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            timer = job.loop.call_later(self.options.send_timeout, self.unread, job)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            timer.cancel()

        headers = [(b"content-type", encoder.media_type.encode()), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            text, done, due = encoder.start(), False, time.monotonic() + self.options.keep_alive
            while not done:
                if text or time.monotonic() >= due:
                    await write(text or encoder.keep_alive())
                    due = time.monotonic() + self.options.keep_alive
                events, done = await job.take(timeout=due - time.monotonic())
                if len(events) > LARGE_BATCH or PromptScored in map(type, events):
                    text = await asyncio.to_thread(encoder.encode, events)
                else:
                    text = encoder.encode(events)
            failure = job.failure
            text += "" if failure else encoder.end()
        except Exception as error:
            text, failure = "", failure_of(error)
        if failure:
            note(failure)
            text += encoder.fail(failure)
        await write(text, more=False)

    def unread(self, job: Job) -> None:
        """Cancels a stream that is not being read. If the client reads on, it gets the rest, then why."""
        if not job.done:
            message = f"the client read nothing for {self.options.send_timeout:g} s (--send-timeout)"
            log.warning("%s, so its reply was cancelled", message)
            self.worker.abandon(job, Failure(408, "client_not_reading", message))
