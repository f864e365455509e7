"""Shows a server's totals to Prometheus, over HTTP."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shardwire_core import errors
from shardwire_core.counters import LATENCY_BOUNDS, Key, Totals
from shardwire_server.serving.stats import READS

_METHODS = (*READS, "Describe", "Stats")

# By their names in `counters`: the label if there is one, and what they count.
_COUNTERS = {
    "records": ("dataset", "Records sent."),
    "bytes": ("dataset", "Bytes of records sent."),
    "direct_bytes": (None, "Those of the bytes that took the direct lane."),
    "fetch_seconds": ("part", "Time until records were ready: the server's, and waits for stores."),
    "errors": ("kind", "Calls that failed or were refused."),
    "cache_hits": ("cache", "Ranges of store objects, or decoded pages, found in a cache."),
    "cache_misses": ("cache", "Ranges that had to wait for a download, or pages decoded."),
    "store_requests": (None, "Requests to object stores, retries included."),
    "store_bytes": (None, "Bytes read from object stores."),
    "decoded_bytes": (None, "Bytes of the pages that were decoded from tables."),
}
_GAUGES = {
    "datasets": (None, "Datasets being served."),
    "config_errors": (None, "Faults in the config file, and entries that do not open."),
    "last_read_timestamp_seconds": ("dataset", "When records were last sent, in Unix time."),
    "start_timestamp_seconds": (None, "When the server started, in Unix time."),
}
# Shown from the start, since Prometheus cannot see the rise that a series begins with.
_ZEROS: dict[Key, float] = {
    ("direct_bytes",): 0,
    ("fetch_seconds", "server"): 0,
    ("fetch_seconds", "store"): 0,
    ("store_requests",): 0,
    ("store_bytes",): 0,
    ("decoded_bytes",): 0,
    **{("errors", kind): 0 for kind in (*errors.NAMES, errors.ShardwireError.__name__)},
    **{(f"cache_{n}", cache): 0 for n in ("hits", "misses") for cache in ("objects", "pages")},
}


def serve_metrics(listeners: Iterable[socket.socket], totals: Callable[[], Totals]) -> None:
    """Answers HTTP requests on these sockets from now on, in threads."""
    registry = CollectorRegistry()
    registry.register(_Collector(totals))
    handler = MetricsHandler.factory(registry)
    for listener in listeners:
        server = ThreadingHTTPServer(listener.getsockname(), handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a scraper hung up
        threading.Thread(target=server.serve_forever, daemon=True).start()


class _Collector(Collector):
    def __init__(self, totals: Callable[[], Totals]) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        totals = self._totals()
        for kind, table, values in (
            (CounterMetricFamily, _COUNTERS, _ZEROS | totals.counts),
            (GaugeMetricFamily, _GAUGES, totals.levels),
        ):
            for name, (label, meaning) in table.items():
                family = kind(f"shardwire_{name}", meaning, labels=[label] if label else [])
                for key in sorted(key for key in values if key[0] == name):
                    family.add_metric(key[1:], values[key])
                yield family
        latency = HistogramMetricFamily(
            "shardwire_request_seconds", "From a call's arrival to its reply.", labels=["method"]
        )
        for method in _METHODS:
            bounds = map(floatToGoString, LATENCY_BOUNDS)
            buckets = list(zip(bounds, totals.latencies([method]), strict=True))
            latency.add_metric([method], buckets, totals.counts.get(("call_seconds", method), 0))
        yield latency
