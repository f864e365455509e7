"""Says why a trainer waits for batches, and which setting would help.

A stream divides its consumer's wait itself. Where workers make the batches, `Making` measures what
their time went to, and an `Account` divides the trainer's wait in the same proportions.
"""

import logging
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from shardwire.transport.in_process import InProcess
from shardwire.transport.stats import (
    HAND_OVER,
    TRANSFORM,
    Spent,
    this_thread,
    wait_summary,
    waits_of,
)
from shardwire.views.view import View

__all__ = ["Account", "Adviser", "Making", "Spent", "feeds_another"]

# Advice is given once the wait has exceeded this share in so many periods in a row. A start, a
# restarted server or the end of an epoch takes fewer.
_MOST_SHARE, _PERIODS, _PERIOD_SECONDS = 0.05, 3, 10.0
# A consumer whose steps are mostly shorter is only reading, and is meant to wait.
_SHORTEST_STEP_SECONDS = 0.001
# Short waits are divided so many at a time: after a step, the code is not in the CPU's cache.
_MOST_UNDIVIDED = 32

_CAUSES = {
    "store": "the store or the disk",
    "server": "the server",
    "network": "the network",
    "transform": "decoding and transforms",
    "hand_over": "the hand-over of batches",
}
_ADVICE = {
    "store": 'Use shuffle="blocks", or raise --cache-size until the data fits.',
    "server": "Give it more cores and --workers, or add a replica; `shardwire top` shows its load.",
    "network": "Raise max_bytes to keep more in flight; if the link is full, serve from nearer by.",
    "transform": "Run them beside the step: a loader's num_threads or num_workers, or a pool.",
    "hand_over": "Use larger batches, and keep slow Python code out of the plan and other threads.",
}
_IF_OPENED = {
    "store": 'Use shuffle="blocks", or raise cache_size until the data fits.',
    "server": "Read in a loader's num_workers, or from `shardwire serve` on other cores.",
}

_log = logging.getLogger("shardwire")


def feeds_another() -> bool:
    """Says whether this is a framework's worker or prefetch thread, whose waits may be hidden."""
    processes = sys.modules.get("multiprocessing")
    in_worker = processes is not None and processes.current_process().daemon
    return in_worker or threading.current_thread().daemon


class Making:
    """Measures the block in which a thread makes batches for another. `spent` is set after it.

    Whatever is not a wait for records counts as a transform.
    """

    spent: Spent

    def __enter__(self) -> Self:
        self._outer, self._waits = this_thread.waits, list(Spent())
        this_thread.waits, self._started = self._waits, time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        this_thread.waits, waits = self._outer, self._waits
        waits[TRANSFORM] += max(0.0, time.perf_counter() - self._started - sum(waits))
        self.spent = Spent(*waits)


class Adviser:
    """Logs once what a consumer keeps waiting for. `advice` replaces the usual one, by cause."""

    def __init__(self, view: View, advice: Mapping[str, str] | None = None) -> None:
        self._view, self._advice = view, advice or {}
        self._advised = False
        self._periods = 0  # in a row, in which it waited too long
        self._worked = self._waited = 0.0  # in this period
        self._long_steps = 0  # less the short ones
        self._before = self._waits()  # those periods

    def note(self, worked: float, waited: float, steps: int = 1) -> None:
        """Takes the seconds of some steps, and of the wait for the batch after them."""
        self._worked += worked
        self._waited += waited
        self._long_steps += steps if worked >= steps * _SHORTEST_STEP_SECONDS else -steps
        if self._worked + self._waited >= _PERIOD_SECONDS:
            self._end_period()

    def _end_period(self) -> None:
        share = self._waited / max(self._worked + self._waited, _SHORTEST_STEP_SECONDS)
        if share > _MOST_SHARE and self._long_steps > 0:
            self._periods += 1
        else:
            self._periods, self._before = 0, self._waits()
        self._worked, self._waited, self._long_steps = 0.0, 0.0, 0
        if self._periods >= _PERIODS and not self._advised:
            self._advised = True
            self._advise(share)

    def _advise(self, share: float) -> None:
        parts = [now - then for now, then in zip(self._waits(), self._before, strict=True)]
        cause = Spent._fields[parts.index(max(parts))]
        opened = all(isinstance(each.transport, InProcess) for each in self._view.datasets)
        _log.warning(
            "%.0f%% of the time goes to waiting for batches of %r, mostly for %s. %s "
            "stats() has the details.",
            100 * share,
            self._view.name,
            "reading the files" if opened and cause == "server" else _CAUSES[cause],
            {**_ADVICE, **(_IF_OPENED if opened else {}), **self._advice}[cause],
        )

    def _waits(self) -> Spent:
        return waits_of(dataset.counters for dataset in self._view.datasets)


class Account:
    """Divides a trainer's waits for batches that were made in `Making`, and gives advice.

    The waits also count as the source's. It pickles as a new account.
    """

    def __init__(self, view: View, advice: Mapping[str, str] | None = None) -> None:
        self._view, self._advice, self._adviser = view, advice, Adviser(view, advice)
        self._waits, self._batches, self._returned = list(Spent()), 0, 0.0
        self._undivided: list[tuple[float, float, Sequence[float]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._view, self._advice)

    def waited(self, started: float, spent: Sequence[float]) -> None:
        """Notes the wait from `started`, a `time.perf_counter()`, for a batch that took `spent`."""
        now = time.perf_counter()
        self._undivided.append((started, now, spent))
        if now - started > _SHORTEST_STEP_SECONDS or len(self._undivided) >= _MOST_UNDIVIDED:
            self.settle()

    def settle(self) -> None:
        """Counts the short waits that have been put aside."""
        undivided, self._undivided = self._undivided, []
        for wait in undivided:
            self._divide(*wait)

    def _divide(self, started: float, now: float, spent: Sequence[float]) -> None:
        seconds, making = now - started, sum(spent)
        scale = seconds / making if making > seconds else 1.0
        parts = [scale * part for part in spent]
        parts[HAND_OVER] += max(0.0, seconds - making)  # as when a worker starts
        of_source = self._view.datasets[0].counters.waits
        for cause, part in enumerate(parts):
            self._waits[cause] += part
            of_source[cause] += part
        if self._batches:
            self._adviser.note(max(0.0, started - self._returned), seconds)
        self._batches, self._returned = self._batches + 1, now

    def stats(self) -> dict[str, Any]:
        self.settle()
        return {"batches": self._batches, **wait_summary(Spent(*self._waits))}
