"""Puts a prepared request in the queue, and sends its reply: whole, or as a stream."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hybrid.errors import RequestError
from hybrid.events import Embedded, Event, Finished, Token
from hybrid.serve.api_error import ApiError, api_error_of, client_left
from hybrid.serve.job import Job
from hybrid.serve.json_response import SEND_BYTES, JsonResponse, error_response, note_failure
from hybrid.serve.limits import NUMBER_BYTES
from hybrid.serve.models import ServedModel
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols.encoder import Encoder
from hybrid.serve.worker import Worker
from hybrid.session import Session
from hybrid.text.frontend import Prepared
from hybrid.text.meter import spend

log = logging.getLogger(__name__)

LARGE_BATCH = 200  # events; more are encoded off the event loop
MAX_ECHOED = 20_000_000  # log-probabilities of prompts in one reply
ECHO_BYTES = 100  # that each takes while the reply is built
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@contextlib.contextmanager
def on_disconnect(receive: Receive, react: Callable[[], None]) -> Iterator[None]:
    """Calls `react` if the client leaves meanwhile. It discards any of the body that is still unread."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        react()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


@dataclass(frozen=True)
class JobResponse:
    """An ASGI application that runs the encoder's prompts as one job."""

    worker: Worker
    options: ServeOptions
    model: ServedModel
    session: Session
    encoder: Encoder
    keep: float | None  # seconds that the model should stay loaded afterwards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = Job(self.model, self.session, self.encoder.prompts, self.encoder.streamed, self.keep)
        try:
            self.worker.submit(job)
        except ApiError as failure:
            await error_response(scope["path"], failure)(scope, receive, send)
            return
        try:
            with on_disconnect(receive, lambda: self.worker.abandon(job, client_left())):
                if job.streamed:
                    await self.stream(job, send)
                else:
                    await (await self.collect(job, scope["path"]))(scope, receive, send)
        finally:
            if not job.done:
                self.worker.abandon(job, client_left())

    async def collect(self, job: Job, path: str) -> Response:
        events, _ = await job.take(timeout=None)
        try:
            if job.failure:
                return error_response(path, job.failure)
            scores = max(map(scores_per_token, job.prompts), default=0)
            values = sum(len(event.values) // 4 for event in events if isinstance(event, Embedded))
            size = NUMBER_BYTES * (echoed_scores(job.prompts) + len(events) * scores + values)
            return await self.worker.budget.run(size, partial(encode_whole, self.encoder, events))
        except Exception as error:
            return error_response(path, api_error_of(error))

    async def stream(self, job: Job, send: Send) -> None:
        encoder = self.encoder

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


def reserve_reply(prompts: Sequence[Prepared]) -> None:
    """Charges the request for the scores of its prompts, which take far more than the prompts do."""
    if (count := echoed_scores(prompts)) > MAX_ECHOED:
        message = f"echo would return {count} log-probabilities, over the limit of {MAX_ECHOED}"
        raise RequestError(f"{message}; lower n or logprobs, or send fewer prompts", "echo")
    spend(ECHO_BYTES * count)
