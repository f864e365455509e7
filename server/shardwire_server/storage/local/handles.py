"""Keeps hold of opened files, so that they can be checked and read whatever becomes of their names.

A handle is a descriptor that only names a file (O_PATH), which only Linux has. Handles get numbers
that the program does not need: above its soft limit if the hard one leaves room, and else above
those of `select`.
"""

import contextlib
import fcntl
import os
import resource
import sys
import threading
import weakref

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.native import _loops
from shardwire_core.per_process import PerProcess

NO_HANDLE = -1
_MOST_HANDLES = 1 << 16  # in a process, and no more than a quarter of its hard limit
_SELECT_LIMIT = 1024

_limit_lock: PerProcess[threading.Lock] = PerProcess()


class Handles:
    """`held` has a descriptor for each file that there was room for, and NO_HANDLE for the rest."""

    def __init__(self, count: int) -> None:
        self.held: Ints = np.full(count, NO_HANDLE, np.int64)
        self._full = False
        # Not at exit, when background threads may still be reading.
        weakref.finalize(self, _close, self.held).atexit = False

    def add(self, file: int, descriptor: int) -> None:
        if sys.platform == "linux" and not self._full:
            try:
                handle = os.open(path_of(descriptor), os.O_PATH)
                try:
                    self.held[file] = _renumbered(handle)
                finally:
                    os.close(handle)
            except OSError:
                self._full = True


def path_of(descriptor: int) -> str:
    """Returns a path that opens the descriptor's file anew, even after it was deleted."""
    return f"/proc/self/fd/{descriptor}"


def lasting_name(descriptor: int, status: os.stat_result) -> int | str:
    """Identifies a file: by its inode, or by its real path on FUSE, which makes inodes up."""
    made_up = sys.platform == "linux" and _loops.is_on_fuse(descriptor)
    return os.readlink(path_of(descriptor)) if made_up else status.st_ino


def _renumbered(handle: int) -> int:
    with _limit_lock.get(threading.Lock):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = min(_MOST_HANDLES, hard // 4)
        if soft + room <= hard and soft <= 4 * _MOST_HANDLES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + room, hard))
            try:  # a descriptor stays valid when the limit falls below it
                return fcntl.fcntl(handle, fcntl.F_DUPFD_CLOEXEC, soft)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    lowest = min(_SELECT_LIMIT, soft - room)
    copy = fcntl.fcntl(handle, fcntl.F_DUPFD_CLOEXEC, lowest)
    if copy >= lowest + room:
        os.close(copy)
        raise OSError("no room for another handle")
    return copy


def _close(held: Ints) -> None:
    for handle in held[held != NO_HANDLE].tolist():
        with contextlib.suppress(OSError):
            os.close(handle)
