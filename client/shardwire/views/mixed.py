"""Finds the source and the record at each position of a mix."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardwire.order.feistel import MAX_LENGTH, Permutation
from shardwire.order.mixture import Schedule
from shardwire_core.arrays import Ints, groups


class MixRoute:
    """Each source gives its records in an order of its own, shuffled anew for each pass."""

    def __init__(
        self,
        sources: Sequence[tuple[str, int]],
        weights: Sequence[Fraction],
        length: int,
        seed: int,
        start: Sequence[int],
    ) -> None:
        """`sources` are fingerprints and lengths."""
        self.length = length
        self._schedule = Schedule(weights)
        self.reach = length and MAX_LENGTH - max(start)  # it goes on while turns can be counted
        self._start = start
        total = sum(weights)
        shares = ",".join(str(weight / total) for weight in weights)
        self._definition = f"mix-1/{shares}/{length}/{seed}/{','.join(map(str, start))}"
        # Keyed by what a source is, not where it stands, so that others may come and go.
        self._orders, seen = [], Counter[str]()
        for fingerprint, records in sources:
            self._orders.append(Permutation(records, seed, f"{fingerprint}/{seen[fingerprint]}"))
            seen[fingerprint] += 1

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        sources, local = self._schedule.turns(indices)
        for source, at in groups(sources):
            order = self._orders[source]
            passes, positions = np.divmod(local[at] + self._start[source], order.length)
            local[at] = order.take(positions, passes)
        return sources, local

    def counts(self, position: int) -> list[int]:
        taken = self._schedule.counts(position)
        return [earlier + count for earlier, count in zip(self._start, taken, strict=True)]

    def tobytes(self) -> bytes:
        return self._definition.encode()
