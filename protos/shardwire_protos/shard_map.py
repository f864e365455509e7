"""Maps a dataset's global indices to shards.

Shard i owns the indices from starts[i] up to starts[i + 1], so a whole batch is located with one
searchsorted call. Interleaved shards alternate instead, one record each.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwire_core.arrays import Hashes, Ints, Mask, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy

NOT_HELD = -1
# For fewer, the calls that a table needs cost more than they save.
_FEW_INDICES = 512
# Of records, bytes or tokens in a dataset. It leaves room in 64 bits to turn any count into bytes.
MOST_TOTAL = 1 << 56
# The details that count something.
_UNITS = ("tokens", "offsets", "keys", "rows")


@dataclass(frozen=True, eq=False, repr=False)
class ShardMap:
    """A dataset's shards, as one array for each thing that is known about them.

    A server's map has the length NOT_HELD for each shard that it lacks. A source's map is whole.
    """

    names: tuple[str, ...]
    lengths: Ints
    sizes: Ints
    fingerprints: Hashes
    details: Mapping[str, Ints] = field(default_factory=dict)
    interleaved: bool = False
    # Each shard's content hash, or 0 where there is none. All are 0 if this is left out.
    contents: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))

    def __post_init__(self) -> None:
        if not len(self.contents):
            vars(self)["contents"] = np.zeros(len(self.names), np.uint64)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"ShardMap(shards={len(self)}, records={self.length})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ShardMap)
            and (self.names, self.interleaved) == (other.names, other.interleaved)
            and np.array_equal(self.lengths, other.lengths)
            and np.array_equal(self.fingerprints, other.fingerprints)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @lazy
    def held(self) -> Mask:
        return self.lengths >= 0

    @lazy
    def whole(self) -> bool:
        return bool(self.held.all())

    @lazy
    def length(self) -> int:
        """The number of records in the shards that are held."""
        return int(self.lengths[self.held].sum())

    @lazy
    def size(self) -> int:
        """Bytes as stored, in the shards that are held."""
        return int(self.sizes.sum())

    @lazy
    def starts(self) -> Ints:
        return starts_of(self.lengths)

    def check_layout(self) -> None:
        """Raises ConfigError if the shards that are held are too large, or do not interleave."""
        for what, counts in self._counts().items():
            if counts.sum(dtype=np.float64) > MOST_TOTAL:
                raise ConfigError(
                    f"The shards from {self.names[0]} on claim more than {MOST_TOTAL:,} {what}."
                )
        shards = np.flatnonzero(self.held)
        lengths = self.lengths[shards]
        wrong = np.flatnonzero((np.diff(lengths) > 0) | (lengths[1:] < lengths[:1] - 1)) + 1
        if self.interleaved and len(wrong):
            earlier = " and ".join(f"{length:,}" for length in dict.fromkeys(lengths[: wrong[0]]))
            raise ConfigError(
                "Interleaved shards must never grow and may differ by one record at most, but "
                f"{self.names[shards[wrong[0]]]} has {lengths[wrong[0]]:,} records after shards of "
                f"{earlier}."
            )

    def check_counts(self) -> None:
        """Raises ValueError if a shard has less than nothing, or more than a dataset may."""
        for what, counts in self._counts().items():
            least = NOT_HELD if counts is self.lengths else 0
            for shard in np.flatnonzero((counts < least) | (counts > MOST_TOTAL)):
                raise ValueError(f"{self.names[shard]} claims {counts[shard]:,} {what}.")

    def _counts(self) -> dict[str, Ints]:
        units = {unit: self.details[unit] for unit in _UNITS if unit in self.details}
        return {"records": self.lengths, "bytes": self.sizes, **units}

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns the shard of each index, which must be in range, and its index in that shard."""
        if len(self.names) == 1:
            return np.zeros(len(indices), np.int64), indices
        if self.interleaved:
            local, shards = np.divmod(indices, len(self))
            return shards, local
        shards = self._search(indices)
        return shards, indices - self.starts[shards]

    def _search(self, indices: Ints) -> Ints:
        """Finds shards by a table: the mispredicted branches of a search cost 20 to 80 ns each."""
        if len(indices) < _FEW_INDICES:
            return self.starts[1:].searchsorted(indices, side="right")
        shift, first_shards = self._buckets
        shards: Ints = first_shards[indices >> shift]
        beyond = np.flatnonzero(indices >= self.starts[1:][shards])
        shards[beyond] = np.searchsorted(self.starts, indices[beyond], side="right") - 1
        return shards

    @lazy
    def _buckets(self) -> tuple[int, Ints]:
        """The shard at each multiple of a power of two that is about a sixteenth of a shard."""
        shift = (self.length // (16 * len(self) + 1)).bit_length()
        marks = np.arange((self.length >> shift) + 1, dtype=np.int64) << shift
        return shift, np.searchsorted(self.starts, marks, side="right") - 1
