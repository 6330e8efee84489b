"""Gives each request an id, and reports it in the log, the audit log and the metrics."""

import asyncio
import json
import logging
import os
import re
import time
import uuid
from contextvars import ContextVar
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hybrid import host
from hybrid.errors import UsageError
from hybrid.events import Event, Finished, Progress, Started, Token
from hybrid.request import Request
from hybrid.serve.api_error import CLIENT_LEFT
from hybrid.serve.log_writer import LogWriter, add_field
from hybrid.serve.metrics import Metrics
from hybrid.serve.options import ServeOptions
from hybrid.serve.page import MARKDOWN_PATH, PAGE_PATHS
from hybrid.text.prompt import without_media
from hybrid.warn import WarnOnce

log = logging.getLogger("hybrid.serve")

AUDIT_VERSION = 1
AUDIT_BACKLOG_BYTES = 64 << 20  # a line may hold a whole prompt
STDERR_BACKLOG_BYTES = 4 << 20
REPEAT_SECONDS = 60
PROBE_PATHS = frozenset({"/health", "/v1/health", "/health/live", "/health/ready", "/ready"})
ROUTINE_PATHS = PROBE_PATHS | PAGE_PATHS | {"/metrics", MARKDOWN_PATH}  # logged only when refused
REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)  # a proxy's or a client's own id is kept if it is plain
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")

_current: ContextVar["Record"] = ContextVar("record")


def current() -> "Record":
    """Returns the record of the request being served."""
    return _current.get()


class Record:
    """Collects one request's figures: its start and end from the event loop, and its work from the worker."""

    def __init__(self, request_id: str, metrics: Metrics) -> None:
        self.id = request_id
        self.metrics = metrics
        self.arrived = self.waiting_since = time.monotonic()
        self.requests: list[Request] = []
        self.status: int | None = None
        self.refusal: str | None = None
        self.failure = False
        self.queue_seconds: float | None = None
        self.first_token_seconds: float | None = None
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.remaining = 0  # tokens of the running prompt that are still to be prefilled
        self.finish_reasons: list[str] = []

    def queued(self, request: Request) -> None:
        self.requests.append(request)
        self.waiting_since = time.monotonic()

    def started(self) -> None:
        if self.queue_seconds is None:
            self.queue_seconds = time.monotonic() - self.waiting_since
            self.metrics.queue_wait.observe(self.queue_seconds)

    def see(self, event: Event) -> None:
        """Counts work as it is done, so that the metrics also hold that of a client that left."""
        match event:
            case Started():
                self.prompt_tokens += event.prompt_tokens
                self.cached_tokens += event.cached_tokens
                self.remaining = event.prompt_tokens - event.cached_tokens
                self.metrics.cached.inc(event.cached_tokens)
            case Progress():
                self.prefilled_until(remaining=event.total - event.read)
            case Token():
                if self.first_token_seconds is None:
                    self.first_token_seconds = time.monotonic() - self.arrived
                    self.metrics.first_token.observe(self.first_token_seconds)
                self.prefilled_until(remaining=0)
                self.completion_tokens += 1
                self.metrics.generated.inc()
            case Finished():
                if event.reason != "cancelled":
                    self.prefilled_until(remaining=0)
                self.finish_reasons.append(event.reason)
                self.metrics.accepted.inc(event.accepted_draft_tokens)
                self.metrics.rejected.inc(event.rejected_draft_tokens)
                self.metrics.prefill_seconds.inc(event.prefill_seconds)
                self.metrics.decode_seconds.inc(event.decode_seconds)

    def prefilled_until(self, remaining: int) -> None:
        if remaining < self.remaining:
            self.metrics.prefilled.inc(self.remaining - remaining)
            self.remaining = remaining

    @property
    def outcome(self) -> str:
        if self.failure or self.status == 500:
            return "error"
        if self.refusal or (self.status is not None and self.status >= 400 and self.status != CLIENT_LEFT):
            return "refused"
        finished = sum(reason != "cancelled" for reason in self.finish_reasons)
        if self.status in (None, CLIENT_LEFT) or finished < sum(request.n for request in self.requests):
            return "cancelled"
        return "ok"

    def fields(self, scope: Scope) -> dict[str, Any]:
        """Returns the fields of the log line, which hold no prompt, reply, query string or key."""
        # The client (through X-Forwarded-For) and the path are anyone's text, which must stay one field.
        fields = {
            "client": quote(scope["client"][0][:100], safe=":%") if scope.get("client") else None,
            "method": scope["method"],
            "path": quote(scope["path"][:200], errors="replace"),
            "status": self.status,
            "outcome": self.outcome,
            "reason": (self.refusal or f"http_{self.status}") if self.outcome == "refused" else None,
            "duration_ms": milliseconds(time.monotonic() - self.arrived),
        }
        if self.requests:
            fields |= {
                "queue_ms": milliseconds(self.queue_seconds),
                "first_token_ms": milliseconds(self.first_token_seconds),
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "completion_tokens": self.completion_tokens,
                "finish_reason": ",".join(dict.fromkeys(self.finish_reasons)) or None,
            }
        return {name: value for name, value in fields.items() if value is not None}


