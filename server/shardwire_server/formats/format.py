"""What an entry in the table of formats is given, and what it must answer.

A format has two functions. `list_shards` names a dataset's files without reading records.
`open_shards` finds the records in those shards that this process holds.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from shardwire_core.arrays import Hashes, Ints, Mask
from shardwire_core.errors import CorruptDataError, ShardwireError
from shardwire_core.lazy import lazy
from shardwire_core.progress import Progress, silent
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_server.config.options import Options, parse
from shardwire_server.config.placement import Placement
from shardwire_server.config.settings import DEFAULT_CACHE_BYTES, DEFAULT_MEMORY_CACHE_BYTES
from shardwire_server.formats.folders import at_any_depth
from shardwire_server.storage.files import Entry, Files
from shardwire_server.storage.listing import Listing

_LFS_POINTER = b"version https://git-lfs"  # what a clone holds in place of each large file

_O = TypeVar("_O", bound=Options, covariant=True)
_P = TypeVar("_P", bound=Options)


@dataclass(frozen=True)
class Host:
    """The settings of the process that opens a dataset."""

    progress: Progress = silent
    placement: Placement = field(default_factory=Placement)
    cache_dir: str | None = None
    cache_size: int = DEFAULT_CACHE_BYTES
    memory_cache_size: int = DEFAULT_MEMORY_CACHE_BYTES


class SideFiles(NamedTuple):
    """Files besides the shards that records depend on. Path i belongs to shard i."""

    paths: Sequence[str]
    shared: bool = False  # there is one path, which belongs to every shard
    option: str | None = None  # the option that names them, unless the shards' names do
    optional: bool = False


@dataclass(frozen=True)
class FileSet:
    """All the files of a dataset. Opening, digests and snapshots use this one answer."""

    shards: Sequence[str]
    # By their role, such as "mask". Stored digests hold these names.
    side_files: Mapping[str, SideFiles] = field(default_factory=dict)
    labels: Sequence[str] = ()  # of each shard
    # Where each record is a file, these are the files, and the shards only name groups of them.
    records: Sequence[Entry] = ()
    # The set before an option reordered it. A snapshot stores this, since it keeps the option.
    as_written: "FileSet | None" = None
    # Options that the files settle unless the user has, such as the latest version of a table.
    implied: Mapping[str, object] = field(default_factory=dict)

    @property
    def shards_are_files(self) -> bool:
        return not self.records

    def options_for(self, shards: Sequence[str]) -> dict[str, object]:
        """Returns the options that must change to open only these shards."""
        return dict(self.implied) | {
            option: [side.paths[self._numbers[shard]] for shard in shards]
            for side in self.side_files.values()
            if (option := side.option) and not side.shared
        }

    @lazy
    def _numbers(self) -> dict[str, int]:
        return {shard: number for number, shard in enumerate(self.shards)}


@dataclass(frozen=True)
class Part(Generic[_O]):
    """The shards of `files` that this process opens. `held` has their numbers, and may be empty."""

    listing: Listing
    options: _O
    files: FileSet
    held: list[int]
    host: Host

    @property
    def paths(self) -> list[str]:
        return [self.files.shards[shard] for shard in self.held]

    def side_paths(self, role: str) -> list[str]:
        """Returns the held shards' side files of one role, which the dataset need not have."""
        side = self.files.side_files.get(role)
        return [side.paths[at] for at in ([0] if side.shared else self.held)] if side else []

    def open(self, paths: Sequence[str], mapped: bool = True) -> Files:
        return self.listing.open(paths, self.host.cache_dir, self.host.cache_size, mapped)


class Reader(Protocol):
    """Finds records in the shards that this process holds, which it numbers from 0."""

    def select(self, request: Request) -> Selection:
        """Finds the leading records that fit, at least one. Shards and indices are in range."""


