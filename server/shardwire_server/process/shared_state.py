"""Shares datasets and counts among a server's processes: a file in memory, a slot a writer.

There are no locks, which a frozen worker could hold for ever. An entry carries a checksum instead,
and a reader that finds it half written goes by the one before.
"""

import contextlib
import os
import pickle
import threading
import time
from typing import Any, NamedTuple

from shardwire_core import counters
from shardwire_core.temporary import memory_file
from shardwire_protos.checksum import GarbledError, check_seal, sealed

# The supervisor's slots. Worker n has the slot _FIRST_WORKER + n.
DATASETS, _SUPERVISOR, _FIRST_WORKER = 0, 1, 2

# The file is sparse, so a slot takes only what is written in it.
_SLOT_BYTES = 1 << 32
_SIZE_BYTES = 4
_WRITE_SECONDS = 0.25


class Worker(NamedTuple):
    """How a worker joins its supervisor: the file's descriptor, and the worker's number."""

    descriptor: int
    number: int


class SharedState:
    """One process's view of the file. The supervisor, which is no `worker`, makes the file."""

    def __init__(self, workers: int, worker: Worker | None = None) -> None:
        if worker:
            self.descriptor, self._slot = worker.descriptor, _FIRST_WORKER + worker.number
        else:
            with memory_file() as file:  # never closed: threads use it until the process ends
                self.descriptor, self._slot = os.dup(file.fileno()), _SUPERVISOR
        self._slots = range(_SUPERVISOR, _FIRST_WORKER + workers)
        self._entries: dict[int, tuple[bytes, Any]] = {}
        self._lock = threading.Lock()
        if earlier := self.read(self._slot):  # a restarted worker counts on, so no total falls
            for key, amount in earlier.counts.items():
                counters.add(key, amount)
            for key, level in earlier.levels.items():
                counters.set_level(key, level)

    def write(self, slot: int, value: object) -> None:
        entry = sealed(pickle.dumps(value), slot)
        size = len(entry).to_bytes(_SIZE_BYTES, "little")
        os.pwrite(self.descriptor, size + entry, slot * _SLOT_BYTES)

    def read(self, slot: int) -> Any:
        """Returns the value last written there, or None."""
        start = slot * _SLOT_BYTES
        size = int.from_bytes(os.pread(self.descriptor, _SIZE_BYTES, start), "little")
        entry = os.pread(self.descriptor, size, start + _SIZE_BYTES)
        known, value = self._entries.get(slot, (b"", None))
        if entry != known:
            with contextlib.suppress(GarbledError):
                check_seal(entry, slot)
                value = pickle.loads(entry)  # only this server's own processes have the file
                self._entries[slot] = entry, value
        return value

    def totals(self) -> counters.Totals:
        """Sums the counts of all the server's processes."""
        self._write_counts()
        return counters.summed(filter(None, map(self.read, self._slots)))

    def keep_writing_counts(self) -> None:
        def write() -> None:
            while True:
                self._write_counts()
                time.sleep(_WRITE_SECONDS)

        threading.Thread(target=write, name="shardwire-counts", daemon=True).start()

    def _write_counts(self) -> None:
        with self._lock:
            self.write(self._slot, counters.own())
