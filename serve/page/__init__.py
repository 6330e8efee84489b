"""Serves the chat page's files, and sets the policies that keep it and `/docs` from loading anything else."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

STATIC = Path(__file__).with_name("static")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in STATIC.iterdir()
    if file.suffix in TYPES
}
SCHEMA_PATH, DOCS_PATH = "/openapi.json", "/docs"
MARKDOWN_PATH = "/markdown"  # the page calls it several times a second; it needs the key
DOCS_FILES = ("/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css", "/docs/favicon.png")
PAGE_PATHS = frozenset({*FILES, SCHEMA_PATH, DOCS_PATH, *DOCS_FILES})
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
DOCS_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'"
}


def page_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), media_type=TYPES[file.suffix], headers=HEADERS)
