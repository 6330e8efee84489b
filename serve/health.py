"""Reports the worker's state, to the probes and as gauges. Neither takes the session's mutex or any lock."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import ConfigDict, Field

from hybrid.serve.models import ServedModel
from hybrid.serve.protocols.apr import Placement
from hybrid.serve.schema import ReplyBody
from hybrid.serve.worker import Worker
from hybrid.version import __version__


class ModelHealth(ReplyBody):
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


def health(worker: Worker, uptime: float, named: bool) -> Health:
    """`named` is false for a caller who lacks the API key, and so may not learn which models there are."""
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
        model=model.name if model and named else None,
        models=[
            ModelHealth(name=each.name, state=each.state, on_gpu=each.on_gpu)
            for each in worker.models
            if named
        ],
    )


@dataclass(eq=False)
class Gauges(Collector):
    worker: Worker

    def collect(self) -> Iterator[Metric]:
        session, models, (running, waiting) = self.worker.session, list(self.worker.models), self.worker.load
        for name, meaning, value in (
            ("queue_depth", "Requests waiting behind those that are running.", waiting),
            (
                "queue_bytes",
                "Bytes held for requests, from their first to their reply.",
                self.worker.budget.used,
            ),
            ("model_loaded", "1 while the model in use is loaded.", session is not None),
            ("busy", "1 while a request is running.", running > 0),
            ("running", "Requests that are running: at most --parallel.", running),
            ("on_gpu", "1 while the model in use runs on a GPU.", session is not None and session.on_gpu),
        ):
            yield GaugeMetricFamily(f"hybrid_{name}", meaning, value)
        fallbacks = sum(model.fallbacks for model in models)
        yield CounterMetricFamily("hybrid_fallbacks", "Moves from the GPU to the CPU.", fallbacks)
        yield from per_model(models)
        yield from expert_caches(models)


def per_model(models: list[ServedModel]) -> Iterator[Metric]:
    loaded = GaugeMetricFamily("hybrid_models_loaded", "1 while a model is loaded.", labels=["model"])
    on_gpu = GaugeMetricFamily("hybrid_models_on_gpu", "1 while a model runs on a GPU.", labels=["model"])
    loads = CounterMetricFamily("hybrid_model_loads", "Times that a model was loaded.", labels=["model"])
    requests = CounterMetricFamily("hybrid_model_requests", "Requests that a model ran.", labels=["model"])
    for model in models:
        label = label_of(model)
        loaded.add_metric(label, model.session is not None)
        on_gpu.add_metric(label, model.on_gpu)
        loads.add_metric(label, model.loads)
        requests.add_metric(label, model.requests)
    yield from (loaded, on_gpu, loads, requests)


def expert_caches(models: list[ServedModel]) -> Iterator[Metric]:
    """Describes the loaded models that stream their experts from disk. The counts begin at each load."""
    streamed = [
        (each, cache) for each in models if (session := each.session) and (cache := session.streaming)
    ]
    for family, name, meaning in (
        (CounterMetricFamily, "hits", "Experts that a step found in memory."),
        (CounterMetricFamily, "misses", "Experts that a step had to read."),
        (CounterMetricFamily, "bytes_read", "Bytes of experts read from disk."),
        (GaugeMetricFamily, "resident_bytes", "Bytes of experts in memory."),
    ):
        metric = family(f"hybrid_expert_cache_{name}", meaning, labels=["model"])
        for model, cache in streamed:
            metric.add_metric(label_of(model), getattr(cache, name))
        yield metric


def label_of(model: ServedModel) -> list[str]:
    return [model.name.encode(errors="replace").decode()]  # a file's name need not be UTF-8