class Recorder:
    """The outermost middleware: gives every request a record and a `Date`, and reports it once."""

    def __init__(self, app: ASGIApp, metrics: Metrics, options: ServeOptions) -> None:
        self.app = app
        self.metrics = metrics
        self.audit = AuditLog(options.audit_log, options.audit_prompts) if options.audit_log else None
        self.writers = {"audit": self.audit.writer} if self.audit else {}
        for handler in logging.getLogger().handlers:
            if isinstance(handler, LogWriter):
                self.writers["stderr"] = handler
        metrics.log_writers = self.writers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        record = Record(offered if REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex, self.metrics)
        _current.set(record)  # each request runs in a task of its own, so there is nothing to undo
        reported = False

        async def send_and_note(message: Message) -> None:
            nonlocal reported
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", record.id.encode()),
                    # Uvicorn's own comes from a timer, which would wake an idle server.
                    (b"date", formatdate(usegmt=True).encode()),
                ]
            elif not message.get("more_body"):
                # Before the last byte: a client that has its reply finds it in the metrics and the logs.
                reported = True
                await self.report(record, scope)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        except Exception:
            record.failure = True
            raise
        finally:
            if not reported:
                await self.report(record, scope)

    async def report(self, record: Record, scope: Scope) -> None:
        if scope["path"] in ROUTINE_PATHS and record.status in (200, 304, 503):
            return
        fields = record.fields(scope)
        # The route's pattern, not the path: a client must not be able to invent label values.
        self.metrics.requests.labels(getattr(scope.get("route"), "path", "none"), fields["outcome"]).inc()
        if "reason" in fields:
            self.metrics.refusals.labels(fields["reason"]).inc()
        log.info("request", extra={"fields": fields})
        if self.audit:
            await self.audit.append(record, fields)
        for writer in self.writers.values():
            await writer.caught_up()


class AuditLog:
    """Appends one JSON object a line. The file is opened each time, so rotating it needs no signal."""

    def __init__(self, path: Path, with_prompts: bool) -> None:
        self.path = path
        self.with_prompts = with_prompts
        self.failing = False
        self.torn = False  # a full disk left half a line, which must not swallow the next
        try:
            self.write(b"")
        except OSError as error:
            raise UsageError(f"cannot write the audit log {path}: {error.strerror}") from error
        self.writer = LogWriter(self.write_line, AUDIT_BACKLOG_BYTES)

    async def append(self, record: Record, fields: dict[str, Any]) -> None:
        line = {"version": AUDIT_VERSION, "time": timestamp(time.time()), "request_id": record.id} | fields
        if self.with_prompts and record.requests:
            line["prompts"] = [
                r.prompt if r.messages is None else without_media(r.messages) for r in record.requests
            ]
        # A large prompt is encoded off the event loop, by the encoder that is written in Python.
        pieces = json.JSONEncoder().iterencode(line)
        text = await asyncio.to_thread("".join, pieces) if "prompts" in line else json.dumps(line)
        dropped = self.writer.dropped
        self.writer.handle(logging.makeLogRecord({"msg": text}))
        if self.writer.dropped > dropped and not self.failing:
            log.warning("the audit log %s is not keeping up; its lines are lost", self.path)

    def write_line(self, data: bytes) -> None:
        try:
            self.write(data)
            self.failing = False
        except OSError as error:
            if not self.failing:
                log.warning(
                    "cannot write the audit log %s: %s; its lines are lost", self.path, error.strerror
                )
            self.failing = True
            raise

    def write(self, data: bytes) -> None:
        """Appends in one system call, so that replicas may share the file."""
        data = b"\n" * self.torn + data
        with open(self.path, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            self.torn = file.write(data) < len(data)


class Formatter(logging.Formatter):
    """Formats a line as text or JSON, with the id of the request that it belongs to."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def format(self, entry: logging.LogRecord) -> str:
        when, level, message = timestamp(entry.created), entry.levelname.lower(), entry.getMessage()
        fields = {"request_id": record.id} if (record := _current.get(None)) else {}
        fields |= getattr(entry, "fields", {})
        trace = self.formatException(entry.exc_info) if entry.exc_info else ""
        if self.as_json:
            line = {"time": when, "level": level, "logger": entry.name, "message": message} | fields
            return json.dumps(line | {"traceback": trace} if trace else line)
        # A message may quote a user, who must not be able to forge a field or a line, or steer the terminal.
        message = message.strip().replace("=", r"\x3d")
        text = " ".join([when, level, message, *(f"{name}={value}" for name, value in fields.items())])
        lines = (CONTROL.sub(lambda found: repr(found[0])[1:-1], row) for row in [text, *trace.splitlines()])
        return "\n    ".join(lines)


class Repeats(logging.Filter):
    """Lets a warning or an error through once in so many seconds, and then with a count of its repeats."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.warned = WarnOnce(seconds)

    def filter(self, entry: logging.LogRecord) -> bool:
        if entry.levelno < logging.WARNING:
            return True
        cause = entry.exc_info[1] if entry.exc_info else None
        if (count := self.warned.due(hash((entry.name, str(entry.msg), repr(entry.args), repr(cause))))) > 1:
            add_field(entry, "repeats", count - 1)
        return bool(count)


def write_stderr(data: bytes) -> None:
    # Not through `sys.stderr`: a thread stuck there holds a lock that the interpreter needs to exit.
    while data:
        data = data[host.write_bytes(2, data) :]


def configure(log_format: str) -> None:
    """Sends every library's log, and Python's warnings, to stderr in one format."""
    handler = LogWriter(write_stderr, STDERR_BACKLOG_BYTES)
    handler.addFilter(Repeats(REPEAT_SECONDS))
    handler.setFormatter(Formatter(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("hybrid")
    own.handlers.clear()
    own.propagate = True
    own.setLevel(logging.INFO)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
