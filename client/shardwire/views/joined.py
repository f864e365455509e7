"""Reads several views as one. `Concatenated` is here; a mix is the other case.

They only translate indices on the way down, so a batch stays one read for each dataset.
"""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardwire.order.division import Division
from shardwire.transport.scatter import read_parts
from shardwire.views.dataset import DatasetView
from shardwire.views.growth import earlier
from shardwire.views.origins import Origin
from shardwire.views.view import Leaf, View
from shardwire_core.arrays import Ints, groups, locate_in
from shardwire_core.errors import list_some
from shardwire_core.lazy import lazy
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records


class Joined(ABC):
    length: int
    reach: int
    mixed: tuple[range, ...]

    def __init__(self, parents: Sequence[View], definition: str) -> None:
        """`definition` says how they are joined, for the fingerprint."""
        self.parents = parents
        self.name = list_some(dict.fromkeys(parent.name for parent in parents))
        self.transforms = any(parent.transforms for parent in parents)
        self.datasets: Sequence[DatasetView] = tuple(
            dict.fromkeys(dataset for parent in parents for dataset in parent.datasets)
        )
        self.fingerprint = fingerprint_of(
            definition.encode(), *(parent.fingerprint.encode() for parent in parents)
        )

    @abstractmethod
    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns which parent has each record, and at which of its indices."""

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        parts, local = self.route(indices)
        for part, at in groups(parts):
            yield from self.parents[part].leaves(local[at])

    def locate(self, indices: Ints) -> Ints:
        parts, local = self.route(indices)
        for part, at in groups(parts):
            local[at] = self.parents[part].locate(local[at])
        return local

    def origins(self, indices: Ints) -> list[list[Origin]]:
        parts, local = self.route(indices)
        found: dict[int, list[Origin]] = {}
        for part, at in groups(parts):
            found.update(zip(at.tolist(), self.parents[part].origins(local[at]), strict=True))
        return [found[at] for at in range(len(indices))]

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        parts, local = self.route(indices)
        return read_parts(
            parts,
            lambda part, at, budget: self.parents[part].read(local[at], budget, cancelled),
            max_bytes,
        )

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        if not self.transforms:
            return records
        parts, local = self.route(indices)
        results = list(records)
        for part, positions in groups(parts):
            places = positions.tolist()
            finished = self.parents[part].finish(local[positions], [records[at] for at in places])
            for at, record in zip(places, finished, strict=True):
                results[at] = record
        return results


class Concatenated(Joined):
    def __init__(self, parents: Sequence[View]) -> None:
        super().__init__(parents, "concat")
        # It reads the parts of the concatenations in it directly, so that depth costs nothing.
        self.parents = [
            part
            for parent in parents
            for part in (parent.parents if isinstance(parent, Concatenated) else [parent])
        ]
        # How they were nested, which the fingerprint tells apart. In postfix order, 0 is a part,
        # and n joins the last n.
        inner = (each._nesting if isinstance(each, Concatenated) else (0,) for each in parents)
        self._nesting: tuple[int, ...] = (*itertools.chain.from_iterable(inner), len(parents))
        starts = [0, *itertools.accumulate(part.length for part in self.parents)]
        self._starts = np.array(starts, np.int64)
        self.length = self.reach = starts[-1]
        self.mixed = tuple(
            range(start + mixed.start, start + mixed.stop)
            for start, part in zip(starts, self.parents, strict=False)
            for mixed in part.mixed
        )

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        return locate_in(self._starts, indices)

    @lazy
    def division(self) -> Division:
        return Division.joined([part.division for part in self.parents])

    def earlier(self, least: int, most: int) -> Iterator[View]:
        yield self
        yield from _earlier_parts(self.parents, least, most)
        if any(self._nesting[:-1]):
            yield from _earlier_parts(self._as_given(), least, most)

    def _as_given(self) -> list[View]:
        given: list[View] = []
        parts = iter(self.parents)
        for count in self._nesting[:-1]:
            if count:
                given[-count:] = [Concatenated(given[-count:])]
            else:
                given.append(next(parts))
        return given


def _earlier_parts(parts: Sequence[View], least: int, most: int) -> Iterator[View]:
    """Yields the leading parts joined, with the last of them as it is or has been."""
    start = 0
    for number, part in enumerate(parts):
        if start <= most and least <= start + part.length:
            for last in earlier(part, least - start, most - start):
                yield Concatenated([*parts[:number], last])
                if not number:
                    yield last
        start += part.length
