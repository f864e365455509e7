"""WebDataset: a record is a run of a tar's members whose names differ only in their extensions.

A scan hops from header to header. A record is sent as it lies in the tar, headers and all, so the
server copies one range and the client cuts out the parts.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from shardwire_core.errors import CorruptDataError
from shardwire_core.progress import Advance
from shardwire_core.tar import BLOCK_BYTES, KEY, Members, TarError, key_and_extension
from shardwire_server.config.options import Options
from shardwire_server.formats.format import Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Notes
from shardwire_server.formats.unpacking import (
    allows_partial,
    is_named_packed,
    open_packed,
    scan_unpacked,
)

_RECIPE = "webdataset ranges 2"
_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.zstd")
# On a disk, reads double from the first size to the second, and start again after a long member.
_FIRST_READ_BYTES, _LARGEST_READ_BYTES, _LONG_MEMBER_BYTES = 4 << 10, 1 << 20, 32 << 10
# In a store, a request takes about as long as this much data.
_REMOTE_READ_BYTES = 8 << 20
_EMITTED_RECORDS = 4096
# A tar is padded to a multiple of the first size, or with `tar -b` of up to the second.
_USUAL_PADDING_BYTES, _MOST_PADDING_BYTES = 10_240, 4 << 20


class Window:
    """Reads forward through a file.

    `fetch(at)` gives the offset and the bytes of the next chunk, which is empty at the file's end.
    It may skip what lies before `at`.
    """

    def __init__(self, fetch: Callable[[int], tuple[int, bytes]]) -> None:
        self._fetch, self._data, self._start, self.end = fetch, b"", 0, 0

    @classmethod
    def over(cls, chunks: Iterator[bytes]) -> "Window":
        window: Window = cls(lambda _: (window.end, next(chunks, b"")))
        return window

    def read(self, at: int, size: int) -> bytes:
        if at + size > self.end:
            held = [self._data[at - self._start :]]
            while at + size > self.end:
                start, chunk = self._fetch(at)
                self.end = start + len(chunk)
                if not chunk:
                    break
                if self.end > at:
                    held.append(chunk[max(0, at - start) :])
            self._data, self._start = b"".join(held), at
        return self._data[at - self._start : at - self._start + size]


def _open(part: Part[Options]) -> Opened:
    data = open_packed(part)

    def scan_plain(file: int, emit: Emit, advance: Advance) -> Notes:
        size, step = int(data.sizes[file]), _FIRST_READ_BYTES
        if not size and is_named_packed(data.paths[file]):  # which allow_partial has let pass
            return {"records": 0, "size": 0, "zeros": 0}

        def fetch(at: int) -> tuple[int, bytes]:
            nonlocal step
            start = min(max(at, window.end), size)
            step = min(2 * step, _LARGEST_READ_BYTES)
            if start - window.end >= _LONG_MEMBER_BYTES:
                step = _FIRST_READ_BYTES
            if data.remote:  # up to a border of the cache's blocks
                step = _REMOTE_READ_BYTES - start % _LARGEST_READ_BYTES
            end = min(start + step, size)
            advance(end - window.end)
            return start, data.read(file, [(start, end - start)])[0] if start < end else b""

        window = Window(fetch)
        return scan_samples(data.paths[file], window, emit)

    def scan(path: str, chunks: Iterator[bytes], emit: Emit) -> Notes:
        return scan_samples(path, Window.over(chunks), emit)

    scanned = scan_unpacked(data, _RECIPE, scan, part.host, gaps=True, scan_plain=scan_plain)
    for path, notes in zip(data.paths, scanned.indexes.notes, strict=True):
        size, zeros = notes["size"], notes["zeros"]
        padding = max(_USUAL_PADDING_BYTES, min(size & -size, _MOST_PADDING_BYTES))
        if zeros > BLOCK_BYTES + padding and not allows_partial(part):
            raise CorruptDataError(
                f"{path} holds only zeros from byte {size - zeros:,} to {size:,}, more than close "
                "a tar. Is its download unfinished? To read it as it is, set allow_partial=true.",
                shard=path,
            )
    return scanned.opened(scanned.ranges)


def scan_samples(path: str, window: Window, emit: Emit) -> Notes:
    """Emits where each record starts and ends."""
    members, records = Members(window.read), 0
    samples = _samples(members)
    try:
        while ranges := list(itertools.islice(samples, _EMITTED_RECORDS)):
            emit(np.array(ranges, np.int64))
            records += len(ranges)
        _check_end(window, members.end)
    except TarError as error:
        raise CorruptDataError(f"{path} {error}.", shard=path) from None
    return {"records": records, "size": window.end, "zeros": window.end - members.end}


def _samples(members: Members) -> Iterator[tuple[int, int]]:
    key, start, end, seen = None, 0, 0, {KEY}
    for name, header, data, size in members:
        if not (named := key_and_extension(name)):
            continue
        if named[0] != key:
            if key is not None:
                yield start, end
            key, start, seen = named[0], header, {KEY}
        if named[1] in seen:
            raise TarError(
                f"has a second part {named[1]!r:.100} in {key!r:.200}, at byte {header:,}"
            )
        seen.add(named[1])
        end = data + size + -size % BLOCK_BYTES
        if end >> 62:
            raise TarError(f"has a member of {size:,} bytes at byte {header:,}, so it is damaged")
    if key is not None:
        yield start, end


def _check_end(window: Window, end: int) -> None:
    """Requires whole blocks of zeros, and nothing else, after the last member."""
    closed, at = window.read(end, BLOCK_BYTES) == bytes(BLOCK_BYTES), end
    while closed and (rest := window.read(at, _LARGEST_READ_BYTES)):
        if rest.strip(b"\0"):
            raise TarError(
                f"goes on after the zeros at byte {end:,} that end a tar, so it is damaged, or "
                "several tars were joined without `tar --concatenate`"
            )
        at += len(rest)
    if not closed or at % BLOCK_BYTES:
        raise TarError(
            f"ends at byte {window.end:,} without the blocks of zeros that close a tar, so it was "
            "cut short, or its writer was never closed"
        )


FORMAT = Format("webdataset", "parts", _SUFFIXES, Options, _open, nested=True)
