"""Serves the chat page's files, under a policy that lets the page load and call nothing but this server."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

STATIC = Path(__file__).with_name("static")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in STATIC.iterdir()
    if file.suffix in TYPES
}
PAGE_PATHS = frozenset(FILES)
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), media_type=TYPES[file.suffix], headers=HEADERS)


routes = [Route(path, page_file) for path in FILES]
