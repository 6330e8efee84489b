"""Implements `hybrid ps` and `hybrid stop`, which list and unload the models of running servers."""

import os
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from hybrid.cli import terminal
from hybrid.cli.servers import Server, offers, running
from hybrid.display import format_bytes
from hybrid.errors import HybridError, NotFoundError
from hybrid.serve.auth import api_key
from hybrid.serve.options import ServeOptions

YEAR = 365 * 86_400  # a model that stays longer is shown as staying for good


def ps(args: Namespace) -> None:
    models = [model for server in servers_of(args) for model in server.ask("/api/ps", "models")]
    heading = ("NAME", "SIZE", "ON GPU", "CONTEXT", "UNLOADS")
    terminal.report(args.json, models, terminal.table(heading, *map(row, models)))


def stop(args: Namespace) -> None:
    unknown = []
    for server in (servers := servers_of(args)):
        body = {"model": name_on(server, args.model), "keep_alive": 0, "stream": False}
        try:  # a server answers once the model's requests have ended
            server.ask("/api/generate", "done", body, None)
            terminal.say(f"Unloaded {args.model} from the server at {server.url}.")
        except NotFoundError as error:
            unknown.append(error)
    if len(unknown) == len(servers):
        raise unknown[0]


def name_on(server: Server, model: str) -> str:
    """Returns the server's name for a file, if it is one of this user's. Any other MODEL stays as it is."""
    with suppress(HybridError):
        for offer in offers(server) if os.path.isfile(model) else ():
            if offer.is_of(model):
                return offer.name
    return model


def servers_of(args: Namespace) -> list[Server]:
    """Returns the server that the flags name, or else this user's, or else the one at the default address."""
    if args.host is None and args.port is None and args.api_key is None and (own := running()):
        return own
    named = ServeOptions(
        **{name: v for name in ("host", "port", "api_key") if (v := getattr(args, name)) is not None}
    )
    return [Server(named.host, named.port, ((key := api_key(named)) and key.decode()) or None)]


def row(model: dict[str, Any]) -> tuple[str, str, str, str, str]:
    left = max(0, (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds())
    until = "never" if left > YEAR else f"in {left / 60:.0f} min" if left > 120 else f"in {left:.0f} s"
    share = min(1, model["size_vram"] / max(1, model["size"]))
    return model["name"], format_bytes(model["size"]), f"{share:.0%}", str(model["context_length"]), until
