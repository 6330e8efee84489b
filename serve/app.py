"""The FastAPI application: the probes, the metrics, the pages, and every protocol's routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from hybrid.serve import openapi, page
from hybrid.serve.api_error import ApiError
from hybrid.serve.endpoint import Endpoint
from hybrid.serve.health import Gauges, Health, health
from hybrid.serve.json_response import RETRY_SECONDS, JsonResponse, error_response
from hybrid.serve.metrics import Metrics
from hybrid.serve.options import ServeOptions
from hybrid.serve.page import markup_route
from hybrid.serve.protocols import all_routes
from hybrid.serve.worker import Worker
from hybrid.version import __version__


def create_app(worker: Worker, options: ServeOptions, metrics: Metrics) -> FastAPI:
    routes = [*all_routes(), *markup_route.PROTOCOL.routes]
    app = openapi.DescribedApp(
        title="hybrid",
        version=__version__,
        routes=[Endpoint(route, worker, options) for route in routes],
        openapi_url=None,  # FastAPI's own route would build the document on the event loop
        default_response_class=Response,
        exception_handlers={HTTPException: no_route},
        # FastAPI would otherwise report to any OpenTelemetry provider that the environment sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.declared = [route for route in routes if route.protocol.published]
    metrics.registry.register(Gauges(worker))
    born = time.monotonic()

    def state_for(request: Request) -> Health:
        return health(worker, time.monotonic() - born, request.scope["authenticated"])

    async def ready(request: Request) -> Response:
        return probe(state := state_for(request), state.status == "ok")

    async def live(request: Request) -> Response:
        return probe(state := state_for(request), state.status != "stalled")

    def get(path: str, endpoint: Callable[..., Any], operation: dict[str, Any] | None = None) -> None:
        app.add_api_route(path, endpoint, include_in_schema=operation is not None, openapi_extra=operation)

    for path in ("/health", "/v1/health", "/health/ready", "/ready"):
        get(path, ready, openapi.probe("Says whether the server is ready for requests."))
    get("/health/live", live, openapi.probe("Says whether the server is making progress."))
    get("/metrics", metrics.response, openapi.text("Gives Prometheus metrics.", "text/plain", keyed=True))
    get(page.SCHEMA_PATH, app.schema_response, openapi.text("Gives this document.", "application/json"))
    get(page.DOCS_PATH, openapi.docs_page, openapi.text("Shows this document.", "text/html"))
    for path in page.FILES:
        get(path, page.page_file, openapi.text("Shows the chat page.", "text/html") if path == "/" else None)
    for path in page.DOCS_FILES:
        get(path, openapi.docs_file)
    return app


def probe(state: Health, passed: bool) -> Response:
    response = JsonResponse(state, 200 if passed else 503)
    response.headers["Cache-Control"] = "no-store"
    if not passed:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


async def no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    if error.status_code != 405:
        return error_response(path, ApiError(404, "not_found", f"there is no route {path[:200]}"))
    message = f"{path[:200]} does not take {request.method}"
    response = error_response(path, ApiError(405, "method_not_allowed", message))
    response.headers.update(error.headers or {})
    return response
