"""BagZ: records back to back, then a table of where each one ends (its "limits").

The last limit is also where the table starts. There is no magic number, so a file that is cut or
foreign shows only in limits that make no sense.
"""

import contextlib
import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
import zstandard

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError
from shardwire_core.progress import Advance
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.limits import MAX_DICTIONARY_BYTES
from shardwire_server.config.options import Options, Path
from shardwire_server.config.placement import Placement
from shardwire_server.formats.bagz.frames import FrameReader, check_table_start
from shardwire_server.formats.format import FileSet, Format, Host, Opened, Part, SideFiles, Stored
from shardwire_server.formats.indexes import Emit, Notes, load_indexes
from shardwire_server.formats.ranges import OFFSET_BYTES, RangeReader
from shardwire_server.storage.files import Files, Preloadable, chunks_of, each_file, sample
from shardwire_server.storage.index_files import LARGEST_NUMBER
from shardwire_server.storage.listing import Listing

_SUFFIXES = (".bag", ".bagz")
_LIMITS_PREFIX = "limits."
# Checked at each end of a table when it is opened. The rest are checked as they are used.
_CHECKED_LIMITS = 2048
# One request brings a table up to this size from a store, for both its checks and its copy.
_PRELOADED_BYTES = 256 << 10
# A file of zeros reads as empty records. Up to the first number of them it is always believed, and
# up to the second unless it has more records than every shard that holds data.
_FEW_EMPTY_RECORDS, _MOST_EMPTY_RECORDS = 8, 511


class BagzOptions(Options):
    layout: Literal["concatenated", "interleaved"] = "concatenated"
    limits: Literal["tail", "separate"] = "tail"
    compression: Literal["auto", "zstd", "none"] = "auto"
    dictionary: Path | None = None
    allow_partial: bool = False


def _list_shards(listing: Listing, options: BagzOptions, _: Placement) -> FileSet:
    paths, sides = listing.expand(listing.paths, _SUFFIXES), {}
    if options.limits == "separate":
        tables = set(map(_limits_path, paths))  # a glob matches these too
        paths = [path for path in paths if path not in tables]
        sides["limits"] = SideFiles([listing.beside(path, _limits_path(path)) for path in paths])
    if options.dictionary is not None:
        path = listing.locate(options.dictionary)
        sides["dictionary"] = SideFiles([path], shared=True, option="dictionary")
    return FileSet(paths, sides)


def _open(part: Part[BagzOptions]) -> Opened:
    options, host, separate = part.options, part.host, part.options.limits == "separate"
    dictionary = b""
    if options.dictionary is not None:
        dictionary = _read_dictionary(part.open(part.side_paths("dictionary")))
    data = part.open(part.paths)
    tables = part.open(part.side_paths("limits")) if separate else data
    auto, zstd = options.compression == "auto", options.compression == "zstd"
    compressed = [path.lower().endswith(".bagz") if auto else zstd for path in data.paths]
    dictionary_hash = shard_fingerprint_of(dictionary).to_bytes(8, "little")

    def look_at(shard: int) -> tuple[int, int]:
        end = _data_size(data, tables, shard, part.listing)
        if compressed[shard] and not separate:
            check_table_start(data, shard, end)
        return end, shard_fingerprint_of(
            sample(data, shard),
            sample(tables, shard) if separate else b"",
            b"zstd" + dictionary_hash if compressed[shard] else b"none",
        )

    seen = each_file(data, look_at, host.progress)
    ends = np.array([end for end, _ in seen], np.int64)
    table_starts = np.zeros_like(ends) if separate else ends
    lengths = (tables.sizes - table_starts) // OFFSET_BYTES
    if not options.allow_partial:
        _refuse_zeros(tables.paths, ends, lengths)
    stored = tuple(map(Stored.in_order, (data, tables) if separate else (data,)))
    if tables.remote:  # or every record would cost two round trips
        tables, table_starts = _copied(tables, table_starts, host), np.zeros_like(ends)
    reader = RangeReader(data, ends, tables, table_starts)
    return Opened(
        FrameReader(reader, lengths, np.array(compressed)) if any(compressed) else reader,
        lengths,
        data.sizes,
        np.array([fingerprint for _, fingerprint in seen], np.uint64),
        {"compressed": np.array(compressed, np.int64)},
        {"dictionary": dictionary} if dictionary else {},
        interleaved=options.layout == "interleaved",
        stored=stored,
    )


