"""Groups records of similar lengths into batches, each of which is one record.

Runs of records, each about a block long, are shuffled and laid end to end. That order is cut into
pools, and each pool is sorted by length and cut into buckets. So a pool draws on many parts of the
data, and yet is read in whole blocks.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwire.order import fitting
from shardwire.order.division import Division
from shardwire.order.feistel import Permutation
from shardwire.records.packs import Bucket, ids_of, shortened
from shardwire.views.documents import Documents, GivenDocuments, read_grouped
from shardwire.views.origins import Origin
from shardwire.views.recent import RecentLayouts
from shardwire.views.substitutes import finish_marking
from shardwire.views.view import Leaf, View, innermost_first
from shardwire_core.arrays import Ints, locate_in, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.per_process import PerProcess
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records

# A pool has about this many buckets, which leaves 1% padding on web lengths.
_POOL_BUCKETS = 256
_LEAST_POOL, _MOST_POOL = 1 << 13, 1 << 20  # records
# A record counts for at least this in a window of blocks, so that the window's layouts are kept.
_LEAST_RECORD_BYTES = 256
# Records that one read asks for, give or take a bucket.
_RECORDS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class _Pool:
    """Bucket i is `members` from `spans[i][0]` up to `spans[i][1]`."""

    members: Ints
    spans: Ints

    @property
    def nbytes(self) -> int:
        return self.members.nbytes + self.spans.nbytes


class Buckets:
    transforms = True
    mixed: tuple[range, ...] = ()

    def __init__(
        self, documents: Documents, max_tokens: int | None, batch_size: int | None, seed: int
    ) -> None:
        parent = documents.view
        self._documents, self._seed = documents, seed
        self._max_tokens, self._batch_size = max_tokens, batch_size
        self.name, self.datasets = parent.name, parent.datasets
        self.parents: Sequence[View] = (parent,)
        by_tokens = max_tokens and max_tokens * parent.length // max(1, documents.count) + 1
        usual = min(filter(None, [by_tokens, batch_size]))
        pool = usual * max(1, min(max(_POOL_BUCKETS * usual, _LEAST_POOL), _MOST_POOL) // usual)
        self._run = 1
        with contextlib.suppress(ConfigError):  # a selection from a mix has no blocks
            self._run = max(1, parent.length // max(1, parent.division.blocks))
        pools = max(1, parent.length // pool)  # the last takes the rest
        self._pool_starts = np.append(np.arange(pools) * pool, parent.length)
        definition = f"{fitting.BUCKETS}/{max_tokens or 0}/{batch_size or 0}/{seed}/{self._run}"
        self.fingerprint = fingerprint_of(
            definition.encode(), parent.fingerprint.encode(), documents.identity
        )
        if max_tokens is None:
            self._starts = starts_of(-(-np.diff(self._pool_starts) // usual))
        else:
            self._starts = starts_of(documents.remember(definition, self._count_buckets))
        self.length = self.reach = int(self._starts[-1])
        self._recent: PerProcess[RecentLayouts[_Pool]] = PerProcess()

    def _count_buckets(self) -> Ints:
        pools = range(len(self._pool_starts) - 1)
        lengths = (np.sort(self._drawn(pool, threading.Event())[1])[::-1] for pool in pools)
        return np.array([len(self._bounds(falling)) - 1 for falling in lengths], np.int64)

    @lazy
    def division(self) -> Division:
        each = max(self._documents.mean_bytes, _LEAST_RECORD_BYTES)
        return Division.at(self._starts, each * self.parents[0].length)

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        for buckets in self._all_members(indices):
            yield from self.parents[0].leaves(np.concatenate(buckets))

    def locate(self, indices: Ints) -> Ints:
        raise ConfigError("A bucket holds several records, so it lies in no one place.")

    def origins(self, indices: Ints) -> list[list[Origin]]:
        found = (
            self.parents[0].origins(each) for some in self._all_members(indices) for each in some
        )
        return [list(itertools.chain(*members)) for members in found]

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        buckets = self._members(indices, cancelled)
        members = np.concatenate(buckets)
        records, bounds, size = read_grouped(
            lambda some, budget: self.parents[0].read(members[some], budget, cancelled),
            starts_of(np.array(list(map(len, buckets)))),
            max_bytes,
        )
        spans = itertools.starmap(slice, itertools.pairwise(bounds))
        return Records([(members[span], records[span]) for span in spans], size)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return [self._finished(*each) for each in records]

    def _finished(self, members: Ints, stored: list[Any]) -> Bucket:
        finished, substitutes = finish_marking(self.parents[0], members, stored)
        bucket, given = Bucket(finished), self._documents
        if substitutes or isinstance(given, GivenDocuments):
            for at, (index, record) in enumerate(zip(members.tolist(), finished, strict=True)):
                if not isinstance(record, Mapping) or (ids := ids_of(record)) is None:
                    continue
                if index not in substitutes:
                    if isinstance(given, GivenDocuments):
                        given.check(index, len(ids))
                elif self._max_tokens and len(ids) * len(bucket) > self._max_tokens:
                    bucket[at] = shortened(record, self._max_tokens // len(bucket))
        return bucket

    def _all_members(self, indices: Ints) -> Iterator[list[Ints]]:
        while len(indices):
            yield (buckets := self._members(indices, threading.Event()))
            indices = indices[len(buckets) :]

    def _members(self, indices: Ints, cancelled: threading.Event) -> list[Ints]:
        """Finds the records of the leading buckets, at least one."""
        most = max(1, _RECORDS_AT_ONCE * self.length // self.parents[0].length)
        numbers, buckets = locate_in(self._starts, indices[:most])
        recent = self._recent.get(RecentLayouts)
        pools = recent.leading(numbers, lambda pool: self._lay_out(pool, cancelled))
        return [
            pool.members[slice(*pool.spans[bucket])]
            for pool, bucket in zip(pools, buckets.tolist(), strict=False)
        ]

    def _drawn(self, pool: int, cancelled: threading.Event) -> tuple[Ints, Ints]:
        """A pool's records in rising order, and their lengths."""
        members, run = np.arange(*self._pool_starts[pool : pool + 2]), self._run
        runs = Permutation(self.parents[0].length // run, self._seed, fitting.BUCKETS)
        whole = members[: np.searchsorted(members, runs.length * run)]  # a short last run stays
        whole[:] = runs.take(whole // run) * run + whole % run
        members.sort()
        lengths = self._documents.find(members, cancelled)[1]
        if self._max_tokens is not None and lengths.max(initial=0) > self._max_tokens:
            raise ConfigError(
                f"Record {members[lengths.argmax()]} of {self.name!r} has {lengths.max():,} "
                f"tokens, but max_tokens is {self._max_tokens:,}. Raise max_tokens, leave long "
                "records out with select, or open token files with max_document_length."
            )
        return members, lengths

    def _bounds(self, falling: Ints) -> Ints:
        return fitting.bucket_bounds(falling, self._max_tokens, self._batch_size)

    def _lay_out(self, pool: int, cancelled: threading.Event) -> _Pool:
        members, lengths = self._drawn(pool, cancelled)
        shuffled = Permutation(len(members), self._seed, f"{fitting.BUCKETS}/ties")
        ranks = shuffled.take(np.arange(len(members)), pool)
        order = np.lexsort((ranks, -lengths))
        bounds = self._bounds(lengths[order])
        turns = Permutation(len(bounds) - 1, self._seed, f"{fitting.BUCKETS}/turns")
        buckets = turns.take(np.arange(turns.length), pool)
        return _Pool(members[order], np.stack([bounds[buckets], bounds[buckets + 1]], axis=1))


def holds_buckets(view: View) -> bool:
    return any(isinstance(each, Buckets) for each in innermost_first(view))
