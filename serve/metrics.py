"""The Prometheus metrics. Each server has its own registry, and a scrape never takes the session's mutex."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

if TYPE_CHECKING:
    from hybrid.serve.log_writer import LogWriter
    from hybrid.serve.models import ServedModel
    from hybrid.serve.worker import Worker

# From a cached prompt on a GPU to a whole context on a CPU.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics(Collector):
    """Counts what `logs.Record` reports, and reads the gauges from the worker when scraped."""

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self.log_writers: dict[str, LogWriter] = {}  # by the log's name
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="hybrid", registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="hybrid", buckets=SECONDS, registry=self.registry)

        self.requests = counter("requests", "Requests, by how they ended.", "route", "outcome")
        self.refusals = counter("refusals", "Requests that were refused, by error code.", "reason")
        self.queue_wait = histogram("queue_wait_seconds", "Time spent waiting for the session.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.prefilled = counter("tokens_read", "Prompt tokens that went through the model.")
        self.cached = counter("tokens_cached", "Prompt tokens that came from the cache.")
        self.generated = counter("tokens_generated", "Tokens generated, reasoning included.")
        self.accepted = counter("draft_tokens_accepted", "Speculative tokens that were accepted.")
        self.rejected = counter("draft_tokens_rejected", "Speculative tokens that were rejected.")
        self.prefill_seconds = counter("prefill_seconds", "Time spent in prefill.")
        self.decode_seconds = counter("decode_seconds", "Time spent generating.")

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
        dropped = CounterMetricFamily(
            "hybrid_log_lines_dropped", "Lines that were not written.", labels=["log"]
        )
        for name, writer in self.log_writers.items():
            dropped.add_metric([name], writer.dropped)
        yield dropped

    def response(self) -> Response:
        return Response(generate_latest(self.registry), media_type="text/plain; version=0.0.4")


def per_model(models: "list[ServedModel]") -> Iterator[Metric]:
    loaded = GaugeMetricFamily("hybrid_models_loaded", "1 while a model is loaded.", labels=["model"])
    on_gpu = GaugeMetricFamily("hybrid_models_on_gpu", "1 while a model runs on a GPU.", labels=["model"])
    loads = CounterMetricFamily("hybrid_model_loads", "Times that a model was loaded.", labels=["model"])
    requests = CounterMetricFamily("hybrid_model_requests", "Requests that a model ran.", labels=["model"])
    for model in models:
        label = [model.name.encode(errors="replace").decode()]  # a file's name need not be UTF-8
        loaded.add_metric(label, model.session is not None)
        on_gpu.add_metric(label, model.on_gpu)
        loads.add_metric(label, model.loads)
        requests.add_metric(label, model.requests)
    yield from (loaded, on_gpu, loads, requests)
