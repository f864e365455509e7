"""Finds the cached pieces of a set of objects, and copies ranges out of them.

Mapped pieces are in a sorted table, with the objects laid end to end, so that a whole batch is
found and copied with no Python work for each record. The others are looked for on the disk.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from shardwire_core.arrays import Bytes, Ints, Mask, any_of, starts_of
from shardwire_core.errors import UnavailableError
from shardwire_protos.fetch import InPlace
from shardwire_server.storage.cache.entries import OpenEntry, State
from shardwire_server.storage.disk_cache import DiskCache, NewEntry, key_for
from shardwire_server.storage.files import Entry
from shardwire_server.storage.local.mapping import SKIPPED
from shardwire_server.storage.remote.pieces import BLOCK_BYTES, LEAST_NODE_BYTES, Parts, Piece

# Where to copy from which start in an object.
Ranges: TypeAlias = list[tuple[int, memoryview]]

_START, _END, _SLOT, _GENERATION = range(4)
_NOTHING = np.array([[-1], [-1], [0], [-1]])  # a first piece, which holds no range
_MOST_NEW = 1024  # pieces that wait for the next read to put them in the table


class CachedPieces:
    """Belongs to one process, and is safe to call from any thread."""

    def __init__(self, cache: DiskCache, place: str, entries: Sequence[Entry], sizes: Ints) -> None:
        self.cache, self._place, self._entries = cache, place, entries
        self.firsts = starts_of(sizes)
        self._table: Ints = _NOTHING
        self._new: list[tuple[int, ...]] = []
        self._lock = threading.Lock()

    def key(self, piece: Piece) -> int:
        name = (piece.start, piece.size) if piece.exact else ("node", *piece.node)
        return key_for(self._place, *self._entries[piece.file], *name)

    def mapped(self, parts: Parts) -> Mask:
        """Tells which parts are in mapped pieces, and counts that as a use."""
        _, slots, generations, found = self._find(parts)
        if any_of(found):
            found[found] = self.cache.mapped.sound(slots[found], generations[found])
        return found

    def gather(self, parts: Parts, out: Bytes, among: Mask | None = None) -> Mask:
        """Copies the parts that are in mapped pieces, and tells which."""
        offsets, slots, generations, found = self._find(parts)
        if among is not None:
            found &= among
        if not any_of(found):
            return found
        places = slots
        if any_of(~found):
            places, slots, generations = (
                np.where(found, slots, SKIPPED),
                slots[found],
                generations[found],
            )
        if not self.cache.mapped.mappings.gather(places, offsets, parts.sizes, out):
            self.cache.mapped.forget(slots)
        found[found] = self.cache.mapped.sound(slots, generations)
        return found

    def in_place(self, parts: Parts) -> InPlace | None:
        """Does what `Files.in_place` does, if all parts are in mapped pieces."""
        offsets, slots, generations, found = self._find(parts)
        if any_of(~found) or any_of(~self.cache.mapped.sound(slots, generations)):
            return None

        def check() -> None:
            if any_of(~self.cache.mapped.sound(slots, generations)):
                raise UnavailableError("A cache entry was evicted or changed while it was sent.")

        return self.cache.mapped.mappings.in_place(slots, offsets, parts.sizes, check)

    def read(self, file: int, ranges: Ranges, needed: bool = False) -> Ranges:
        """Copies ranges of one block from the pieces on disk, but for exact ones. Returns the rest.

        The pieces are mapped if there is room, or if they are `needed` for many reads.
        """
        size = min(BLOCK_BYTES, Piece(file, 0, self._entries[file].size).node[1])
        while ranges and size >= LEAST_NODE_BYTES and self.cache.capacity:
            nodes = {at & -size for at, into in ranges if at % size + len(into) <= size}
            for node in nodes:
                if entry := self.cache.open(self.key(Piece(file, node, size))):
                    with entry:
                        ranges = self._read(file, entry, ranges, needed)
            size = size // 2 if nodes else 0
        return ranges

    def read_piece(self, piece: Piece, into: memoryview) -> bool:
        if piece.exact:
            return self.cache.read(self.key(piece), piece.size, [(0, into)])
        return not self.read(piece.file, [(piece.start, into)], needed=True)

    def keep(self, pieces: Mapping[Piece, memoryview]) -> None:
        """Writes pieces to the cache, and maps those that are not exact."""
        keys = {piece: self.key(piece) for piece in pieces}
        states = self.cache.write_many(NewEntry(keys[at], pieces[at], at.start) for at in pieces)
        for piece, key in keys.items():
            if not piece.exact and key in states and (entry := self.cache.open(key)):
                with entry:
                    self._map(piece.file, entry, True, (states[key], pieces[piece]))

    def release(self, piece: Piece) -> None:
        """Has a piece evicted first, unless its entry holds more, which others may need."""
        if entry := self.cache.open(key := self.key(piece)):
            with entry:
                if piece.holds(entry.label, entry.size):
                    self.cache.release(key)

    def _read(self, file: int, entry: OpenEntry, ranges: Ranges, needed: bool) -> Ranges:
        holds = Piece(file, entry.label, entry.size).holds
        held = [(start - entry.label, into) for start, into in ranges if holds(start, len(into))]
        if not held:
            return ranges
        if (data := self._map(file, entry, needed)) is not None:
            for offset, into in held:
                into[:] = data[offset : offset + len(into)]
        elif entry.damaged or not entry.read(held):
            return ranges
        return [(start, into) for start, into in ranges if not holds(start, len(into))]

    def _map(
        self,
        file: int,
        entry: OpenEntry,
        needed: bool,
        written: tuple[State, memoryview] | None = None,
    ) -> memoryview | None:
        if not (added := self.cache.mapped.add(entry, needed, written)):
            return None
        (slot, generation), data = added
        start = int(self.firsts[file]) + entry.label
        with self._lock:
            self._new.append((start, start + entry.size, slot, generation))
            if len(self._new) > _MOST_NEW:
                self._merge()
        return data

    def _find(self, parts: Parts) -> tuple[Ints, Ints, Ints, Mask]:
        """Returns each part's offset in its piece, slot and generation, and whether it has any."""
        if self._new:
            with self._lock:
                self._merge()
        table, starts = self._table, self.firsts[parts.files] + parts.starts
        rows = table.take(table[_START].searchsorted(starts, "right") - 1, axis=1)
        found = starts + parts.sizes <= rows[_END]
        if any_of(found):
            found &= self.cache.mapped.current(rows[_SLOT], rows[_GENERATION])
        return starts - rows[_START], rows[_SLOT], rows[_GENERATION], found

    def _merge(self) -> None:
        """Adds the new pieces to the table. Drops those that are gone, or lie within others."""
        if not self._new:
            return
        table = np.concatenate([self._table, np.array(self._new, np.int64).T], axis=1)
        order = np.flatnonzero(self.cache.mapped.current(table[_SLOT], table[_GENERATION]))
        order = np.append(0, order[table[_START, order].argsort(kind="stable")])
        ends = table[_END, order]
        further = np.append(True, ends[1:] > np.maximum.accumulate(ends)[:-1])
        self._table = table.take(order[further], axis=1)
        self._new.clear()
