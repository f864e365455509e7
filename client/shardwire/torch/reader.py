"""Fetches a loader's records ahead in one process, be it the trainer's or a worker.

It is told where each pass begins, and needs no other news of epochs or restored states. It streams
the batches that it will be asked for, every `stride`-th.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final

from shardwire.order.cut import Tail
from shardwire.order.plan import Plan
from shardwire.prefetch.stream import Stream
from shardwire.prefetch.waits import Making, Spent
from shardwire.sources.source import Source, check_source
from shardwire.transport.stats import this_thread
from shardwire.views.view import checked_for, read_all
from shardwire.workers.tasks import Ticket
from shardwire_core.arrays import Ints
from shardwire_core.errors import ShardwireError
from shardwire_core.threads import Group, try_submit

# The next epoch's stream starts this many batches early: a round trip even at 5 ms a step.
_LEAD_BATCHES: Final = 8
_OPENING: Final = Group("next epoch", 4)


@dataclass(frozen=True)
class Start:
    """Where a pass begins, whose it is, and how it ends."""

    state: dict[str, Any]
    rank: int
    world_size: int
    tail: Tail


@dataclass(frozen=True)
class Reading:
    """What to read. `across_epochs` is for a reader that outlives its pass."""

    source: Source
    make_plan: Callable[..., Plan]
    max_bytes: int
    stride: int
    across_epochs: bool


@dataclass
class _Cursor:
    """An open stream, and the number of its next batch."""

    start: Start
    batch: int
    plan: Plan
    count: int
    stream: Stream
    passed: dict[int, list[Any]] = field(default_factory=dict)  # taken, and not yet asked for


class Reader:
    """Gives records before their maps. Threads may share one."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._process = reading, os.getpid()
        self._waited = Spent()  # by whichever thread has held the lock
        self._lock = threading.Lock()
        self._current: _Cursor | None = None
        self._ahead: Future[_Cursor] | None = None
        self._opened_early = self._closed = False

    def begin(self, start: Start, batch: int = 0) -> None:
        """Goes to a batch of the pass that begins at `start`."""
        opening, self._ahead = self._ahead, None
        ahead = opening.result() if opening and not opening.exception() else None
        if ahead and (ahead.start, ahead.batch) != (start, batch):
            ahead.stream.close()
            ahead = None
        if self._current:
            self._current.stream.close()
        self._opened_early = ahead is not None
        self._current = ahead or self._open(start, batch)

    def take(self) -> tuple[Ints, list[Any]]:
        """Returns the next batch's indices and records."""
        cursor, stride = self._current, self._reading.stride
        assert cursor
        if os.getpid() != self._process:
            raise ShardwireError("A pass stays in the process that began it.", reason="closed")
        early, self._opened_early = self._opened_early, False
        try:
            taken = cursor.stream._prefetcher.take()
        except ShardwireError as error:
            if error.reason != "closed" or self._closed or not early:
                raise
            # Between passes, the source was closed.
            cursor.stream = self._open(cursor.start, cursor.batch).stream
            taken = cursor.stream._prefetcher.take()
        assert taken
        cursor.batch += stride
        if (left := cursor.count - cursor.batch) <= 0:
            cursor.stream.close()
        if left <= _LEAD_BATCHES * stride and self._reading.across_epochs and not self._ahead:
            self._ahead = try_submit(_OPENING, partial(self._open_next, cursor))
        if self._closed:  # by another thread, meanwhile
            self.close()
        return taken

    def read(self, ticket: Ticket) -> list[Any]:
        """Returns the records of any batch of the pass, quickly if they are asked for in turn."""
        cursor = self._current
        assert cursor
        if ticket.number not in cursor.passed:
            self._read_up_to(cursor, ticket.number)
        if (records := cursor.passed.pop(ticket.number, None)) is not None:
            return records
        view = self._reading.source._view
        return read_all(view, checked_for(view, ticket.indices), threading.Event())

    def close(self) -> None:
        """Stops fetching for good. Any thread may call it."""
        self._closed = True
        if self._current:
            self._current.stream.close()
        if self._ahead:
            self._ahead.add_done_callback(_close)

    def _read_up_to(self, cursor: _Cursor, last: int) -> None:
        before, started = self._waited, time.perf_counter()
        with self._lock:
            with Making() as making:
                while (number := cursor.batch) <= last:
                    cursor.passed[number] = self.take()[1]
            self._waited = after = Spent(*map(sum, zip(self._waited, making.spent, strict=True)))
        # To wait for the lock is to wait for the same causes as the thread that holds it.
        scale = (time.perf_counter() - started) / max(sum(after) - sum(before), 1e-9)
        if waits := this_thread.waits:
            for cause, (now, then) in enumerate(zip(after, before, strict=True)):
                waits[cause] += scale * (now - then)

    def _open_next(self, cursor: _Cursor) -> _Cursor:
        following = replace(cursor.start, state=cursor.plan.state(cursor.count))
        return self._open(following, cursor.batch % self._reading.stride)

    def _open(self, start: Start, batch: int) -> _Cursor:
        reading = self._reading
        plan = reading.make_plan(**vars(start)).rest_of_epoch()
        stream = reading.source.stream(plan[batch :: reading.stride], reading.max_bytes)
        return _Cursor(start, batch, plan, len(plan), stream)


def _close(opened: Future[_Cursor]) -> None:
    if not opened.exception():
        opened.result().stream.close()


def check_streamable(source: Source, max_bytes: int) -> None:
    """Refuses now what would otherwise fail later, in a worker."""
    check_source(source)
    source.stream((), max_bytes).close()
