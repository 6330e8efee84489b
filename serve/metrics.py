"""The Prometheus metrics. Each server has its own registry, and a scrape never takes the session's mutex."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from hybrid.serve.log_writer import LogWriter

# From a cached prompt on a GPU to a whole context on a CPU.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics(Collector):
    """Counts what `logs.Record` reports, and the log lines that were dropped."""

    def __init__(self) -> None:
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
        dropped = CounterMetricFamily(
            "hybrid_log_lines_dropped", "Lines that were not written.", labels=["log"]
        )
        for name, writer in self.log_writers.items():
            dropped.add_metric([name], writer.dropped)
        yield dropped

    def response(self) -> Response:
        return Response(generate_latest(self.registry), media_type="text/plain; version=0.0.4")
