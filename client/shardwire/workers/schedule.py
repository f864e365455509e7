"""Decides which worker makes which batches, and puts them back in order. No I/O, no locks.

Small batches are merged into tasks. The tasks of a worker that dies run again, each alone on its
worker, so that a second death has one suspect. That is split into batches, and a batch into trials
of single records, until the record is found.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from shardwire.workers.tasks import Outcome, Result, Task, Ticket
from shardwire_core.errors import ShardwireError, list_some

# A hand-over costs up to 1 ms, or 7 in a pool, so batches are merged up to this much work.
_TASK_SECONDS, _POOL_TASK_SECONDS = 0.02, 0.1
_MOST_MERGED = 64
_TASKS_HELD = 2  # by a worker: one to do, and one to read meanwhile
_TASKS_AHEAD = 4  # for each worker, done or not
_LEAST_AHEAD = 2  # batches for each worker, however large they are
# A task is hedged once it has taken this many times the usual, and at least these seconds.
_LATE_TIMES, _LATE_SECONDS = 4, 0.25
_MOST_COPIES = 3
_NEVER = float("inf")

_ids = itertools.count()


@dataclass(eq=False)
class _Job:
    """A task that has no result yet."""

    tickets: tuple[Ticket, ...]
    deaths: int = 0
    trial_at: int | None = None  # the position in its one batch of the record that is on trial
    cleared: bool = False  # whether each of its records has survived a trial
    id: int = field(default_factory=_ids.__next__)
    sent: dict[Hashable, float] = field(default_factory=dict)  # to whom, and when

    @property
    def suspect(self) -> bool:
        return self.deaths > 0 or self.trial_at is not None


class Schedule:
    """Tickets enter by `feed` and leave by `take`. Tasks leave by `assign`, return by `deliver`.

    Args:
        max_bytes: Bounds the batches that are made or being made, beyond two for each worker.
        turns: Batch k goes to worker `k % turns`. By default it goes to the least busy.
        ahead: Exactly this many batches for each worker are made ahead, and none are merged.
        hedge: Whether a late task also goes to another worker, as in a pool. Tasks are larger too.
    """

    def __init__(
        self, name: str, max_bytes: int, *, turns: int = 0, ahead: int = 0, hedge: bool = False
    ) -> None:
        self._name, self._max_bytes = name, max_bytes
        self._turns, self._ahead, self._hedge = turns, ahead, hedge
        self._fresh: list[deque[Ticket]] = [deque() for _ in range(turns or 1)]
        self._again: list[_Job] = []
        self._out: dict[int, _Job] = {}
        self._held: dict[Hashable, dict[int, _Job]] = {}  # by each worker, also if overtaken
        self._done: dict[int, tuple[Outcome, Result]] = {}
        self._fed = self._due = self._made_bytes = self._taken_bytes = 0
        self._end: int | None = None  # no batch from this number on is wanted
        self._batch_seconds = self._batch_bytes = self._task_seconds = 0.0  # running means
        self._merged, self._each = 1, ahead or _LEAST_AHEAD
        self._blocked_until = 0  # `assign` has nothing new until this batch is due

    @property
    def wanted(self) -> int:
        """How many more tickets should be fed."""
        if self._end is not None:
            return 0
        return 2 * self._reach if self._fed < self._due + self._reach else 0

    @property
    def done_bytes(self) -> int:
        return self._made_bytes - self._taken_bytes

    @property
    def has_room(self) -> bool:
        """Whether the batches taken since the last `assign` have made room for tasks or tickets."""
        return self._due >= self._blocked_until

    @property
    def is_due(self) -> bool:
        """Whether `take` has a batch, an error or the end to give."""
        return self._due in self._done or self._due == self._end

    def feed(self, ticket: Ticket) -> None:
        self._fresh[ticket.number % len(self._fresh)].append(ticket)
        self._fed += 1

    def end(self, error: BaseException | None = None) -> None:
        """Notes that the plan has no more batches, or failed to give the next."""
        self._fail(self._fed, error)

    def join(self, worker: Hashable) -> None:
        self._held.setdefault(worker, {})

    def lose(self, worker: Hashable, cause: str | None) -> None:
        for job in self._held.pop(worker, {}).values():
            del job.sent[worker]
            # A death counts although a hedge is out, or a slow killer would always have one.
            if (cause or not job.sent) and self._out.pop(job.id, None) is not None:
                self._again += self._after_death(job, cause) if cause else [job]

    def assign(self, now: float) -> list[tuple[Hashable, Task]]:
        """Returns the tasks to submit now, each with its worker."""
        sent, reserved = [], set[Hashable]()
        late = [job for job in self._out.values() if self._late_at(job) <= now]
        for job in sorted(self._again + late, key=lambda job: job.tickets[0].number):
            if not self._is_wanted(job.tickets[0]):
                continue
            lane = job.tickets[0].number % len(self._fresh)
            worker = self._least_busy(lane, reserved | job.sent.keys())
            if worker is not None and job.suspect and self._held[worker]:
                reserved.add(worker)  # it gets nothing new, and so will be idle
            elif worker is not None:
                if not job.sent:
                    self._again.remove(job)
                sent.append(self._send(job, worker, now))
        self._blocked_until = self._fed + 1 - (self._reach if self._end is None else 0)
        for lane, fresh in enumerate(self._fresh):
            while fresh and self._is_wanted(fresh[0]):
                if (worker := self._least_busy(lane, reserved)) is None:
                    break
                if not (tickets := self._cut(fresh)):
                    break
                sent.append(self._send(_Job(tickets), worker, now))
        return sent

    def next_hedge(self, now: float) -> float | None:
        """Returns the seconds until another task is late, if one can be."""
        times = [at for job in self._out.values() if now < (at := self._late_at(job)) < _NEVER]
        return min(times) - now if times else None

    def deliver(self, worker: Hashable, result: Result, now: float) -> None:
        if (job := self._held.get(worker, {}).pop(result.task, None)) is None:
            return
        sent = job.sent.pop(worker)
        if self._out.pop(job.id, None) is None:  # a hedge was quicker
            return
        if job.trial_at is not None:
            more = job.trial_at + 1 < len(job.tickets[0].indices)
            after = _Job(job.tickets, 0, job.trial_at + 1) if more else _Job(job.tickets, 1)
            after.cleared = not more
            self._again.append(after)
            return
        times = result._replace(outcomes=[])  # or each batch would hold on to the others
        for ticket, outcome in zip(job.tickets, result.outcomes, strict=False):
            if outcome.error:
                self._fail(ticket.number, outcome.error)
                return
            self._done[ticket.number] = outcome, times
            self._made_bytes += outcome.size
        if rest := job.tickets[len(result.outcomes) :]:
            self._again.append(_Job(rest))
        self._learn(result, now - sent)

    def take(self) -> tuple[Outcome, Result] | None:
        """Returns the next batch and the times of its task, or None if it is not here yet.

        Raises StopIteration at the end, and an error in the place of its batch.
        """
        if self._due == self._end:
            raise StopIteration if self._error is None else self._error
        if done := self._done.pop(self._due, None):
            self._due += 1
            self._taken_bytes += done[0].size
        return done

    def take_quietly(self) -> tuple[Outcome, Result] | None:
        """Takes a batch that is here and makes no room. A lone consumer needs no lock for it."""
        due = self._due
        if due + 1 < self._blocked_until and (done := self._done.pop(due, None)):
            self._due = due + 1
            self._taken_bytes += done[0].size
            return done
        return None

    @property
    def _reach(self) -> int:
        """How many tickets to keep ahead of the consumer."""
        return 2 * max(self._each, _TASKS_AHEAD) * self._width

    @property
    def _width(self) -> int:
        return self._turns or len(self._held) or 1

    def _is_wanted(self, ticket: Ticket) -> bool:
        return self._end is None or ticket.number < self._end

    def _fail(self, number: int, error: BaseException | None) -> None:
        if self._end is None or number < self._end:
            self._end, self._error = number, error

    def _least_busy(self, lane: int, excluded: set[Hashable]) -> Hashable | None:
        best, least = None, self._ahead or _TASKS_HELD
        for worker in [lane] if self._turns else self._held:
            held = self._held.get(worker)
            if held is None or len(held) >= least or worker in excluded:
                continue
            if not any(job.suspect for job in held.values()):
                best, least = worker, len(held)
        return best

    def _cut(self, fresh: deque[Ticket]) -> tuple[Ticket, ...]:
        """Takes the tickets of the next task, if there is room for all of them."""
        # A batch waits for those that it is merged with, so one that is nearly due goes alone.
        count = min(self._merged, len(fresh), 1 + (fresh[0].number - self._due) // self._width)
        last = fresh[count - 1].number
        full = self.done_bytes >= self._max_bytes and not self._ahead
        if last >= self._due + self._width * (_LEAST_AHEAD if full else self._each):
            if fresh[0].number > self._due:
                due = self._due + 1 if full else last + 1 - self._width * self._each
                self._blocked_until = min(self._blocked_until, due)
                return ()
            count = 1
        return tuple(fresh.popleft() for _ in range(count))

    def _send(self, job: _Job, worker: Hashable, now: float) -> tuple[Hashable, Task]:
        job.sent[worker] = now
        self._out[job.id] = self._held[worker][job.id] = job
        tickets, at = job.tickets, job.trial_at
        if at is not None:
            tickets = (tickets[0]._replace(indices=tickets[0].indices[at : at + 1]),)
        max_bytes = max(1, self._max_bytes // (_TASKS_HELD * self._width))
        return worker, Task(job.id, tickets, max_bytes, job.suspect, at is not None)

    def _late_at(self, job: _Job) -> float:
        if not (self._hedge and self._task_seconds) or len(job.sent) >= _MOST_COPIES:
            return _NEVER
        return max(job.sent.values()) + max(_LATE_TIMES * self._task_seconds, _LATE_SECONDS)

    def _learn(self, result: Result, seconds: float) -> None:
        count, size = len(result.outcomes), sum(outcome.size for outcome in result.outcomes)
        self._task_seconds = _mean(self._task_seconds, seconds)
        self._batch_seconds = _mean(self._batch_seconds, result.spent.transform / count)
        # Larger batches count at once, and smaller ones by degrees.
        self._batch_bytes = max(size / count, _mean(self._batch_bytes, size / count), 1)
        if not self._ahead:
            fit = int(self._max_bytes / (self._width * self._batch_bytes))
            work = _POOL_TASK_SECONDS if self._hedge else _TASK_SECONDS
            quick = int(work / max(self._batch_seconds, work / _MOST_MERGED))
            self._merged = max(1, min(quick, fit // _TASKS_AHEAD))
            self._each = max(_LEAST_AHEAD, min(fit, _TASKS_AHEAD * self._merged))

    def _after_death(self, job: _Job, cause: str) -> list[_Job]:
        """Returns what to try next, for a task whose worker has died."""
        ticket = job.tickets[0]
        if not job.deaths:
            return [_Job(job.tickets, 1, job.trial_at)]
        if len(job.tickets) > 1:
            return [_Job((each,), 1) for each in job.tickets]
        if job.trial_at is None and len(ticket.indices) and not job.cleared:
            return [_Job(job.tickets, 0, 0)]
        self._fail(ticket.number, self._blame(ticket, job.trial_at, cause))
        return []

    def _blame(self, ticket: Ticket, at: int | None, cause: str) -> ShardwireError:
        if at is None:
            records = list_some(map(str, ticket.indices.tolist()))
            return ShardwireError(
                f"Each worker that makes the batch of records {records} of {self._name!r} dies "
                f"({cause}), though it survives each record alone. Does collate_fn crash, or the "
                "batch not fit in memory?",
                reason="worker",
            )
        index = int(ticket.indices[at])
        return ShardwireError(
            f"Record {index} of {self._name!r} kills each worker that transforms it ({cause}). "
            f"source.locate({index}) finds its file, and source.select can leave it out.",
            reason="worker",
            index=index,
        )


def _mean(mean: float, value: float) -> float:
    return mean + (value - mean) / 4 if mean else value
