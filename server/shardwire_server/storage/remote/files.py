"""Objects in a store, read by ranges through the disk cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwire_core import counters
from shardwire_core.arrays import Bytes, Ints, starts_of
from shardwire_core.per_process import PerProcess
from shardwire_server.storage.disk_cache import DiskCache, key_for
from shardwire_server.storage.local.syscall_lock import QuickCalls
from shardwire_server.storage.remote.addresses import Entry
from shardwire_server.storage.remote.downloads import Deliver, Downloads
from shardwire_server.storage.remote.pieces import BLOCK_BYTES, Credit, Piece, Wanted, by_block
from shardwire_server.storage.remote.store import Store

_Ranges = list[tuple[int, memoryview]]


@dataclass(frozen=True)
class _Running:
    store: Store
    cache: DiskCache
    downloads: Downloads
    credit: Credit


class S3Files:
    """`place` tells the store from others, whose objects may have the same names and ETags."""

    remote = True

    def __init__(
        self,
        entries: Sequence[Entry],
        place: str,
        store: Callable[[], Store],
        cache: Callable[[], DiskCache],
    ) -> None:
        self.paths: Sequence[str] = [entry.path for entry in entries]
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self._entries, self._place, self._store, self._cache = entries, place, store, cache
        self._per_process: PerProcess[_Running] = PerProcess()
        self._cache_reads = QuickCalls()

    def identity(self, file: int) -> str:
        entry = self._entries[file]
        return f"{self._place}/{entry.size}/{entry.etag or entry.key}"

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        starts, sizes = np.array(ranges, np.int64).reshape(-1, 2).T
        places = starts_of(sizes)
        out = np.empty(places[-1], np.uint8)
        scanning = len(out) >= BLOCK_BYTES // 4  # then the rest of its blocks is wanted next
        self._gather(np.full(len(sizes), file), starts, sizes, out, on_credit=scanning)
        return [piece.tobytes() for piece in np.split(out, places[1:])[:-1]]

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        self._gather(files, starts, sizes, out, on_credit=True)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """The cache's blocks are checked as they are copied."""

    def check_unchanged(self, files: Ints) -> None:
        """Every request and every cache entry is tied to the ETag, so they cannot have changed."""

    def _gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes, on_credit: bool) -> None:
        running = self._per_process.get(self._start)
        blocks = by_block(files, starts, sizes, self.sizes)
        with self._cache_reads.run(len(sizes)):
            missing = self._from_cache(running, blocks, out, on_credit)
        if missing:
            receivers: dict[Piece, Deliver] = {
                piece: partial(_copy, ranges) for piece, ranges in missing.items()
            }
            running.store.run(running.downloads.fetch(receivers))
        running.credit.earn(len(out), missing)

    def _from_cache(
        self, running: _Running, blocks: Iterable[Wanted], out: Bytes, on_credit: bool
    ) -> dict[Piece, _Ranges]:
        """Copies what is cached. Returns the pieces to download, and where their bytes go."""
        cache, credit, view = running.cache, running.credit, out.data
        missing: dict[Piece, _Ranges] = {}
        for wanted in blocks:
            block = wanted.block
            ranges = [
                (offset, view[place : place + size])
                for offset, size, place in zip(*wanted[1:], strict=True)
            ]
            if cache.read(self._key(block), block.size, ranges):
                counters.add_look_up("objects", hit=True)
                continue
            whole = wanted.dense or running.downloads.has(block)
            absent: dict[Piece, _Ranges] = {}
            for offset, into in ranges:
                piece = Piece(block.file, block.start + offset, len(into))
                if piece == block or not cache.read(self._key(piece), piece.size, [(0, into)]):
                    absent.setdefault(piece, []).append((0, into))
                    if whole:
                        break
            counters.add_look_up("objects", hit=not absent)
            if absent and (whole or (on_credit and cache.writable and credit.spend(block))):
                missing[block] = ranges
            else:
                missing |= absent
        return missing

    def _key(self, piece: Piece) -> int:
        return key_for(self._place, *self._entries[piece.file], piece.start, piece.size)

    def _start(self) -> _Running:
        cache, store = self._cache(), self._store()
        downloads = Downloads(store, cache, self._entries, self._key)
        return _Running(store, cache, downloads, Credit(int(self.sizes.sum()), cache.capacity))


def _copy(ranges: _Ranges, data: memoryview) -> None:
    for offset, into in ranges:
        into[:] = data[offset : offset + len(into)]
