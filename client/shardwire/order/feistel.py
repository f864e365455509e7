"""Shuffles range(length) without a table.

A position is a cell in a nearly square grid. Each round of a Feistel network shifts the cell along
its row by a hash of the row, or along its column by a hash of the column, which can always be
undone and so is a permutation. The few cells that land past `length` go through again.

Checkpoints rely on every constant and step here and in native/permute.c. docs/specification.md
defines them: a different shuffle needs a new name beside this one.
"""

import hashlib
import operator
from typing import Final

import numpy as np

from shardwire.order.order import MAX_LENGTH, Epochs, Order
from shardwire_core.arrays import Hashes, Ints
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.native import _loops

# Positions shuffled at once: enough to hide the cost of NumPy's calls, few enough for the L2 cache.
CHUNK: Final = 16_384

# (Bits in the largest index, pairs of rounds). A round mixes little on a small grid, and on a huge
# one a 32-bit hash no longer spreads evenly over the rows.
_DOUBLE_ROUNDS: Final = ((4, 16), (8, 8), (16, 4), (48, 3), (63, 8))


class Feistel(Order):
    """Shuffles the whole source anew for each epoch."""

    name = "feistel-1"

    @lazy
    def _permutation(self) -> "Permutation":
        return Permutation(self.layout.length, self.seed)

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        return self._permutation.take(positions, epochs.numbers())


class Permutation:
    """One shuffle of range(length) for each epoch.

    `stream` names an independent family of shuffles under the same seed, such as one for each
    source of a mix.

        order = Permutation(1000, seed=7)
        order.take(np.arange(16), epoch=2)            # the first 16 indices of epoch 2
        order.take(taken % 1000, taken // 1000)       # an epoch for each position
    """

    def __init__(self, length: int, seed: int = 0, stream: str = "") -> None:
        length, seed = operator.index(length), operator.index(seed)
        if not 0 <= length <= MAX_LENGTH:
            raise ConfigError(f"A length must be from 0 to 2**63 - 1, not {length:,}.")
        self.length: Final = length
        digest = hashlib.sha256(f"{Feistel.name}/{length:x}/{seed:x}/{stream}".encode()).digest()
        self._key = int.from_bytes(digest[:8], "big")
        bits = max(length - 1, 1).bit_length()
        self._column_bits = (bits + 1) // 2
        self._double_rounds = next(rounds for most, rounds in _DOUBLE_ROUNDS if bits <= most)

    def take(self, positions: Ints, epoch: int | Ints | Hashes = 0) -> Ints:
        """Returns the indices at `positions` of an epoch's order, in a new array of the same shape.

        `epoch` is one number, or an array that broadcasts to the shape of `positions`.
        """
        if isinstance(epoch, int):
            epochs = np.array([epoch % 2**64], np.uint64)
        elif (epochs := np.asarray(epoch).astype(np.uint64)).size != 1:
            epochs = np.broadcast_to(epochs, positions.shape)
        flat = positions.astype(np.int64, casting="same_kind", copy=False).ravel()
        indices = np.empty(flat.size, np.int64)
        grid = self.length, self._key, self._column_bits, self._double_rounds
        if not _loops.permute(flat, epochs.ravel(), indices, *grid):
            raise IndexError(
                f"Positions from {positions.min():,} to {positions.max():,} are not all within "
                f"an order of {self.length:,} records."
            )
        return indices.reshape(positions.shape)
