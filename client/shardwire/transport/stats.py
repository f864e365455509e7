"""Counts what a source does in this process, and divides its callers' waits among their causes.

Each reply is noted with what its time went to. A wait is divided like the replies that were under
way during it, and the part of it that none of them covers is hand-over.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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


class Spent(NamedTuple):
    """Seconds, by what they went to."""

    store: float = 0.0
    server: float = 0.0
    network: float = 0.0
    transform: float = 0.0
    hand_over: float = 0.0


SERVER, TRANSFORM, HAND_OVER = map(Spent._fields.index, ("server", "transform", "hand_over"))


class _Thread(threading.local):
    # While it makes batches for another thread, its waits go here, since they are not the source's.
    waits: list[float] | None = None


this_thread = _Thread()


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[tuple[str | None, str], float] = defaultdict(int)
        self._calls: deque[tuple[str, float, float]] = deque(maxlen=_REMEMBERED_CALLS)
        self._replies: deque[tuple[float, Spent]] = deque(maxlen=_REMEMBERED_CALLS)
        # By the fields of Spent. Every batch adds to them, so they do without the lock.
        self.waits = list(Spent())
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

    def note_reply(self, spent: Spent) -> None:
        """Notes what the time went to until a reply was decoded, just now."""
        with self._lock:
            self._replies.append((time.perf_counter(), spent))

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

    def replies(self, since: float) -> list[tuple[float, Spent]]:
        """Returns the replies that have ended since then, each with its end."""
        found = []
        with self._lock:
            for reply in reversed(self._replies):
                if reply[0] <= since:
                    break
                found.append(reply)
        return found

    def total(self, name: str) -> float:
        return sum(amount for (_, each), amount in self.counts().items() if each == name)

    def counts(self) -> dict[tuple[str | None, str], float]:
        with self._lock:
            return dict(self._counts)


def divided(start: float, end: float, replies: list[tuple[float, Spent]], rest: int) -> list[float]:
    """Divides a wait by the fields of Spent. `rest` gets the time when no reply was under way."""
    parts, covered, reached = [0.0] * len(Spent._fields), 0.0, end
    for ended, spent in sorted(replies, reverse=True):
        seconds = sum(spent)
        first, last = max(start, ended - seconds), min(end, ended)
        if first < last:
            weight = (last - first) / seconds
            parts = [part + weight * each for part, each in zip(parts, spent, strict=True)]
            covered += max(0.0, min(last, reached) - first)
            reached = min(reached, first)
    if covered:
        scale = covered / sum(parts)
        parts = [part * scale for part in parts]
    parts[rest] += max(0.0, end - start - covered)
    return parts


def add_wait(counters: Sequence[Counters], seconds: float, unanswered: bool = False) -> None:
    """Charges a wait for records that has just ended to its causes, and to the slowest endpoint."""
    now = time.perf_counter()
    since = now - seconds
    longest, slowest, endpoint, replies = 0.0, counters[0], None, []
    for each in counters:
        replies += each.replies(since)
        if (call := each.longest_call(since))[0] > longest:
            (longest, endpoint), slowest = call, each
    if endpoint:
        slowest.add(endpoint, wait_seconds=seconds)
    waits = this_thread.waits or slowest.waits
    for cause, part in enumerate(divided(since, now, replies, SERVER if unanswered else HAND_OVER)):
        waits[cause] += part


def waits_of(counters: Iterable[Counters]) -> Spent:
    return Spent(*map(sum, zip(*(each.waits for each in counters), strict=True)))


def wait_summary(waits: Spent) -> dict[str, Any]:
    return {"wait_seconds": sum(waits), "waits": waits._asdict()}


def summary(counters: Sequence[Counters]) -> dict[str, Any]:
    """Returns the totals, and under "endpoints" each one's share of them."""
    totals: dict[str, float] = dict.fromkeys(_TOTALS + _OVERALL_ONLY, 0)
    endpoints: dict[str, dict[str, float]] = {}
    for counter in counters:
        for (endpoint, name), amount in counter.counts().items():
            totals[name] += amount
            if endpoint is not None:
                endpoints.setdefault(endpoint, dict.fromkeys(_TOTALS, 0))[name] += amount
    return {**totals, **wait_summary(waits_of(counters)), "endpoints": endpoints}
