"""Workers that are threads of the trainer's process."""

import queue
import threading
import time
from collections.abc import Callable, Hashable
from multiprocessing.util import Finalize
from typing import Any

from shardwire.workers.maker import Maker, Read
from shardwire.workers.tasks import Events, Outcome, Recipe, Result, Task, Ticket

# A thread that is inside torch when Python ends aborts the process, so the exit waits this long.
_EXIT_SECONDS = 30.0


class Threads:
    """`count` threads that make batches of what `read` gives. Each calls `prepare` first."""

    def __init__(self, count: int, recipe: Recipe, read: Read, prepare: Callable[[], None]) -> None:
        self._maker, self._read, self._prepare = Maker(recipe), read, prepare
        self._events: Events | None = None
        self._closed = False
        self._tasks: list[queue.SimpleQueue[Task | None]] = []
        self._threads: list[threading.Thread] = []
        # After the loaders, which stop the fetching that a thread may be waiting for.
        self._at_exit = Finalize(None, self.close, (_EXIT_SECONDS,), exitpriority=0)
        for number in range(count):
            self._tasks.append(queue.SimpleQueue())
            thread = threading.Thread(None, self._work, "shardwire-worker", (number,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def report_to(self, events: Events | None) -> None:
        self._events = events
        if events:
            for number in range(len(self._tasks)):
                events.joined(number)

    def submit(self, worker: Hashable, task: Task) -> None:
        assert isinstance(worker, int)
        self._tasks[worker].put(task)

    def close(self, seconds: float = 0) -> None:
        """Ends each thread after the batch that it is making, and waits that long for them."""
        self._closed = True
        for tasks in self._tasks:
            tasks.put(None)
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        if not any(thread.is_alive() for thread in self._threads):
            self._at_exit.cancel()

    def _work(self, number: int) -> None:
        self._prepare()
        while task := self._tasks[number].get():
            try:
                result = self._maker.run(task, self._read_unless_closed)
            except BaseException as error:  # sys.exit in a map ends the trainer, as without threads
                result = Result(task.id, [Outcome(None, error)])
            if events := self._events:
                events.finished(number, result)
            del result, events

    def _read_unless_closed(self, ticket: Ticket) -> list[Any]:
        if self._closed:
            raise RuntimeError("Nobody wants this batch any more.")
        return self._read(ticket)
