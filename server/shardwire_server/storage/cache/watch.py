"""Hears from the kernel, by inotify, which entries have been changed, deleted or added.

One call tells about all of them, where a look at each entry's status would cost more than its
record. An entry is read-only, so a change of its mode comes before a write by anyone but root.
"""

import contextlib
import os
import select
import struct
from collections.abc import Iterator

from shardwire_core.native import _loops
from shardwire_server.storage.cache.room import SUBFOLDERS

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _DELETE = 0x2, 0x4, 0x8, 0x40, 0x200
_MOVED_TO, _UNMOUNT, _OVERFLOW = 0x80, 0x2000, 0x4000
_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _DELETE | _MOVED_TO
_EVENT = struct.Struct("iIII")  # the watch, the kind, a cookie, and the length of the name
_READ_BYTES = 64 << 10

ADDED, EVERYTHING = "+", "*"


class Watch:
    """Raises OSError if the system has no inotify, or no watch to spare."""

    def __init__(self) -> None:
        self._descriptor = _loops.inotify_open()
        self._numbers: set[int] = set()

    def add(self, subfolder: str) -> bool:
        """Watches a subfolder and the others from now on. False if this one cannot be watched."""
        if (number := self._add(subfolder)) >= 0 and number not in self._numbers:
            self._numbers = {number}  # it is the first, or the folder has been made anew
            for other in range(SUBFOLDERS):
                path = f"{os.path.dirname(subfolder)}/{other:02}"
                with contextlib.suppress(OSError):
                    os.mkdir(path)
                self._numbers.add(self._add(path))
        return number >= 0

    def _add(self, folder: str) -> int:
        return _loops.inotify_watch(self._descriptor, os.fsencode(folder), _EVENTS)

    def wait(self) -> None:
        """Returns once there is news."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        poll.poll()

    def news(self) -> Iterator[str]:
        """Yields the name of each file that is not what it was, EVERYTHING, or ADDED for a file."""
        while _loops.unread_bytes(self._descriptor):
            events, at = os.read(self._descriptor, _READ_BYTES), 0
            while at < len(events):
                _, kind, _, length = _EVENT.unpack_from(events, at)
                at += _EVENT.size + length
                if kind & (_OVERFLOW | _UNMOUNT):
                    yield EVERYTHING
                elif kind & _MOVED_TO:
                    yield ADDED
                else:
                    yield os.fsdecode(events[at - length : at].rstrip(b"\0"))
