"""Reads ranges of compressed files as if they were unpacked, from pieces in the disk cache.

A stream can be entered only where a member or a frame starts, and most files have just one. So a
missing piece costs a pass from the last such start, and each pass has to serve many reads:

- If the dataset fits in the cache, the pass keeps the whole file.
- Otherwise it keeps the block that the piece lies in: an eighth of the stretch between two starts.
  An epoch that reads block by block then makes 8 passes over 9/16 of a file, on average. Smaller
  blocks would shuffle better, and take more passes.
"""

import bisect
import contextlib
import itertools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shardwire_core.arrays import Bytes, Ints, any_of
from shardwire_core.errors import CorruptDataError, ShardwireError
from shardwire_core.lazy import lazy
from shardwire_core.per_process import PerProcess
from shardwire_core.threads import Group, map_in_threads, try_submit
from shardwire_core.unpacking import Codec, codec_of, in_pieces, unpacked, with_head
from shardwire_server.config.settings import DEFAULT_MEMORY_CACHE_BYTES
from shardwire_server.storage.disk_cache import DiskCache, NewEntry
from shardwire_server.storage.files import Entry, Files, Preloadable, chunks_of, read_by_gathering
from shardwire_server.storage.remote.cached import CachedPieces, Ranges
from shardwire_server.storage.remote.pieces import BLOCK_BYTES, Piece, cut

PIECE_BYTES = BLOCK_BYTES
_BLOCKS_A_STRETCH, _LEAST_BLOCK_PIECES = 8, 4
# Data fits if it takes this share of the cache, which also holds indexes and evicts in steps.
FITTING_SHARE = 0.8
_THREADS = 4  # that unpack files for one read
_PRELOAD_THREADS, _MOST_ANNOUNCED = 2, 4096
# Another process that takes longer may be frozen.
_CLAIM_SECONDS = 20.0
# A file that no scan has checked waits in memory until its end. A larger one is read twice.
_MOST_HELD_BYTES = 256 << 20

_Wanted: TypeAlias = dict[int, Ranges]  # by the number of their piece


