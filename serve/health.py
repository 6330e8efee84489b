"""Declares the reply of the health probes, and fills it in."""

from pydantic import ConfigDict, Field

from hybrid.serve.schema import ReplyBody
from hybrid.serve.worker import Worker
from hybrid.version import __version__


class Placement(ReplyBody):
    model_config = ConfigDict(defer_build=False)

    layers: int
    gpu_layers: int = Field(description="The last so many layers run on the GPU.")
    cpu_experts: int = Field(description="The first so many layers' routed experts run on the CPU.")
    gpu_tower: bool = Field(description="Whether a vision encoder would run on the GPU.")
    gpu_context: int = Field(description="The tokens that the GPU has room for before more must leave it.")
    gpu_bytes: int = Field(description="The GPU memory planned for all that.")


class ModelHealth(ReplyBody):
    model_config = ConfigDict(defer_build=False)

    name: str
    state: str = Field(description="unloaded, loading, loaded or failed.")
    on_gpu: bool


class Health(ReplyBody):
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


def health(worker: Worker, uptime: float) -> Health:
    """Returns the server's state, without taking the session's mutex or the queue's lock."""
    session, model = worker.session, worker.models.in_use
    on_gpu, (running, waiting) = session is not None and session.on_gpu, worker.load
    return Health(
        status=worker.status,
        version=__version__,
        model_loaded=session is not None,
        uptime_sec=round(uptime, 3),
        on_gpu=on_gpu,
        compute_mode="gpu" if on_gpu else "cpu",
        backend=session.backend if session else None,
        fallback_reason=session.fallback_reason if session else None,
        context_length=(model.known.context_length or None) if model else None,
        busy=worker.busy,
        running=running,
        queue_depth=waiting,
        placement=Placement(**session.placement) if session else None,
        model=model.name if model else None,
        models=[ModelHealth(name=each.name, state=each.state, on_gpu=each.on_gpu) for each in worker.models],
    )
