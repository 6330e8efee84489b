"""The FastAPI application: the probes, the metrics, the pages, and every protocol's routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from hybrid.serve import openapi, page
from hybrid.serve.api_error import ApiError
from hybrid.serve.endpoint import Endpoint
from hybrid.serve.json_response import RETRY_SECONDS, JsonResponse, error_response
from hybrid.serve.metrics import Metrics
from hybrid.serve.options import ServeOptions
from hybrid.serve.page.markup_route import OPERATION, MarkdownEndpoint
from hybrid.serve.protocols import WIRE_FORMATS
from hybrid.serve.schemas.health import Health, ModelHealth, Placement
from hybrid.serve.worker import Worker
from hybrid.version import __version__


def create_app(worker: Worker, options: ServeOptions, metrics: Metrics) -> FastAPI:
    born = time.monotonic()
    app = openapi.DescribedApp(
        title="hybrid",
        version=__version__,
        openapi_url=None,  # FastAPI's own route would build the document on the event loop
        exception_handlers={HTTPException: no_route},
        # FastAPI would otherwise report to any OpenTelemetry provider that the environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    def add(method: str, path: str, endpoint: Callable[..., Any], operation: dict[str, Any] | None) -> None:
        """Adds a route, with its OpenAPI operation if it is part of the API. A GET also answers HEAD."""
        app.add_api_route(
            path,
            endpoint,
            methods=[method],
            response_class=Response,
            include_in_schema=operation is not None,
            openapi_extra=operation,
        )
        if method == "GET":
            app.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False)

    async def ready() -> Response:
        facts = health(worker, time.monotonic() - born)
        return probe(facts, facts.status == "ok")

    async def live() -> Response:
        facts = health(worker, time.monotonic() - born)
        return probe(facts, facts.status != "stalled")

    for path in ("/health", "/v1/health", "/health/ready", "/ready"):
        add("GET", path, ready, openapi.probe("Says whether the server is ready for requests."))
    add("GET", "/health/live", live, openapi.probe("Says whether the server is making progress."))
    for protocol in WIRE_FORMATS:
        for route in protocol.routes:
            add(
                route.method,
                route.path,
                Endpoint(route, worker, options).respond,
                openapi.operation(protocol, route),
            )
    add(
        "GET",
        "/metrics",
        metrics.response,
        openapi.text("Gives Prometheus metrics.", "text/plain", keyed=True),
    )
    add(
        "GET", page.SCHEMA_PATH, app.schema_response, openapi.text("Gives this document.", "application/json")
    )
    add("GET", page.DOCS_PATH, openapi.docs_page, openapi.text("Shows this document.", "text/html"))
    add("POST", page.MARKDOWN_PATH, MarkdownEndpoint(worker.budget, options.max_body).respond, OPERATION)
    for path in page.FILES:
        add(
            "GET",
            path,
            page.page_file,
            openapi.text("Shows the chat page.", "text/html") if path == "/" else None,
        )
    for path in page.DOCS_FILES:
        add("GET", path, openapi.docs_file, None)
    return app


def health(worker: Worker, uptime: float) -> Health:
    """Returns the server's state, without taking the session's mutex or the queue's lock."""
    session, model = worker.session, worker.models.in_use
    on_gpu, (running, waiting) = session is not None and session.on_gpu, worker.load
    return Health(
        status=worker.status,
        version=__version__,
        model_loaded=session is not None,
        uptime_sec=round(uptime, 3),
        on_gpu=on_gpu,
        compute_mode="gpu" if on_gpu else "cpu",
        backend=session.backend if session else None,
        fallback_reason=session.fallback_reason if session else None,
        context_length=(model.known.context_length or None) if model else None,
        busy=worker.busy,
        running=running,
        queue_depth=waiting,
        placement=Placement(**session.placement) if session else None,
        model=model.name if model else None,
        models=[ModelHealth(name=each.name, state=each.state, on_gpu=each.on_gpu) for each in worker.models],
    )


def probe(facts: Health, passed: bool) -> Response:
    response = JsonResponse(facts, 200 if passed else 503)
    response.headers["Cache-Control"] = "no-store"
    if not passed:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def refuse(path: str, status: int, code: str, message: str) -> Response:
    return error_response(path, ApiError(status, code, message))


async def no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    if error.status_code != 405:
        return refuse(path, 404, "not_found", f"there is no route {path[:200]}")
    response = refuse(path, 405, "method_not_allowed", f"{path[:200]} does not take {request.method}")
    allowed = (error.headers or {})["Allow"]
    response.headers["Allow"] = "GET, HEAD" if allowed == "GET" else allowed
    return response
