"""Counts what this process does. Any layer may add to it; `metrics` says what the names mean."""

import bisect
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from shardwire_core.per_process import PerProcess

LATENCY_BOUNDS = (
    *(step / 10**power for power in range(4, -1, -1) for step in (1, 2.5, 5)),
    math.inf,
)

# A name, and the values of its labels. Those come from the config or the code, never from requests.
Key: TypeAlias = tuple[str, ...]


@dataclass
class Totals:
    counts: dict[Key, float] = field(default_factory=dict)  # they add up over processes
    levels: dict[Key, float] = field(default_factory=dict)  # the highest of any process stands

    def count(self, name: str) -> int:
        """Sums a counter over all labels."""
        return int(sum(amount for key, amount in self.counts.items() if key[0] == name))

    def latencies(self, methods: Iterable[str]) -> list[int]:
        """Counts, for each of LATENCY_BOUNDS, the calls that took at most that long."""
        below, rising, methods = 0, [], list(methods)
        for bucket in range(len(LATENCY_BOUNDS)):
            below += sum(int(self.counts.get(("calls", each, str(bucket)), 0)) for each in methods)
            rising.append(below)
        return rising


_own: "PerProcess[tuple[threading.Lock, Totals]]" = PerProcess()


def add(key: Key, amount: float = 1) -> None:
    lock, totals = _own.get(_fresh)
    with lock:
        totals.counts[key] = totals.counts.get(key, 0) + amount


def set_level(key: Key, level: float) -> None:
    _own.get(_fresh)[1].levels[key] = level


def add_call(method: str, seconds: float) -> None:
    add(("calls", method, str(bisect.bisect_left(LATENCY_BOUNDS, seconds))))
    add(("call_seconds", method), seconds)


def add_look_up(cache: str, hit: bool) -> None:
    add(("cache_hits" if hit else "cache_misses", cache))


def own() -> Totals:
    totals = _own.get(_fresh)[1]
    return Totals(totals.counts.copy(), totals.levels.copy())


def summed(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        for key, amount in part.counts.items():
            whole.counts[key] = whole.counts.get(key, 0) + amount
        for key, level in part.levels.items():
            whole.levels[key] = max(level, whole.levels.get(key, level))
    return whole


def _fresh() -> tuple[threading.Lock, Totals]:
    return threading.Lock(), Totals()
