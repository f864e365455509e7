"""Shuffles a source while keeping only a few of its blocks open, with no table of its records.

The blocks are shuffled, and so are the records within each. That sequence is cut into equal
strands, and each round takes one record from every strand. So a block is read from start to end
by one strand, and a batch has its records from as many blocks as there are strands.

Checkpoints rely on every constant and step here. docs/specification.md defines them.
"""

import hashlib
from dataclasses import dataclass
from typing import Final, Self

import numpy as np

from shardwire.order.division import Division
from shardwire_core.arrays import Hashes, Ints, groups, rising_set, starts_of
from shardwire_core.lazy import lazy

NAME: Final = "blocks-1"
# Where the global batch divides the strands, each strand stays with one rank and in its cache.
_STRANDS_MULTIPLE: Final = 1024
MOST_STRANDS: Final = 1 << 31  # unless each record is one. Their square must fit 63 bits.

_GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)
_MIX_A, _MIX_B = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ROUNDS: Final = 5  # with fewer, pairs in a small block are measurably far from uniform
# An epoch has a key for each of these purposes.
_TURNS, _PHASES, _SHIFT, _STRETCHES, _BLOCKS, _RECORDS = range(6)


@dataclass(frozen=True)
class Strands:
    """One shuffle of a division's records for each epoch. `stream` is as in `Permutation`."""

    division: Division
    count: int
    seed: int
    stream: str = ""

    @classmethod
    def within(cls, window: int, division: Division, seed: int, stream: str = "") -> Self:
        """As many strands as have their blocks fit `window` bytes."""
        length = division.length
        if division.size <= window or division.blocks == length:
            return cls(division, max(length, 1), seed, stream)  # which is a global shuffle
        count = min(max(1, window // division.block_size), length, MOST_STRANDS)
        if count > _STRANDS_MULTIPLE:
            count -= count % _STRANDS_MULTIPLE
        return cls(division, count, seed, stream)

    @property
    def length(self) -> int:
        return self.division.length

    @property
    def text(self) -> str:
        """All that decides the order besides the seed and the stream."""
        return f"{self.count}:{self.division.text}"

    @property
    def open_records(self) -> int:
        """The records of the blocks that are open at once."""
        return min(self.length, self.count * self.length // max(1, self.division.blocks))

    @property
    def open_size(self) -> int:
        """The bytes of those blocks."""
        return min(self.division.size, self.count * self.division.block_size)

    def window_for(self, count: int) -> int:
        """Returns the least window that gives `count` strands."""
        if count > _STRANDS_MULTIPLE:
            count += -count % _STRANDS_MULTIPLE
        return min(count * self.division.block_size, self.division.size)

    def take(self, positions: Ints, epochs: Ints | Hashes) -> Ints:
        """The indices at `positions`, each in its epoch. `epochs` broadcasts to their shape."""
        flat, keys = positions.ravel(), epochs.astype(np.uint64)
        if keys.size and (keys == keys.flat[0]).all():
            keys = keys.ravel()[:1]
        else:
            keys = np.broadcast_to(keys, positions.shape).ravel()
        keys = draw(self._key, keys)
        stretches, within = self._stretches_at(self._in_sequence(flat, keys), keys)
        division = self.division
        records = division.records[stretches]
        slots, offsets = np.divmod(within, records)
        firsts = division.starts[stretches]
        block_keys = draw(draw(keys, _BLOCKS), firsts)
        firsts += _shuffled(slots, division.counts[stretches], block_keys) * records
        firsts += _shuffled(offsets, records, draw(draw(keys, _RECORDS), firsts))
        return division.indices_at(firsts).reshape(positions.shape)

    @lazy
    def _key(self) -> Hashes:
        text = f"{NAME}/{self.length:x}/{self.seed:x}/{self.stream}"
        return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], ">u8").astype(np.uint64)

    def _in_sequence(self, positions: Ints, keys: Hashes) -> Ints:
        """Deals positions to the strands, and says where each falls in the shuffled sequence."""
        count, length = self.count, self.length
        rounds, extra = divmod(length, count)
        steps, turns = np.divmod(positions, count)
        last = steps == rounds  # only the `extra` longer strands take part in that round
        strands = _shuffled(turns, np.where(last, extra, count), draw(keys, _TURNS))
        strands[last] = ((strands[last] + 1) * count - 1) // max(extra, 1)
        longer_before = strands * extra // count
        sizes = rounds + (strands + 1) * extra // count - longer_before
        # Strands begin at different places in their blocks, so that downloads are staggered.
        phases = below(draw(draw(keys, _PHASES), strands), length // self.division.blocks)
        within = (steps.view(np.uint64) + phases.view(np.uint64)) % sizes.view(np.uint64)
        at: Ints = strands * rounds + longer_before + within.view(np.int64)
        at -= below(draw(keys, _SHIFT), length)
        at[at < 0] += length
        return at

    def _stretches_at(self, at: Ints, keys: Hashes) -> tuple[Ints, Ints]:
        """Returns the stretch at each place of the shuffled sequence, and the offset in it."""
        stretches, within = np.empty_like(at), np.empty_like(at)
        distinct = rising_set(keys.view(np.int64))
        several = groups(distinct.searchsorted(keys.view(np.int64))) if len(distinct) > 1 else None
        for number, some in several or [(0, slice(None))]:
            order, starts = self._stretch_order(distinct[number : number + 1].view(np.uint64))
            slots = np.searchsorted(starts, at[some], side="right") - 1
            stretches[some], within[some] = order[slots], at[some] - starts[slots]
        return stretches, within

    def _stretch_order(self, key: Hashes) -> tuple[Ints, Ints]:
        """An epoch's stretches in turn, and where each starts. The last two answers are kept."""
        kept: dict[int, tuple[Ints, Ints]] = vars(self).get("_orders", {})
        if (found := kept.get(int(key[0]))) is None:
            lengths = np.diff(self.division.starts)
            order = np.argsort(draw(draw(key, _STRETCHES), np.arange(len(lengths))))
            found = order, starts_of(lengths[order])
            vars(self)["_orders"] = dict([*list(kept.items())[-1:], (int(key[0]), found)])
        return found


def draw(keys: Hashes, numbers: int | Ints | Hashes) -> Hashes:
    """Computes output number `numbers` of SplitMix64, started from `keys`."""
    drawn: Hashes = keys + np.atleast_1d(numbers).astype(np.uint64) * _GOLDEN
    drawn ^= drawn >> np.uint64(30)
    drawn *= _MIX_A
    drawn ^= drawn >> np.uint64(27)
    drawn *= _MIX_B
    drawn ^= drawn >> np.uint64(31)
    return drawn


def below(hashes: Hashes, bound: int | Ints) -> Ints:
    return (hashes % np.asarray(bound, np.uint64)).view(np.int64)


def _shuffled(values: Ints, lengths: Ints, keys: Hashes) -> Ints:
    """Permutes each value within range(its length), by its key.

    Unlike `Permutation`, it takes thousands of different lengths in one call. Each round permutes
    the numbers of as many bits, and a value that lands past its length goes through again.
    """
    if len(lengths) and (lengths == lengths[0]).all():
        lengths = lengths[:1]
    masks = lengths.astype(np.uint64) - np.uint64(1)
    for shift in (1, 2, 4, 8, 16, 32):
        masks |= masks >> np.uint64(shift)
    # The float of a power of two is exact, and its exponent is the number of bits plus one.
    halves = (np.frexp((masks + np.uint64(1)).astype(np.float64))[1] >> 1).astype(np.uint64)
    shuffled = _scrambled(values.astype(np.uint64), masks, halves, keys).view(np.int64)
    outside = np.flatnonzero(shuffled >= lengths)
    while outside.size:
        own = [each[outside] if len(each) > 1 else each for each in (masks, halves, keys)]
        moved = _scrambled(shuffled[outside].view(np.uint64), *own).view(np.int64)
        shuffled[outside] = moved
        outside = outside[moved >= (lengths[outside] if len(lengths) > 1 else lengths)]
    return shuffled


def _scrambled(values: Hashes, masks: Hashes, halves: Hashes, keys: Hashes) -> Hashes:
    for _ in range(_ROUNDS):
        keys = keys * _MIX_A
        values += keys >> np.uint64(16)
        values *= keys >> np.uint64(40) | np.uint64(1)
        values &= masks
        values ^= values >> halves
    return values
