"""BagZ: records back to back, then a table of where each one ends (its "limits").

The last limit is also where the table starts. There is no magic number, so a file that is cut or
foreign shows only in limits that make no sense.
"""

import os
from collections.abc import Sequence

import numpy as np
import zstandard

from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.errors import ConfigError, CorruptDataError
from shardwire_protos.limits import MAX_DICTIONARY_BYTES
from shardwire_server import options
from shardwire_server.config import DatasetSpec
from shardwire_server.formats.ranges import OFFSET_BYTES, RangeReader
from shardwire_server.formats.reader import Format, Host, Opened
from shardwire_server.paths import expand, files_in, locate
from shardwire_server.storage.files import Files, sample
from shardwire_server.storage.local import LocalFiles

_SUFFIXES = (".bag", ".bagz")
_LIMITS_PREFIX = "limits."
# Checked at each end of a table when it is opened. The rest are checked as they are used.
_CHECKED_LIMITS = 2048


def _list_shards(spec: DatasetSpec) -> list[str]:
    paths = [file for path in expand(spec.paths, spec.folder) for file in files_in(path, _SUFFIXES)]
    if not _separate(spec):
        return paths
    tables = {_limits_path(path) for path in paths}  # a glob matches these too
    return [path for path in paths if path not in tables]


def _open(spec: DatasetSpec, paths: Sequence[str], host: Host) -> Opened:
    interleaved = options.choice(spec, "layout", ("concatenated", "interleaved")) == "interleaved"
    separate = _separate(spec)
    compression = options.choice(spec, "compression", ("auto", "zstd", "none"))
    dictionary = _read_dictionary(spec)
    compressed = [
        path.lower().endswith(".bagz") if compression == "auto" else compression == "zstd"
        for path in paths
    ]
    data = LocalFiles(paths)
    tables = LocalFiles([_limits_path(path) for path in paths]) if separate else data
    data_sizes, fingerprints = [], []
    dictionary_hash = shard_fingerprint_of(dictionary).to_bytes(8, "little")
    with host.progress("Opening shards", len(paths)) as advance:
        for shard in range(len(paths)):
            data_sizes.append(_data_size(data, tables, shard))
            fingerprints.append(
                shard_fingerprint_of(
                    sample(data, shard),
                    sample(tables, shard) if separate else b"",
                    b"zstd" + dictionary_hash if compressed[shard] else b"none",
                )
            )
            advance(1)
    ends = np.array(data_sizes, np.int64)
    table_starts = np.zeros_like(ends) if separate else ends
    lengths = (tables.sizes - table_starts) // OFFSET_BYTES
    return Opened(
        RangeReader(data, ends, tables, table_starts),
        lengths,
        data.sizes,
        np.array(fingerprints, np.uint64),
        {"compressed": np.array(compressed, np.int64)},
        {"dictionary": dictionary} if dictionary else {},
        interleaved,
    )


def _separate(spec: DatasetSpec) -> bool:
    return options.choice(spec, "limits", ("tail", "separate")) == "separate"


def _data_size(data: Files, tables: Files, shard: int) -> int:
    """How many of the shard's bytes are records, once its table has been found sound."""
    path, size = tables.paths[shard], int(tables.sizes[shard])
    separate = tables is not data

    def damaged(found: str) -> CorruptDataError:
        advice = "Was the copy cut short, or is this not a BagZ file?"
        table = path if os.path.basename(path).startswith(_LIMITS_PREFIX) else _limits_path(path)
        if not separate and os.path.exists(table):
            advice = f"To use {table} as an index, set the option limits=separate."
        return CorruptDataError(f"{path} is {size:,} bytes, but {found}. {advice}")

    if 0 < size < OFFSET_BYTES:
        raise damaged(f"its index alone needs {OFFSET_BYTES}")
    [last] = tables.read(shard, [(max(0, size - OFFSET_BYTES), min(size, OFFSET_BYTES))])
    end = int.from_bytes(last, "little")
    if separate and end != data.sizes[shard]:
        raise damaged(f"ends at byte {end:,} of the {data.sizes[shard]:,} in {data.paths[shard]}")
    start = 0 if separate else end
    if size and (start >= size or (size - start) % OFFSET_BYTES):
        raise damaged(f"its last 8 bytes put its index at byte {start:,}")
    checked = min(size - start, _CHECKED_LIMITS * OFFSET_BYTES)
    for piece in tables.read(shard, [(start, checked), (size - checked, checked)]):
        limits = np.frombuffer(piece, "<u8")
        if (limits[1:] < limits[:-1]).any() or limits.max(initial=0) > end:
            raise damaged("the offsets in its index do not rise")
    return end


def _read_dictionary(spec: DatasetSpec) -> bytes:
    path = options.path(spec, "dictionary")
    if path is None:
        return b""
    files = LocalFiles([locate(path, spec.folder)])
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


FORMAT = Format(_SUFFIXES, ("layout", "limits", "dictionary", "compression"), _list_shards, _open)