@dataclass(frozen=True)
class Layout:
    """What is known of a compressed file."""

    size: int  # unpacked
    # Where members start, as rising pairs of an unpacked and a packed offset. None means that no
    # scan has checked the file, so every pass covers all of it.
    starts: Sequence[Sequence[int]] | None = None
    codec: Codec | None = None  # by default, the one that its first bytes show

    @lazy
    def block_bytes(self) -> int:
        """How much of the file is best read together."""
        if self.starts is None:
            return self.size
        borders = [*(start for start, _ in self.starts), self.size]
        stretch = max(end - start for start, end in itertools.pairwise(borders))
        return PIECE_BYTES * max(
            _LEAST_BLOCK_PIECES, -(-stretch // (_BLOCKS_A_STRETCH * PIECE_BYTES))
        )

    def start_before(self, piece: int) -> Sequence[int]:
        starts = self.starts or [(0, 0)]
        return starts[bisect.bisect(starts, piece * PIECE_BYTES, key=lambda start: start[0]) - 1]


class Pieces:
    """One process's unpacked pieces. They stay in memory only while the disk cache takes none."""

    def __init__(self, data: Files, sizes: Ints, cache: DiskCache, memory: int) -> None:
        # Keys must not depend on a file's unpacked size, which a scan does not know yet.
        names = [Entry(path, 1 << 62, data.identity(at)) for at, path in enumerate(data.paths)]
        self.cached = CachedPieces(cache, "unpacked 1", names, sizes)
        self.kept_whole: set[int] = set()
        self.announced: deque[list[int]] = deque(maxlen=_MOST_ANNOUNCED)
        self._cache, self._memory = cache, memory
        self._held: OrderedDict[tuple[int, int], bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._turns: dict[int, threading.Lock] = {}

    @property
    def capacity(self) -> int:
        return self._cache.capacity if self._cache.writable else self._memory

    def missing(self, file: int, wanted: _Wanted) -> _Wanted:
        """Copies what is kept, and returns the rest."""
        left = {}
        for piece, ranges in wanted.items():
            if held := self._held.get((file, piece)):
                _copy(piece, held, ranges)
            elif self.cached.read(file, ranges):
                left[piece] = ranges
        return left

    def write(self, file: int, piece: int, data: bytes, mapped: bool = True) -> None:
        whole = Piece(file, piece * PIECE_BYTES, len(data))
        if mapped:
            self.cached.keep({whole: memoryview(data)})
        else:
            self._cache.write_many(
                [NewEntry(self.cached.key(whole), memoryview(data), whole.start)]
            )
        if not self._cache.writable:
            with self._lock:
                self._held[file, piece] = data
                while len(self._held) > max(1, self._memory // PIECE_BYTES):
                    self._held.popitem(last=False)

    @contextlib.contextmanager
    def turn(self, file: int) -> Iterator[None]:
        """Waits for other threads and processes that unpack a file, and may bring the piece."""
        claim = self.cached.key(Piece(file, 0, 0, exact=True))
        with (
            self._turns.setdefault(file, threading.Lock()),
            self._cache.claimed(claim, _CLAIM_SECONDS),
        ):
            yield


class UnpackedFiles:
    """The `Files` of what `data` unpacks to. A file whose layout is None is read as it is."""

    remote = False

    def __init__(
        self,
        data: Files,
        layouts: Sequence[Layout | None],
        cache: Callable[[], DiskCache],
        memory: int = DEFAULT_MEMORY_CACHE_BYTES,
    ) -> None:
        self._data, self._layouts, self._cache, self._memory = data, layouts, cache, memory
        self._pieces: PerProcess[Pieces] = PerProcess()
        self._packed = np.array([layout is not None for layout in layouts], np.bool_)
        self.paths, self.sizes = data.paths, data.sizes.copy()
        self.sizes[self._packed] = [layout.size for layout in layouts if layout]
        # A store's own bytes pass through the cache too.
        self._cached_bytes = int(self.sizes[self._packed].sum() + data.remote * data.sizes.sum())

    def identity(self, file: int) -> str:
        return f"{self._data.identity(file)}/unpacked"

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return read_by_gathering(self.gather, file, ranges)

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        pieces, parts = self._running(), cut(files, starts, sizes)
        packed = self._packed[parts.files]
        unmapped = ~pieces.cached.gather(parts, out) & packed
        if any_of(~packed):
            plain = parts.only(~packed)
            read = np.empty(int(plain.sizes.sum()), np.uint8)
            self._data.gather(plain.files, plain.starts, plain.sizes, read)
            out[~packed.repeat(parts.sizes)] = read
        wanted: dict[int, _Wanted] = defaultdict(lambda: defaultdict(list))
        for file, start, size, place in np.stack(parts, axis=1)[unmapped].tolist():
            wanted[file][start // PIECE_BYTES].append((start, out.data[place : place + size]))
        if missing := {at: left for at in wanted if (left := pieces.missing(at, wanted[at]))}:
            map_in_threads(lambda at: self._bring(at, missing[at]), missing, _THREADS)

    def preload(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        packed, announced = self._packed[files], self._running().announced
        if any_of(plain := ~packed) and isinstance(self._data, Preloadable):
            self._data.preload(files[plain], starts[plain], sizes[plain])
        announced.extend(np.stack([files, starts, starts + sizes], axis=1)[packed].tolist())

        def unpack() -> None:
            byte = memoryview(bytearray(1))
            with contextlib.suppress(IndexError, ShardwireError):  # which a read will meet too
                while True:
                    file, start, end = announced.popleft()
                    covered = range(start // PIECE_BYTES, -(-end // PIECE_BYTES))
                    self._bring(file, {piece: [(piece * PIECE_BYTES, byte)] for piece in covered})

        for _ in range(_PRELOAD_THREADS):
            try_submit(Group(("unpacking", id(self)), _PRELOAD_THREADS), unpack)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """Pieces are checked as they are copied."""

    def check_unchanged(self, files: Ints) -> None:
        self._data.check_unchanged(files)

    def _running(self) -> Pieces:
        return self._pieces.get(lambda: Pieces(self._data, self.sizes, self._cache(), self._memory))

    def _bring(self, file: int, wanted: _Wanted) -> None:
        pieces, layout = self._running(), self._layouts[file]
        assert layout
        with pieces.turn(file):
            if not (wanted := pieces.missing(file, wanted)):
                return
            count = -(-layout.size // PIECE_BYTES)
            block = max(1, min(layout.block_bytes, pieces.capacity // 3) // PIECE_BYTES)
            # Only once, since others may fill a shared cache so that it does not fit after all.
            fits = self._cached_bytes <= FITTING_SHARE * pieces.capacity
            if layout.starts is None or (fits and file not in pieces.kept_whole):
                pieces.kept_whole.add(file)
                block = count
            # A block's last record ends in the next piece, so that is kept too.
            kept = np.zeros(count, np.bool_)
            for piece in sorted(wanted):
                if not kept[piece]:
                    kept[piece - piece % block :][: block + 1] = True
            runs = (
                np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).tolist()
            )
            for _, together in itertools.groupby(runs, lambda run: layout.start_before(run[0])):
                first, *_, end = itertools.chain(*together)
                for piece, data in self._pass(file, layout, first, end):
                    if kept[piece]:
                        _copy(piece, data, wanted.get(piece, []))
                        pieces.write(file, piece, data)

    def _pass(self, file: int, layout: Layout, first: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Yields the pieces from `first` up to `end`, with their numbers."""
        start, packed_start = layout.start_before(first)
        stop = next((at for given, at in layout.starts or () if given >= end * PIECE_BYTES), None)
        path = self.paths[file]

        def unpack() -> Iterator[tuple[int, bytes]]:
            head, chunks = with_head(chunks_of(self._data, file, packed_start, stop))
            if not (codec := layout.codec or codec_of(head)):
                raise CorruptDataError(f"{path} is neither gzip nor zstd.", shard=path)
            stream = unpacked(chunks, codec, path, limited=layout.starts is None)
            at = first * PIECE_BYTES
            for piece in in_pieces(stream, PIECE_BYTES, at - start):
                if len(piece) != min(PIECE_BYTES, layout.size - at):
                    break
                yield at // PIECE_BYTES, piece
                at += len(piece)
            else:
                if at == layout.size:
                    return
            raise CorruptDataError(f"{path} does not unpack to {layout.size:,} bytes.", shard=path)

        if layout.starts is None:  # no piece may be kept before the checksum at the end is seen
            if layout.size <= _MOST_HELD_BYTES:
                return iter(list(unpack()))
            deque(unpack(), maxlen=0)
        return itertools.islice(unpack(), end - first)


def _copy(piece: int, data: bytes, ranges: Ranges) -> None:
    for start, into in ranges:
        into[:] = memoryview(data)[start - piece * PIECE_BYTES :][: len(into)]
