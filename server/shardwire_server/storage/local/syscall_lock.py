"""A lock that lets one thread at a time make a long run of quick system calls.

Each call lets go of the GIL, so threads that make them side by side spend most of their time
passing it around. Runs that wait for a disk are still better side by side.
"""

import contextlib
import threading
from collections.abc import Iterator

from shardwire_core.per_process import PerProcess
from shardwire_server.storage.local.readahead import disk_reads

_MANY_CALLS = 32
# A run that takes longer is waiting after all, perhaps for a network disk.
_WAIT_SECONDS = 0.1


class SyscallLock:
    def __init__(self) -> None:
        self._lock: PerProcess[threading.Lock] = PerProcess()
        self._reached_disk = False

    @contextlib.contextmanager
    def held_for(self, count: int) -> Iterator[None]:
        """Holds the lock around `count` calls, if they are many and likely to be quick."""
        if count < _MANY_CALLS:
            yield
            return
        lock = self._lock.get(threading.Lock)
        ours, mark = not self._reached_disk and lock.acquire(timeout=_WAIT_SECONDS), disk_reads()
        try:
            yield
        finally:
            self._reached_disk = disk_reads() != mark
            if ours:
                lock.release()
