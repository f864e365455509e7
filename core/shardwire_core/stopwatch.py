"""Measures how long a read takes where the files are, and how much of that it waits for them.

A read's steps run inside `with stopwatch:`, on any thread. Code that blocks for a store says so
with `for_store`, and need not know which read it serves. A disk says nothing: a step that has read
from one is taken to have waited for it whenever its thread was not running.
"""

import contextlib
import resource
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

# Only Linux counts by thread. Elsewhere a wait for the disk is the server's time.
_THIS_THREAD: int | None = getattr(resource, "RUSAGE_THREAD", None)
# A shorter step has not waited for a disk long enough to be worth a system call.
_LONG_STEP_SECONDS = 0.001


class Timing(NamedTuple):
    """Divides the seconds from a request's arrival until its records were ready to be sent."""

    server: float = 0.0
    store: float = 0.0
    stalled: float = 0.0  # the share of recent time in which the server could not run at all


class _Thread(threading.local):
    store = 0.0  # seconds, ever
    disk_reads = 0  # as of its latest long step


_thread = _Thread()


class Stopwatch:
    """Times one read, from `started` on, which is a `time.monotonic()` and by default now."""

    def __init__(self, started: float | None = None) -> None:
        self._started = started or time.monotonic()
        self._store = 0.0
        self._step: tuple[float, float, float] | None = None

    def __enter__(self) -> None:
        self._step = time.monotonic(), time.thread_time(), _thread.store

    def __exit__(self, *exception: object) -> None:
        self._end_step()

    def stop(self) -> Timing:
        """Returns the times so far. It ends the step from within which it is called."""
        self._end_step()
        return Timing(max(0.0, time.monotonic() - self._started - self._store), self._store)

    def _end_step(self) -> None:
        if not self._step:
            return
        (began, busy, store), self._step = self._step, None
        seconds, waited = time.monotonic() - began, _thread.store - store
        if seconds - waited > _LONG_STEP_SECONDS and _has_read_from_disk():
            waited = max(waited, seconds - (time.thread_time() - busy))
            _thread.store = store + waited  # for a step that encloses this one
        self._store += waited


@contextlib.contextmanager
def for_store() -> Iterator[None]:
    """Counts the block as a wait for a store. Blocks may nest."""
    started, before = time.monotonic(), _thread.store
    try:
        yield
    finally:
        _thread.store = before + time.monotonic() - started


def add_store_wait(seconds: float) -> None:
    """Counts part of a wait for another thread, which was itself waiting for a store."""
    _thread.store += seconds


def _has_read_from_disk() -> bool:
    if _THIS_THREAD is None:
        return False
    usage = resource.getrusage(_THIS_THREAD)
    before, _thread.disk_reads = _thread.disk_reads, usage.ru_majflt + usage.ru_inblock
    return _thread.disk_reads > before
