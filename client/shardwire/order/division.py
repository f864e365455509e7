"""Divides a source's records into blocks: the runs that are best fetched and decoded together.

A stretch is any number of equal blocks, so a dataset of plain ranges needs two stretches however
large it is, and a table needs one for each row group. A view keeps its parent's borders exactly,
because a block that two of its own shared would be fetched twice.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xxhash

from shardwire_core.arrays import Ints, locate_in, rising_set, starts_of
from shardwire_core.lazy import lazy
from shardwire_protos.description import Description
from shardwire_protos.natural_blocks import BLOCK_BYTES

# A state spells out up to this many stretches, and holds a hash of more.
_MOST_WRITTEN = 64
_BORDERS_AT_ONCE = 1 << 14  # so that the arrays made along the way stay in the CPU's cache
_WRITTEN = re.compile(r"([1-9]\d{0,18}x[1-9]\d{0,18}(,(?!$)|$))*", re.ASCII)


@dataclass(frozen=True, eq=False)
class Division:
    """Stretch i is `counts[i]` blocks, each of `records[i]` records and about `sizes[i]` bytes.

    It counts places: the records in the order of their storage. A record's index is its place,
    except in an unsorted selection. Each of those is in `moved`, as its first place and the index,
    counted from there, at each of its places.
    """

    counts: Ints
    records: Ints
    sizes: Ints
    moved: tuple[tuple[int, Ints], ...] = ()

    @classmethod
    def plain(cls, length: int, size: int, shards: int = 1) -> Self:
        """Cuts `length` records of `size` bytes in all, which lie in `shards` shards by turns."""
        records = max(1, min(max(1, BLOCK_BYTES * length // max(size, 1)) * shards, length))
        count, rest = divmod(length, records)
        stretches = [(count, records), (1, rest)]
        return cls._of([(c, r, r * size // length) for c, r in stretches if c and r])

    @classmethod
    def at(cls, starts: Ints, size: float) -> Self:
        """Makes a block from each of `starts` to the next, of records of `size` bytes in all."""
        records = np.diff(rising_set(starts))
        firsts = np.flatnonzero(np.diff(records, prepend=0))
        sizes = np.ceil(records[firsts] * (size / max(1, int(starts[-1])))).astype(np.int64)
        return cls(np.diff(firsts, append=len(records)), records[firsts], sizes)

    @classmethod
    def of_dataset(cls, description: Description) -> Self:
        shard_map, blocks = description.shard_map, description.blocks
        if not len(blocks) or shard_map.interleaved:
            turns = len(shard_map) if shard_map.interleaved else 1
            return cls.plain(description.length, description.size, turns)
        plain = sorted({*np.flatnonzero(shard_map.lengths).tolist()} - {*blocks.shards.tolist()})
        parts = [cls.plain(int(shard_map.lengths[at]), int(shard_map.sizes[at])) for at in plain]
        whole = cls.joined(
            [cls(np.ones_like(blocks.records), blocks.records, blocks.sizes), *parts]
        )
        owners = np.repeat(np.array(plain, np.int64), [len(part.counts) for part in parts])
        return whole._taken(np.argsort(np.concatenate([blocks.shards, owners]), kind="stable"))

    @classmethod
    def joined(cls, parts: Sequence["Division"]) -> Self:
        starts = starts_of(np.array([part.length for part in parts], np.int64)).tolist()
        moved = tuple(
            (start + first, indices)
            for start, part in zip(starts, parts, strict=False)
            for first, indices in part.moved
        )
        counts, records, sizes = np.hstack([(p.counts, p.records, p.sizes) for p in parts])
        return cls(counts, records, sizes, moved)

    @classmethod
    def _of(cls, stretches: Sequence[tuple[int, int, int]]) -> Self:
        counts, records, sizes = np.array(stretches, np.int64).reshape(-1, 3).T.copy()
        return cls(counts, records, sizes)

    @lazy
    def starts(self) -> Ints:
        """The first place of each stretch, and then the length."""
        return starts_of(self.counts * self.records)

    @property
    def length(self) -> int:
        return int(self.starts[-1])

    @lazy
    def blocks(self) -> int:
        return int(self.counts.sum())

    @lazy
    def size(self) -> int:
        """The bytes of all its blocks."""
        return int((self.counts * self.sizes).sum())

    @lazy
    def block_size(self) -> int:
        """The bytes of the block that a record lies in, on average over the records."""
        weighted = np.diff(self.starts).astype(object) * self.sizes.astype(object)
        return max(1, int(weighted.sum()) // max(1, self.length))

    @lazy
    def text(self) -> str:
        """What a state keeps of it, such as `62500x64,1x3`."""
        pairs = np.stack([self.counts, self.records], axis=1)
        if len(pairs) > _MOST_WRITTEN:
            return f"b1-{xxhash.xxh3_128_hexdigest(pairs.astype('<i8').tobytes())}"
        return ",".join(f"{count}x{records}" for count, records in pairs.tolist())

    def as_saved(self, text: str) -> Self | None:
        """Rebuilds the division of these records that a state names, or else returns None."""
        if text == self.text:
            return self
        if not _WRITTEN.fullmatch(text):
            return None
        pairs = [tuple(map(int, each.split("x"))) for each in text.split(",") if each]
        if sum(count * records for count, records in pairs) != self.length:
            return None
        stretches = [(count, each, each * self.size // self.length) for count, each in pairs]
        return replace(self._of(stretches), moved=self.moved)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Division) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def around(self, places: Ints) -> tuple[Ints, Ints]:
        """Finds the first place of the block that each place is in, and that block's stretch."""
        stretches, within = locate_in(self.starts, places)
        return places - within % self.records[stretches], stretches

    def indices_at(self, places: Ints) -> Ints:
        """Turns places into indices, in place."""
        for first, indices in self.moved:
            inside = (places >= first) & (places < first + len(indices))
            places[inside] = first + indices[places[inside] - first]
        return places

    def selected(self, picks: Ints) -> Self:
        """Its blocks, with only the records at `picks` left in them."""
        places = picks.copy()
        for first, indices in self.moved:
            inside = (picks >= first) & (picks < first + len(indices))
            places[inside] = first + np.argsort(indices)[picks[inside] - first]
        order = np.argsort(places, kind="stable")
        firsts, stretches = self.around(places[order])
        begins = np.flatnonzero(np.diff(firsts, prepend=-1))
        records = np.diff(begins, append=len(picks))
        moved = ((0, order),) if (np.diff(places) < 0).any() else ()
        return type(self)(np.ones_like(records), records, self.sizes[stretches[begins]], moved)

    def thinned(self, before: Callable[[Ints], Ints]) -> Self:
        """Its blocks, with only some records left. `before` counts those below each place."""
        stretches = np.repeat(np.arange(len(self.counts)), self.counts)
        borders = starts_of(self.records[stretches])
        for at in range(0, len(borders), _BORDERS_AT_ONCE):
            borders[at : at + _BORDERS_AT_ONCE] = before(borders[at : at + _BORDERS_AT_ONCE])
        records = np.diff(borders)
        each = type(self)(np.ones_like(records), records, self.sizes[stretches])
        return each._taken(np.flatnonzero(records))

    def sliced(self, picks: range) -> Self:
        """Its blocks, with only the records of a range left in them. It lists no records."""
        if not picks:
            return self._of([])
        if self.moved:
            return self.selected(picks.start + picks.step * np.arange(len(picks)))
        if picks.step < 0:
            return self.sliced(picks[::-1])._taken(slice(None, None, -1))
        span = self._from(picks[0])._taken(slice(None, None, -1))
        span = span._from(self.length - 1 - picks[-1])._taken(slice(None, None, -1))
        if picks.step == 1:
            return span
        if len(picks) <= span.blocks:
            return span.selected(picks.step * np.arange(len(picks)))
        return span.thinned(lambda places: -(-places // picks.step))

    def _from(self, place: int) -> Self:
        """Leaves out the records before `place`. A block that is cut is still fetched whole."""
        at = int(np.searchsorted(self.starts, place, side="right")) - 1
        records, size = int(self.records[at]), int(self.sizes[at])
        count, rest = divmod(int(self.starts[at + 1]) - place, records)
        head = self._of([(c, r, size) for c, r in [(1, rest), (count, records)] if c and r])
        return self.joined([head, self._taken(slice(at + 1, None))])

    def _taken(self, stretches: slice | Ints) -> Self:
        return type(self)(self.counts[stretches], self.records[stretches], self.sizes[stretches])
