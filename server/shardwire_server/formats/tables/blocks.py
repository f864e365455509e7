"""Lists a table's blocks: the rows that are decoded together, such as those of a row group."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from shardwire_core.arrays import Ints, starts_of
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_server.formats.indexes import Indexes
from shardwire_server.formats.ranges import OFFSET_BYTES, read_numbers
from shardwire_server.formats.tables.rows import Shard

# A file's metadata may claim anything, and the sum over a table must fit the description.
_MOST_BLOCK_BYTES = 1 << 36


@runtime_checkable
class Encoded(Protocol):
    """A table file that knows better than its own size what its pages take in the cache."""

    def page_bytes(self, columns: Sequence[str]) -> Ints:
        """Estimates the bytes of each page, once those of the columns that it has are decoded."""


def table_blocks(
    shards: Sequence[Shard], file_sizes: Ints, columns: Sequence[str], kept: Indexes | None
) -> NaturalBlocks:
    """With a filter's `kept` rows, a block counts only those, and still takes all its bytes."""
    found = [np.empty((4, 0), np.int64)]
    for number, shard in enumerate(shards):
        file, borders = shard.file, [0]
        while borders[-1] < len(file.page_rows):
            borders.append(file.decoded_with(borders[-1]).stop)
        rows = starts_of(file.page_rows)[borders]
        if isinstance(file, Encoded):
            sizes = np.diff(starts_of(file.page_bytes(columns))[borders])
        else:
            sizes = (np.diff(rows) / max(1, rows[-1]) * file_sizes[number]).astype(np.int64)
        found.append(np.stack([np.full(len(sizes), number), rows[:-1], rows[1:], sizes]))
    numbers, firsts, ends, sizes = np.hstack(found)
    if kept:
        firsts, ends = (_kept_before(kept, numbers, rows) for rows in (firsts, ends))
    return NaturalBlocks(numbers, ends - firsts, sizes.clip(0, _MOST_BLOCK_BYTES))


def _kept_before(kept: Indexes, shards: Ints, rows: Ints) -> Ints:
    """Counts the kept rows before each of `rows`, by binary searches that run side by side."""
    low, high = np.zeros_like(rows), np.array(kept.counts, np.int64)[shards]
    while len(at := np.flatnonzero(low < high)):
        middle = (low[at] + high[at]) // 2
        before = read_numbers(kept.files, shards[at], middle * OFFSET_BYTES, 1)[:, 0] < rows[at]
        low[at], high[at] = (
            np.where(before, middle + 1, low[at]),
            np.where(before, high[at], middle),
        )
    return low
