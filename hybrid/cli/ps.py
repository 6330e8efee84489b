"""Runs `hybrid ps`, which asks a running server for its loaded models."""

import http.client
import json
from argparse import Namespace
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from hybrid.cli import terminal
from hybrid.display import format_bytes
from hybrid.errors import NetworkError
from hybrid.serve.auth import api_key
from hybrid.serve.options import ServeOptions

TIMEOUT = 10  # seconds
YEAR = 365 * 86_400  # a model that stays longer is shown as staying for good


def ps(args: Namespace) -> None:
    models = loaded_models(ServeOptions(args.host, args.port, args.api_key))
    heading = ("NAME", "SIZE", "ON GPU", "CONTEXT", "UNLOADS")
    terminal.report(args.json, models, terminal.table(heading, *map(row, models)))


def loaded_models(server: ServeOptions) -> list[dict[str, Any]]:
    where, key = f"{server.host}, port {server.port}", api_key(server)
    try:
        with closing(http.client.HTTPConnection(server.host, server.port, timeout=TIMEOUT)) as connection:
            connection.request("GET", "/api/ps", headers={"Authorization": b"Bearer " + key} if key else {})
            response = connection.getresponse()
            reply = json.load(response)
        if response.status != 200:
            raise NetworkError(f"the server on {where} answered {response.status}: {reply['error']}")
        return list(reply["models"])
    except (OSError, http.client.HTTPException) as error:
        raise NetworkError(
            f"no server answers on {where} ({error}); start `hybrid serve`, or give its --host and --port"
        ) from None
    except (ValueError, LookupError, TypeError):
        raise NetworkError(f"what answers on {where} is not `hybrid serve`") from None


def row(model: dict[str, Any]) -> tuple[str, str, str, str, str]:
    left = max(0, (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds())
    until = "never" if left > YEAR else f"in {left / 60:.0f} min" if left > 120 else f"in {left:.0f} s"
    share = min(1, model["size_vram"] / max(1, model["size"]))
    return model["name"], format_bytes(model["size"]), f"{share:.0%}", str(model["context_length"]), until
