"""Reads a whole mix in its own order. Each epoch goes on where the last ended.

So the index of a record is the number of records read before it, and runs past the mix's length.
"""

import numpy as np

from shardwire.order.layout import MAX_LENGTH, Layout
from shardwire.order.order import Epochs, Order
from shardwire_core.arrays import Ints


class Mixture(Order):
    name = "mixture-1"

    @classmethod
    def fits(cls, layout: Layout) -> bool:
        return layout.endless

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        first, passed, before, each = epochs
        if before + int(passed[-1]) * each + self.layout.length > MAX_LENGTH:
            raise IndexError(f"A mix ends after 2**63 - 1 records, before epoch {first:,} does.")
        positions += (before + passed * each).astype(np.int64)[:, None]
        return positions
