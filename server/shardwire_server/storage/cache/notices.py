"""Tells a server's other workers which pieces one of them has been hinted and is yet to bring.

A notice is a shared lock on a range of one empty file, so it ends with its process, and the kernel
can say which range lies around a place. Each key has a stretch of that file. Offsets are doubled,
which leaves a gap between neighbours that the kernel would otherwise join.
"""

import contextlib
import fcntl
import os
import struct

from shardwire_server.storage.cache.room import LOCK_BITS

_OFFSET_BITS = 21  # a range lies within its key's first MiB
_FLOCK = struct.Struct("hhqqi4x")  # the kind, whence, the start, the length and the process


class Notices:
    """Without locks or without the file, there are no notices."""

    def __init__(self, path: str) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def post(self, key: int, start: int, size: int) -> None:
        self._call(fcntl.F_SETLK, fcntl.F_RDLCK, key, start, size)

    def withdraw(self, key: int, start: int, size: int) -> None:
        self._call(fcntl.F_SETLK, fcntl.F_UNLCK, key, start, size)

    def around(self, key: int, at: int) -> tuple[int, int] | None:
        """Returns the start and size of a range around `at` that another process has posted."""
        kind, start, length = self._call(fcntl.F_GETLK, fcntl.F_WRLCK, key, at, 1)
        return None if kind == fcntl.F_UNLCK else ((start - _first(key)) // 2, (length + 1) // 2)

    def _call(self, call: int, kind: int, key: int, start: int, size: int) -> tuple[int, int, int]:
        lock = _FLOCK.pack(kind, os.SEEK_SET, _first(key) + 2 * start, 2 * size - 1, 0)
        with contextlib.suppress(OSError, ValueError):
            kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, call, lock))
            return kind, start, length
        return fcntl.F_UNLCK, 0, 0


def _first(key: int) -> int:
    return key % (1 << LOCK_BITS) >> _OFFSET_BITS << _OFFSET_BITS
