"""Indexes files that must be read through, and that may be compressed.

The one pass that finds a compressed file's records also leaves it unpacked in the cache, as far as
there is room. Offsets in its index count unpacked bytes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from shardwire_core.arrays import Hashes, Ints
from shardwire_core.errors import CorruptDataError
from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance
from shardwire_core.unpacking import GZIP, Codec, codec_of, in_pieces, unpacked, with_head
from shardwire_protos.description import shard_fingerprint_of
from shardwire_server.formats.format import Host, Opened, Reader, Stored
from shardwire_server.formats.indexes import Emit, Indexes, Notes, Scan, load_indexes
from shardwire_server.formats.ranges import RangeReader
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import SAMPLE_SIZE_BYTES, Files, chunks_of, each_file, sample
from shardwire_server.storage.unpacked import (
    FITTING_SHARE,
    PIECE_BYTES,
    Layout,
    Pieces,
    UnpackedFiles,
)

# Given a file's path and its unpacked bytes, emits where each record ends, and returns its notes.
# They must count the "records", and the index may go on after those.
ScanChunks: TypeAlias = Callable[[str, Iterator[bytes], Emit], Notes]


@dataclass(frozen=True)
class Scanned:
    stored: Files
    ranges: RangeReader  # of the unpacked bytes
    indexes: Indexes
    lengths: Ints
    fingerprints: Hashes

    def opened(self, reader: Reader) -> Opened:
        stored = (Stored.in_order(self.stored),)
        return Opened(
            reader, self.lengths, self.ranges.data_sizes, self.fingerprints, stored=stored
        )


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
    pieces: PerProcess[Pieces] = PerProcess()
    kept = int(data.remote * data.sizes.sum())

    def keeping(file: int, chunks: Iterator[bytes], layout: Notes) -> Iterator[bytes]:
        nonlocal kept
        store = pieces.get(lambda: Pieces(data, cache(), host.memory_cache_size))
        for number, piece in enumerate(in_pieces(chunks, PIECE_BYTES)):
            layout["size"] += len(piece)
            kept += len(piece)
            if kept <= FITTING_SHARE * store.capacity:  # more would only evict what came before
                store.write(file, number, piece)
            yield piece

    def scan_file(file: int, emit: Emit, advance: Advance) -> Notes:
        def reported() -> Iterator[bytes]:
            for chunk in chunks_of(data, file):
                yield chunk
                advance(len(chunk))

        def note_member(packed: int, start: int) -> None:
            if start - starts[-1][0] >= PIECE_BYTES // 4:
                starts.append((start, packed))

        path, starts, layout = data.paths[file], [(0, 0)], None
        if scan_plain and not codec_for(sample(data, file)[SAMPLE_SIZE_BYTES:]):
            return {**scan_plain(file, emit, advance), "layout": None}
        head, chunks = with_head(reported())
        if codec := codec_for(head):
            layout = {"size": 0, "starts": starts, "gzip": codec is GZIP}
            chunks = keeping(file, unpacked(chunks, codec, path, note_member), layout)
        try:
            return {**scan(path, chunks, emit), "layout": layout}
        except CorruptDataError as error:
            raise error.replace(shard=path) from None

    indexes = load_indexes(data, [recipe] * len(data.paths), scan_file, host)
    lengths = np.array([notes["records"] for notes in indexes.notes], np.int64)
    layouts = [
        (it := notes["layout"]) and Layout(it["size"], it["starts"], GZIP if it["gzip"] else None)
        for notes in indexes.notes
    ]
    files = data
    if any(layouts):
        files = UnpackedFiles(data, layouts, cache, host.memory_cache_size, pieces)

    def fingerprint(file: int) -> int:
        return shard_fingerprint_of(
            sample(data, file), int(files.sizes[file]).to_bytes(8, "little")
        )

    ranges = RangeReader(files, files.sizes, indexes.files, np.zeros_like(lengths), gaps)
    fingerprints = np.array(each_file(data, fingerprint), np.uint64)
    return Scanned(data, ranges, indexes, lengths, fingerprints)
