"""Counts what a source does in this process."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

_TOTALS = (
    "records",
    "bytes",
    "fetches",
    "direct_fetches",
    "retries",
    "hedges",
    "checksum_failures",
    "wait_seconds",
)
_OVERALL_ONLY = ("substitutes",)
# Enough for every part of the fetches that end while one batch is waited for.
_REMEMBERED_CALLS = 256


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[tuple[str | None, str], float] = defaultdict(int)
        self._calls: deque[tuple[str, float, float]] = deque(maxlen=_REMEMBERED_CALLS)
        self.direct = False  # whether the latest reply took the lane

    def add(self, endpoint: str | None = None, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[endpoint, name] += amount

    def note_transport(self, endpoint: str, direct: bool) -> None:
        self.direct = direct
        if direct:
            self.add(endpoint, direct_fetches=1)

    def note_call(self, endpoint: str, started: float) -> None:
        """Notes that a call has just ended, well or not, or has been overtaken by a hedge."""
        with self._lock:
            self._calls.append((endpoint, started, time.perf_counter()))

    def longest_call(self, since: float) -> tuple[float, str | None]:
        """Returns the seconds and the endpoint of the call that has run longest since then."""
        longest: tuple[float, str | None] = 0.0, None
        with self._lock:
            for endpoint, started, ended in reversed(self._calls):
                if ended < since:
                    break
                if (seconds := ended - max(started, since)) > longest[0]:
                    longest = seconds, endpoint
        return longest

    def total(self, name: str) -> float:
        return sum(amount for (_, each), amount in self.counts().items() if each == name)

    def counts(self) -> dict[tuple[str | None, str], float]:
        with self._lock:
            return dict(self._counts)


def add_wait(counters: Sequence[Counters], seconds: float) -> None:
    """Charges a wait that has just ended to the endpoint that took up most of it."""
    since = time.perf_counter() - seconds
    calls = [(each, *each.longest_call(since)) for each in counters]
    counter, _, endpoint = max(calls, key=lambda call: call[1])
    counter.add(endpoint, wait_seconds=seconds)


def summary(counters: Iterable[Counters]) -> dict[str, Any]:
    """Returns the totals, and under "endpoints" each one's share of them."""
    totals: dict[str, float] = dict.fromkeys(_TOTALS + _OVERALL_ONLY, 0)
    endpoints: dict[str, dict[str, float]] = {}
    for counter in counters:
        for (endpoint, name), amount in counter.counts().items():
            totals[name] += amount
            if endpoint is not None:
                endpoints.setdefault(endpoint, dict.fromkeys(_TOTALS, 0))[name] += amount
    return {**totals, "endpoints": endpoints}
