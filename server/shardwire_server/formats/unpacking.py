"""Indexes files that must be read through, and that may be compressed.

The one pass that finds a compressed file's records also leaves it unpacked in the cache, as far as
there is room. Offsets in its index count unpacked bytes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import xxhash

from shardwire_core.arrays import Hashes, Ints
from shardwire_core.errors import CorruptDataError
from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance
from shardwire_core.unpacking import GZIP, Codec, codec_of, in_pieces, unpacked, with_head
from shardwire_protos.content import FULLY_HASHED_BYTES
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_server.config.options import Options
from shardwire_server.formats.format import Host, Opened, Part, Reader, Stored
from shardwire_server.formats.indexes import Emit, Indexes, Notes, Scan, load_indexes
from shardwire_server.formats.ranges import RangeReader
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import SAMPLE_SIZE_BYTES, Files, chunks_of, each_file, sample
from shardwire_server.storage.options import search_options
from shardwire_server.storage.unpacked import (
    FITTING_SHARE,
    PIECE_BYTES,
    Layout,
    Pieces,
    UnpackedFiles,
)

# Reads a file's unpacked bytes, emits where each record ends, and returns its notes. They
# must count the "records", and the index may go on after those.
ScanChunks: TypeAlias = Callable[[str, Iterator[bytes], Emit], Notes]


@dataclass(frozen=True)
class Scanned:
    stored: Files
    ranges: RangeReader  # of the unpacked bytes
    indexes: Indexes
    lengths: Ints
    fingerprints: Hashes
    blocks: NaturalBlocks

    def opened(self, reader: Reader) -> Opened:
        hashes = [notes.get("hash") for notes in self.indexes.notes]
        stored = (Stored(self.stored, np.arange(len(hashes)), hashes),)
        return Opened(
            reader,
            self.lengths,
            self.ranges.data_sizes,
            self.fingerprints,
            stored=stored,
            blocks=self.blocks,
        )


def open_packed(part: Part[Options]) -> Files:
    """Opens shards that may be compressed. Refuses a compressed one that has 0 bytes."""
    data = part.open(part.paths)
    for file in () if allows_partial(part) else np.flatnonzero(data.sizes == 0).tolist():
        if is_named_packed(path := data.paths[file]):
            raise CorruptDataError(
                f"{path} has 0 bytes, which no compressed file has. Did its copy fail? To take it "
                "for an empty shard, set allow_partial=true.",
                shard=path,
            )
    return data


def is_named_packed(path: str) -> bool:
    return path.lower().endswith((".gz", ".gzip", ".tgz", ".zst", ".zstd", ".zlib"))


def allows_partial(part: Part[Options]) -> bool:
    return search_options(part.listing.options).allow_partial


def scan_unpacked(
    data: Files,
    recipe: str,
    scan: ScanChunks,
    host: Host,
    codec_for: Callable[[bytes], Codec | None] = codec_of,
    gaps: bool = False,
    scan_plain: Scan | None = None,
) -> Scanned:
    """Scans each file once, as `scan_ranges` does. `codec_for` judges a file by its first bytes.

    `scan_plain` takes the files that are not compressed, for a format that can skip most bytes.
    """
    cache = partial(disk_cache, host.cache_dir, host.cache_size)
    scanning: PerProcess[Pieces] = PerProcess()
    kept = int(data.remote * data.sizes.sum())
    hashed = not data.remote and data.sizes.sum() <= FULLY_HASHED_BYTES

    def keeping(file: int, chunks: Iterator[bytes], layout: Notes) -> Iterator[bytes]:
        nonlocal kept
        store = scanning.get(lambda: Pieces(data, data.sizes, cache(), 0))
        for number, piece in enumerate(in_pieces(chunks, PIECE_BYTES)):
            layout["size"] += len(piece)
            kept += len(piece)
            if kept <= FITTING_SHARE * store.capacity:  # more would only evict what came before
                store.write(file, number, piece, mapped=False)
            yield piece

    def scan_file(file: int, emit: Emit, advance: Advance) -> Notes:
        def reported() -> Iterator[bytes]:
            for chunk in chunks_of(data, file):
                if digest:
                    digest.update(chunk)
                yield chunk
                advance(len(chunk))

        def note_member(packed: int, start: int) -> None:
            if start - starts[-1][0] >= PIECE_BYTES // 4:
                starts.append((start, packed))

        path, starts, layout = data.paths[file], [(0, 0)], None
        if scan_plain and not codec_for(sample(data, file)[SAMPLE_SIZE_BYTES:]):
            return {**scan_plain(file, emit, advance), "layout": None}
        digest = xxhash.xxh3_64() if hashed else None
        head, chunks = with_head(reported())
        if codec := codec_for(head):
            layout = {"size": 0, "starts": starts, "gzip": codec is GZIP}
            chunks = keeping(file, unpacked(chunks, codec, path, note_member), layout)
        try:
            notes = scan(path, chunks, emit)
            deque(chunks, maxlen=0)  # the hash, the layout and a checksum need all of it
        except CorruptDataError as error:
            raise error.replace(shard=path) from None
        return {**notes, "layout": layout, "hash": digest and digest.intdigest()}

    indexes = load_indexes(data, [recipe] * len(data.paths), scan_file, host)
    lengths = np.array([notes["records"] for notes in indexes.notes], np.int64)
    layouts = [
        (it := notes["layout"]) and Layout(it["size"], it["starts"], GZIP if it["gzip"] else None)
        for notes in indexes.notes
    ]
    files = data
    if any(layouts):
        files = UnpackedFiles(data, layouts, cache, host.memory_cache_size)

    def fingerprint(file: int) -> int:
        return shard_fingerprint_of(
            sample(data, file), int(files.sizes[file]).to_bytes(8, "little")
        )

    ranges = RangeReader(files, files.sizes, indexes.files, np.zeros_like(lengths), gaps)
    fingerprints = np.array(each_file(data, fingerprint), np.uint64)
    return Scanned(data, ranges, indexes, lengths, fingerprints, _blocks(ranges, lengths, layouts))


def _blocks(ranges: RangeReader, lengths: Ints, layouts: list[Layout | None]) -> NaturalBlocks:
    """Counts the records that start in each block of the compressed files, by a binary search."""
    found = [
        (
            shard,
            min(start + layout.block_bytes, layout.size),
            min(layout.block_bytes, layout.size - start),
        )
        for shard, layout in enumerate(layouts)
        if layout and lengths[shard]
        for start in range(0, layout.size, layout.block_bytes)
    ]
    shards, ends, sizes = np.array(found, np.int64).reshape(-1, 3).T
    low, high = np.zeros_like(shards), lengths[shards]
    while len(open_ := np.flatnonzero(low < high)):
        middle = (low[open_] + high[open_]) // 2
        before = ranges.bounds(shards[open_], middle)[0] < ends[open_]
        low[open_[before]], high[open_[~before]] = middle[before] + 1, middle[~before]
    firsts = np.where(np.diff(shards, prepend=-1), 0, np.roll(low, 1))
    return NaturalBlocks(shards, low - firsts, sizes)
