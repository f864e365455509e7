"""Gives a version to a file whose server sends none: `~`, and a hash of each of its stretches."""

import contextlib
from collections.abc import AsyncGenerator

import xxhash

from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.store import TransientError, changed

_STRETCH_BYTES = 1 << 20
_MARK, _DIGITS = "~", 16


def is_hashed(entry: Entry) -> bool:
    return entry.key.startswith(_MARK)


async def hashed(address: str, chunks: AsyncGenerator[bytes, None]) -> Entry:
    size, hashes = 0, [_MARK]
    async for stretch in _stretches(chunks):
        size += len(stretch)
        hashes.append(xxhash.xxh3_64_hexdigest(stretch))
    return Entry(address, size, "", "".join(hashes))


def widened(entry: Entry, start: int, size: int) -> tuple[int, int]:
    """Returns the start and size of the whole stretches around a range."""
    first, end = start & -_STRETCH_BYTES, (start + size + _STRETCH_BYTES - 1) & -_STRETCH_BYTES
    return first, min(end, entry.size) - first


def check(entry: Entry, start: int, size: int, data: bytes | memoryview) -> None:
    """Raises unless `data` is what the whole stretches in this range were."""
    if len(data) < size:
        raise TransientError(f"{len(data):,} of {size:,} bytes arrived")
    for at in range(0, len(data), _STRETCH_BYTES):
        found = xxhash.xxh3_64_hexdigest(memoryview(data)[at : at + _STRETCH_BYTES])
        if not entry.key.startswith(found, len(_MARK) + (start + at) // _STRETCH_BYTES * _DIGITS):
            raise changed(entry.path)


async def checked(entry: Entry, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Yields the whole file, each stretch only once it is checked."""
    start = 0
    async with contextlib.aclosing(_stretches(chunks)) as stretches:
        async for stretch in stretches:
            check(entry, start, min(_STRETCH_BYTES, entry.size - start), stretch)
            start += len(stretch)
            yield stretch


async def _stretches(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    held = bytearray()
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            held += chunk
            while len(held) >= _STRETCH_BYTES:
                yield bytes(held[:_STRETCH_BYTES])
                del held[:_STRETCH_BYTES]
    if held:
        yield bytes(held)
