"""The stored order: 0, 1, 2, … in every epoch."""

from shardwire.order.order import Epochs, Order
from shardwire_core.arrays import Ints


class Sequential(Order):
    name, shuffle = "sequential", False

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        return positions
