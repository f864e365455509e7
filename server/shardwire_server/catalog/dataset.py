"""Opens a dataset, describes it, and passes checked requests on to its format's reader."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwire_core import counters
from shardwire_core.arrays import distinct
from shardwire_core.errors import (
    ConfigError,
    ShardwireError,
)
from shardwire_core.lazy import lazy
from shardwire_protos.description import Description
from shardwire_protos.fetch import RECORDS, Request, Selection
from shardwire_protos.limits import MAX_HINT_RUNS
from shardwire_protos.shard_map import MOST_TOTAL, NOT_HELD, ShardMap
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog.requests import check_indices, check_shards, lengths_in
from shardwire_server.config.paths import shared_folder, short_names
from shardwire_server.formats.choice import choose_format
from shardwire_server.formats.content import content_hashes
from shardwire_server.formats.format import Hintable, Host
from shardwire_server.formats.objects import folder_of
from shardwire_server.storage.listing import Listing

_T = TypeVar("_T", bound=np.generic)
_A = TypeVar("_A")
_R = TypeVar("_R")


class Dataset:
    def __init__(self, name: str, listing: Listing, host: Host) -> None:
        format = choose_format(listing)
        files = format.list_files(listing, host.placement)
        paths, held = files.shards, np.zeros(len(files.shards), np.bool_)
        held[host.placement.held(name, paths)] = True
        opened = format.open(listing, files, held, host)

        def spread(values: NDArray[_T], elsewhere: int = 0) -> NDArray[_T]:
            every = np.full(len(paths), elsewhere, values.dtype)
            every[held] = values
            return every

        shard_map = ShardMap(
            short_names(paths),
            spread(opened.lengths, NOT_HELD),
            spread(opened.sizes),
            spread(opened.fingerprints),
            {key: spread(values) for key, values in opened.shard_details.items()},
            opened.interleaved,
            spread(content_hashes(opened, host)),
        )
        shard_map.check_layout()
        blocks = opened.blocks.merged().renumbered(np.flatnonzero(held))
        remote = any(each.files.remote for each in opened.stored)
        loaded = int(blocks.sizes.sum()) or shard_map.size * remote
        cache_bytes = host.cache_size + (host.memory_cache_size if len(blocks) else 0)
        self.description = Description(
            name,
            format.name,
            shard_map,
            opened.details,
            format.kind,
            blocks,
            takes_hints=bool(loaded) and isinstance(opened.reader, Hintable),
            # No order saves a request where each record is a file.
            over_cache=loaded > cache_bytes and files.shards_are_files,
            cache_bytes=min(cache_bytes, MOST_TOTAL),
        )
        self._paths, self._objects = paths, () if files.shards_are_files else files.records
        self._reader, self._units = opened.reader, opened.units
        self._advice = "; `shardwire snapshot` freezes a listing" if format.grows else ""
        self._numbers = np.cumsum(held) - 1  # what the reader calls each shard

    @property
    def folder(self) -> str:
        """What its description leaves out of the paths of its files. It is sent to no client."""
        return folder_of(self._objects) if self._objects else shared_folder(self._paths)

    @lazy
    def described(self) -> bytes:
        """A serialized DescribeResponse of this dataset alone."""
        return pb.DescribeResponse(datasets=[self.description.to_message()]).SerializeToString()

    def count_sent(self, records: int, size: int, direct: bool = False) -> None:
        name = self.description.name
        counters.add(("records", name), records)
        counters.add(("bytes", name), size)
        if direct:
            counters.add(("direct_bytes",), size)
        if records:
            counters.set_level(("last_read_timestamp_seconds", name), time.time())

    def likely_size(self, request: Request) -> int:
        """Estimates the reply's size from what a record or a unit takes in its files."""
        description, units = self.description, request.units
        if units is None or units.unit not in self._units:
            return min(request.max_bytes, description.stored_size(len(request.indices)))
        total = max(1, int(description.shard_map.details[units.unit].sum()))
        return min(request.max_bytes, int(units.counts.sum()) * description.size // total)

    def select(self, request: Request) -> Selection:
        """Finds the leading records of a request that fit its budget. May wait for the disk."""
        if not len(request.shards):
            raise ConfigError("The request names no record.")
        check_shards(request, self.description, self._advice)
        check_indices(request, self.description.shard_map, self._units)
        held = request
        if not self.description.shard_map.whole:
            held = replace(request, shards=self._numbers[request.shards])
        selection = self._naming_shard(request, self._reader.select, held)
        return replace(selection, copy_to=partial(self._naming_shard, request, selection.copy_to))

    def hint(self, request: Request) -> None:
        """Checks a hint, and passes on as many of its leading runs as the caches can hold."""
        shards, units, shard_map = request.shards, request.units, self.description.shard_map
        if units is None or not 1 <= len(shards) <= MAX_HINT_RUNS:
            raise ConfigError(
                f"A hint needs a unit and 1 to {MAX_HINT_RUNS:,} runs, but has {len(shards):,} "
                f"{'runs' if units else 'indices and no unit'}."
            )
        check_shards(request, self.description, self._advice)
        check_indices(request, shard_map, (RECORDS, *self._units))
        if not (self.description.takes_hints and isinstance(self._reader, Hintable)):
            return
        each = shard_map.sizes[shards] / np.maximum(lengths_in(units.unit, shard_map)[shards], 1)
        fits = np.cumsum(each * units.counts) <= self.description.cache_bytes
        if len(at := np.flatnonzero(fits & (units.counts > 0))):
            starts, unit = request.indices[at], None if units.unit == RECORDS else units.unit
            self._reader.hint(self._numbers[shards[at]], starts, starts + units.counts[at], unit)

    def _naming_shard(self, request: Request, call: Callable[[_A], _R], argument: _A) -> _R:
        """Fills in the shard of an error. Storage and formats know only the path of a file."""
        try:
            return call(argument)
        except ShardwireError as error:
            names = self.description.shard_map.names
            shards = distinct(request.shards, len(names)).tolist()
            if len(shards) > 1:
                shards = [shard for shard in shards if self._paths[shard] == error.shard]
            error.shard = names[shards[0]] if shards else None
            if len(request.indices) == 1 and not request.units:
                error.index = int(request.indices[0])
            raise
