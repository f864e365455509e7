"""Writes the shards of `pack`.

Shards are read back one after the other, so the number of records must be known before the first
shard can end. The input is therefore gone through twice: once to count it and refuse what cannot
be packed, and once to write it. Neither pass keeps a list of records.
"""

import errno
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import bagz  # type: ignore[import-untyped, unused-ignore]
import zstandard

from shardwire.cli.pack.destination import Destination
from shardwire.cli.pack.inputs import Inputs, file_records, line_records
from shardwire.cli.terminal import progress
from shardwire_core.errors import ConfigError, ShardwireError, list_some
from shardwire_core.progress import Advance
from shardwire_server.storage.local.permissions import no_wider_than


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
    if path.suffix == ".bagz":
        # bagz.Writer's own frames have no checksum, and it gives an empty record no frame.
        records = map(zstandard.ZstdCompressor(write_checksum=True).compress, records)
    written = 0
    try:
        writer = bagz.Writer(path, bagz.Writer.Options(compression=bagz.CompressionNone()))
        try:
            for record in records:
                writer.write(record)
                written += 1
                advance(1)
        except BaseException:
            with suppress(ValueError):  # the first error is the one to report
                writer.close()
            raise
        writer.close()
    except ShardwireError:
        raise
    except ValueError as error:  # bagz says "CODE: Failed to write: reason; call"
        raise OSError(errno.EIO, str(error).partition("; ")[0].rpartition(": ")[2]) from error
    with path.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave the final name on an empty file
    return written
