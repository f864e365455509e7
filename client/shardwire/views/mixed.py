"""Finds the source and the record at each position of a mix."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardwire.order.feistel import Permutation
from shardwire.order.mixture import WeightTree
from shardwire.order.order import MAX_LENGTH
from shardwire.views.joined import Joined
from shardwire.views.view import View
from shardwire_core.arrays import Ints, groups


class Mixed(Joined):
    """Each source gives its records in an order of its own, shuffled anew for each pass."""

    def __init__(
        self,
        parents: Sequence[View],
        weights: Sequence[Fraction],
        length: int,
        seed: int,
        start: Sequence[int],
    ) -> None:
        total = sum(weights)
        shares = ",".join(str(weight / total) for weight in weights)
        super().__init__(parents, f"mix-1/{shares}/{length}/{seed}/{','.join(map(str, start))}")
        self.length, self.mixed = length, (range(length),) if length else ()
        self.reach = length and MAX_LENGTH - max(start)  # it goes on while records can be counted
        self._tree, self._start = WeightTree(weights), start
        # Keyed by what a source is, not where it stands, so that others may come and go.
        self._orders, seen = [], Counter[str]()
        for parent in parents:
            stream = f"{parent.fingerprint}/{seen[parent.fingerprint]}"
            self._orders.append(Permutation(parent.length, seed, stream))
            seen[parent.fingerprint] += 1

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        sources, local = self._tree.sources_at(indices)
        for source, at in groups(sources):
            order = self._orders[source]
            passes, positions = np.divmod(local[at] + self._start[source], order.length)
            local[at] = order.take(positions, passes)
        return sources, local

    def counts(self, position: int) -> list[int]:
        taken = self._tree.counts(position)
        return [earlier + count for earlier, count in zip(self._start, taken, strict=True)]
