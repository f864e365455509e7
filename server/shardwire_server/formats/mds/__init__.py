"""MosaicML's MDS: an `index.json`, and shards that each start with a table of 32-bit offsets.

A shard is its count of samples n, n + 1 offsets, a copy of its settings, and the samples. The table
is read in place. Only a plain shard that lies in a store, or has a hash to verify, is indexed.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwire_core.arrays import Ints, Mask, any_of
from shardwire_core.progress import Advance
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_server.config.options import Options
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part, SideFiles, Stored
from shardwire_server.formats.indexes import Emit, Notes, load_indexes
from shardwire_server.formats.mds import shards
from shardwire_server.formats.mds.index import INDEX, SUFFIXES, Finder, Found, recognizes
from shardwire_server.formats.ranges import OFFSET_BYTES, RangeReader, read_numbers
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import (
    SAMPLE_SIZE_BYTES,
    Files,
    Preloadable,
    chunks_of,
    each_file,
    sample,
)
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.unpacked import Layout, UnpackedFiles

_STORED_OFFSET_BYTES = 4
_TABLE_CHUNK_BYTES = 1 << 20


class MdsOptions(Options):
    check_hashes: bool = True


@dataclass(frozen=True)
class _Shards(FileSet):
    found: Sequence[Found] = ()


def _list_shards(listing: Listing, options: MdsOptions, placement: Placement) -> FileSet:
    found = Finder(listing).shards()
    indexes = [each.listed_in for each in found]
    side = SideFiles(indexes[:1], shared=True) if len(set(indexes)) == 1 else SideFiles(indexes)
    return _Shards([each.path for each in found], {"index": side}, found=found)


def _open(part: Part[MdsOptions]) -> Opened:
    assert isinstance(part.files, _Shards)
    held, host = [part.files.found[shard] for shard in part.held], part.host
    sets = list(dict.fromkeys(each.shard.columns for each in part.files.found))
    numbers = {columns: number for number, columns in enumerate(sets)}
    stored = data = part.open(part.paths)

    def fingerprint(file: int) -> int:
        found = held[file]
        shards.check_size(found, int(stored.sizes[file]))
        sampled = sample(stored, file)
        if not found.packed:
            shards.check_count(found, sampled[SAMPLE_SIZE_BYTES:])
        return shard_fingerprint_of(sampled, json.dumps(found.shard.columns).encode())

    fingerprints = np.array(each_file(stored, fingerprint, host.progress), np.uint64)
    packed = np.array([each.packed for each in held], np.bool_)
    hashed = np.array(
        [part.options.check_hashes and bool(shards.hash_name(it)) for it in held], np.bool_
    )
    indexed = ~packed & (hashed | stored.remote)  # or a record would cost two round trips
    copies = _copy_tables(part, list(itertools.compress(held, indexed)))
    if any_of(packed):
        codec = partial(shards.codec_for, check_hashes=part.options.check_hashes)
        layouts = [
            Layout(each.shard.raw_data.bytes, codec=codec(each)) if each.packed else None
            for each in held
        ]
        cache = partial(disk_cache, host.cache_dir, host.cache_size)
        data = UnpackedFiles(stored, layouts, cache, host.memory_cache_size)
    lengths = np.array([each.shard.samples for each in held], np.int64)
    starts = np.full(len(held), _STORED_OFFSET_BYTES)
    copy_of = np.where(indexed, np.cumsum(indexed) - 1, -1)
    return Opened(
        _Reader(data, data.sizes, data, starts, packed=packed, copies=copies, copy_of=copy_of),
        lengths,
        data.sizes,
        fingerprints,
        {"columns": np.array([numbers[each.shard.columns] for each in held], np.int64)},
        {"columns": json.dumps(sets).encode()},
        stored=(Stored.in_order(stored),),
        blocks=NaturalBlocks(np.flatnonzero(packed), lengths[packed], data.sizes[packed]),
    )


def _copy_tables(part: Part[MdsOptions], plain: list[Found]) -> Files | None:
    """Keeps the offsets of plain shards in indexes, once their hashes have been verified."""
    if not plain:
        return None
    data, check = part.open([each.path for each in plain], mapped=False), part.options.check_hashes

    def scan(file: int, emit: Emit, advance: Advance) -> Notes:
        def reported() -> Iterator[bytes]:
            for chunk in chunks_of(data, file):
                yield chunk
                advance(len(chunk))

        if check and shards.hash_name(plain[file]):
            shards.check_hash(plain[file], reported())
        else:
            advance(int(data.sizes[file]))
        end = (plain[file].shard.samples + 2) * _STORED_OFFSET_BYTES
        for at in range(_STORED_OFFSET_BYTES, end, _TABLE_CHUNK_BYTES):
            [table] = data.read(file, [(at, min(_TABLE_CHUNK_BYTES, end - at))])
            emit(np.frombuffer(table, "<u4").astype(np.int64))
        return {}

    recipes = [f"mds offsets 1 {check and each.stored.hashes}" for each in plain]
    return load_indexes(data, recipes, scan, part.host).files


@dataclass(frozen=True, kw_only=True)
class _Reader(RangeReader):
    """Shard i has its offsets in file `copy_of[i]` of `copies`, or only in itself if that is -1."""

    packed: Mask
    copies: Files | None
    copy_of: Ints

    def offsets(self, shards: Ints, indices: Ints) -> Ints:
        pairs, copies = np.empty((len(shards), 2), np.int64), self.copy_of[shards]
        if any_of(own := copies < 0):
            stored = np.empty((int(own.sum()), 2), "<u4")
            places = self.table_starts[shards[own]] + indices[own] * _STORED_OFFSET_BYTES
            sizes = np.full(len(places), 2 * _STORED_OFFSET_BYTES)
            self.tables.gather(shards[own], places, sizes, stored.view(np.uint8).ravel())
            pairs[own] = stored
        if self.copies and any_of(copied := ~own):
            places = indices[copied] * OFFSET_BYTES
            pairs[copied] = read_numbers(self.copies, copies[copied], places, 2)
            self.copies.check_unchanged(copies[copied])
        return pairs.T

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        """Asks for a compressed shard whole, since even its offsets would have to be waited for."""
        if any_of(plain := ~self.packed[shards]):
            super().hint(shards[plain], starts[plain], stops[plain])
        if isinstance(self.data, Preloadable) and len(whole := shards[~plain]):
            self.data.preload(whole, np.zeros_like(whole), self.data_sizes[whole])


FORMAT = Format(
    "mds",
    "mds",
    SUFFIXES,
    MdsOptions,
    _open,
    _list_shards,
    INDEX,
    nested=True,
    recognizes=recognizes,
)
