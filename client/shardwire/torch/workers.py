"""Runs a reader under torch's own DataLoader, which brings worker processes and pinned memory.

To torch, the reader is a dataset whose keys are tickets and whose items are whole batches. It
deals keys to its workers in turn, which is the stride that each reader fetches ahead along.
"""

import contextlib
import hashlib
import os
import signal
import weakref
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
import torch.utils.data

from shardwire.torch.reader import Reader, Start, Ticket
from shardwire.torch.sharing import for_sending
from shardwire_core.errors import ConfigError
from shardwire_core.per_process import PerProcess
from shardwire_core.threads import in_thread

# A worker that takes longer than this for a batch that nobody wants is ended instead.
_SETTLE_SECONDS = 5.0
# What workers get to leave by themselves after a failure, which may have been a timeout.
_GRACE_SECONDS = 0.5

_T = TypeVar("_T")


class Workers:
    """Delivers the batches of one pass at a time. `options` are those of torch's DataLoader."""

    def __init__(self, reader: Reader, options: dict[str, Any]) -> None:
        self._reader = reader
        self._options = options
        self._tickets = _Tickets()
        self._seeds = torch.Generator()
        self._loader: torch.utils.data.DataLoader[Any] | None = None
        self._batches: Iterator[Any] | None = None  # torch's iterator, which owns the processes
        self._next: Future[Any] | None = None
        if options["timeout"] and not options["num_workers"]:
            raise ConfigError(
                "timeout limits the wait for a worker, so it needs num_workers > 0; "
                "to limit the wait for a server, pass timeout to shardwire.connect."
            )
        try:
            self._loader = self._new_loader()
        except (TypeError, ValueError) as error:
            raise ConfigError(f"torch refuses these loader arguments: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._reader, self._options)

    def batches(self, start: Start, count: int) -> Generator[Any, None, None]:
        self._tickets.start, self._tickets.count = start, count
        if not self._options["num_workers"] and not self._options["pin_memory"]:
            for ticket in self._tickets:
                yield self._reader[ticket]
            return
        # Left alone, torch would seed its workers from the global generator, and a resumed run
        # would draw from that once more than a run that was never stopped.
        self._seeds.manual_seed(_seed_for(start))
        if self._loader is None:
            self._loader = self._new_loader()
        if self._batches is not None and self._options["persistent_workers"]:
            self._result(in_thread(self._loader.__iter__))  # which waits for every worker
        else:
            self._batches = iter(self._loader)
            _started.get(_woken_at_exit).update(self._processes())
        batches = self._batches
        if not self._options["num_workers"]:
            yield from batches
            return
        # Receiving a batch from a worker takes milliseconds, so a thread does it during the step.
        self._next = in_thread(batches.__next__)
        for left in reversed(range(count)):
            assert self._next is not None
            batch = self._result(self._next)
            self._next = in_thread(batches.__next__) if left else None
            yield batch
            del batch  # or it would live on while the next is awaited

    def _result(self, call: Future[_T]) -> _T:
        """Waits up to `timeout`. torch's own does not cover a batch that has begun to arrive."""
        timeout = self._options["timeout"]
        if not wait([call], timeout or None).done:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        return call.result()

    def _processes(self) -> list[BaseProcess]:
        return list(getattr(self._batches, "_workers", ()))

    def end_pass(self, complete: bool) -> None:
        if not complete:
            self._reader.close()
        if not self._options["persistent_workers"]:
            self._stop_processes()
        elif not self._settle():
            self.close()

    def _settle(self) -> bool:
        """Waits briefly for the thread that takes a batch ahead. False if it is still waiting."""
        taking, self._next = self._next, None
        if taking is None:
            return True
        return bool(wait([taking], _SETTLE_SECONDS).done) and taking.exception() is None

    def close(self, failed: bool = False) -> None:
        self._reader.close()
        self._stop_processes(failed)
        self._loader = None

    def _stop_processes(self, failed: bool = False) -> None:
        processes = self._processes()
        _wake(processes)
        if not failed:
            self._settle()
        # Dropping the iterator does the same, but only once no traceback refers to it.
        batches, self._batches, self._next = self._batches, None, None
        shut_down = getattr(batches, "_shutdown_workers", None)
        if shut_down and failed:  # torch would wait five seconds for each worker that is stuck
            stopping = in_thread(shut_down)
            if not wait([stopping], _GRACE_SECONDS).done:
                for process in processes:
                    process.terminate()
                wait([stopping], _SETTLE_SECONDS)
        elif shut_down:
            shut_down()

    def _new_loader(self) -> torch.utils.data.DataLoader[Any]:
        options = dict(self._options)
        if options["generator"] is None:
            options["generator"] = self._seeds
        return torch.utils.data.DataLoader(
            self._reader, batch_size=None, sampler=self._tickets, collate_fn=for_sending, **options
        )


class _Tickets:
    """The sampler. torch lets none be replaced, so this one is pointed at each pass in turn."""

    start: Start
    count: int

    def __iter__(self) -> Iterator[Ticket]:
        start = self.start
        return (Ticket(start, batch) for batch in range(self.count))


def _wake(processes: Iterable[BaseProcess]) -> None:
    """Continues workers that were stopped: they heed no request to end, and are waited for."""
    for process in list(processes):
        if process.is_alive() and process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGCONT)


def _woken_at_exit() -> weakref.WeakSet[BaseProcess]:
    processes: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
    Finalize(None, _wake, (processes,), exitpriority=100)  # before multiprocessing joins them
    return processes


_started: PerProcess[weakref.WeakSet[BaseProcess]] = PerProcess()


def _seed_for(start: Start) -> int:
    key = "{seed}/{epoch}/{offset}/{rank}".format(**start.state, rank=start.rank)
    return int.from_bytes(hashlib.shake_128(key.encode()).digest(8), "little")
