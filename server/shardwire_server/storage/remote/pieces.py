"""Decides which bytes to cache and to ask a store for. Numbers only: no I/O.

A piece is the unit that is cached: an aligned block of an object, the part of one that a hint has
named, or else the exact range that was asked for. Blocks make far fewer requests than exact ranges,
but fetch bytes that nobody may read before they are evicted. So they are used where most of one is
wanted anyway, and otherwise only on credit.

A reader that has seen no hint must still find the hinted pieces. So a piece is filed under its
node: the smallest aligned range, with a power of two as its size, that holds it. Pieces that don't
overlap have different nodes, and a record's piece is under one of the few nodes above the record.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwire_core.arrays import Ints, Mask, any_of, numbers_in, rising_set, starts_of

BLOCK_BYTES = 1 << 20
LEAST_NODE_BYTES = 16 << 10
# A read that wants this share of a block fetches all of it.
_DENSE_SHARE = 3 / 4
MOST_REQUEST_BYTES = 4 << 20
# A request may fetch this share more than is wanted, to bridge gaps between neighbours.
_GAP_SHARE = 1 / 4
# Of the bytes served, this share may be fetched on top for blocks. Even with gaps, what is fetched
# then stays under twice what is served.
_EARNED_SHARE = 1 / 4
# Data fits if it takes this share of the cache, which also holds checksums and evicts in steps.
_FITTING_SHARE = 0.9
# A cold read is hurried if its pieces come to this much, and to this many times what it wants.
_SLOW_BYTES, _SLOW_FACTOR = 8 << 20, 16
# One read is hurried, or several of this many requests in all, and again after a calm this long.
_HURRIED_REQUESTS, _CALM_SECONDS = 256, 5.0


class Piece(NamedTuple):
    file: int
    start: int
    size: int
    exact: bool = False  # if so, it is filed under its own range, and serves only that
    kept: bool = True  # not if a larger piece is about to hold its bytes

    def holds(self, start: int, size: int) -> bool:
        return self.start <= start and start + size <= self.start + self.size

    @property
    def node(self) -> tuple[int, int]:
        """The start and the size of its node."""
        size = max(LEAST_NODE_BYTES, 1 << (self.start ^ (self.start + self.size - 1)).bit_length())
        return self.start & -size, size


class Parts(NamedTuple):
    """Ranges that each lie in one block, and their places in the output."""

    files: Ints
    starts: Ints
    sizes: Ints
    places: Ints

    def only(self, chosen: Mask) -> "Parts":
        return Parts(*(column[chosen] for column in self))


class Wanted(NamedTuple):
    """What one read wants of a block: starts in the file, sizes, and places in the output."""

    block: Piece
    starts: list[int]
    sizes: list[int]
    places: list[int]

    @property
    def dense(self) -> bool:
        wanted = dict(zip(self.starts, self.sizes, strict=True))  # a repeat counts once
        return sum(wanted.values()) >= _DENSE_SHARE * self.block.size


def cut(files: Ints, starts: Ints, sizes: Ints) -> Parts:
    """Cuts ranges, whose bytes go back to back into the output, at the borders of blocks."""
    if any_of(((starts & (BLOCK_BYTES - 1)) + sizes > BLOCK_BYTES) | (sizes == 0)):
        first, ends = starts // BLOCK_BYTES, starts + sizes
        counts = np.where(sizes > 0, (ends - 1) // BLOCK_BYTES - first + 1, 0)
        blocks = numbers_in(first, counts) * BLOCK_BYTES
        files, starts = files.repeat(counts), np.maximum(starts.repeat(counts), blocks)
        sizes = np.minimum(ends.repeat(counts), blocks + BLOCK_BYTES) - starts
    return Parts(files, starts, sizes, starts_of(sizes)[:-1])


def by_block(parts: Parts, file_sizes: Ints) -> Iterator[Wanted]:
    order = np.lexsort((parts.starts, parts.files))
    files, blocks = parts.files[order], parts.starts[order] & -BLOCK_BYTES
    columns = [column[order].tolist() for column in parts[1:]]
    cuts = np.flatnonzero(np.diff(files, prepend=-1) | np.diff(blocks, prepend=-1))
    spans = np.minimum(BLOCK_BYTES, file_sizes[files[cuts]] - blocks[cuts])
    borders = [*cuts.tolist(), len(order)]
    pieces = map(Piece, files[cuts].tolist(), blocks[cuts].tolist(), spans.tolist())
    for block, low, high in zip(pieces, borders, borders[1:], strict=False):
        yield Wanted(block, *(column[low:high] for column in columns))


def holders(
    parts: Parts, firsts: Ints, pieces_in: Callable[[Piece], Iterable[Piece]]
) -> tuple[list[Piece], Mask]:
    """Returns the pieces that hold any of the parts, and which parts they hold.

    `firsts` lays the files end to end. `pieces_in` gives a block's pieces to choose from.
    """
    blocks = set(zip(parts.files.tolist(), (parts.starts & -BLOCK_BYTES).tolist(), strict=True))
    pieces = sorted(piece for block in blocks for piece in pieces_in(Piece(*block, BLOCK_BYTES)))
    if not pieces:
        return [], np.zeros(len(parts.sizes), np.bool_)
    files, starts, sizes = np.array([piece[:3] for piece in pieces]).T
    starts, wanted = firsts[files] + starts, firsts[parts.files] + parts.starts
    at = starts.searchsorted(wanted, "right") - 1
    held = (at >= 0) & (wanted + parts.sizes <= (starts + sizes)[at])
    return [pieces[number] for number in rising_set(at[held]).tolist()], held


def hinted_pieces(parts: Parts, file_sizes: Ints) -> list[Piece]:
    """Makes a piece of each part. One that lies within a least node becomes all of that node."""
    starts, ends = parts.starts, parts.starts + parts.sizes
    nodes = starts & -LEAST_NODE_BYTES
    small = ends <= nodes + LEAST_NODE_BYTES
    starts = np.where(small, nodes, starts)
    ends = np.where(small, np.minimum(nodes + LEAST_NODE_BYTES, file_sizes[parts.files]), ends)
    return list(map(Piece, parts.files.tolist(), starts.tolist(), (ends - starts).tolist()))


def joined(parts: Parts) -> Parts:
    """Joins the parts of a block that touch. Each takes the turn of its earliest part."""
    order = np.lexsort((parts.starts, parts.files))
    files, starts, sizes = (column[order] for column in parts[:3])
    apart = (files[1:] != files[:-1]) | (starts[1:] != starts[:-1] + sizes[:-1])
    firsts = np.flatnonzero(np.append(True, apart | (starts[1:] % BLOCK_BYTES == 0)))
    turns = np.argsort(np.minimum.reduceat(order, firsts))
    sizes = np.add.reduceat(sizes, firsts)[turns]
    return Parts(files[firsts[turns]], starts[firsts[turns]], sizes, starts_of(sizes)[:-1])


def with_neighbours(piece: Piece, waiting_at: Callable[[int, int], Piece | None]) -> list[Piece]:
    """Fills a request with the pieces after and before one. `waiting_at` finds a byte's piece."""
    run, start, end = [piece], piece.start, piece.start + piece.size
    while other := waiting_at(piece.file, end):
        if other.start + other.size - start > MOST_REQUEST_BYTES:
            break
        run.append(other)
        start, end = min(start, other.start), other.start + other.size
    while other := waiting_at(piece.file, start - 1):
        if end - other.start > MOST_REQUEST_BYTES:
            break
        run.append(other)
        start = other.start
    return run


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
        self.fits = data_bytes <= _FITTING_SHARE * cache_bytes
        self._most = self._left = float(data_bytes)
        # Paid for and yet to arrive. Readers side by side, or tries in an outage, pay only once.
        self._ordered: set[Piece] = set()

    def earn(self, served: int, arrived: Iterable[Piece]) -> None:
        self._ordered.difference_update(arrived)
        self._left = min(self._most, self._left + served * _EARNED_SHARE)

    def spend(self, block: Piece) -> bool:
        if block not in self._ordered:
            if not self.fits or block.size > self._left:
                return False
            self._ordered.add(block)
            self._left -= block.size
        return True


class Hurry:
    """Decides which reads get exact ranges, although larger pieces would serve later reads too.

    The first batch of a shuffle needs a little of very many pieces, and need not wait for them.
    But each exact range is one more request, so the reads that follow do wait.
    """

    def __init__(self) -> None:
        self._left, self._last = 0, -math.inf

    def may_allow(self, piece_bytes: int, now: float) -> bool:
        """Notes a read that waits for pieces, and tells whether it need ask `allows`."""
        if now > self._last + _CALM_SECONDS:
            self._left = _HURRIED_REQUESTS
        self._last = now
        return self._left > 0 and piece_bytes >= _SLOW_BYTES

    def allows(self, sizes: list[int], piece_bytes: int, now: float) -> bool:
        """Decides for a read that found little in the cache, and lacks ranges of these sizes."""
        if piece_bytes < _SLOW_FACTOR * sum(sizes) or not self.may_allow(piece_bytes, now):
            return False
        allowed = self._left == _HURRIED_REQUESTS or len(sizes) <= self._left
        self._left -= len(sizes)
        return allowed
