"""The route table: the probes, the metrics, the chat page, and every wire format's routes."""

import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hybrid.serve import page
from hybrid.serve.exchange import RETRY_SECONDS, Endpoint, error_response, json_response
from hybrid.serve.failure import Failure
from hybrid.serve.formats import WIRE_FORMATS
from hybrid.serve.metrics import Metrics
from hybrid.serve.options import ServeOptions
from hybrid.serve.worker import Worker
from hybrid.version import __version__


def create_app(worker: Worker, options: ServeOptions, metrics: Metrics) -> Starlette:
    born = time.monotonic()

    async def ready(request: Request) -> Response:
        facts = health(worker, time.monotonic() - born)
        return probe(facts, facts["status"] == "ok")

    async def live(request: Request) -> Response:
        facts = health(worker, time.monotonic() - born)
        return probe(facts, facts["status"] != "stalled")

    routes = [
        *(Route(path, ready) for path in ("/health", "/health/ready", "/ready")),
        Route("/health/live", live),
        Route("/metrics", lambda request: metrics.response()),
        *page.routes,
        *(
            Route(path, Endpoint(handler, worker, options), methods=[method])
            for wire in WIRE_FORMATS
            for method, path, handler in wire.routes
        ),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


def health(worker: Worker, uptime: float) -> dict[str, Any]:
    """Plain attribute reads: it takes neither the session's mutex nor the queue's lock."""
    session = worker.session
    on_gpu = session is not None and session.on_gpu
    return {
        "status": worker.status,
        "version": __version__,
        "model_loaded": session is not None,
        "uptime_sec": round(uptime, 3),
        "on_gpu": on_gpu,
        "compute_mode": "gpu" if on_gpu else "cpu",
        "backend": session.backend if session else None,
        "fallback_reason": session.fallback_reason if session else None,
        "context_length": session.context_length if session else None,
        "busy": worker.running is not None,
        "queue_depth": len(worker.waiting),
    }


def probe(facts: dict[str, Any], passed: bool) -> Response:
    response = json_response(facts, 200 if passed else 503)
    response.headers["Cache-Control"] = "no-store"
    if not passed:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    return response


def refuse(path: str, status: int, code: str, message: str) -> Response:
    return error_response(path, Failure(status, code, message))


async def no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    if error.status_code != 405:
        return refuse(path, 404, "not_found", f"there is no route {path[:200]}")
    response = refuse(path, 405, "method_not_allowed", f"{path[:200]} does not take {request.method}")
    response.headers.update(error.headers or {})
    return response
