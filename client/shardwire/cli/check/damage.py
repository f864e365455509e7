"""Reads every record of a dataset, and reports each damaged file or record.

A reader stops at the first fault, so each fault is narrowed down: a dataset that does not open is
tried file by file, and a batch that does not read is halved until single records remain.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import shardwire
from shardwire import Source
from shardwire.cli.records import for_inspection, options_for_paths
from shardwire.cli.terminal import progress, say
from shardwire_core.errors import ConfigError, CorruptDataError, DatasetChangedError, ShardwireError
from shardwire_server.config.placement import Placement
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.choice import choose_format
from shardwire_server.formats.format import FileSet
from shardwire_server.storage.listing import Listing

# A batch is about this many stored bytes, and never more records than this.
BATCH_BYTES = 4 << 20
BATCH_RECORDS = 1024


def list_files(
    paths: list[str], options: list[str], present_only: bool, allow_partial: bool
) -> tuple[FileSet, Mapping[str, Any]]:
    """Returns the dataset's files, and the options that open them one by one."""
    parsed = options_for_paths(options)
    listing = Listing(spec_from_value({**parsed, "paths": paths}))
    Placement(present_only=present_only).check(listing.paths, listing.folder)
    format = choose_format(listing)
    parsed["format"] = format.name  # which one shard alone need not show
    lenient = {**parsed, "paths": paths, "allow_partial": True}
    files = format.list_files(Listing(spec_from_value(lenient)) if allow_partial else listing)
    sides = [path for side in files.side_files.values() for path in side.paths]
    stored = listing.options_to_open([*files.shards, *sides])
    if listing.snapshot(paths[0]):
        parsed = stored | {"format": format.name}
    return files, parsed


@dataclass
class Checker:
    """Prints problems as they are found, since there may be millions, and keeps the totals."""

    files: FileSet
    options: Mapping[str, Any]
    allow_pickle: bool
    problems: int = 0
    intact: int = 0
    shards: int = 0
    _last: str = ""

    def report(self, problem: object) -> None:
        if str(problem) != self._last:  # every row of a table's damaged page has the same
            self.problems += 1
            self._last = str(problem)
            say(self._last)

    def try_open(self, paths: list[str], some_shards: bool = True) -> Source | ShardwireError:
        # The split has been chosen, and the name of one shard need not show it.
        own = {"split": None, **self.files.options_for(paths)} if some_shards else {}
        # With no cache, since it is the data that is to be checked and not a copy of it.
        options: dict[str, Any] = {"cache_size": 0, **self.options, **own}
        try:
            return shardwire.open(paths, **options)
        except ShardwireError as error:
            return error

    def read_each(self, shards: list[str], together: ShardwireError | None) -> None:
        """Reads shards one by one. `together` is their error as a dataset, if not yet explained."""
        refused = (isinstance(self.try_open([shard]), ConfigError) for shard in shards)
        if together and shards and all(refused):
            raise together  # the call is at fault, not the data
        for shard in shards:
            source = self.try_open([shard])
            if isinstance(source, ShardwireError):
                self.report(source)
            else:
                self.read(source, f"Checking {os.path.basename(shard)}")
        if together and self.shards == len(shards):  # each opens, but they do not fit together
            self.report(together)

    def read(self, opened: Source, label: str) -> None:
        source = for_inspection(opened, self.allow_pickle)
        shards = source.shard_map
        largest = int((shards.sizes // shards.lengths.clip(min=1)).max(initial=1))
        step = max(1, min(BATCH_RECORDS, BATCH_BYTES // largest))
        self.shards += len(shards)
        self.intact += len(source)
        with opened, progress(label, len(source)) as advance:
            for start in range(0, len(source), step):
                batch = range(start, min(start + step, len(source)))
                for error in _damaged(source, batch):
                    self.report(error)
                    self.intact -= 1
                advance(len(batch))


def _damaged(source: Source, batch: range) -> Iterator[ShardwireError]:
    """Yields an error for each damaged record, which names the record and its shard."""
    try:
        source.get_batch(batch)
    except (CorruptDataError, DatasetChangedError) as error:
        if len(batch) == 1:
            yield error
        else:
            yield from _damaged(source, batch[: len(batch) // 2])
            yield from _damaged(source, batch[len(batch) // 2 :])
