"""One entry of the disk cache: a file with the data, a checksum for each page of it, and a label.

The label is a number of the writer's choice. An entry appears by a rename, is read-only, and never
changes. Its time of last access is its time of last use, by which entries are evicted.
"""

import contextlib
import logging
import os
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np
import xxhash

from shardwire_core.native import _loops

PAGE_BYTES = 16 << 10
_NUMBER_BYTES = 8  # of a checksum, and of the label
_READ_ONLY = 0o400

# Where to copy from which offset.
Ranges: TypeAlias = Sequence[tuple[int, memoryview]]
# Changes when a file is replaced, written, or made writable.
State: TypeAlias = tuple[int, int, int, int]

_log = logging.getLogger(__name__)


class OpenEntry:
    """An entry's file. Its `size` and `label` are right only if a read succeeds."""

    def __init__(self, path: str, key: int) -> None:
        self.path, self._key, self.damaged = path, key, False
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            stored = os.fstat(self.descriptor).st_size - _NUMBER_BYTES
            self.size = max(0, stored - _NUMBER_BYTES * -(-stored // (PAGE_BYTES + _NUMBER_BYTES)))
            self._trailer = os.pread(
                self.descriptor, stored_bytes(self.size) - self.size, self.size
            )
        except OSError:
            os.close(self.descriptor)
            raise
        self.label = int.from_bytes(self._trailer[-_NUMBER_BYTES:], "little")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def read(self, ranges: Ranges) -> bool:
        """Fills each view, and checks the pages that it comes from. Deletes a damaged entry."""
        with contextlib.suppress(OSError):
            if self.size and self._read(ranges):
                return True
        self.discard()
        return False

    def read_all(self) -> memoryview | None:
        whole = np.empty(self.size, np.uint8).data
        return whole if self.read([(0, whole)]) else None

    def discard(self) -> None:
        """Deletes the entry as damaged. Its bytes stay counted until room is next made there."""
        self.damaged = True
        _log.warning("The cache entry %s is damaged, and will be replaced.", self.path)
        with contextlib.suppress(OSError):
            if state_of(self.path) == state_of(self.descriptor):  # or it is replaced already
                os.unlink(self.path)

    def _read(self, ranges: Ranges) -> bool:
        if len(ranges) == 1 and len(ranges[0][1]) == self.size:
            return self._load(*ranges[0])
        pages, first, size = memoryview(b""), 0, self.size
        whole = len(ranges) * PAGE_BYTES > size  # then one call is cheaper than many
        for start, view in ranges:
            end = start + len(view)
            if start < first or end > first + len(pages):
                first = 0 if whole else start // PAGE_BYTES * PAGE_BYTES
                last = size if whole else min(size, -(-end // PAGE_BYTES) * PAGE_BYTES)
                pages = np.empty(last - first, np.uint8).data
                if not self._load(first, pages):
                    return False
            view[:] = pages[start - first : end - first]
        return True

    def _load(self, start: int, into: memoryview) -> bool:
        if os.preadv(self.descriptor, [into], start) != len(into):
            return False
        page = start // PAGE_BYTES
        found = _checksums(into, self._key, self.label, page)
        return self._trailer.startswith(found, _NUMBER_BYTES * page)


def stored_bytes(size: int) -> int:
    return size + _NUMBER_BYTES * (1 + -(-size // PAGE_BYTES))


def trailer_of(data: memoryview, key: int, label: int) -> bytes:
    return _checksums(data, key, label, 0) + label.to_bytes(_NUMBER_BYTES, "little")


def write_entry(path: str, partial: str, data: memoryview, trailer: bytes) -> State:
    """Writes an entry under the name `partial`, which nobody else is using, and renames it."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        try:
            descriptor = os.open(partial, flags, _READ_ONLY)
        except FileExistsError:  # a killed writer's
            os.unlink(partial)
            descriptor = os.open(partial, flags, _READ_ONLY)
        try:
            written = os.writev(descriptor, (data, trailer))
            while written < len(data) + len(trailer):  # the next call says why
                rest = data[written:], trailer[max(0, written - len(data)) :]
                written += os.writev(descriptor, rest)
            state = state_in(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        try:
            os.replace(partial, path)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    return state


def mark_used(path: str) -> bool:
    """Sets the time of access alone, which `os.utime` cannot do. False if there is no such file."""
    try:
        _loops.set_access_time(os.fsencode(path), True)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # it may be another user's
    return True


def mark_spent(path: str) -> None:
    """Makes an entry the first to be evicted."""
    with contextlib.suppress(OSError):
        _loops.set_access_time(os.fsencode(path), False)


def state_of(file: str | int) -> State | None:
    with contextlib.suppress(OSError):
        return state_in(os.stat(file))
    return None


def state_in(status: os.stat_result) -> State:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def _checksums(data: memoryview, key: int, label: int, first_page: int) -> bytes:
    """Hashes each page, seeded with its entry and its number, so that misplaced data is noticed."""
    seed = xxhash.xxh3_64_intdigest(label.to_bytes(_NUMBER_BYTES), key % 2**64) >> 1
    return b"".join(
        [
            xxhash.xxh3_64_digest(data[start : start + PAGE_BYTES], number)
            for number, start in enumerate(range(0, len(data), PAGE_BYTES), seed + first_page)
        ]
    )