@runtime_checkable
class Hintable(Protocol):
    """A reader that can get records ready before they are asked for."""

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        """Announces runs of records, or of one of `Opened.units`, in the order of coming need.

        Each run is in range of its shard, and not empty. This may look at a local index, and raise
        ShardwireError if that is damaged, but never waits for a store or a decoder.
        """


class Stored(NamedTuple):
    """Files that hold the bytes of shards. File i belongs to shard `shards[i]`."""

    files: Files
    shards: Ints
    # Each file's XXH3-64, where a scan has read it all anyway.
    hashes: Sequence[int | None] = ()

    @classmethod
    def in_order(cls, files: Files, each: int = 1) -> "Stored":
        """Assigns a file to every shard in turn, `each` times over."""
        return cls(files, np.tile(np.arange(len(files.paths) // each), each))


@dataclass(frozen=True)
class Opened:
    """The records of the held shards. ShardMap and Description explain the fields."""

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
    # For shards that are fetched or decoded in whole row groups, batches or compressed pieces.
    # They must depend on the shard alone, since the block order is cut by them.
    blocks: NaturalBlocks = field(default_factory=NaturalBlocks)


@dataclass(frozen=True)
class Format(Generic[_P]):
    name: str
    # The kind of record, by which a client chooses how to decode it.
    kind: str
    # In lower case. They may be compound, as `.jsonl.gz` and `.tfrecord-i-of-n` are.
    suffixes: tuple[str, ...]
    options: type[_P]
    open_shards: Callable[[Part[_P]], Opened]
    # Without it, the shards are the files that the paths name, or a folder's with the suffixes.
    list_shards: Callable[[Listing, _P, Placement], FileSet] | None = None
    # A folder that holds this file, or this folder if it ends in a slash, has this format.
    marker: str | None = None
    # A table's files may lie in partition folders, but not below a log such as Delta Lake's.
    is_table: bool = False
    # Whether files are expected to be added while it is served, which calls for a snapshot.
    grows: bool = False
    # Its options that only choose files, so that a snapshot's list stands for them.
    choosing: tuple[str, ...] = ()
    # Whether a folder's files may lie in subfolders, as a table's always may.
    nested: bool = False
    # Kinds of record that its files are often made from, and which give way to it in a folder.
    made_from: tuple[str, ...] = ()
    # Picks its files among a folder's names that have no format's suffix.
    claims: Callable[[Listing, str, list[str]], list[str]] | None = None
    # Tells its files by more than a suffix. It confirms a marker, and is otherwise asked only if no
    # suffix shows a format.
    recognizes: Callable[[Listing], bool] | None = None

    @property
    def is_flat(self) -> bool:
        return not (self.nested or self.is_table)

    def list_files(self, listing: Listing, placement: Placement | None = None) -> FileSet:
        """Lists a dataset's files, and refuses them if they are not one whole dataset."""
        placement, options = placement or Placement(), parse(listing.options, self.options)
        placement.check(listing.paths, listing.folder)
        if self.list_shards:
            files = self.list_shards(listing, options, placement)
        elif self.nested:
            files = FileSet(at_any_depth(listing, self.suffixes))
        else:
            files = FileSet(listing.expand(listing.paths, self.suffixes))
        listing.check_found(files.shards, self.is_table)
        return files

    def open(self, listing: Listing, files: FileSet, held: Mask, host: Host) -> Opened:
        """Opens the shards for which `held` is true."""
        options = parse({**listing.options, **files.implied}, self.options)
        part = Part(listing, options, files, np.flatnonzero(held).tolist(), host)
        try:
            return self.open_shards(part)
        except CorruptDataError as error:
            for path in [error.shard] if error.shard else part.paths[:1]:
                if _is_lfs_pointer(listing, path):
                    raise CorruptDataError(
                        f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`.",
                        shard=path,
                    ) from None
            raise


def _is_lfs_pointer(listing: Listing, path: str) -> bool:
    with contextlib.suppress(ShardwireError):
        return listing.read(path, len(_LFS_POINTER)) == _LFS_POINTER
    return False
