"""The runs of records that a format can only fetch or decode whole, such as row groups."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from shardwire_core.arrays import Ints, among, starts_of
from shardwire_protos.shard_map import MOST_TOTAL, ShardMap
from shardwire_protos.v1 import shardwire_pb2 as pb

# Enough to repay a request to a store, and little enough that a window holds thousands.
BLOCK_BYTES = 256 << 10


def _none() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class NaturalBlocks:
    """Block i is the next `records[i]` records of shard `shards[i]`, and takes `sizes[i]` bytes.

    Those are bytes in the cache: unpacked or decoded. `shards` never falls. A shard's blocks cover
    it, unless it has none because any run of its records can be read alone.
    """

    shards: Ints = field(default_factory=_none)
    records: Ints = field(default_factory=_none)
    sizes: Ints = field(default_factory=_none)

    def __len__(self) -> int:
        return len(self.shards)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NaturalBlocks) and np.array_equal(self._rows(), other._rows())

    def merged(self) -> Self:
        """Leaves out empty blocks, and joins a shard's small neighbours to about BLOCK_BYTES."""
        shards, records, sizes = self._rows()[:, self.records > 0]
        before = starts_of(sizes)[:-1]
        spans = (before - before[np.searchsorted(shards, shards)]) // BLOCK_BYTES
        begins = (np.diff(shards, prepend=-1) != 0) | (np.diff(spans, prepend=-1) != 0)
        firsts = np.flatnonzero(begins | (sizes >= BLOCK_BYTES))
        return type(self)(shards[firsts], *np.add.reduceat([records, sizes], firsts, axis=1))

    def renumbered(self, numbers: Ints) -> Self:
        """Calls shard i `numbers[i]`, or leaves it out where that is negative."""
        shards = numbers[self.shards]
        kept = shards >= 0
        return type(self)(shards[kept], self.records[kept], self.sizes[kept])

    def united(self, other: "NaturalBlocks") -> Self:
        """Adds the blocks of the shards that only `other` has."""
        rows = np.hstack([self._rows(), other._rows()[:, ~among(other.shards, self.shards)]])
        return type(self)(*rows[:, np.argsort(rows[0], kind="stable")])

    def to_message(self) -> pb.Blocks | None:
        shards, records, sizes = self._rows().tolist()
        return pb.Blocks(shards=shards, records=records, sizes=sizes) if shards else None

    @classmethod
    def from_message(cls, message: pb.Blocks, shard_map: ShardMap) -> Self:
        """Raises ValueError unless the blocks cover their shards."""
        columns: list[Iterable[int]] = [message.shards, message.records, message.sizes]
        shards, records, sizes = np.array([np.fromiter(each, np.int64) for each in columns])
        if len(shards) and not (
            (np.diff(shards, prepend=0, append=len(shard_map) - 1) >= 0).all()
            and min(shards.min(), records.min() - 1, sizes.min()) >= 0
            and max(records.sum(dtype=float), sizes.sum(dtype=float)) <= MOST_TOTAL
        ):
            raise ValueError("The blocks are out of order, or of no real size.")
        covered = np.diff(starts_of(records)[np.searchsorted(shards, range(len(shard_map) + 1))])
        if (covered != shard_map.lengths)[shards].any():
            raise ValueError("The blocks do not cover their shards.")
        return cls(shards, records, sizes)

    def _rows(self) -> Ints:
        return np.array([self.shards, self.records, self.sizes], np.int64)
