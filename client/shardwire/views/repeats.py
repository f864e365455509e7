"""Finds out whether a view holds some data twice, which a split could then put in two parts."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardwire.views.dataset import DatasetView
from shardwire.views.joined import Concatenated
from shardwire.views.layout import content_of
from shardwire.views.mixed import Mixed
from shardwire.views.selected import Selected
from shardwire.views.view import View, in_datasets, innermost_first
from shardwire.views.windows import DocumentWindows, Windows
from shardwire_core.arrays import Bytes, Hashes, Ints
from shardwire_protos.content import differing
from shardwire_protos.shard_map import ShardMap

_RECORDS_AT_ONCE = 1 << 18


def repeats_in(view: View) -> tuple[str, str] | None:
    """Returns what repeats data in a view, and how to split that data instead."""
    views = innermost_first(view)
    if any(isinstance(each, Mixed) for each in views):
        return "A mix repeats records", "Split each source, then mix the parts"
    if any(isinstance(each, Windows | DocumentWindows) and each.overlap for each in views):
        return "These windows overlap", "Split the documents, then cut windows from each part"
    stored = _StoredRecords(view.datasets)
    if (stored.copied or any(map(_may_repeat, views))) and _has_a_record_twice(view, stored):
        copied = f", and has the data of {stored.copied} twice" if stored.copied else ""
        return (
            f"This source of {view.name!r} repeats records{copied}",
            "Split first and repeat afterwards, or give a key",
        )
    return None


class _StoredRecords:
    """Numbers the records of some datasets, so that the copies of a shard share their numbers."""

    def __init__(self, datasets: Sequence[DatasetView]) -> None:
        self.count = 0
        self.copied: str | None = None  # a shard that comes twice
        self._shards: dict[tuple[int, int], list[tuple[Hashes, int]]] = {}
        self._starts = {each: self._add(each.description.shard_map) for each in datasets}

    def numbers(self, dataset: DatasetView, indices: Ints) -> Ints:
        shards, local = dataset.description.shard_map.locate(indices)
        numbers: Ints = self._starts[dataset][shards] + local
        return numbers

    def _add(self, shards: ShardMap) -> Ints:
        starts = np.zeros(len(shards), np.int64)
        for shard in np.flatnonzero(shards.lengths).tolist():
            length, content = int(shards.lengths[shard]), shards.contents[shard : shard + 1]
            alike = self._shards.setdefault((int(shards.fingerprints[shard]), length), [])
            copies = (start for other, start in alike if not differing(content, other)[0])
            starts[shard] = next(copies, self.count)
            if starts[shard] < self.count:
                self.copied = shards.names[shard]
            else:
                alike.append((content, self.count))
                self.count += length
        return starts


def _may_repeat(view: View) -> bool:
    if isinstance(view, Concatenated):
        own = ({dataset.fingerprint for dataset in part.datasets} for part in view.parents)
        return max(Counter(each for some in own for each in some).values()) > 1
    return isinstance(view, Selected) and view.may_repeat


def _has_a_record_twice(whole: View, stored: _StoredRecords) -> bool:
    """A set of packs, buckets or windows counts as holding all the records that it is made of."""
    seen_stored = np.zeros(stored.count // 8 + 1, np.uint8)  # a bit for each record
    seen_made: dict[tuple[str, str | None], Bytes] = {}
    waiting = [whole]
    while waiting:
        view = waiting.pop()
        for first in range(0, view.length, _RECORDS_AT_ONCE):
            indices = np.arange(first, min(first + _RECORDS_AT_ONCE, view.length))
            for maker, _, own in in_datasets(view, indices):
                if isinstance(maker, DatasetView):
                    seen, own = seen_stored, stored.numbers(maker, own)
                else:
                    if (data := (maker.fingerprint, content_of(maker))) not in seen_made:
                        seen_made[data] = np.zeros(maker.length // 8 + 1, np.uint8)
                        waiting += maker.datasets if isinstance(maker, Windows) else maker.parents
                    seen = seen_made[data]
                places, bits = own >> 3, (1 << (own & 7)).astype(np.uint8)
                if (seen[places] & bits).any() or not np.diff(np.sort(own)).all():
                    return True
                np.bitwise_or.at(seen, places, bits)
    return False
