"""Works out what `top` shows from two answers of a server. No I/O."""

import math
from dataclasses import dataclass

from shardwire_protos.v1.shardwire_pb2 import StatsResponse


@dataclass(frozen=True)
class Rates:
    """One server's row. The fields are keys of `top --json`."""

    records_per_second: float
    bytes_per_second: float
    calls_per_second: float
    errors_per_second: float
    store_requests_per_second: float
    median_seconds: float | None
    p99_seconds: float | None
    cache_hit_share: float | None


def rates(before: StatsResponse | None, after: StatsResponse) -> Rates:
    """Computes rates between two answers, or since the server's start if it is new or restarted."""
    if (
        before is None
        or before.uptime_seconds >= after.uptime_seconds
        or before.records > after.records
    ):
        before = StatsResponse()
    seconds = max(after.uptime_seconds - before.uptime_seconds, 1e-3)
    earlier = before.latency_counts or [0] * len(after.latency_counts)
    calls = [now - then for now, then in zip(after.latency_counts, earlier, strict=False)]
    buckets = list(zip(after.latency_bounds, calls, strict=False))
    hits = after.cache_hits - before.cache_hits
    look_ups = hits + after.cache_misses - before.cache_misses
    return Rates(
        (after.records - before.records) / seconds,
        (after.bytes - before.bytes) / seconds,
        max(calls, default=0) / seconds,
        (after.errors - before.errors) / seconds,
        (after.store_requests - before.store_requests) / seconds,
        quantile(buckets, 0.5),
        quantile(buckets, 0.99),
        hits / look_ups if look_ups > 0 else None,
    )


def quantile(buckets: list[tuple[float, int]], share: float) -> float | None:
    """Estimates a quantile from bounds and the calls up to each, spread evenly in a bucket."""
    wanted = share * buckets[-1][1] if buckets else 0
    low, below = 0.0, 0
    for bound, count in buckets:
        if count >= wanted > below:
            width = 0 if math.isinf(bound) else bound - low
            return low + width * (wanted - below) / (count - below)
        low, below = bound, count
    return None
