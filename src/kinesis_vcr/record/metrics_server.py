"""Serve Prometheus metrics at /metrics and a health check at /healthz."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from kinesis_vcr.record.shard_metrics import ShardMetrics
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger

# The name, the help text, and the function that reads the value. A value of None omits the shard's sample.
type _MetricDefinition = tuple[str, str, Callable[[ShardMetrics], float | None]]

_COUNTERS: list[_MetricDefinition] = [
    ("kinesis_vcr_records", "Records stored.", lambda shard: shard.record_count),
    ("kinesis_vcr_payload_bytes", "Payload bytes stored.", lambda shard: shard.payload_bytes),
    ("kinesis_vcr_chunks", "Chunks stored.", lambda shard: shard.chunk_count),
    ("kinesis_vcr_store_failures", "AWS calls that failed and were retried.", lambda shard: shard.store_failure_count),
    ("kinesis_vcr_checkpoint_failures", "Checkpoints that failed.", lambda shard: shard.checkpoint_failure_count),
]
_GAUGES: list[_MetricDefinition] = [
    (
        "kinesis_vcr_behind_seconds",
        "How far reading is behind the tip of the shard.",
        lambda shard: _to_seconds(shard.millis_behind_latest),
    ),
    (
        "kinesis_vcr_archived_through_timestamp_seconds",
        "Every record that arrived before this time is stored.",
        lambda shard: _to_seconds(shard.archived_through_ms),
    ),
    ("kinesis_vcr_buffered_bytes", "Memory held by records not stored yet.", lambda shard: shard.buffered_bytes),
]


def start_metrics_server(
    address: tuple[str, int],
    get_shard_metrics: Callable[[], Mapping[str, ShardMetrics]],
    list_health_problems: Callable[[], list[str]],
) -> None:
    """Serve on `address` (host, port) until the process exits. The recorder is healthy while it lists no problem."""
    host, port = address
    registry = CollectorRegistry()
    registry.register(_RecorderCollector(get_shard_metrics, list_health_problems))
    ProcessCollector(registry=registry)
    metrics_app = make_wsgi_app(registry)

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            body: Iterable[bytes] = metrics_app(environ, start_response)
            return body
        if environ["PATH_INFO"] != "/healthz":
            status, lines = "404 Not Found", ["The paths are /metrics and /healthz."]
        elif problems := list_health_problems():
            status, lines = "503 Service Unavailable", problems
        else:
            status, lines = "200 OK", ["ok"]
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return ["".join(f"{line}\n" for line in lines).encode()]

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """Do not print a traceback when a client disconnects or times out."""

    try:
        server = make_server(host, port, handle_request, Server, _QuietRequestHandler)
    except OSError as error:
        raise VcrError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Give --metrics-listen another address."
        ) from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    get_logger().info("serving /metrics and /healthz", host=server.server_address[0], port=server.server_port)


@dataclass(eq=False)
class _RecorderCollector(Collector):
    get_shard_metrics: Callable[[], Mapping[str, ShardMetrics]]
    list_health_problems: Callable[[], list[str]]

    def collect(self) -> Iterator[Metric]:
        shards = self.get_shard_metrics()
        is_healthy = not self.list_health_problems()
        yield GaugeMetricFamily("kinesis_vcr_healthy", "1 when /healthz answers 200.", int(is_healthy))
        yield GaugeMetricFamily("kinesis_vcr_shards", "Shards that this worker records.", len(shards))
        for family_type, definitions in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, help_text, get_value in definitions:
                family = family_type(name, help_text, labels=["shard"])
                for shard_id, shard in shards.items():
                    if (value := get_value(shard)) is not None:
                        family.add_metric([shard_id], value)
                yield family


class _QuietRequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Do not log requests."""


def _to_seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
