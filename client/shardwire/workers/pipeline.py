"""Hands out the batches that workers make, in the planned order.

One thread pulls tickets from the plan, which may be any iterable, even one that waits for the
consumer. Another submits tasks. Every decision is the Schedule's.
"""

import _thread
import contextlib
import itertools
import logging
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Self

from shardwire.order.plan import Plan
from shardwire.prefetch.hints import hinter_for
from shardwire.prefetch.waits import Account, Spent
from shardwire.transport.in_process import InProcess
from shardwire.views.view import View
from shardwire.workers.schedule import Schedule
from shardwire.workers.tasks import Counts, Outcome, Pool, Recipe, Result, Ticket, Workers
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.indices import Indices, as_array

POOL_ADVICE = "Give the pool more workers."
_SUBMIT_SECONDS = 1.0  # that closing waits for a task that is being submitted

_log = logging.getLogger("shardwire")


class Pipeline:
    """An iterator of batches, which ends and fails as a `Stream` does.

    Args:
        on_arrival: Replaces each batch, on the thread that reports it.
        timeout: The seconds that `next` waits, or 0 for no limit.
        account: Gets each wait.
        on_close: Is called once, when the pipeline is closed, exhausted, dropped or has failed.
    """

    def __init__(
        self,
        view: View,
        tickets: Iterator[Ticket],
        workers: Workers,
        schedule: Schedule,
        *,
        on_arrival: Callable[[Any], Any] | None = None,
        timeout: float = 0,
        account: Account | None = None,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self._process, self._timeout, self._account = os.getpid(), timeout, account
        self._engine = _Engine(view, workers, schedule, on_arrival, on_close)
        self._abandon = weakref.finalize(self, self._engine.abandon)
        self._abandon.atexit = False
        try:
            self._engine.start(tickets)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        started = time.perf_counter()
        try:
            batch, spent = self._engine.take(self._timeout)
            if self._account:
                self._account.waited(started, spent)
            return batch
        except BaseException as outcome:
            if self._account:
                self._account.settle()
            self._end(outcome if isinstance(outcome, Exception) else None)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._end(None)

    def with_times(self) -> Iterator[tuple[Any, Spent]]:
        """Yields each batch with what went into it, to a lone consumer that cannot spare 50 µs."""
        engine = self._engine
        while True:
            if not engine.calls and (done := engine.schedule.take_quietly()):
                if done[0].counts:
                    engine.count(done[0].counts)
                taken = [(done[0].batch, done[1].spent)]
                del done
                yield taken.pop()  # so that this frame does not keep the batch alive
            else:
                self._check_process()
                yield engine.take(self._timeout)

    def _end(self, outcome: Exception | None) -> None:
        # The traceback of a StopIteration holds the consumer's frames.
        self._engine.cancel(StopIteration() if isinstance(outcome, StopIteration) else outcome)
        self._abandon.detach()  # or it would keep this pipeline alive, through an error's traceback

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise ShardwireError(
                "A stream stays in the process that started it; call stream() again in this one.",
                reason="closed",
            )


def tickets_of(view: View, plan: Iterable[Indices]) -> Iterator[Ticket]:
    """Numbers the batches of a plan. In any other iterable, each batch counts as an epoch."""
    epochs = map(plan.epoch if isinstance(plan, Plan) else int, itertools.count())
    batches = (as_array(indices, view.length, view.name, view.reach) for indices in plan)
    # The batch comes first, so that nobody asks for the epoch of one past the end.
    return (Ticket(k, epoch, batch) for batch, k, epoch in zip(batches, itertools.count(), epochs))


def pool_tickets(view: View, plan: Iterable[Indices]) -> Iterator[Ticket]:
    """Also hints the plan's blocks to the servers, for workers that know only their own tasks."""
    served = not any(isinstance(each.transport, InProcess) for each in view.datasets)
    if not (served and (hinter := hinter_for(view, plan))):
        return tickets_of(view, plan)

    def hinted() -> Iterator[Ticket]:
        threading.Thread(None, hinter.run, "shardwire-hints", (plan,), daemon=True).start()
        try:
            position = 0
            for ticket in tickets_of(view, plan):
                hinter.reach(position := position + len(ticket.indices))
                yield ticket
        finally:
            hinter.end()

    return hinted()


def stream_on(pool: Pool, view: View, plan: Iterable[Indices], max_bytes: int) -> Pipeline:
    """Streams lists of mapped records, as `Source.stream` does, from the workers of a pool."""
    check_pool(pool)
    tickets = pool_tickets(view, plan)
    # Without a plan, nothing says which epoch this is, and no two may repeat their random draws.
    seed = plan.seed if isinstance(plan, Plan) else secrets.randbits(64)
    workers = pool.workers_for(Recipe(view, seed))
    schedule = Schedule(view.name, max_bytes, hedge=True)
    account = Account(view, {"transform": POOL_ADVICE})
    return Pipeline(view, tickets, workers, schedule, account=account, on_close=workers.close)


def check_pool(pool: object) -> None:
    if not isinstance(pool, Pool):
        raise ConfigError(f"pool must come from shardwire.ray.pool, not be {pool!r:.100}.")


class _Engine:
    """The part of a pipeline that its threads and workers hold, so that it can be dropped."""

    def __init__(
        self,
        view: View,
        workers: Workers,
        schedule: Schedule,
        on_arrival: Callable[[Any], Any] | None,
        on_close: Callable[[], None] | None,
    ) -> None:
        self._view, self._workers, self.schedule = view, workers, schedule
        self._on_arrival, self._on_close = on_arrival, on_close
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._for_feeder = threading.Condition(self._lock)
        self._for_sender = threading.Condition(self._lock)
        self._for_consumer = threading.Condition(self._lock)
        self._sending = threading.Lock()
        self.calls: list[Callable[[], None]] = []  # for the consumer
        self._outcome: BaseException | None = None  # set once it is cancelled
        self._failure: BaseException | None = None  # of the workers as a whole

    def start(self, tickets: Iterator[Ticket]) -> None:
        self._workers.report_to(self)
        feeder = threading.Thread(None, self._feed, "shardwire-plan", (tickets,), daemon=True)
        feeder.start()
        threading.Thread(target=self._send, name="shardwire-tasks", daemon=True).start()

    def take(self, seconds: float) -> tuple[Any, Spent]:
        """Returns the next batch and what went into its task. 0 seconds means no limit."""
        done = None
        while done is None:
            while self.calls:
                self.calls.pop()()
            with self._lock:
                if not self.schedule.is_due and self.schedule.has_room:
                    self._for_sender.notify()  # `take_quietly` may have overtaken it
                if not self._for_consumer.wait_for(self._has_news, seconds or None):
                    raise RuntimeError(f"DataLoader timed out after {seconds} seconds")
                if not self.calls:
                    done = self._next()
        outcome, result = done
        self.count(outcome.counts or [])
        return outcome.batch, result.spent

    def count(self, counts: Counts) -> None:
        for dataset, endpoint, name, amount in counts:
            self._view.datasets[dataset].counters.add(endpoint, **{name: amount})

    def cancel(self, outcome: BaseException | None = None) -> None:
        # After a fork, or late in the exit, the lock may belong to a thread that is gone.
        if self._outcome or os.getpid() != self._process or sys.is_finalizing():
            return
        with self._lock:
            if self._outcome:
                return
            self._outcome = outcome or ShardwireError(
                f"This stream of {self._view.name!r} is closed.", reason="closed"
            )
            self.schedule = Schedule("", 0)  # lets go of the batches
            for waiters in self._for_feeder, self._for_sender, self._for_consumer:
                waiters.notify_all()
        # The workers may go on to another pipeline, and must then get no task of this one.
        if self._sending.acquire(timeout=_SUBMIT_SECONDS):
            self._sending.release()
        self._workers.report_to(None)
        if self._on_close:
            self._on_close()

    def abandon(self) -> None:
        """Cancels on another thread: the garbage collector may run wherever a lock is held."""
        if not self._outcome:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self.cancel, ())

    def joined(self, worker: Hashable) -> None:
        with self._lock:
            self.schedule.join(worker)
            self._for_sender.notify()

    def finished(self, worker: Hashable, result: Result) -> None:
        self.count(result.counts or [])
        if self._on_arrival:
            started = time.perf_counter()
            result = result.handed_over([*map(self._arrived, result.outcomes)], started)
        with self._lock:
            self.schedule.deliver(worker, result, time.monotonic())
            self._for_consumer.notify_all()
            self._for_sender.notify()

    def lost(self, worker: Hashable, cause: str | None) -> None:
        if cause:
            name = self._view.name
            _log.warning("A worker for %r died (%s). Its batches are made again.", name, cause)
        with self._lock:
            self.schedule.lose(worker, cause)
            self._for_consumer.notify_all()
            self._for_sender.notify()

    def failed(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            self._for_consumer.notify_all()

    def ask_consumer(self, call: Callable[[], None]) -> None:
        with self._lock:
            self.calls.append(call)
            self._for_consumer.notify_all()

    def _arrived(self, outcome: Outcome) -> Outcome:
        assert self._on_arrival
        try:
            return outcome._replace(batch=self._on_arrival(outcome.batch))
        except Exception as error:
            return Outcome(None, error)

    def _has_news(self) -> bool:
        return self.schedule.is_due or bool(self._outcome or self._failure or self.calls)

    def _next(self) -> tuple[Outcome, Result]:
        schedule = self.schedule
        if self._outcome or (done := schedule.take()) is None:
            raise self._outcome or self._failure or AssertionError
        if schedule.has_room:
            self._for_sender.notify()
        return done

    def _feed(self, tickets: Iterator[Ticket]) -> None:
        error, wanted = None, 1
        try:
            for ticket in tickets:
                with self._lock:
                    self.schedule.feed(ticket)
                    self._for_sender.notify()
                    wanted -= 1
                    while not (wanted or self._outcome or (wanted := self.schedule.wanted)):
                        self._for_feeder.wait()
                    if self._outcome:
                        return
        except BaseException as raised:
            error = raised
        with self._lock:
            self.schedule.end(error)
            self._for_consumer.notify_all()

    def _send(self) -> None:
        try:
            while True:
                with self._lock:
                    while not (self._outcome or (tasks := self.schedule.assign(time.monotonic()))):
                        if self.schedule.wanted:
                            self._for_feeder.notify()
                        self._for_sender.wait(self.schedule.next_hedge(time.monotonic()))
                    if self._outcome:
                        return
                with self._sending:
                    for worker, task in tasks:
                        if not self._outcome:
                            self._workers.submit(worker, task)
        except BaseException as error:
            self.failed(error)
