"""Writes the shards of `pack`.

Shards are read back one after the other, so the number of records must be known before the first
shard can end. The input is therefore gone through twice: once to count it and refuse what cannot
be packed, and once to write it. Neither pass keeps a list of records.
"""

import os
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

import zstandard

from shardwire.cli.pack.destination import Destination
from shardwire.cli.pack.inputs import Inputs, file_records, line_records
from shardwire.cli.terminal import progress
from shardwire_core.errors import ConfigError, ShardwireError, list_some
from shardwire_core.progress import Advance
from shardwire_server.storage.local.permissions import no_wider_than

_BUFFER_BYTES = 1 << 20


def write_dataset(
    paths: Sequence[str],
    destination: Destination,
    *,
    lines: bool = False,
    hidden: bool = False,
    follow_links: bool = False,
) -> tuple[int, int]:
    """Packs the inputs, and returns the number of records and the bytes that they take on disk."""
    inputs = Inputs(paths, destination.owns, hidden, follow_links)
    with destination.staging() as folder:
        with progress("Counting", None):
            records = line_records(inputs, spool=folder) if lines else file_records(inputs)
            mode = no_wider_than(chain(paths, (path for path, _ in inputs.walk())), folder)
        if not records.count:
            kind = "lines" if lines else "files"
            raise ConfigError(f"There are no {kind} to pack in {list_some(paths)}.")

        staged = [folder / f"new-{n}{shard.suffix}" for n, shard in enumerate(destination.shards)]
        with progress("Packing", records.count) as advance:
            remaining, written = records.read(), 0
            each, extra = divmod(records.count, len(staged))
            for number, path in enumerate(staged):
                written += _write_shard(islice(remaining, each + (number < extra)), path, advance)
            if written != records.count or next(remaining, None) is not None:
                raise ShardwireError(
                    f"The input changed while it was packed, so {destination.name} was not written."
                )
        size = sum(path.stat().st_size for path in staged)
        for path in staged:
            path.chmod(mode)
        destination.publish(staged)
    return records.count, size


def _write_shard(records: Iterable[bytes], path: Path, advance: Advance) -> int:
    """Writes the records back to back, and then where each one ends."""
    if path.suffix == ".bagz":
        records = map(zstandard.ZstdCompressor(write_checksum=True).compress, records)
    ends, end = array("Q"), 0
    with path.open("wb", _BUFFER_BYTES) as file:
        for record in records:
            end += file.write(record)
            ends.append(end)
            advance(1)
        file.write(ends)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the final name on an empty file
    return len(ends)
