"""Starts worker processes, receives their batches in the background, and replaces those that die.

Worker w of n makes batches w, w + n and so on, which is the stride that it fetches ahead along.
"""

import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

from shardwire.torch.reader import Start
from shardwire.torch.sharing import unpack
from shardwire.torch.worker import Done, NewSlab, Order, Setup, work
from shardwire.transport.descriptors import receive_descriptor
from shardwire.workers.slabs import Borrower
from shardwire.workers.tasks import Events, Outcome, Result, Task
from shardwire_core.errors import ShardwireError

# A worker's own children may keep its pipe open, so its death is also looked for this often.
_WATCH_SECONDS = 0.5
_MOST_FAILED_STARTS = 3  # of one worker, in a row


class _Worker:
    def __init__(self, context: Any, setup: Setup, number: int, seed: int) -> None:
        self.number = number
        orders, self.orders = context.Pipe(duplex=False)
        self.reports, reports = context.Pipe()  # a socket, which can carry descriptors
        self.sending = threading.Lock()
        self.slabs = Borrower()
        self.start: Start | None = None  # that it has been told
        self.tasks = self.failed_starts = 0
        self.ready = self.dead = False
        self.receiver: threading.Thread | None = None
        with orders, reports:
            arguments = setup, number, seed, orders, reports
            self.process = context.Process(target=work, args=arguments, daemon=True)
            self.process.start()

    def send(self, order: Order | None, seconds: float = -1) -> None:
        if self.sending.acquire(timeout=seconds):
            try:
                with contextlib.suppress(OSError):  # its receiver reports the death
                    self.orders.send(order)
            finally:
                self.sending.release()

    def end(self, seconds: float) -> str:
        """Waits that long for the process to end, then kills it. Says how it ended."""
        self.process.join(seconds)
        if self.process.exitcode is None:
            self.process.kill()
            self.process.join()
        code = self.process.exitcode or 0
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"


class Processes:
    """The workers of one loader. Call `begin` before each pass, on the trainer's thread.

    The loader keeps `setup` alive. Its functions may refer to the loader, which this object's
    threads would then keep from ever being dropped.
    """

    def __init__(self, setup: Setup, context: Any, seed: int) -> None:
        self._setup, self._context, self._seed = weakref.ref(setup), context, seed
        self._count = setup.reading.stride
        # Held while reporting, so that a worker joins and is lost in that order.
        self._changed = threading.Condition(threading.RLock())
        self._workers: list[_Worker] = []
        self._events: Events | None = None
        self._start: Start | None = None
        self._error: BaseException | None = None
        self._closed = False

    def begin(self, start: Start, seconds: float) -> None:
        """Gives workers that long to finish what an earlier pass asked for, or else ends them."""
        with self._changed:
            self._changed.wait_for(lambda: not any(w.tasks for w in self._workers), seconds)
            self._start = start
            stuck = [worker for worker in self._workers if worker.tasks]
        for worker in stuck:
            worker.end(0)
        with self._changed:
            self._changed.wait_for(lambda: all(worker.dead for worker in stuck))
        for number in range(len(self._workers), self._count):
            self._workers.append(self._new_worker(number))
        for worker in self._workers:
            worker.start = None
        self._replace_the_dead()

    def report_to(self, events: Events | None) -> None:
        with self._changed:
            self._events = events
            if events is None:
                return
            if self._error:
                events.failed(self._error)
            for worker in self._workers:
                if worker.dead:
                    events.ask_consumer(self._replace_the_dead)
                elif worker.ready:
                    events.joined(worker.number)

    def submit(self, worker: Hashable, task: Task) -> None:
        assert isinstance(worker, int)
        with self._changed:
            chosen = self._workers[worker]
            if chosen.dead or not chosen.ready:  # the task was lost with its worker
                return
            start, chosen.start = None if chosen.start else self._start, self._start
            chosen.tasks += 1
        chosen.send(Order(task, start, chosen.slabs.returned()))

    def close(self, seconds: float = 0) -> None:
        """Asks the workers to end, and kills those that have not after `seconds`."""
        self._closed, deadline = True, time.monotonic() + seconds
        try:
            for worker in self._workers:
                if worker.process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker.process.pid, signal.SIGCONT)  # a stopped one heeds nothing
                    worker.send(None, max(0, deadline - time.monotonic()))
            for worker in self._workers:
                worker.end(max(0, deadline - time.monotonic()))
        finally:  # also after Ctrl-C
            for worker in self._workers:
                worker.end(0)
        for worker in self._workers:
            if worker.receiver and worker.receiver is not threading.current_thread():
                worker.receiver.join(2 * _WATCH_SECONDS)

    def _new_worker(self, number: int) -> _Worker:
        setup = self._setup()
        assert setup
        return _Worker(self._context, setup, number, self._seed)

    def _replace_the_dead(self) -> None:
        """Runs on the trainer's thread: a fork from another could copy a lock that it holds."""
        for number, old in enumerate(self._workers):
            if old.dead and not (self._closed or self._error):
                self._seed += len(self._workers)  # or it would repeat the draws of the dead one
                new = self._new_worker(number)
                new.failed_starts, self._workers[number] = old.failed_starts, new
        for worker in self._workers:
            if worker.receiver is None:
                name = "shardwire-receive"
                thread = threading.Thread(None, self._receive, name, (worker,), daemon=True)
                thread.start()
                worker.receiver = thread

    def _receive(self, worker: _Worker) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while worker.reports.poll(_WATCH_SECONDS) or worker.process.is_alive():
                    if worker.reports.poll():
                        self._handle(worker, _next_report(worker))
        except Exception as error:
            self._fail(error)
        cause = worker.end(_WATCH_SECONDS) if not self._closed else ""
        worker.failed_starts = 0 if worker.ready else worker.failed_starts + 1
        if worker.failed_starts == _MOST_FAILED_STARTS:
            message = f"Worker {worker.number} dies each time that it starts ({cause})."
            self._fail(ShardwireError(message, reason="worker"))
        with self._changed:
            worker.dead, worker.tasks, worker.slabs = True, 0, Borrower()
            self._changed.notify_all()
            if self._events and not (self._closed or self._error):
                self._events.lost(worker.number, cause)
                self._events.ask_consumer(self._replace_the_dead)
        with worker.sending, worker.orders, worker.reports:
            pass

    def _handle(self, worker: _Worker, report: Any) -> None:
        if isinstance(report, NewSlab):
            worker.slabs.add(*report, receive_descriptor(worker.reports))
        elif isinstance(report, Done):
            result = _unpacked(report.result, worker.slabs)
            worker.slabs.forget(report.dropped)
            with self._changed:
                worker.tasks -= 1
                self._changed.notify_all()
                events = self._events
            if events:
                events.finished(worker.number, result)
        elif report.error:
            self._fail(report.error)
        else:
            with self._changed:
                worker.ready = True
                if self._events:
                    self._events.joined(worker.number)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            if self._events:
                self._events.failed(error)


def _next_report(worker: _Worker) -> Any:
    try:
        return worker.reports.recv()
    except OSError:  # it died in the middle of one
        raise EOFError from None


def _unpacked(result: Result, slabs: Borrower) -> Result:
    outcomes, started = [], time.perf_counter()
    for outcome in result.outcomes:
        try:
            batch = None if outcome.error else unpack(outcome.batch, slabs)
            outcomes.append(outcome._replace(batch=batch))
        except Exception as error:
            outcomes.append(Outcome(None, error))
    return result.handed_over(outcomes, started)
