"""Reads Mosaic's `index.json`, and finds the shards that a dataset's paths name.

Only the index knows a shard's unpacked size and hashes, so a shard that is named itself is looked
up in the nearest index that lists it.
"""

import itertools
import os
import re
from typing import Annotated, NamedTuple

import msgspec

from shardwire_core.errors import AuthError, ConfigError, CorruptDataError
from shardwire_core.mds_encodings import encoding_named
from shardwire_server.config.paths import is_address, split
from shardwire_server.storage import splits
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import search_options
from shardwire_server.storage.remote.store import has_whole_bucket

INDEX = "index.json"
COMPRESSIONS = ("zstd", "gz", "bz2", "br", "snappy")
SUFFIXES = (".mds", *(f".mds.{name}" for name in COMPRESSIONS))

_MOST_INDEX_BYTES = 256 << 20  # about half a million shards
_HEAD_BYTES = 64 << 10
_MOST_LEVELS = 4  # of folders in which a shard's index is looked for
_BOM = b"\xef\xbb\xbf"
_SIGNS = re.compile(rb'(?s)\s*\{(?=.*"shards"\s*:\s*\[\s*\{).*"(column_encodings|raw_data)"\s*:')
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]


class StoredFile(msgspec.Struct):
    basename: str
    bytes: _Count
    hashes: dict[str, str] = {}


class Shard(msgspec.Struct):
    format: str
    samples: _Count
    raw_data: StoredFile
    zip_data: StoredFile | None = None
    compression: str | None = None
    column_names: list[str] = []
    column_encodings: list[str] = []
    column_sizes: list[int | None] = []
    version: int = 2

    @property
    def columns(self) -> tuple[tuple[str, str], ...]:
        return tuple(zip(self.column_names, self.column_encodings, strict=True))

    @property
    def codec(self) -> str:
        return (self.compression or "").partition(":")[0]


class _Index(msgspec.Struct):
    version: int
    shards: list[Shard]


class Found(NamedTuple):
    """A shard's file, which is the compressed one if `packed`, and the index that lists it."""

    path: str
    packed: bool
    shard: Shard
    listed_in: str

    @property
    def stored(self) -> StoredFile:
        return (self.packed and self.shard.zip_data) or self.shard.raw_data


def parse_index(text: bytes, path: str) -> list[Shard]:
    """Returns the shards of an index, and refuses those that cannot be read."""
    try:
        index = msgspec.json.decode(text.removeprefix(_BOM), type=_Index)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise CorruptDataError(f"{path} is damaged, or is no index of MDS ({error}).") from None
    checked = set()
    for shard in index.shards:
        name = f"{shard.raw_data.basename!r:.200}"
        if (shard.format, shard.version, index.version) != ("mds", 2, 2):
            raise ConfigError(
                f"{path} lists {name} as {shard.format!r:.20} of version "
                f"{index.version if shard.version == 2 else shard.version}, but only 'mds' of "
                "version 2 is read."
            )
        for file in filter(None, (shard.raw_data, shard.zip_data)):
            if not file.basename or re.search(r"\A/|(\A|/)\.\.(/|\Z)|\0", file.basename):
                raise CorruptDataError(f"{path} lists {file.basename!r:.200}, outside its folder.")
        if shard.zip_data and shard.codec not in COMPRESSIONS:
            raise ConfigError(f"{path} gives {name} the unknown compression {shard.codec!r:.20}.")
        columns = (*shard.column_encodings, *shard.column_sizes, len(shard.column_names))
        if columns not in checked:
            _check_columns(shard, path)
            checked.add(columns)
    return index.shards


def _check_columns(shard: Shard, path: str) -> None:
    if not len(shard.column_names) == len(shard.column_encodings) == len(shard.column_sizes):
        raise CorruptDataError(f"{path} does not give each column a name, an encoding and a size.")
    for (name, text), size in zip(shard.columns, shard.column_sizes, strict=True):
        if not (encoding := encoding_named(text)):
            raise ConfigError(
                f"{path} gives the column {name!r:.100} the encoding {text!r:.100}, which is not "
                "one of Mosaic's own."
            )
        if encoding.size != size:
            raise CorruptDataError(
                f"{path} gives the column {name!r:.100} the size {size}, which {text} has not."
            )


def recognizes(listing: Listing) -> bool:
    """Whether the first path is, holds or matches an `index.json` that Mosaic wrote."""
    item = split(listing.paths, listing.folder)[0]
    try:
        if not (index := _index_in(listing, item)):
            index = _indexes_among(_expanded(listing, item))[0]
        return bool(_SIGNS.match(listing.read(index, _HEAD_BYTES).removeprefix(_BOM)))
    except (ConfigError, IndexError):
        return False


