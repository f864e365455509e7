"""Reads records that are each one range of a file, given a table of where they lie.

A table is little-endian 64-bit offsets: each record's start and end or, where there are no gaps
between records, only its end. It is read in place like the records themselves, so opening a shard
takes the same memory however many records it has.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwire_core.arrays import Bytes, Ints, any_of, fitting
from shardwire_core.errors import CorruptDataError
from shardwire_protos.description import shard_fingerprint_of
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.formats.format import Host, Opened, Stored
from shardwire_server.formats.indexes import Indexes, Scan, load_indexes
from shardwire_server.storage.files import Files, Preloadable, each_file, sample

OFFSET_BYTES = 8


def scan_ranges(
    data: Files, recipe: str, scan: Scan, host: Host, gaps: bool = True
) -> tuple[Opened, Indexes]:
    """Scans each file once, caches its table of ranges, and opens the files as shards.

    `scan` emits arrays with a row of start and end for each record or, without `gaps`, just ends.
    `recipe` names the scan, with its version and every option that changes its result.
    """
    indexes = load_indexes(data, [recipe] * len(data.paths), scan, host)

    def fingerprint(file: int) -> int:
        size = int(indexes.counts[file]) * OFFSET_BYTES
        last = indexes.files.read(file, [(size - OFFSET_BYTES, OFFSET_BYTES)]) if size else []
        return shard_fingerprint_of(sample(data, file), *last or [bytes(OFFSET_BYTES)])

    opened = Opened(
        RangeReader(data, data.sizes, indexes.files, np.zeros_like(data.sizes), gaps),
        indexes.counts // (2 if gaps else 1),
        data.sizes,
        np.array(each_file(data, fingerprint), np.uint64),
        stored=(Stored.in_order(data),),
    )
    return opened, indexes


def select_ranges(
    data: Files, files: Ints, starts: Ints, sizes: Ints, annex: bytes = b""
) -> Selection:
    """Selects records that are one range each."""

    def copy_to(out: Bytes) -> None:
        data.gather(files, starts, sizes, out)
        data.check_unchanged(files)

    return Selection(
        len(sizes), sizes, copy_to, annex, partial(data.in_place, files, starts, sizes)
    )


def read_numbers(tables: Files, files: Ints, places: Ints, count: int) -> Ints:
    """Reads a row of `count` 64-bit numbers from each place, which counts in bytes."""
    numbers = np.empty(len(places) * count, "<i8")
    sizes = np.full(len(places), count * OFFSET_BYTES)
    tables.gather(files, places, sizes, numbers.view(np.uint8))
    return numbers.reshape(-1, count)


@dataclass(frozen=True)
class RangeReader:
    """Reads records from ranges. Shard i is the first `data_sizes[i]` bytes of file i of `data`.

    Its table is in file i of `tables`, from `table_starts[i]` on.
    """

    data: Files
    data_sizes: Ints
    tables: Files
    table_starts: Ints
    gaps: bool = False

    def select(self, request: Request) -> Selection:
        shards, indices = request.shards, request.indices
        starts, ends = self.bounds(shards, indices)
        sizes = ends - starts
        count = fitting(sizes, request.max_bytes)
        shards, starts, sizes = shards[:count], starts[:count], sizes[:count]
        if sizes[0] > MAX_RECORD_BYTES:  # a later one would not have fitted
            raise CorruptDataError(
                f"Record {indices[0]} of {self.data.paths[shards[0]]} is {sizes[0]:,} bytes, "
                "but the limit is 1 GiB.",
                shard=self.data.paths[shards[0]],
                index=int(indices[0]),
            )
        if self.tables is not self.data:
            self.tables.check_unchanged(shards)
        return select_ranges(self.data, shards, starts, sizes)

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        if isinstance(self.data, Preloadable):
            firsts, ends = self.bounds(shards, starts)[0], self.bounds(shards, stops - 1)[1]
            self.data.preload(shards, firsts, np.maximum(ends - firsts, 0))

    def offsets(self, shards: Ints, indices: Ints) -> Ints:
        """Reads the records' starts and their ends, as two rows."""
        places = self.table_starts[shards] + indices * (OFFSET_BYTES << self.gaps)
        if self.gaps:
            return read_numbers(self.tables, shards, places, 2).T
        # A shard's first record starts at 0, whatever lies before its end, if anything does.
        first = (indices == 0).nonzero()[0]
        if not any_of(places[first] < OFFSET_BYTES):
            pairs = read_numbers(self.tables, shards, places - OFFSET_BYTES, 2)
            pairs[first, 0] = 0
            return pairs.T
        later, pairs = indices.nonzero()[0], np.zeros((len(indices), 2), np.int64)
        pairs[first, 1:] = read_numbers(self.tables, shards[first], places[first], 1)
        pairs[later] = read_numbers(self.tables, shards[later], places[later] - OFFSET_BYTES, 2)
        return pairs.T

    def bounds(self, shards: Ints, indices: Ints) -> tuple[Ints, Ints]:
        """Returns where each record starts and ends, and checks that both lie within its shard."""
        starts, ends = self.offsets(shards, indices).copy()  # contiguous rows compare faster
        wrong = (starts < 0) | (starts > ends) | (ends > self.data_sizes[shards])
        if any_of(wrong):
            at = wrong.argmax()
            for files in self.data, self.tables:  # a change would explain it
                files.check_unchanged(shards[at : at + 1])
            raise CorruptDataError(
                f"Record {indices[at]} of {self.data.paths[shards[at]]} is listed from byte "
                f"{starts[at]:,} to {ends[at]:,} of {self.data_sizes[shards[at]]:,}, so the "
                "file's table of offsets is damaged.",
                shard=self.data.paths[shards[at]],
                index=int(indices[at]),
            )
        return starts, ends
