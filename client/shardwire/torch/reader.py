"""Reads a loader's batches in one process, be it the trainer's or a worker.

A batch is asked for by a ticket, which says where its pass began and which batch of it is wanted.
So a reader needs no other news of epochs or restored states. It streams the batches that it expects
to be asked for, every `stride`-th, and starts over when a ticket says otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

import torch.utils.data

from shardwire.order.cut import Tail
from shardwire.order.plan import Plan
from shardwire.prefetch.stream import Stream
from shardwire.sources.source import Source, check_source
from shardwire_core.errors import ShardwireError

# The next epoch's stream starts this many batches early: a round trip even at 5 ms a step.
_LEAD_BATCHES: Final = 8


@dataclass(frozen=True)
class Start:
    """Where a pass begins, whose it is, and how it ends."""

    state: dict[str, Any]
    rank: int
    world_size: int
    tail: Tail


class Ticket(NamedTuple):
    start: Start
    batch: int


@dataclass
class _Cursor:
    """An open stream, and the ticket that its next batch answers."""

    start: Start
    batch: int
    plan: Plan
    stream: Stream

    def answers(self, ticket: Ticket) -> bool:
        return (self.start, self.batch) == ticket


@dataclass(eq=False)
class Reader(torch.utils.data.Dataset[Any]):
    """Makes the batch for each ticket. `across_epochs` is for a reader that outlives its pass."""

    source: Source
    make_plan: Callable[..., Plan]
    assemble: Callable[[list[Any], Plan, int], Any]
    max_bytes: int
    stride: int
    across_epochs: bool
    _current: _Cursor | None = None
    _ahead: _Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None, "_ahead": None}

    def __getitem__(self, ticket: Ticket) -> Any:
        # Put back only after a success, since a stream that has failed fails for good.
        cursor, self._current = self._current, None
        if cursor and cursor.answers(ticket):
            records = next(cursor.stream)
        else:
            if cursor:
                cursor.stream.close()
            cursor, records = self._seek(ticket)
        plan = cursor.plan
        cursor.batch += self.stride
        left = len(plan) - cursor.batch
        if left > 0:
            self._current = cursor
        else:
            cursor.stream.close()
        if self.across_epochs and not self._ahead and left <= _LEAD_BATCHES * self.stride:
            following = replace(ticket.start, state=plan.state(len(plan)))
            self._ahead = self._open(Ticket(following, ticket.batch % self.stride))
        return self.assemble(records, plan, ticket.batch)

    def close(self) -> None:
        for cursor in self._current, self._ahead:
            if cursor:
                cursor.stream.close()
        self._current = self._ahead = None

    def _seek(self, ticket: Ticket) -> tuple[_Cursor, list[Any]]:
        """Returns a stream that begins at `ticket`, and its first batch."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.answers(ticket):
            try:
                return ahead, next(ahead.stream)
            except ShardwireError as error:
                if error.reason != "closed":  # between passes, the source was closed or forked
                    raise
        if ahead:
            ahead.stream.close()
        cursor = self._open(ticket)
        return cursor, next(cursor.stream)

    def _open(self, ticket: Ticket) -> _Cursor:
        start, batch = ticket
        plan = self.make_plan(**vars(start)).rest_of_epoch()
        stream = self.source.stream(plan[batch :: self.stride], self.max_bytes)
        return _Cursor(start, batch, plan, stream)


def check_streamable(source: Source, max_bytes: int) -> None:
    """Refuses now what would otherwise fail later, in a worker."""
    check_source(source)
    source.stream((), max_bytes).close()
