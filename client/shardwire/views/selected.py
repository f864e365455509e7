"""Reads some records of another view: a slice, a selection or runs of them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shardwire.views.view import View
from shardwire_core.arrays import Ints, locate_in, starts_of
from shardwire_core.lazy import lazy
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records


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
        runs, offsets = locate_in(self._starts, indices)
        return self.firsts[runs] + offsets * self.step

    def tobytes(self) -> bytes:
        return b"runs" + np.array([self.step, *self.firsts, *self.lengths], "<i8").tobytes()


class Selected:
    def __init__(self, parent: View, picks: Picks) -> None:
        self._parent, self._picks = parent, picks
        self.name, self.datasets, self.transforms = parent.name, parent.datasets, parent.transforms
        self.length = self.reach = len(picks)
        self.parents: Sequence[View] = (parent,)
        self.mixed = _mixed_within(parent.mixed, _neighbours(picks)) if parent.mixed else ()
        self.fingerprint = fingerprint_of(b"select", parent.fingerprint.encode(), picks.tobytes())

    def locate(self, indices: Ints) -> Ints:
        return self._parent.locate(self._picks[indices])

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._parent.read(self._picks[indices], max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return self._parent.finish(self._picks[indices], records) if self.transforms else records


def _neighbours(picks: Picks) -> range:
    """The picks as a range if they rise or fall one by one, and otherwise an empty range.

    Only neighbours keep a mix's weights: every other record of an even mix is from one source.
    """
    count = len(picks)
    if not count:
        return range(0)
    first, last = picks[np.array([0, count - 1])].tolist()
    step = 1 if first <= last else -1
    if isinstance(picks, Runs):
        even = len(picks.firsts) == 1
    else:
        even = bool((np.diff(picks[np.arange(count)]) == step).all())
    return range(first, last + step, step) if even and abs(last - first) + 1 == count else range(0)


def _mixed_within(mixed: tuple[range, ...], picks: range) -> tuple[range, ...]:
    """Where a parent's mixed ranges lie among `picks`, whose step is 1 or -1."""
    if picks.step < 0:
        mixed = tuple(range(picks[0] + 1 - r.stop, picks[0] + 1 - r.start) for r in mixed[::-1])
    else:
        mixed = tuple(range(r.start - picks.start, r.stop - picks.start) for r in mixed)
    clipped = (range(max(r.start, 0), min(r.stop, len(picks))) for r in mixed)
    return tuple(filter(None, clipped))
