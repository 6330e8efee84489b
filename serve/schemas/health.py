"""The model of the health probes' reply."""

from pydantic import ConfigDict, Field

from hybrid.serve.schemas.base import Reply


class Placement(Reply):
    model_config = ConfigDict(defer_build=False)

    layers: int
    gpu_layers: int = Field(description="The last so many layers run on the GPU.")
    cpu_experts: int = Field(description="The first so many layers' routed experts run on the CPU.")
    gpu_tower: bool = Field(description="Whether a vision encoder would run on the GPU.")
    gpu_context: int = Field(description="The tokens that the GPU has room for before more must leave it.")
    gpu_bytes: int = Field(description="The GPU memory planned for all that.")


class ModelHealth(Reply):
    model_config = ConfigDict(defer_build=False)

    name: str
    state: str = Field(description="unloaded, loading, loaded or failed.")
    on_gpu: bool


class Health(Reply):
    """The fields that describe one model are about the model in use."""

    model_config = ConfigDict(defer_build=False)  # a probe must not wait while another model is built

    status: str = Field(description="loading, ok, draining or stalled.")
    version: str
    model_loaded: bool
    uptime_sec: float
    on_gpu: bool = Field(description="Whether any part of the model runs on a GPU.")
    compute_mode: str = Field(description="cpu or gpu.")
    backend: str | None
    fallback_reason: str | None
    context_length: int | None
    busy: bool
    running: int = Field(description="The requests that are advancing: at most --parallel.")
    queue_depth: int
    placement: Placement | None
    model: str | None = Field(description="The model in use: that of the running or the last request.")
    models: list[ModelHealth]
