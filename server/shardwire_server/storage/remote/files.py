"""Objects in a store, read by ranges through the disk cache."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from shardwire_core import counters
from shardwire_core.arrays import Bytes, Ints, any_of, fitting
from shardwire_core.per_process import PerProcess
from shardwire_protos.fetch import InPlace
from shardwire_server.storage.disk_cache import DiskCache
from shardwire_server.storage.files import Entry, read_by_gathering, sample_ranges
from shardwire_server.storage.local.syscall_lock import SyscallLock
from shardwire_server.storage.remote.cached import CachedPieces, Ranges
from shardwire_server.storage.remote.client import StoreClient, run, when_dropped
from shardwire_server.storage.remote.downloads import MOST_QUEUED, Downloads
from shardwire_server.storage.remote.pieces import (
    BLOCK_BYTES,
    Credit,
    Hurry,
    Parts,
    Piece,
    by_block,
    cut,
    hinted_pieces,
    holders,
    joined,
)

# If a read waits for more of the cache than this, its first pieces may be evicted meanwhile.
_AWAITED_SHARE = 1 / 4

# Opening reads a file's sample several times, so those of this many files stay in memory: 2.8 MB.
_KEPT_SAMPLES = 64


@dataclass(frozen=True)
class _Running:
    cached: CachedPieces
    downloads: Downloads
    credit: Credit
    hurry: Hurry = field(default_factory=Hurry)


@dataclass
class _Lacking:
    """The ranges that a read did not find in the cache, by the piece that is to bring them."""

    certain: dict[Piece, Ranges] = field(default_factory=dict)
    # Hinted pieces that have not started, and blocks that credit may pay for.
    queued: dict[Piece, Ranges] = field(default_factory=dict)
    on_credit: dict[Piece, Ranges] = field(default_factory=dict)

    def add_exact(self, file: int, ranges: Ranges, kept: bool = True) -> None:
        for start, into in ranges:
            piece = Piece(file, start, len(into), exact=True, kept=kept)
            self.certain.setdefault(piece, []).append((start, into))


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
        self._samples: dict[int, dict[Piece, bytes]] = {}

    def identity(self, file: int) -> str:
        entry = self._entries[file]
        return f"{self._place}/{entry.size}/{entry.etag or entry.key}"

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        # Every format reads the sample, so a look at a header or a footer brings all of it at once.
        sampled = [Piece(file, *each) for each in sample_ranges(int(self.sizes[file]))]
        holders = [next((each for each in sampled if each.holds(*at)), None) for at in ranges]
        if ranges and all(holders) and self._per_process.get(self._start).cached.cache.writable:
            if (found := self._samples.get(file)) is None:
                pieces = self._read(file, [at[1:3] for at in sampled])
                if len(self._samples) >= _KEPT_SAMPLES:
                    self._samples.clear()
                found = self._samples[file] = dict(zip(sampled, pieces, strict=True))
            return [
                found[holder][start - holder.start :][:size]
                for holder, (start, size) in zip(filter(None, holders), ranges, strict=True)
            ]
        return self._read(file, ranges)

    def _read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        # After a large read, the rest of its blocks is likely to be wanted next.
        scanning = sum(size for _, size in ranges) >= BLOCK_BYTES // 4
        return read_by_gathering(partial(self._gather, on_credit=scanning), file, ranges)

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        self._gather(files, starts, sizes, out, on_credit=True)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> InPlace | None:
        running, parts = self._per_process.get(self._start), cut(files, starts, sizes)
        count, late = len(parts.sizes), 0
        if not (found := running.cached.in_place(parts)):
            late = int((unmapped := ~running.cached.mapped(parts)).sum())
            if not (late and self._waited(running, parts.only(unmapped), count)):
                return None
            found = running.cached.in_place(parts)
            counters.add(("cache_misses", "objects"), late)
        if found:
            counters.add(("cache_hits", "objects"), count - late)
            running.credit.earn(int(sizes.sum()), ())
        return found

    def check_unchanged(self, files: Ints) -> None:
        """Every request and every cache entry is tied to the ETag, so they cannot have changed."""

    def preload(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        running = self._per_process.get(self._start)
        cache = running.cached.cache
        if not (cache.writable and len(sizes)):
            return
        most = min(cache.capacity, MOST_QUEUED * BLOCK_BYTES)
        count = min(fitting(sizes, most), MOST_QUEUED)
        parts = cut(files[:count], starts[:count], np.minimum(sizes[:count], most))
        if not any_of(absent := ~running.cached.mapped(parts)):
            return
        parts = parts.only(absent)
        # Entries are fewer this way. Processes whose hints differ would cut different pieces,
        # though, and each fetch its own.
        if running.credit.fits and not cache.shared and 2 * parts.sizes.sum() > self.sizes.sum():
            parts = joined(parts)
        run(running.downloads.queue(hinted_pieces(parts, self.sizes)))

    def release(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        cached = self._per_process.get(self._start).cached
        for piece in hinted_pieces(cut(files, starts, sizes), self.sizes):
            cached.release(piece)

    def _gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes, on_credit: bool) -> None:
        running, parts = self._per_process.get(self._start), cut(files, starts, sizes)
        count, missing, wanted = len(parts.sizes), 0, {}
        unmapped, late = ~running.cached.gather(parts, out), 0
        if any_of(unmapped) and self._waited(running, parts.only(unmapped), count):
            late = int((arrived := running.cached.gather(parts, out, unmapped)).sum())
            counters.add(("cache_misses", "objects"), late)
            unmapped &= ~arrived
        if any_of(unmapped):
            with self._cache_reads.held_for(int(unmapped.sum())):
                lacking = self._from_disk(running, parts.only(unmapped), out, on_credit)
            wanted = self._choose(running, lacking, count)
            if missing := sum(map(len, wanted.values())):
                counters.add(("cache_misses", "objects"), missing)
                copies = {piece: partial(_copy, piece, ranges) for piece, ranges in wanted.items()}
                run(running.downloads.fetch(copies))
        counters.add(("cache_hits", "objects"), count - late - missing)
        running.credit.earn(len(out), wanted)

    @staticmethod
    def _waited(running: _Running, parts: Parts, count: int) -> bool:
        """Waits if these parts, of a read of `count`, are all on their way into the cache.

        They can then be copied in one go, which saves work for each.
        """
        cached, downloads = running.cached, running.downloads
        pieces, held = holders(parts, cached.firsts, downloads.coming)
        if not pieces or sum(each.size for each in pieces) > _AWAITED_SHARE * cached.cache.capacity:
            return False
        if any_of(~held) and any_of(~cached.mapped(parts.only(~held))):  # or it has just arrived
            return False
        queued = sum(piece.size for piece in pieces if not downloads.has_started(piece))
        if running.hurry.may_allow(queued, time.monotonic()) and _is_cold(len(held), count):
            return False
        run(downloads.wait(pieces))
        return True

    def _from_disk(self, running: _Running, parts: Parts, out: Bytes, on_credit: bool) -> _Lacking:
        """Copies the parts that are cached, and returns the others."""
        cached, downloads, view, lacking = running.cached, running.downloads, out.data, _Lacking()
        on_credit = on_credit and cached.cache.writable and running.credit.fits
        for wanted in by_block(parts, self.sizes):
            block, left = wanted.block, []
            ranges = [
                (start, view[place : place + size])
                for start, size, place in zip(*wanted[1:], strict=True)
            ]
            coming = downloads.coming(block)  # before the disk, or it could arrive in between
            for start, into in ranges:
                piece = next((each for each in coming if each.holds(start, len(into))), None)
                if not piece and (piece := downloads.coming_elsewhere(block, start, len(into))):
                    coming = (*coming, piece)
                if piece:
                    group = lacking.certain if downloads.has_started(piece) else lacking.queued
                    group.setdefault(piece, []).append((start, into))
                else:
                    left.append((start, into))
            left = cached.read(block.file, left)
            # If a block is wanted whole, its first range shows whether it was read this way before.
            dense = len(left) == len(ranges) and wanted.dense
            exact = partial(self._read_exact, cached, block)
            if left and dense and not exact(*left[0]):
                lacking.certain.setdefault(block, []).extend(left)
            elif left := [each for each in left if not exact(*each)]:
                if on_credit:
                    lacking.on_credit[block] = left
                else:
                    lacking.add_exact(block.file, left)
        return lacking

    @staticmethod
    def _read_exact(cached: CachedPieces, block: Piece, start: int, into: memoryview) -> bool:
        piece = Piece(block.file, start, len(into), exact=True)
        return len(into) < block.size and cached.read_piece(piece, into)

    @staticmethod
    def _choose(running: _Running, lacking: _Lacking, count: int) -> dict[Piece, Ranges]:
        """Returns the pieces to wait for in a read of `count` parts, and where their bytes go."""
        larger = lacking.queued | lacking.on_credit
        sizes = [len(into) for ranges in larger.values() for _, into in ranges]
        piece_bytes = sum(piece.size for piece in larger)
        cold = _is_cold(len(sizes) + sum(map(len, lacking.certain.values())), count)
        hurried = cold and running.hurry.allows(sizes, piece_bytes, time.monotonic())
        for group in lacking.queued, lacking.on_credit:
            for piece, ranges in group.items():
                if hurried:  # a queued piece has not been looked for on the disk yet
                    left = (
                        running.cached.read(piece.file, ranges)
                        if piece in lacking.queued
                        else ranges
                    )
                    lacking.add_exact(piece.file, left, kept=False)
                elif group is lacking.queued or running.credit.spend(piece):
                    lacking.certain.setdefault(piece, []).extend(ranges)
                else:
                    lacking.add_exact(piece.file, ranges)
        return lacking.certain

    def _start(self) -> _Running:
        cache = self._cache()
        cached = CachedPieces(cache, self._place, self._entries, self.sizes)
        downloads = Downloads(self._store(), cached, self._entries)
        when_dropped(self, downloads.forget_hints)
        return _Running(cached, downloads, Credit(int(self.sizes.sum()), cache.capacity))


def _is_cold(lacking: int, count: int) -> bool:
    return 2 * lacking > count


def _copy(piece: Piece, ranges: Ranges, data: memoryview) -> None:
    for start, into in ranges:
        into[:] = data[start - piece.start :][: len(into)]
