"""The threads of a stream: one pulls batches from the plan, and a few fetch spans of them.

The plan has a thread to itself because it may be any iterable, even one that waits for the
consumer. Every decision is the Window's; this module only waits, wakes and calls.
"""

import _thread
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from shardwire.prefetch.hints import Hinter
from shardwire.prefetch.window import Batch, Span, Window
from shardwire.transport.stats import HAND_OVER, TRANSFORM, this_thread
from shardwire.views.view import View, checked_for, count_wait, naming_the_record
from shardwire_core.errors import ShardwireError, UnavailableError
from shardwire_core.indices import Indices, as_array
from shardwire_protos.limits import MAX_FETCH_BYTES

# Enough messages in flight to keep both sides busy, and to hide a round trip of tens of ms.
_FETCH_THREADS = 3
# A longer link needs more. Each further one takes this much of `max_bytes`.
_MOST_FETCH_THREADS, _THREAD_BYTES = 12, 20 << 20

OnRead: TypeAlias = Callable[[int, float], None]


class Prefetcher:
    """`on_read` is told the bytes and the seconds of each fetch, on the thread that made it."""

    def __init__(self, view: View, max_bytes: int, on_read: OnRead | None = None) -> None:
        self._on_read = on_read
        self._view, self._max_bytes = view, max_bytes
        self._window = Window(max_bytes)
        self.ready = self._window.ready
        self._waited = view.datasets[0].counters.waits
        self._cancelled = threading.Event()
        # Reentrant, since the garbage collector may cancel a stream from one of its own threads.
        self._lock = threading.RLock()
        self._for_feeder = threading.Condition(self._lock)
        self._for_fetchers = threading.Condition(self._lock)
        self._for_consumer = threading.Condition(self._lock)
        self._spare_threads = max(
            _FETCH_THREADS, min(max_bytes // _THREAD_BYTES, _MOST_FETCH_THREADS)
        )
        self._idle_fetchers = self._waits = 0
        self._nudged = self._starved = False
        self._hinter: Hinter | None = None
        # Where servers must load data, the first span travels alone, and so is served first.
        self._goes_alone = any(dataset.description.takes_hints for dataset in view.datasets)
        self._first_is_out = False

    def start(self, plan: Iterator[Indices], hinter: Hinter | None = None) -> None:
        with self._lock:  # `cancel` swaps the window, and its outcome must stay
            if not self._cancelled.is_set():
                if hinter:
                    self._window = Window(self._max_bytes, hinter.most_span_bytes)
                    self.ready = self._window.ready
                    if hinter.most_span_bytes < MAX_FETCH_BYTES:  # more would crowd the cache
                        self._spare_threads = _FETCH_THREADS
                    self._hinter, (plan, ahead) = hinter, _twice(plan)
                    _start(partial(hinter.run, ahead), "shardwire-hints")
                _start(partial(self._feed, self._window, plan), "shardwire-plan")

    def take(self, wait: bool = True) -> Batch | None:
        """Returns the next batch's indices and records. Raises StopIteration at the end."""
        # After a trainer's step every call runs cold, so the usual case has no lock and no clock.
        try:
            ready, spent_bytes = self.ready.popleft()
        except IndexError:
            return self._take_slowly(wait)
        if spent_bytes:
            with self._lock:
                self._window.used_bytes -= spent_bytes
                self._nudge_fetcher()
                self._for_feeder.notify()
        return ready

    def _take_slowly(self, wait: bool) -> Batch | None:
        started = time.perf_counter()
        with self._lock:
            if (batch := self._poll()) or not wait:
                cause = TRANSFORM if self._window.makes_records else HAND_OVER
                (this_thread.waits or self._waited)[cause] += time.perf_counter() - started
                return batch
            unanswered = False
            try:
                while batch is None:
                    self._starved = True
                    self._waits += 1
                    self._for_consumer.wait()
                    batch = self._poll()
                return batch
            except UnavailableError:
                unanswered = True
                raise
            finally:
                count_wait(self._view, time.perf_counter() - started, unanswered)

    def cancel(self, outcome: BaseException | None = None) -> None:
        """Ends the threads once their calls return, and lets go of the records now.

        Every `take` from here on raises the first outcome that was given. A StopIteration is not
        kept, since its traceback holds the consumer's frames.
        """
        with self._lock:
            if self._cancelled.is_set():
                return
            self._cancelled.set()
            if self._hinter:
                self._hinter.end()
            self._window = Window(0)
            self.ready = self._window.ready
            closed = ShardwireError(
                f"This stream of {self._view.name!r} is closed.", reason="closed"
            )
            self._window.end(None if isinstance(outcome, StopIteration) else outcome or closed)
            for waiters in (self._for_feeder, self._for_fetchers, self._for_consumer):
                waiters.notify_all()

    def abandon(self) -> None:
        """Cancels without waiting: the garbage collector may run where the lock's owner waits."""
        if self._lock.acquire(blocking=False):
            try:
                self.cancel()
            finally:
                self._lock.release()
        else:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self.cancel, ())  # Thread.start would wait

    def _poll(self) -> Batch | None:
        window = self._window
        used = window.used_bytes
        batch = window.take()
        if batch is None or window.used_bytes < used:
            self._nudge_fetcher()
            if window.wanted:
                self._for_feeder.notify()
        return batch

    def _feed(self, window: Window, plan: Iterator[Indices]) -> None:
        length, name = self._view.length, self._view.name
        error, reach = None, self._view.reach
        try:
            wanted = 1
            for indices in plan:
                batch = as_array(indices, length, name, reach)
                wanted -= len(batch) or 1
                with self._lock:
                    window.feed(batch)
                    self._nudge_fetcher()
                    if self._starved:
                        self._wake_consumer()
                    while wanted <= 0 and not self._cancelled.is_set():
                        if not (wanted := window.wanted):
                            self._for_feeder.wait()
                if self._cancelled.is_set():
                    return
        except BaseException as raised:
            error = raised
        with self._lock:
            window.end(error)
            self._nudge_fetcher()
            self._wake_consumer()

    def _fetch(self) -> None:
        window = self._window
        while span := self._claim(window):
            if self._hinter:
                self._hinter.reach(span.start + len(span.indices))
            self._read(window, span)
            self._first_is_out = False  # no other span was out with it

    def _claim(self, window: Window) -> Span | None:
        with self._lock:
            while not self._cancelled.is_set():
                self._nudged = False
                if not self._first_is_out and (span := window.claim()):
                    self._first_is_out, self._goes_alone = self._goes_alone, False
                    self._nudge_fetcher()  # there may be another
                    self._for_feeder.notify()
                    return span
                self._idle_fetchers += 1
                self._for_fetchers.wait()
                self._idle_fetchers -= 1
            return None

    def _read(self, window: Window, span: Span) -> None:
        view, waits, started = self._view, self._waits, time.perf_counter()
        try:
            records = naming_the_record(
                lambda indices: view.read(indices, span.max_bytes, self._cancelled),
                checked_for(view, span.indices),
            )
            if self._on_read:
                self._on_read(records.size, time.perf_counter() - started)
            # A consumer that has had to wait has time to cut out its own batches, which then reuse
            # memory that is still in the CPU's cache. A busy one gets them ready-made.
            ready_made = self._waits == waits and not self._starved
            values = records.values[:] if ready_made else records.values
        except BaseException as error:
            with self._lock:
                window.fail(span, error)
                self._wake_consumer()
        else:
            direct = all(dataset.counters.direct for dataset in view.datasets)
            with self._lock:
                window.expect(direct)
                window.deliver(span, values, records.size)
                if ready_made:
                    window.cut_ahead()
                self._wake_consumer()

    def _wake_consumer(self) -> None:
        self._starved = False
        self._for_consumer.notify_all()

    def _nudge_fetcher(self) -> None:
        """Has one fetcher look for work, unless one is about to. Starts it if need be."""
        if self._nudged:
            return
        if self._idle_fetchers:
            self._nudged = True
            self._for_fetchers.notify()
        elif self._spare_threads and not self._cancelled.is_set():
            self._nudged = True
            self._spare_threads -= 1
            _start(self._fetch, "shardwire-fetch")


def _twice(plan: Iterator[Indices]) -> list[Iterator[Indices]]:
    """Like `itertools.tee`, for two threads. The plan's batches are computed only once."""
    lock = threading.Lock()

    def outcomes() -> Iterator[Indices | Exception]:
        try:
            yield from plan
        except Exception as error:  # for both, or the second would take it for the plan's end
            yield error

    def take(branch: Iterator[Indices | Exception]) -> Iterator[Indices]:
        while True:
            with lock:
                batch = next(branch, None)
            if batch is None:
                return
            if isinstance(batch, Exception):
                raise batch
            yield batch

    return [take(branch) for branch in itertools.tee(outcomes())]


def _start(work: Callable[[], None], name: str) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()
