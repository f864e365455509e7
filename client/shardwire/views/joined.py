"""Views that are made of other views: mapped, picked from, or joined.

They only translate indices on the way down, so a batch stays a batch. A user's function runs later,
in `finish`, on the thread that takes the batch.
"""

import threading
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeGuard

import numpy as np

from shardwire.transport.scatter import read_parts
from shardwire.views.dataset import DatasetView
from shardwire.views.mapped import Mapped
from shardwire.views.selected import Picked
from shardwire.views.view import View
from shardwire_core.arrays import Ints, groups, locate_in, starts_of
from shardwire_core.errors import ConfigError, list_some
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records


class Route(Protocol):
    """Which of several views has each record."""

    @property
    def length(self) -> int: ...

    @property
    def reach(self) -> int:
        """Where its indices end, which for a mix is far past its length."""

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """The view of each index, and its index there."""

    def tobytes(self) -> bytes:
        """What defines it, for a fingerprint."""


class OneAfterAnother:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = starts_of(np.array(lengths, np.int64))
        self.length = self.reach = int(self._starts[-1])

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return locate_in(self._starts, indices)

    def tobytes(self) -> bytes:
        return b"concat"


class Joined:
    def __init__(self, parents: Sequence[View], route: Route) -> None:
        self._parents, self._route = parents, route
        self.name = list_some(dict.fromkeys(parent.name for parent in parents))
        self.length, self.reach = route.length, route.reach
        self.transforms = any(parent.transforms for parent in parents)
        self.datasets: Sequence[DatasetView] = tuple(
            dict.fromkeys(dataset for parent in parents for dataset in parent.datasets)
        )
        self.fingerprint = fingerprint_of(
            route.tobytes(), *(parent.fingerprint.encode() for parent in parents)
        )

    @property
    def parents(self) -> Sequence[View]:
        return self._parents

    def flattened(self) -> Self:
        """Makes a new concatenation read the parts of those in it, so that depth costs nothing."""
        self._parents = [
            part
            for parent in self._parents
            for part in (parent._parents if _is_concatenation(parent) else [parent])
        ]
        self._route = OneAfterAnother([part.length for part in self._parents])
        return self

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        parts, local = self._route.locate(indices)
        return read_parts(
            parts,
            lambda part, at, budget: self._parents[part].read(local[at], budget, cancelled),
            max_bytes,
        )

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        if not self.transforms:
            return records
        parts, local = self._route.locate(indices)
        results = list(records)
        for part, positions in groups(parts):
            places = positions.tolist()
            finished = self._parents[part].finish(local[positions], [records[at] for at in places])
            for at, record in zip(places, finished, strict=True):
                results[at] = record
        return results


def _is_concatenation(view: View) -> TypeGuard[Joined]:
    return isinstance(view, Joined) and isinstance(view._route, OneAfterAnother)


def dataset_indices(view: View, indices: Ints) -> Ints:
    """Which records of its one dataset a view has at `indices`."""
    if isinstance(view, DatasetView):
        return indices
    if isinstance(view, Mapped):
        return dataset_indices(view._parent, indices)
    if isinstance(view, Picked):
        return dataset_indices(view._parent, view._picks[indices])
    if not isinstance(view, Joined):
        raise ConfigError("A window is cut across records and shards, so it lies in no one place.")
    parts, local = view._route.locate(indices)
    for part, at in groups(parts) if len(parts) else ():
        local[at] = dataset_indices(view._parents[part], local[at])
    return local


def innermost_first(view: View) -> list[View]:
    """A view and all that it is made of, each after its own parts."""
    ordered: dict[View, None] = {}
    waiting = [view]
    while waiting:
        parts = [each for each in getattr(waiting[-1], "parents", ()) if each not in ordered]
        if parts:
            waiting += parts
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
