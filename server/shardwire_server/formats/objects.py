"""Objects: each record is a whole file, in a store or below a folder.

However many there are, they are dealt in runs into at most 256 shards, so the shard map stays
small. The keys stay on the server, and travel with the records that they name.
"""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shardwire_core.arrays import Ints, fitting, numbers_in, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_KEYS_IN_A_RUN, MAX_RECORD_BYTES
from shardwire_server.config.options import Options
from shardwire_server.config.paths import is_address
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part, Stored
from shardwire_server.formats.ranges import select_ranges
from shardwire_server.storage.files import Entry, Files, Preloadable
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.remote.store import split

# Fingerprints depend on this.
_MOST_SHARDS = 256
# More local files than this are read with plain calls, to leave mappings for other datasets.
_MOST_MAPPED_FILES = 16_384
# What a name adds to a reply, about.
_NAME_BYTES = 128
_MOST_HINTED_OBJECTS = 1 << 16


class ObjectOptions(Options):
    suffixes: Any = ()  # a list, or text with commas


def _list_shards(listing: Listing, options: ObjectOptions, placement: Placement) -> FileSet:
    if placement.present_only:
        raise ConfigError("Objects cannot be served as they are present; use a part I/N.")
    addresses = [path for path in listing.paths if path.strip()]  # "" is the current folder
    entries = listing.objects(
        addresses, listing.spec.listed, parse_suffixes(options.suffixes or ())
    )
    return FileSet(shard_names(len(entries)), records=entries)


def shard_names(objects: int) -> list[str]:
    count = min(objects, _MOST_SHARDS)
    return [f"objects-{at:03}-of-{count:03}" for at in range(count)]


def borders_of(files: FileSet) -> list[int]:
    """Returns the first record of each shard, and the end of the last."""
    count = len(files.shards)
    return [len(files.records) * shard // count for shard in range(count + 1)]


def parse_suffixes(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(i, str) for i in items):
        raise ConfigError(f"The option 'suffixes' is a list such as '.jpg,.png', not {value!r}.")
    return tuple(item.strip().lower() for item in items if item.strip())


def _open(part: Part[ObjectOptions]) -> Opened:
    entries, borders = part.files.records, borders_of(part.files)
    groups = [entries[start:end] for start, end in itertools.pairwise(borders)]
    fingerprints = np.array(list(map(_fingerprint, groups)), "<u8")
    held = [entry for shard in part.held for entry in groups[shard]]
    files = part.open([entry.path for entry in held], len(held) <= _MOST_MAPPED_FILES)
    lengths = np.diff(borders)[part.held]
    firsts = starts_of(lengths)
    return Opened(
        _Reader(files, held, firsts),
        lengths,
        np.diff(starts_of(files.sizes)[firsts]),
        fingerprints[part.held],
        {"keys": lengths},
        # So that servers which share no shard still notice that they listed different things.
        {"listing": xxhash.xxh3_128_digest(fingerprints.tobytes())},
        units=("keys",),
        stored=(Stored(files, np.repeat(np.arange(len(lengths)), lengths)),),
    )


def _fingerprint(entries: Sequence[Entry]) -> int:
    listed = [(_name(entry)[1], entry.size, entry.etag.strip('"')) for entry in entries]
    return shard_fingerprint_of(b"objects", json.dumps(listed).encode())


def folder_of(entries: Sequence[Entry]) -> str:
    """Returns what precedes the key in the path of every object, or nothing if that differs."""
    folders = {entry.path.removesuffix(_name(entry)[1]) for entry in entries}
    return folders.pop() if len(folders) == 1 else ""


def _name(entry: Entry) -> tuple[str, str]:
    if is_address(entry.path):
        return split(entry.path)
    return "", entry.key or os.path.basename(entry.path)  # other formats' snapshots have no keys


@dataclass(frozen=True)
class _Reader:
    files: Files
    entries: Sequence[Entry]
    firsts: Ints

    def select(self, request: Request) -> Selection:
        numbers = self.firsts[request.shards] + request.indices
        if request.units:
            return self._keys(numbers, request.units.counts, request.max_bytes)
        sizes = self.files.sizes[numbers]
        count = fitting(sizes + _NAME_BYTES, request.max_bytes)
        numbers, sizes = numbers[:count], sizes[:count]
        if sizes[0] > MAX_RECORD_BYTES:
            raise CorruptDataError(
                f"{self.files.paths[numbers[0]]} is {sizes[0]:,} bytes, but the limit is 1 GiB."
            )

        names = json.dumps([_name(self.entries[number]) for number in numbers.tolist()]).encode()
        return select_ranges(self.files, numbers, np.zeros_like(sizes), sizes, names)

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        if unit is None and isinstance(self.files, Preloadable):
            counts = np.minimum(stops - starts, _MOST_HINTED_OBJECTS)
            runs = fitting(counts, _MOST_HINTED_OBJECTS)
            numbers = numbers_in((self.firsts[shards] + starts)[:runs], counts[:runs])
            self.files.preload(numbers, np.zeros_like(numbers), self.files.sizes[numbers])

    def _keys(self, firsts: Ints, counts: Ints, max_bytes: int) -> Selection:
        """Selects runs of keys, each as a JSON list."""
        if counts.max() > MAX_KEYS_IN_A_RUN:
            raise ConfigError(f"A run may have {MAX_KEYS_IN_A_RUN:,} keys at most.")
        runs: list[bytes] = []
        for first, count in zip(firsts.tolist(), counts.tolist(), strict=True):
            keys = [_name(entry)[1] for entry in self.entries[first : first + count]]
            run = json.dumps(keys).encode()
            if (max_bytes := max_bytes - len(run)) < 0 and runs:
                break
            runs.append(run)
        data = np.frombuffer(b"".join(runs), np.uint8)
        sizes = np.array(list(map(len, runs)), np.int64)
        return Selection(len(runs), sizes, lambda out: np.copyto(out, data))


FORMAT = Format("objects", "object", (), ObjectOptions, _open, _list_shards, grows=True)
