"""Decides what a stream fetches next, and puts what arrives back in order. No I/O, no locks.

The plan's batches are seen as one long run of positions. It is fetched in spans whose size suits a
message, so small batches are merged and large ones are cut by the same rule.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwire.views.view import MESSAGE_BYTES
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, CorruptDataError, DatasetChangedError
from shardwire_protos.fetch import Values
from shardwire_protos.limits import MAX_FETCH_BYTES

# What a record costs beyond its data: an object's header, a slot in a list, an index.
RECORD_OVERHEAD_BYTES = 64
# Unpacking a span holds the GIL, and this many records keep a trainer from it for about 2 ms.
MOST_SPAN_RECORDS = 32_768
_SMALLEST_BUDGET_BYTES = 2 << 20
_MOST_WAITING_BATCHES = 1 << 16
# A smaller batch is cut out in less time than it takes to hand it over.
_LEAST_CUT_AHEAD_RECORDS = 32

# One record may be to blame for these, so the batches before it are still delivered.
RECORD_ERRORS = (IndexError, ConfigError, CorruptDataError, DatasetChangedError)


# A batch's indices and records.
Batch: TypeAlias = tuple[Ints, list[Any]]


class _Sizing(NamedTuple):
    """How replies travel. Spans are sized so that two or three are in flight while one is read."""

    copies: int  # a reply in flight takes this many times its size
    share: float  # of max_bytes, for a full span
    most_bytes: int
    slack: float  # a span may turn out this many times its expected size before it is cut short


_BY_GRPC = _Sizing(2, 1 / 8, MESSAGE_BYTES, 1.5)
_BY_LANE = _Sizing(1, 1 / 5, MAX_FETCH_BYTES, 1.25)


@dataclass(frozen=True, order=True)
class Span:
    start: int
    indices: Ints = field(compare=False)
    max_bytes: int = field(compare=False, default=0)
    reserved: int = field(compare=False, default=0)


class Window:
    """Batches enter by `feed` and leave by `take`. Spans leave by `claim`, return by `deliver`."""

    def __init__(self, max_bytes: int, most_span_bytes: int = MAX_FETCH_BYTES) -> None:
        self._max_bytes, self._most_span_bytes = max_bytes, most_span_bytes
        self.expect(direct=False)
        self._record_bytes: float | None = None  # a running mean
        self._first_batch = 0  # its length

        self._batches: deque[Ints] = deque()  # fed, and not yet cut out
        self._unclaimed: deque[Ints] = deque()
        self._fed = self._claimed = 0
        self._complete = False
        self._again: list[Span] = []  # a heap of what a reply left out, or a failure split
        self._in_flight = 0
        self.used_bytes = 0  # by spans in flight and spans that have arrived

        self._arrived: dict[int, tuple[Values, int]] = {}
        self._failure: tuple[int, BaseException] | None = None  # the earliest, by position
        self._current: Values = []  # the span being handed out, which ends at `_reached`
        self._current_bytes = self._offset = self._reached = 0
        self._partial: list[Any] = []  # the start of a batch that lies in several spans
        # Batches that are cut out, each with the bytes of the spans that end before or within it.
        self.ready: deque[tuple[Batch, int]] = deque()
        self._kept: deque[Ints] = deque()  # their indices, so that `cut_ahead` frees them
        self._spent_bytes = 0  # of the spans that have ended since
        self._due = 0  # where the batch ends that the consumer waits for
        self._plan_error: BaseException | None = None

    def expect(self, direct: bool) -> None:
        """Says whether replies have lately taken the direct lane, which makes no copy of them."""
        self._copies, share, most_bytes, self._slack = _BY_LANE if direct else _BY_GRPC
        self._span_bytes = max(
            1, min(most_bytes, self._most_span_bytes, int(self._max_bytes * share))
        )

    @property
    def wanted(self) -> int:
        """How many more records of the plan should be fed: up to two spans ahead of the fetches."""
        if len(self._batches) + len(self.ready) >= _MOST_WAITING_BATCHES:
            return 0
        return max(0, 2 * self._span_records(self._span_bytes) - (self._fed - self._claimed))

    @property
    def makes_records(self) -> bool:
        """Whether `take` has lately had to make the records, and not only to pass them on."""
        return not isinstance(self._current, list)

    def feed(self, batch: Ints) -> None:
        self._batches.append(batch)
        if len(batch):
            self._unclaimed.append(batch)
            self._fed += len(batch)
            self._first_batch = self._first_batch or len(batch)

    def end(self, error: BaseException | None = None) -> None:
        """Notes that the plan has no more batches, or failed to give the next."""
        self._complete, self._plan_error = True, error

    def claim(self) -> Span | None:
        """Returns the next span to fetch, if there is one and room for it."""
        start = self._again[0].start if self._again else self._claimed
        available = len(self._again[0].indices) if self._again else self._fed - start
        if not available or (self._failure and start > self._failure[0]):
            return None
        count = self._span_records(self._span_bytes)
        max_bytes = self._budget(min(count, available), self._span_bytes)
        needed = max(self._copies * max_bytes, self._record_bytes or 0)
        full = self.used_bytes + needed > self._max_bytes
        if start < self._due:
            if full or start + count < self._due:  # the batch that is due is always let in
                count = min(self._span_records(MESSAGE_BYTES), self._due - start)
                max_bytes = self._budget(count, MESSAGE_BYTES)
        elif full:
            return None
        elif available < count and self._in_flight and not (self._again or self._complete):
            return None  # more of the plan is about to come, and may share the message
        indices = self._cut_again(count) if self._again else self._cut_unclaimed(count)
        self._in_flight += 1
        self.used_bytes += self._copies * max_bytes
        return Span(start, indices, max_bytes, self._copies * max_bytes)

    def deliver(self, span: Span, records: Values, size: int) -> None:
        """Takes the leading records of a span, which hold `size` bytes."""
        self._land(span)
        cost = size + RECORD_OVERHEAD_BYTES * len(records)
        self.used_bytes += cost
        self._arrived[span.start] = records, cost
        mean = cost / len(records)
        self._record_bytes = (mean + (self._record_bytes or mean)) / 2
        if len(records) < len(span.indices):
            self._fetch_again(span.start + len(records), span.indices[len(records) :])

    def fail(self, span: Span, error: BaseException) -> None:
        self._land(span)
        if isinstance(error, RECORD_ERRORS) and (half := len(span.indices) // 2):
            self._fetch_again(span.start, span.indices[:half])
            self._fetch_again(span.start + half, span.indices[half:])
        elif not self._failure or span.start < self._failure[0]:
            self._failure = span.start, error

    def cut_ahead(self) -> None:
        """Cuts out the batches whose records have arrived in lists, so that `take` touches none.

        After a trainer's step they have left the CPU's cache, and each would cost it a miss.
        """
        for _ in range(len(self._kept) - len(self.ready)):
            self._kept.popleft()
        while (
            self._batches
            and len(self._batches[0]) >= _LEAST_CUT_AHEAD_RECORDS
            and (batch := self._cut(lists_only=True))
        ):
            self._kept.append(batch[0])
            self.ready.append((batch, self._spent_bytes))
            self._spent_bytes = 0

    def take(self) -> Batch | None:
        """Returns the next batch's indices and records, or None if they are not all here yet.

        Raises StopIteration at the end, and a fetch's error in the place of its batch.
        """
        try:  # other threads may take from `ready` meanwhile
            ready, spent_bytes = self.ready.popleft()
            self.used_bytes -= spent_bytes
            return ready
        except IndexError:
            pass
        if not self._batches:
            if self._complete:
                raise StopIteration if self._plan_error is None else self._plan_error
            return None
        batch = self._cut()
        self.used_bytes -= self._spent_bytes
        self._spent_bytes = 0
        if batch is None:
            if self._failure and self._failure[0] == self._reached:
                raise self._failure[1]
            self._due = self._reached + len(self._batches[0]) - len(self._partial)
        return batch

    def _cut(self, lists_only: bool = False) -> Batch | None:
        end = self._offset + len(self._batches[0]) - len(self._partial)
        if lists_only and self.makes_records:
            return None
        while end > len(self._current):
            self._partial += self._current[self._offset :]
            end -= len(self._current)
            self._spent_bytes += self._current_bytes
            self._current, self._current_bytes = self._arrived.pop(self._reached, ([], 0))
            self._offset = 0
            self._reached += len(self._current)
            if not self._current or (lists_only and self.makes_records):
                return None
        records = self._current[self._offset : end]
        if isinstance(self._current, list):  # so that the batch is freed when its consumer drops it
            self._current[self._offset : end] = [None] * len(records)
        self._offset = end
        if self._partial:
            records, self._partial = self._partial + records, []
        return self._batches.popleft(), records

    def _span_records(self, span_bytes: int) -> int:
        # Spans are 1, 2 and 4 batches, so that the first comes quickly. Then they grow slowly
        # enough that what came before keeps the consumer busy while each one travels.
        first, claimed = self._first_batch, self._claimed
        ramp = min(first + claimed, max(4 * first, claimed // 4), MOST_SPAN_RECORDS)
        return max(1, min(ramp, int(span_bytes / (self._record_bytes or RECORD_OVERHEAD_BYTES))))

    def _budget(self, count: int, span_bytes: int) -> int:
        expected = count * self._record_bytes if self._record_bytes else span_bytes / 2
        slack = self._slack
        return int(min(max(slack * expected, _SMALLEST_BUDGET_BYTES), slack * span_bytes))

    def _land(self, span: Span) -> None:
        self._in_flight -= 1
        self.used_bytes -= span.reserved

    def _fetch_again(self, start: int, indices: Ints) -> None:
        heapq.heappush(self._again, Span(start, indices))

    def _cut_again(self, count: int) -> Ints:
        span = heapq.heappop(self._again)
        if len(span.indices) > count:
            self._fetch_again(span.start + count, span.indices[count:])
        return span.indices[:count]

    def _cut_unclaimed(self, count: int) -> Ints:
        pieces = []
        while count > 0 and self._unclaimed:
            pieces.append(self._unclaimed.popleft())
            count -= len(pieces[-1])
        if count < 0:
            self._unclaimed.appendleft(pieces[-1][count:])
            pieces[-1] = pieces[-1][:count]
        indices = np.concatenate(pieces)
        self._claimed += len(indices)
        return indices
