"""Decides which bytes to cache and to ask a store for. Numbers only: no I/O.

A piece is the unit that is cached: an aligned block of an object, or else just a range that was
asked for. Blocks make far fewer requests, but fetch bytes that nobody may read before they are
evicted. So they are used where most of one is wanted anyway, and otherwise only on credit.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwire_core.arrays import Ints, starts_of

BLOCK_BYTES = 1 << 20
# A read that wants this share of a block fetches all of it.
_DENSE_SHARE = 3 / 4
MOST_REQUEST_BYTES = 8 << 20
# A request may fetch this share more than is wanted, to bridge gaps between neighbours.
_GAP_SHARE = 1 / 4
# Of the bytes served, this share may be fetched on top for blocks. Even with gaps, what is fetched
# then stays under twice what is served.
_EARNED_SHARE = 1 / 4
# Data fits if it takes this share of the cache, which also holds checksums and evicts in steps.
_FITTING_SHARE = 0.9


class Piece(NamedTuple):
    file: int
    start: int
    size: int


class Wanted(NamedTuple):
    """What one read wants of a block: offsets within it, sizes, and places in the output."""

    block: Piece
    offsets: list[int]
    sizes: list[int]
    places: list[int]

    @property
    def dense(self) -> bool:
        wanted = dict(zip(self.offsets, self.sizes, strict=True))  # a repeat counts once
        return sum(wanted.values()) >= _DENSE_SHARE * self.block.size


def by_block(files: Ints, starts: Ints, sizes: Ints, file_sizes: Ints) -> Iterator[Wanted]:
    """Cuts ranges, whose bytes go back to back into the output, at the borders of blocks."""
    first = starts // BLOCK_BYTES
    counts = np.where(sizes > 0, (starts + sizes - 1) // BLOCK_BYTES - first + 1, 0)
    owners = np.repeat(np.arange(len(sizes)), counts)
    blocks = (first[owners] + np.arange(len(owners)) - starts_of(counts)[owners]) * BLOCK_BYTES
    begins = np.maximum(starts[owners], blocks)
    ends = np.minimum((starts + sizes)[owners], blocks + BLOCK_BYTES)
    places = starts_of(sizes)[owners] + begins - starts[owners]
    order = np.lexsort((begins, files[owners]))
    files, blocks = files[owners][order], blocks[order]
    columns = [column[order].tolist() for column in (begins % BLOCK_BYTES, ends - begins, places)]
    cuts = np.flatnonzero(np.diff(files, prepend=-1) | np.diff(blocks, prepend=-1))
    spans = np.minimum(BLOCK_BYTES, file_sizes[files[cuts]] - blocks[cuts])
    borders = [*cuts.tolist(), len(order)]
    pieces = map(Piece, files[cuts].tolist(), blocks[cuts].tolist(), spans.tolist())
    for block, low, high in zip(pieces, borders, borders[1:], strict=False):
        yield Wanted(block, *(column[low:high] for column in columns))


def into_requests(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups neighbours, in the order of their files."""
    group: list[Piece] = []
    wanted = end = 0
    for piece in sorted(pieces):
        reach = max(end, piece.start + piece.size)
        if group and not (
            piece.file == group[0].file
            and reach - group[0].start <= MOST_REQUEST_BYTES
            and reach - group[0].start <= (wanted + piece.size) * (1 + _GAP_SHARE)
        ):
            yield group
            group, wanted, reach = [], 0, piece.start + piece.size
        group.append(piece)
        wanted, end = wanted + piece.size, reach
    if group:
        yield group


class Credit:
    """How many bytes may still be fetched that no read has asked for."""

    def __init__(self, data_bytes: int, cache_bytes: int) -> None:
        # Data that fits is worth fetching once in blocks. If it is evicted after all, because the
        # cache is shared, the credit runs out.
        self._fits = data_bytes <= _FITTING_SHARE * cache_bytes
        self._most = self._left = float(data_bytes)
        # Paid for and yet to arrive. Readers side by side, or tries in an outage, pay only once.
        self._ordered: set[Piece] = set()

    def earn(self, served: int, arrived: Iterable[Piece]) -> None:
        self._ordered.difference_update(arrived)
        self._left = min(self._most, self._left + served * _EARNED_SHARE)

    def spend(self, block: Piece) -> bool:
        if block not in self._ordered:
            if not self._fits or block.size > self._left:
                return False
            self._ordered.add(block)
            self._left -= block.size
        return True
