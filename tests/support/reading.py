"""Reads an endless stream while things go wrong, and holds every batch against the plan."""

import contextlib
import os
import time

import numpy as np

import shardwire
from support.lanes import lane_is_on


class Reading:
    """It reads little ahead, so that a fault is met within a few batches."""

    def __init__(self, source, records, seed=0):
        self.source, self.taken, self._records = source, 0, records
        self._plan = shardwire.Plan(source, 100, seed, epochs=None)
        self._stream = source.stream(self._plan, max_bytes=256 << 10)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stream.close()

    def take(self, batches=30):
        for _ in range(batches):
            assert next(self._stream) == [self._records[at] for at in self._plan[self.taken]]
            self.taken += 1

    def until(self, condition, seconds=30):
        start = time.monotonic()
        while not condition():
            waited = time.monotonic() - start
            assert waited < seconds, f"it never happened: {self.source.stats()}"
            self.take(1)
            time.sleep(min(waited / 100, 0.02))  # a long wait is for a timer, and needs no haste

    def until_more(self, key, server):
        """Reads until that counter of that server has grown."""
        before = counted(self.source, key, server)
        self.until(lambda: counted(self.source, key, server) > before)

    def until_used(self, *servers):
        for server in servers:
            self.until_more("direct_fetches" if lane_is_on() else "records", server)


def counted(source, key, server):
    return source.stats()["endpoints"].get(server.endpoint, {}).get(key, 0)


@contextlib.contextmanager
def rotten(path, *indices):
    """Damages records of a .bagz file as a disk would, leaving its size and time as they are."""
    with open(path, "rb") as file:
        data = file.read()
    starts = [0, *np.frombuffer(data[int.from_bytes(data[-8:], "little") :], "<u8").tolist()]
    status = os.stat(path)

    def write(mask):
        with open(path, "r+b", buffering=0) as file:
            for at in (starts[index] for index in indices):
                os.pwrite(file.fileno(), bytes([data[at] ^ mask]), at)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    write(0xFF)
    try:
        yield
    finally:
        write(0)
