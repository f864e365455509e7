"""The seam between the catalog and formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from shardwire_core.arrays import Hashes, Ints
from shardwire_core.progress import Progress, silent
from shardwire_protos.fetch import Request, Selection
from shardwire_server.config.placement import Placement
from shardwire_server.config.settings import DEFAULT_CACHE_BYTES, DEFAULT_MEMORY_CACHE_BYTES
from shardwire_server.storage.files import Files
from shardwire_server.storage.listing import Listing


class Reader(Protocol):
    """Finds records in the shards that this process holds, which it numbers from 0."""

    def select(self, request: Request) -> Selection:
        """The leading records that fit, at least one. Shards and indices are in range."""


class Stored(NamedTuple):
    """Files that hold the bytes of shards. File i belongs to shard `shards[i]`."""

    files: Files
    shards: Ints

    @classmethod
    def in_order(cls, files: Files, each: int = 1) -> "Stored":
        """A file for every shard in turn, `each` times over."""
        return cls(files, np.tile(np.arange(len(files.paths) // each), each))


@dataclass(frozen=True)
class Opened:
    """What a format learnt from the shards that it was given. See ShardMap and Description."""

    reader: Reader
    lengths: Ints
    sizes: Ints
    fingerprints: Hashes
    shard_details: Mapping[str, Ints] = field(default_factory=dict)
    details: Mapping[str, bytes] = field(default_factory=dict)
    interleaved: bool = False
    # The keys of `shard_details` that count units of which a request may ask for runs.
    units: tuple[str, ...] = ()
    # What the content hashes cover: every file that the fingerprints only sample.
    stored: tuple[Stored, ...] = ()


@dataclass(frozen=True)
class Host:
    """What the process that opens a dataset lends to its format."""

    progress: Progress = silent
    placement: Placement = field(default_factory=Placement)
    cache_dir: str | None = None
    cache_size: int = DEFAULT_CACHE_BYTES
    memory_cache_size: int = DEFAULT_MEMORY_CACHE_BYTES

    def open_files(self, listing: Listing, paths: Sequence[str], mapped: bool = True) -> Files:
        return listing.open(paths, self.cache_dir, self.cache_size, mapped)


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    options: tuple[str, ...]
    # Every shard of the dataset, in order, found without reading any.
    list_shards: Callable[[Listing], list[str]]
    # Opens those of them that this process holds, which may be none.
    open: Callable[[Listing, Sequence[str], Host], Opened]
    # The kind of record, by which a client chooses how to decode it.
    kind: str = "bytes"
