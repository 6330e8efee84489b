"""Decides who may talk to the server: the API key, and the checks that keep foreign web pages out.

The middleware wraps the whole application and lists what is open, so a new route needs the key by default.
"""

import hmac
import ipaddress
import logging
import os
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.errors import UsageError
from hybrid.serve import logs
from hybrid.serve.api_error import ApiError
from hybrid.serve.options import OWNER_PREFIX, ServeOptions
from hybrid.serve.page import PAGE_PATHS

log = logging.getLogger(__name__)

OPEN_PATHS = logs.PROBE_PATHS | PAGE_PATHS
# Names that no public DNS server can point at this machine. Containers reach their host by the last two.
LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}
HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+?)\.?)(?::\d+)?")
ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{HOST.pattern}")


class AuthMiddleware:
    """Checks `Host`, then `Origin`, then the key."""

    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self.app = app
        self.key = api_key(options)
        self.owner_key = (options.owner_key or "").encode()
        self.origins = [canonical_origin(origin) for origin in options.cors_origins]
        self.loopback = is_loopback(options.host)
        self.names = LOCAL_NAMES | {host_name(origin.partition("://")[2]) for origin in self.origins}
        # Outside the key check: a preflight carries no key, and a page must be able to read its 401.
        self.cors = CORSMiddleware(
            self.check_key,
            allow_origins=self.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
        if not self.loopback and self.key is None:
            log.warning(
                "listening on %s without an API key: anyone who can reach the port can use the model; "
                "set --api-key or HYBRID_API_KEY",
                options.host,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        reply: ASGIApp = self.cors
        if not self.knows_host(host):
            message = f"the host name {host!r} is not this server's; allow it with --cors-origin"
            reply = refusal(scope, 403, "host_not_allowed", message)
        elif origin is not None and not self.allows_origin(origin.lower(), host):
            message = f"pages from {origin!r} may not use this server; allow them with --cors-origin"
            reply = refusal(scope, 403, "origin_not_allowed", message)
        await reply(scope, receive, send)

    def knows_host(self, host: str) -> bool:
        """Checks `Host` against DNS rebinding, where a foreign page points its own name at loopback."""
        if not self.loopback or "*" in self.origins:
            return True
        name = host_name(host)
        return bool(name) and (name in self.names or name.endswith(".localhost") or bool(address(name)))

    def allows_origin(self, origin: str, host: str) -> bool:
        own = (f"http://{host}", f"https://{host}")
        return origin in own or origin in self.origins or "*" in self.origins

    async def check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, path, headers = self.app, scope["path"], Headers(scope=scope)
        allowed = bool(self.owner_key) and carries(headers, self.owner_key)
        if not path.startswith(OWNER_PREFIX):
            allowed = allowed or not self.key or carries(headers, self.key)
        scope["authenticated"] = allowed
        if not allowed and path not in OPEN_PATHS:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key'"
            reply = refusal(scope, 401, "invalid_api_key", message)
            reply.headers["WWW-Authenticate"] = "Bearer"
        await reply(scope, receive, send)


def refusal(scope: Scope, status: int, code: str, message: str) -> Response:
    from hybrid.serve.json_response import error_response  # here, so that the model can load meanwhile

    return error_response(scope["path"], ApiError(status, code, message))


def api_key(options: ServeOptions) -> bytes | None:
    """Returns the key from the flag or the environment, without the newline that a file may leave."""
    key = options.api_key
    if key is None:
        key = os.environ.get("HYBRID_API_KEY") or os.environ.get("APR_API_KEY") or None
    if key is None:
        return None
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise UsageError("the API key must be printable ASCII, and not empty, to fit in an HTTP header")
    return key.encode()


def carries(headers: Headers, key: bytes) -> bool:
    """Checks both headers for the key, since some clients fill one of them with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.strip().encode("latin-1"), key) for offer in offers)


def canonical_origin(text: str) -> str:
    """Returns an origin as a browser sends it: lower case, with no path and no default port."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not ORIGIN.fullmatch(origin):
        raise UsageError(f"--cors-origin must be '*' or look like https://example.com:3000, not {text!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def host_name(host: str) -> str:
    """Returns a `Host` header without its port, or nothing if it is malformed."""
    match = HOST.fullmatch(host)
    return (match["v6"] or match["name"]) if match else ""


def address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    ip = address(host)
    return ip.is_loopback if ip else host.lower().rpartition(".")[2] == "localhost"
