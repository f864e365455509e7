"""Shows a server's totals as the reply to a Stats call."""

import time

from shardwire_core.counters import LATENCY_BOUNDS, Totals
from shardwire_protos.v1 import shardwire_pb2 as pb

READS = ("Fetch", "Get")


def stats(totals: Totals) -> pb.StatsResponse:
    now = time.time()
    return pb.StatsResponse(
        uptime_seconds=now - totals.levels.get(("start_timestamp_seconds",), now),
        records=totals.count("records"),
        bytes=totals.count("bytes"),
        errors=totals.count("errors"),
        cache_hits=totals.count("cache_hits"),
        cache_misses=totals.count("cache_misses"),
        store_requests=totals.count("store_requests"),
        latency_bounds=LATENCY_BOUNDS,
        latency_counts=totals.latencies(READS),
        server_seconds=totals.counts.get(("fetch_seconds", "server"), 0),
        store_seconds=totals.counts.get(("fetch_seconds", "store"), 0),
        idle_seconds={
            key[1]: max(0.0, now - moment)
            for key, moment in totals.levels.items()
            if key[0] == "last_read_timestamp_seconds"
        },
    )
