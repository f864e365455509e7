"""Objects in a store, read by ranges through the disk cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwire_core import counters
from shardwire_core.arrays import Bytes, Ints
from shardwire_core.per_process import PerProcess
from shardwire_server.storage.disk_cache import DiskCache, key_for
from shardwire_server.storage.files import Entry, read_by_gathering
from shardwire_server.storage.local.syscall_lock import SyscallLock
from shardwire_server.storage.remote.client import StoreClient, run
from shardwire_server.storage.remote.downloads import Deliver, Downloads
from shardwire_server.storage.remote.pieces import BLOCK_BYTES, Credit, Piece, Wanted, by_block

_Ranges = list[tuple[int, memoryview]]


@dataclass(frozen=True)
class _Running:
    cache: DiskCache
    downloads: Downloads
    credit: Credit


class RemoteFiles:
    """The `Files` of one store. Each process calls `store` and `cache` for its own."""

    remote = True

    def __init__(
        self,
        entries: Sequence[Entry],
        store: Callable[[], StoreClient],
        cache: Callable[[], DiskCache],
    ) -> None:
        self.paths: Sequence[str] = [entry.path for entry in entries]
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self._entries, self._store, self._cache = entries, store, cache
        self._place = store().place
        self._per_process: PerProcess[_Running] = PerProcess()
        self._cache_reads = SyscallLock()

    def identity(self, file: int) -> str:
        entry = self._entries[file]
        return f"{self._place}/{entry.size}/{entry.etag or entry.key}"

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        # After a large read, the rest of its blocks is likely to be wanted next.
        scanning = sum(size for _, size in ranges) >= BLOCK_BYTES // 4
        return read_by_gathering(partial(self._gather, on_credit=scanning), file, ranges)

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        self._gather(files, starts, sizes, out, on_credit=True)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """The cache's blocks are checked as they are copied."""

    def check_unchanged(self, files: Ints) -> None:
        """Every request and every cache entry is tied to the ETag, so they cannot have changed."""

    def _gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes, on_credit: bool) -> None:
        running = self._per_process.get(self._start)
        blocks = by_block(files, starts, sizes, self.sizes)
        with self._cache_reads.held_for(len(sizes)):
            missing = self._from_cache(running, blocks, out, on_credit)
        if missing:
            receivers: dict[Piece, Deliver] = {
                piece: partial(_copy, ranges) for piece, ranges in missing.items()
            }
            run(running.downloads.fetch(receivers))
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
        return _Running(cache, downloads, Credit(int(self.sizes.sum()), cache.capacity))


def _copy(ranges: _Ranges, data: memoryview) -> None:
    for offset, into in ranges:
        into[:] = data[offset : offset + len(into)]
