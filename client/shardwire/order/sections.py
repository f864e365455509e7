"""Orders slices and concatenations of mixes, so that each batch keeps its mix's weights.

The records of a mix stay where they are, since they are shuffled already. Each section of other
records, before, between or after those, is shuffled within itself. Unlike a whole mix, such a
source is a fixed set of records, and every epoch reads all of them and no others.
"""

import numpy as np

from shardwire.order.feistel import Permutation
from shardwire.order.order import Epochs, Layout, Order
from shardwire_core.arrays import Ints, groups
from shardwire_core.lazy import lazy


class Sections(Order):
    name = "sections-1"

    @classmethod
    def fits(cls, layout: Layout) -> bool:
        return bool(layout.mixed)

    @lazy
    def _borders(self) -> Ints:
        """Section i runs from border i to the next. Odd ones are mixed; even ones may be empty."""
        inner = (border for mixed in self.layout.mixed for border in (mixed.start, mixed.stop))
        return np.array([0, *inner, self.layout.length], np.int64)

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        flat, numbers = (
            positions.ravel(),
            np.broadcast_to(epochs.numbers(), positions.shape).ravel(),
        )
        for section, at in groups(np.searchsorted(self._borders, flat, side="right") - 1):
            if section % 2 == 0:
                start, stop = self._borders[section : section + 2].tolist()
                shuffle = Permutation(stop - start, self.seed, f"section/{start:x}")
                flat[at] = start + shuffle.take(flat[at] - start, numbers[at])
        return flat.reshape(positions.shape)