def _indexes_among(files: list[str]) -> list[str]:
    return [file for file in files if os.path.basename(file) == INDEX]


def _index_in(listing: Listing, item: str) -> str | None:
    endings = (*SUFFIXES, INDEX)
    named = item.lower().endswith(endings) and not listing.is_folder(item, endings)
    if named or listing.snapshot(item) or not listing.holds(item, INDEX):
        return None
    folder = listing.locate_item(item)
    listing.found_in(folder, [index := os.path.join(folder, INDEX)])
    return index


def _expanded(listing: Listing, item: str) -> list[str]:
    """Lists an item's files. A folder without shards stands for the splits in its subfolders."""
    try:
        return listing.expand([item], SUFFIXES)
    except ConfigError as error:
        pattern = f"{item.rstrip('/')}/*/{INDEX}"
        try:
            indexes = listing.expand([pattern], SUFFIXES)
        except ConfigError:
            raise error from None
        if splits.are_splits(index.split("/")[-2] for index in indexes):
            return indexes
        raise ConfigError(
            f"{item} has no {INDEX} of its own, but its subfolders have, such as {indexes[0]}; "
            f"name one of them, or join them with the glob {pattern}."
        ) from None


class Finder:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._by_path: dict[str, dict[str, Found]] = {}

    def shards(self) -> list[Found]:
        listing, found = self.listing, list[Found]()
        wanted = search_options(listing.options).split
        for item in split(listing.paths, listing.folder):
            if index := _index_in(listing, item):
                listed, root = self._listed(index), index.removesuffix(INDEX)
                kept = splits.chosen([it.path for it in listed], [root], wanted)
                found += itertools.compress(listed, kept)
            else:
                files = _expanded(listing, item)
                if wanted is None and len(indexes := _indexes_among(files)) > 1:
                    splits.check_objects(item, indexes)
                found += self._named(files)
        if not found:
            raise ConfigError(f"The index of {listing.paths[0]} lists no shard.")
        return found

    def _named(self, files: list[str]) -> list[Found]:
        """Takes each shard once, though a glob matches its index and both of its files."""
        found: dict[str, Found] = {}
        named = [each for index in _indexes_among(files) for each in self._listed(index)]
        named += [self._look_up(file) for file in files if os.path.basename(file) != INDEX]
        for each in named:
            raw = os.path.normpath(_beside(each.listed_in, each.shard.raw_data))
            if raw not in found or each.packed > found[raw].packed:
                found[raw] = each
        return list(found.values())

    def _listed(self, index: str) -> list[Found]:
        """Prefers the compressed file, which Mosaic's reader may have swapped for the plain one."""
        shards = self._read(index)

        def is_packed(shard: Shard) -> bool:
            return bool(shard.zip_data) and (
                self._exists(_beside(index, shard.zip_data or shard.raw_data))
                or not self._exists(_beside(index, shard.raw_data))
            )

        if is_address(index):
            self.listing.look_up([_beside(index, it.zip_data) for it in shards if it.zip_data])
        found = [Found("", is_packed(shard), shard, index) for shard in shards]
        found = [each._replace(path=_beside(index, each.stored)) for each in found]
        self.listing.found_in(os.path.dirname(index), [each.path for each in found])
        return found

    def _look_up(self, file: str) -> Found:
        folder = file
        for _ in range(_MOST_LEVELS):
            folder = folder.rpartition("/")[0]
            above = is_address(file) and not has_whole_bucket(folder + "/")
            if above or not folder or folder.endswith("/"):  # above the disk's root or a bucket
                break
            if (index := f"{folder}/{INDEX}") not in self._by_path:
                shards = self._read(self.listing.beside(file, index)) if self._exists(index) else []
                self._by_path[index] = {
                    (path := _beside(index, it)): Found(path, it is shard.zip_data, shard, index)
                    for shard in shards
                    for it in filter(None, (shard.raw_data, shard.zip_data))
                }
            if found := self._by_path[index].get(file):
                return found
        if not self._exists(file):
            raise ConfigError(f"The file or folder {file} does not exist.")
        raise ConfigError(
            f"No {INDEX} beside or above {file} lists it. Mosaic writes the index last, so its "
            "writer may not have finished."
        )

    def _exists(self, path: str) -> bool:
        try:
            return self.listing.exists(path)
        except AuthError:  # S3 says that of a missing key to those who may not list
            return False

    def _read(self, index: str) -> list[Shard]:
        if self.listing.entries([index])[0].size > _MOST_INDEX_BYTES:
            raise ConfigError(f"{index} is over the limit of {_MOST_INDEX_BYTES >> 20} MiB.")
        return parse_index(self.listing.read(index, _MOST_INDEX_BYTES), index)


def _beside(index: str, file: StoredFile) -> str:
    return index.removesuffix(INDEX) + os.path.normpath(file.basename)
