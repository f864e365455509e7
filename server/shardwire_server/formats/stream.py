"""Presents a file that is read by ranges as a Python file, for libraries that want one."""

import io
from collections.abc import Callable
from typing import Any

from shardwire_core.progress import Advance
from shardwire_server.storage.files import Files

_CHUNK_BYTES = 1 << 20


class Stream(io.RawIOBase):
    """A file of `size` bytes, of which `read(start, size)` gives any range."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._at = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        start, left = self._at, max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        self._at += size
        return self._read(start, size) if size else b""

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def buffered(files: Files, file: int, advance: Advance) -> io.BufferedReader:
    """Opens one of `files` for a scan, and reports each read to `advance`."""

    def read(start: int, size: int) -> bytes:
        advance(size)
        return files.read(file, [(start, size)])[0]

    return io.BufferedReader(Stream(int(files.sizes[file]), read), _CHUNK_BYTES)
