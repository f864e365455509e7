"""Merges single reads from many threads into batches.

There is no thread of its own and no timer. A caller that becomes a leader reads for itself and for
everyone who is queued, so a lone caller pays nothing and a crowd shares its messages.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwire.prefetch.window import RECORD_ERRORS
from shardwire.views.view import View, read_all
from shardwire_core.errors import ShardwireError

# One batch travels while the next is unpacked. More leaders would only make the batches smaller.
_MOST_LEADERS = 2


@dataclass(eq=False)
class _Read:
    index: int
    woken: threading.Event = field(default_factory=threading.Event)
    leads: bool = False
    # Both stay empty if the caller has to read for itself.
    record: list[Any] = field(default_factory=list)
    error: ShardwireError | None = None


class Coalescer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._lock = threading.Lock()
        self._queued: list[_Read] = []
        self._vacancies = _MOST_LEADERS

    def read(self, index: int) -> Any:
        read = _Read(index)
        try:
            with self._lock:
                self._queued.append(read)
                self._appoint_leader()
            read.woken.wait()
            if read.leads:
                self._read_for_all(read)
        finally:  # also after Ctrl-C, so that no vacancy is lost
            with self._lock:
                if read in self._queued:
                    self._queued.remove(read)
                self._vacancies += read.leads
                self._appoint_leader()
        if read.error:
            raise read.error.replace()
        return (read.record or self._fetch([read]))[0]

    def _appoint_leader(self) -> None:
        if self._vacancies and self._queued:
            self._vacancies -= 1
            read = self._queued.pop(0)
            read.leads = True
            read.woken.set()

    def _read_for_all(self, own: _Read) -> None:
        reads = [own]
        try:
            with self._lock:
                reads += self._queued
                self._queued = []
            for read, record in zip(reads, self._fetch(reads), strict=True):
                read.record.append(record)
        except RECORD_ERRORS:
            if len(reads) == 1:  # or else each reads alone, to find whose record is at fault
                raise
        except ShardwireError as error:
            with self._lock:  # those who queued meanwhile would wait out the same timeout again
                reads += self._queued
                self._queued = []
            for read in reads:
                read.error = error
        finally:
            for read in reads:
                read.woken.set()

    def _fetch(self, reads: list[_Read]) -> list[Any]:
        indices = np.array([read.index for read in reads], np.int64)
        return read_all(self._view, indices, threading.Event())
