"""Counts what a source does in this process."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_TOTALS = ("records", "bytes", "fetches", "retries", "hedges", "checksum_failures", "wait_seconds")
_OVERALL_ONLY = ("substitutes",)


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[tuple[str | None, str], float] = defaultdict(int)

    def add(self, endpoint: str | None = None, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[endpoint, name] += amount

    def counts(self) -> dict[tuple[str | None, str], float]:
        with self._lock:
            return dict(self._counts)


def summary(counters: Iterable[Counters]) -> dict[str, Any]:
    """The totals, and under "endpoints" each one's share of them."""
    totals: dict[str, float] = dict.fromkeys(_TOTALS + _OVERALL_ONLY, 0)
    endpoints: dict[str, dict[str, float]] = {}
    for counter in counters:
        for (endpoint, name), amount in counter.counts().items():
            totals[name] += amount
            if endpoint is not None:
                endpoints.setdefault(endpoint, dict.fromkeys(_TOTALS, 0))[name] += amount
    return {**totals, "endpoints": endpoints}
