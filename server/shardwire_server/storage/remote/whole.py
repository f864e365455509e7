"""Reads ranges from a server that sends only whole objects, by way of the cache."""

import asyncio
from collections.abc import Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.cached import CachedPieces, Ranges
from shardwire_server.storage.remote.client import StoreClient
from shardwire_server.storage.remote.pieces import BLOCK_BYTES, Piece
from shardwire_server.storage.remote.store import NoRangesError

# A larger object would evict its own start, and be downloaded again for every read.
_FITTING_SHARE = 0.9
_SMALL_BYTES = 8 << 20  # for which that is bearable


class RangeReader:
    """Reads ranges of one set of objects, on this process's loop for stores."""

    def __init__(self, store: StoreClient, cached: CachedPieces, entries: Sequence[Entry]) -> None:
        self._store, self._cached, self._entries = store, cached, entries
        self._whole: dict[int, asyncio.Lock] = {}  # of the objects that came without ranges

    async def read(self, file: int, start: int, size: int) -> memoryview:
        if file not in self._whole:
            try:
                return await self._store.read(self._entries[file], start, size)
            except NoRangesError:
                self._whole.setdefault(file, asyncio.Lock())
        out, end = bytearray(size), start + size
        wanted: dict[int, Ranges] = {}
        for block in range(start - start % BLOCK_BYTES, end, BLOCK_BYTES):
            first, last = max(start, block), min(end, block + BLOCK_BYTES)
            wanted[block] = [(first, memoryview(out)[first - start : last - start])]
        async with self._whole[file]:
            if any(self._cached.read(file, ranges) for ranges in wanted.values()):
                await self._download(file, wanted)
        return memoryview(out)

    async def _download(self, file: int, wanted: dict[int, Ranges]) -> None:
        entry, cache = self._entries[file], self._cached.cache
        if entry.size > max(_SMALL_BYTES, _FITTING_SHARE * cache.capacity):
            raise ConfigError(
                f"The server of {entry.path} does not serve byte ranges, and the file's "
                f"{entry.size:,} bytes do not fit in the cache; raise cache_size."
            )

        async def receive(start: int, block: memoryview) -> None:
            for first, into in wanted.get(start, ()):
                into[:] = block[first - start :][: len(into)]
            if cache.writable:
                await asyncio.to_thread(self._cached.keep, {Piece(file, start, len(block)): block})

        await self._store.read_whole(entry, BLOCK_BYTES, receive)
