"""The model of the health probes' reply."""

from pydantic import ConfigDict, Field

from hybrid.serve.schemas.base import Reply


class Health(Reply):
    model_config = ConfigDict(defer_build=False)  # a probe must not wait while another model is built

    status: str = Field(description="loading, ok, draining or stalled.")
    version: str
    model_loaded: bool
    uptime_sec: float
    on_gpu: bool
    compute_mode: str = Field(description="cpu or gpu.")
    backend: str | None
    fallback_reason: str | None
    context_length: int | None
    busy: bool
    queue_depth: int