def _refuse_zeros(paths: Sequence[str], ends: Ints, lengths: Ints) -> None:
    longest = int(lengths[ends > 0].max(initial=0)) or _MOST_EMPTY_RECORDS
    believed = min(max(longest, _FEW_EMPTY_RECORDS), _MOST_EMPTY_RECORDS)
    for shard in np.flatnonzero((ends == 0) & (lengths > believed)).tolist():
        raise CorruptDataError(
            f"{paths[shard]} starts and ends with zeros, as a file does that was allocated but not "
            f"written. Copy it again, or set the option allow_partial=true to read it as "
            f"{lengths[shard]:,} empty records.",
            shard=paths[shard],
        )


def _copied(tables: Files, starts: Ints, host: Host) -> Files:
    """Copies each table of offsets from the store into the cache folder."""

    def copy(file: int, emit: Emit, advance: Advance) -> Notes:
        advance(first := int(starts[file]))
        for piece in chunks_of(tables, file, first):
            emit(np.frombuffer(piece, "<i8").clip(-1, LARGEST_NUMBER))  # damage stays out of range
            advance(len(piece))
        return {}

    return load_indexes(tables, [f"bagz limits from {at}" for at in starts], copy, host).files


def _data_size(data: Files, tables: Files, shard: int, listing: Listing) -> int:
    """Checks both ends of a shard's table, and returns how many of its bytes are records."""
    path, size = tables.paths[shard], int(tables.sizes[shard])
    separate = tables is not data

    def damaged(found: str) -> CorruptDataError:
        advice = "Was the copy cut short, or is this not a BagZ file?"
        table = path if os.path.basename(path).startswith(_LIMITS_PREFIX) else _limits_path(path)
        with contextlib.suppress(ShardwireError):  # a store may refuse to say
            if not separate and listing.exists(table):
                advice = f"To use {table} as an index, set the option limits=separate."
        return CorruptDataError(
            f"{path} is {size:,} bytes, but {found}. {advice}", shard=data.paths[shard]
        )

    if 0 < size < OFFSET_BYTES:
        raise damaged(f"its index alone needs {OFFSET_BYTES}")
    [last] = tables.read(shard, [(max(0, size - OFFSET_BYTES), min(size, OFFSET_BYTES))])
    end = int.from_bytes(last, "little")
    if separate and end != data.sizes[shard]:
        raise damaged(f"ends at byte {end:,} of the {data.sizes[shard]:,} in {data.paths[shard]}")
    start = 0 if separate else end
    if size and (start >= size or (size - start) % OFFSET_BYTES):
        raise damaged(f"its last 8 bytes put its index at byte {start:,}")
    if (
        isinstance(tables, Preloadable)
        and _CHECKED_LIMITS * OFFSET_BYTES < size - start <= _PRELOADED_BYTES
    ):
        first = max(0, start - OFFSET_BYTES)  # as `check_table_start` reads it
        tables.preload(*np.array([[shard], [first], [size - first]]))
    checked = min(size - start, _CHECKED_LIMITS * OFFSET_BYTES)
    for piece in tables.read(shard, [(start, checked), (size - checked, checked)]):
        limits = np.frombuffer(piece, "<u8")
        if (limits[1:] < limits[:-1]).any() or limits.max(initial=0) > end:
            raise damaged("the offsets in its index do not rise")
    return end


def _read_dictionary(files: Files) -> bytes:
    path, size = files.paths[0], int(files.sizes[0])
    if size > MAX_DICTIONARY_BYTES:
        raise ConfigError(
            f"The dictionary {path} is {size:,} bytes, but the limit is "
            f"{MAX_DICTIONARY_BYTES >> 20} MiB."
        )
    [dictionary] = files.read(0, [(0, size)])
    try:
        zstandard.ZstdDecompressor(zstandard.ZstdCompressionDict(dictionary)).decompressobj()
    except zstandard.ZstdError:
        raise CorruptDataError(f"The zstd dictionary {path} is damaged.") from None
    return dictionary


def _limits_path(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, _LIMITS_PREFIX + name)


FORMAT = Format(
    "bagz", "bytes", _SUFFIXES, BagzOptions, _open, _list_shards, made_from=("json", "parts")
)
