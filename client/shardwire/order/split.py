"""Divides a source at random into parts that keep its order, with no table.

To draw m of n records, it cuts them into m nearly equal strata and takes one from each. So the
i-th record that is drawn, or that is left, is found from its stratum alone.

Checkpoints rely on every step here. docs/specification.md defines them.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from shardwire.order.strands import below, draw
from shardwire_core.arrays import Hashes, Ints, scaled
from shardwire_core.lazy import lazy

NAME: Final = "split-1"
# Each group of this many strata is rotated at random. Long and short strata alternate in a fixed
# pattern, which would otherwise favour some classes of data that does so too.
_GROUP: Final = 16
_ROTATIONS, _CHOICES = range(2)


@dataclass(frozen=True)
class _Side:
    """The `count` records that are drawn from `length`, at most half, or else all the others."""

    length: int
    count: int
    seed: int
    drawn: bool

    def __getitem__(self, indices: Ints) -> Ints:
        if not self.count:
            return indices
        strata = indices if self.drawn else self._stratum(indices, self.length - self.count)
        start, size, rotation, first, own = self._group(strata)
        rotated = (indices - first + self._unrotated_before(start + rotation) - first) % own
        within: Ints = (self._unrotated(first + rotated) - start - rotation) % size
        return start + within

    def before(self, places: Ints) -> Ints:
        """Counts its records below each place, which may be the length."""
        if not self.count:
            return np.zeros_like(places) if self.drawn else places
        strata = self._stratum(np.minimum(places, self.length - 1), self.length)
        start, size, rotation, first, own = self._group(strata)
        laps, within = np.divmod(places - start + rotation, size)
        passed = self._unrotated_before(start + within) - self._unrotated_before(start + rotation)
        counts: Ints = first + laps * own + passed
        return counts

    @lazy
    def _key(self) -> Hashes:
        text = f"{NAME}/{self.length:x}/{self.seed:x}"
        return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], ">u8").astype(np.uint64)

    def _group(self, strata: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        """The start, size and rotation of their groups, and this side's records before and in."""
        first = strata - strata % _GROUP
        count = np.minimum(_GROUP, self.count - first)
        start = scaled(first, self.length, self.count)
        size = scaled(first + count, self.length, self.count) - start
        rotation = below(draw(draw(self._key, _ROTATIONS), first), size)
        if self.drawn:
            return start, size, rotation, first, count
        return start, size, rotation, start - first, size - count

    def _unrotated(self, indices: Ints) -> Ints:
        if self.drawn:
            return self._chosen(indices)
        strata = self._stratum(indices, self.length - self.count)
        places = indices + strata
        return places + (places >= self._chosen(strata))

    def _unrotated_before(self, places: Ints) -> Ints:
        strata = self._stratum(places, self.length)
        drawn = strata + (self._chosen(strata) < places)
        return drawn if self.drawn else places - drawn

    def _stratum(self, places: Ints, total: int) -> Ints:
        """The stratum of each place among `total` records: all, or only those that are left."""
        return scaled(places, self.count, total, self.count - 1)

    def _chosen(self, strata: Ints) -> Ints:
        starts = scaled(strata, self.length, self.count)
        sizes = scaled(strata + 1, self.length, self.count) - starts
        return starts + below(draw(draw(self._key, _CHOICES), strata), sizes)


class Part:
    """The rising indices of part `number`, of a split into parts of `sizes` records."""

    def __init__(self, sizes: Sequence[int], number: int, seed: int) -> None:
        self._length = sizes[number]
        self._definition = f"{NAME}/{','.join(map(str, sizes))}/{number}/{seed}"
        # The last part is taken from the whole, the one before it from the rest, and so on.
        self._sides: list[_Side] = []
        for taken in reversed(range(max(number, 1), len(sizes))):
            length, size = sum(sizes[: taken + 1]), sizes[taken]
            drawn = (taken == number) == (2 * size <= length)
            self._sides.append(_Side(length, min(size, length - size), seed, drawn))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: Ints, /) -> Ints:
        for side in reversed(self._sides):
            indices = side[indices]
        return indices

    def before(self, places: Ints) -> Ints:
        """Counts its records below each of the whole's indices."""
        for side in self._sides:
            places = side.before(places)
        return places

    def tobytes(self) -> bytes:
        return self._definition.encode()
