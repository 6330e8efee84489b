"""How a server is set up: the flags of `hybrid serve`, for the whole server and for each model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.errors import UsageError
from hybrid.settings import Settings
from hybrid.validate import flag

OWNER_PREFIX = "/owner/"  # of the routes that need `owner_key`


@dataclass(frozen=True)
class ModelOptions:
    source: str  # MODEL
    name: str | None = None  # None: as the source suggests
    settings: Settings = field(default_factory=Settings)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for requests; see `preset.FLAGS`
    idle_unload: float = math.inf  # seconds without a request
    max_thinking: int | None = None  # tokens of reasoning, which no request can exceed

    def __post_init__(self) -> None:
        if not self.idle_unload >= 0:
            raise UsageError(f"--idle-unload must be 0 or more, not {self.idle_unload}")
        if (self.max_thinking or 0) < 0:
            raise UsageError(f"--max-thinking must be 0 or more, not {self.max_thinking}")


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 8080  # 0: any free port
    api_key: str | None = field(default=None, repr=False)
    owner_key: str | None = field(default=None, repr=False)  # for this user's `run` and `chat`
    cors_origins: tuple[str, ...] = ()  # --cors-origin, once for each
    max_queue: int = 1024  # requests that may wait behind those that are running
    max_queue_bytes: int = 256 << 20  # that all requests together may hold, unparsed bodies included
    max_body: int = 32 << 20  # bytes
    drain_timeout: float = 30.0  # seconds that SIGTERM leaves accepted requests to finish
    stall_timeout: float = 300.0  # seconds without progress before liveness goes off
    receive_timeout: float = 30.0  # seconds that a client may pause before its request is whole
    send_timeout: float = 10.0  # seconds that a client may leave its stream unread
    keep_alive: float = 5.0  # seconds of silence in a stream before a keep-alive is sent
    log_format: str = "text"  # text or json
    audit_log: Path | None = None
    audit_prompts: bool = False  # put the prompt's text in the audit log

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise UsageError(f"--port must be between 0 and 65535, not {self.port}")
        if self.log_format not in ("text", "json"):
            raise UsageError(f"--log-format must be text or json, not {self.log_format!r}")
        if self.audit_prompts and self.audit_log is None:
            raise UsageError("--audit-prompts needs --audit-log")
        for name in ("max_queue", "drain_timeout"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UsageError(f"{flag(name)} must be 0 or more, not {getattr(self, name)}")
        for name in (
            "max_queue_bytes",
            "max_body",
            "stall_timeout",
            "receive_timeout",
            "send_timeout",
            "keep_alive",
        ):
            if not 0 < getattr(self, name) < math.inf:
                raise UsageError(f"{flag(name)} must be above 0, not {getattr(self, name)}")
