"""Views that are made of other views: mapped, picked from, or joined.

They only translate indices on the way down, so a batch stays a batch. A user's function runs later,
in `finish`, on the thread that takes the batch.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeGuard

import numpy as np

from shardwire.scatter import read_parts
from shardwire.view import DatasetView, View, reach_of
from shardwire_protos.arrays import Ints, groups, starts_of
from shardwire_protos.description import fingerprint_of
from shardwire_protos.errors import ConfigError, list_some
from shardwire_protos.lazy import lazy
from shardwire_protos.packing import Records

_log = logging.getLogger("shardwire")


class Mapped:
    transforms = True

    def __init__(
        self,
        parent: View,
        function: Callable[[Any], Any],
        on_error: Callable[[Any, Exception], Any] | None,
    ) -> None:
        self._parent, self._function, self._on_error = parent, function, on_error
        self.name, self.length, self.datasets = parent.name, parent.length, parent.datasets
        self.reach, self.parents = reach_of(parent), (parent,)
        self.fingerprint = parent.fingerprint  # so that editing a function strands no checkpoint

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._parent.read(indices, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        results: list[Any] = []
        for record in self._parent.finish(indices, records):
            try:
                results.append(self._function(record))
            except Exception as error:
                results.append(self._substitute(record, int(indices[len(results)]), error))
        return results

    def _substitute(self, record: Any, index: int, error: Exception) -> Any:
        where = f"record {index} of {self.name!r}"
        try:
            if self._on_error is None:
                raise error
            substitute = self._on_error(record, error)
        except StopIteration as stop:  # it would end the caller's loop in silence
            raise RuntimeError(f"Mapping {where} raised StopIteration.") from stop
        except Exception as raised:
            raised.add_note(f"This happened while mapping {where}.")
            raise
        _log.warning("Using a substitute for %s, whose map raised %r.", where, error)
        self.datasets[0].counters.add(substitutes=1)
        return substitute


class Picks(Protocol):
    """Some indices of another view."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Ints, /) -> Ints: ...

    def tobytes(self) -> bytes:
        """What defines them, for a fingerprint."""


@dataclass(frozen=True)
class Runs:
    """Run i is `lengths[i]` indices from `firsts[i]` on, `step` apart."""

    firsts: Ints
    lengths: Ints
    step: int = 1

    @classmethod
    def of(cls, indices: range) -> "Runs":
        first, step = indices[0] if indices else 0, indices.step if len(indices) > 1 else 1
        return cls(np.array([first]), np.array([len(indices)]), step)

    @lazy
    def _starts(self) -> Ints:
        return starts_of(self.lengths)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, indices: Ints, /) -> Ints:
        runs, offsets = _locate(self._starts, indices)
        return self.firsts[runs] + offsets * self.step

    def tobytes(self) -> bytes:
        return b"runs" + np.array([self.step, *self.firsts, *self.lengths], "<i8").tobytes()


class Picked:
    def __init__(self, parent: View, picks: Picks) -> None:
        self._parent, self._picks = parent, picks
        self.name, self.datasets, self.transforms = parent.name, parent.datasets, parent.transforms
        self.length, self.parents = len(picks), (parent,)
        self.fingerprint = fingerprint_of(b"select", parent.fingerprint.encode(), picks.tobytes())

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._parent.read(self._picks[indices], max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return self._parent.finish(self._picks[indices], records) if self.transforms else records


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
        return _locate(self._starts, indices)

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


def _locate(starts: Ints, indices: Ints) -> tuple[Ints, Ints]:
    pieces = np.searchsorted(starts, indices, side="right") - 1
    return pieces, indices - starts[pieces]
