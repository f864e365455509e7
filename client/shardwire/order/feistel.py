"""Shuffles range(length) without a table.

A position is a cell in a nearly square grid. Each round of a Feistel network shifts the cell along
its row by a hash of the row, or along its column by a hash of the column, which can always be
undone and so is a permutation. The few cells that land past `length` go through again.

Checkpoints rely on every constant and step here. docs/specification.md defines them: a different
shuffle needs a new name beside this one.
"""

import hashlib
import operator
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwire.order.order import MAX_LENGTH, Epochs, Order
from shardwire_core.arrays import Hashes, Ints
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy

# Positions shuffled at once: enough to hide the cost of a NumPy call, few enough for the L2 cache.
CHUNK: Final = 16_384

# (Bits in the largest index, pairs of rounds). A round mixes little on a small grid, and on a huge
# one a 32-bit hash no longer spreads evenly over the rows.
_DOUBLE_ROUNDS: Final = ((4, 16), (8, 8), (16, 4), (48, 3), (63, 8))

# Both coordinates fit 32 bits, which doubles what NumPy does with each vector instruction.
_Words: TypeAlias = NDArray[np.uint32]


def _word(value: int) -> _Words:
    """Makes a constant that NumPy need not convert, and that 1.x and 2.x promote alike."""
    return np.array(value, np.uint32)


_1, _13, _16 = _word(1), _word(13), _word(16)
_MURMUR_A, _MURMUR_B = _word(0x85EBCA6B), _word(0xC2B2AE35)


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
        self._rows = -(-length >> self._column_bits)
        self._double_rounds = next(rounds for most, rounds in _DOUBLE_ROUNDS if bits <= most)

    def take(self, positions: Ints, epoch: int | Ints | Hashes = 0) -> Ints:
        """Returns the indices at `positions` of an epoch's order, in a new array of the same shape.

        `epoch` is one number, or an array that broadcasts to the shape of `positions`.
        """
        if positions.size and not 0 <= int(positions.min()) <= int(positions.max()) < self.length:
            raise IndexError(
                f"Positions from {positions.min():,} to {positions.max():,} are not all within "
                f"an order of {self.length:,} records."
            )
        keys = self._epoch_keys(epoch)
        keys = keys.ravel() if keys.size == 1 else np.broadcast_to(keys, positions.shape).ravel()
        flat = positions.astype(np.int64, casting="same_kind", copy=False).ravel()
        indices = np.empty(flat.size, np.int64)
        for start in range(0, flat.size, CHUNK):
            chunk = slice(start, start + CHUNK)
            indices[chunk] = self._walk(flat[chunk], keys if keys.size == 1 else keys[chunk])
        return indices.reshape(positions.shape)

    def _epoch_keys(self, epoch: int | Ints | Hashes) -> Hashes:
        """Computes output number `epoch` of SplitMix64."""
        if isinstance(epoch, int):
            keys = np.array([epoch % 2**64], np.uint64)
        else:
            keys = np.atleast_1d(epoch).astype(np.uint64)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys += np.uint64(self._key)
        keys ^= keys >> np.uint64(30)
        keys *= np.uint64(0xBF58476D1CE4E5B9)
        keys ^= keys >> np.uint64(27)
        keys *= np.uint64(0x94D049BB133111EB)
        keys ^= keys >> np.uint64(31)
        return keys

    def _walk(self, positions: Ints, keys: Hashes) -> Ints:
        """Scrambles until every cell is an index. Less than one row of the grid is not."""
        cells = self._scramble(positions, keys)
        outside = np.flatnonzero(cells >= self.length)
        while outside.size:
            moved = self._scramble(cells[outside], keys if keys.size == 1 else keys[outside])
            cells[outside] = moved
            outside = outside[moved >= self.length]
        return cells

    def _scramble(self, cells: Ints, keys: Hashes) -> Ints:
        """Permutes the whole grid."""
        rows, last_column = _word(self._rows), _word((1 << self._column_bits) - 1)
        row = (cells >> self._column_bits).astype(np.uint32)
        column = cells.astype(np.uint32) & last_column
        key, key_step = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
        shift, scratch = np.empty_like(row), np.empty_like(row)
        for _ in range(self._double_rounds):
            _hash(column, key, shift, scratch)
            key += key_step
            shift >>= _1  # so that the sum cannot overflow
            row += shift
            np.floor_divide(row, rows, scratch)  # NumPy vectorises //, but not %
            scratch *= rows
            row -= scratch

            _hash(row, key, shift, scratch)
            key += key_step
            column += shift
            column &= last_column
        scrambled = row.astype(np.int64)
        scrambled <<= self._column_bits
        scrambled |= column
        return scrambled


def _hash(words: _Words, key: _Words, out: _Words, scratch: _Words) -> None:
    """Computes MurmurHash3's finaliser of `words ^ key`, without allocating."""
    np.bitwise_xor(words, key, out)
    out ^= np.right_shift(out, _16, scratch)
    out *= _MURMUR_A
    out ^= np.right_shift(out, _13, scratch)
    out *= _MURMUR_B
    out ^= np.right_shift(out, _16, scratch)
