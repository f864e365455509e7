"""Reads some records of another view: a slice, a selection or a part of a split."""

import bisect
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardwire.order.division import Division
from shardwire.order.split import Part
from shardwire.views.growth import earlier
from shardwire.views.origins import Origin
from shardwire.views.view import Leaf, View
from shardwire_core.arrays import Ints, locate_in, starts_of
from shardwire_core.lazy import lazy
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records

# A selection with less than this share of its blocks' records reads those records alone.
_SPARSE_SHARE = 1 / 8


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

    def ranges(self) -> list[range]:
        runs = zip(self.firsts.tolist(), self.lengths.tolist(), strict=True)
        return [range(first, first + count * self.step, self.step) for first, count in runs]

    def tobytes(self) -> bytes:
        return b"runs" + np.array([self.step, *self.firsts, *self.lengths], "<i8").tobytes()


@dataclass(frozen=True)
class ByKey:
    """The indices of a part of a keyed split."""

    indices: Ints

    def __len__(self) -> int:
        return len(self.indices)


_Indices: TypeAlias = Runs | Part | Ints
Picks: TypeAlias = _Indices | ByKey  # some indices of another view


class Selected:
    def __init__(self, parent: View, picks: Picks) -> None:
        self.by_key = isinstance(picks, ByKey)
        picks = picks.indices if isinstance(picks, ByKey) else picks
        self._parent, self._picks = parent, picks
        self.name, self.datasets, self.transforms = parent.name, parent.datasets, parent.transforms
        self.length = self.reach = len(picks)
        self.parents: Sequence[View] = (parent,)
        self.mixed = _mixed_within(parent.mixed, picks) if parent.mixed and self.length else ()
        self.fingerprint = fingerprint_of(b"select", parent.fingerprint.encode(), picks.tobytes())

    @property
    def run(self) -> range | None:
        """Its indices in the parent, if it is a slice without gaps."""
        picks = self._picks
        is_one = isinstance(picks, Runs) and len(picks.firsts) == picks.step == 1
        return picks.ranges()[0] if isinstance(picks, Runs) and is_one else None

    @property
    def may_repeat(self) -> bool:
        """False if its indices plainly differ from each other."""
        picks = self._picks
        if isinstance(picks, Runs):
            return len(picks.firsts) > 1
        return not isinstance(picks, Part) and bool((picks[1:] <= picks[:-1]).any())

    @lazy
    def division(self) -> Division:
        whole, picks = self._parent.division, self._picks
        if isinstance(picks, Runs):
            return Division.joined([whole.sliced(run) for run in picks.ranges() or [range(0)]])
        if isinstance(picks, Part) and not whole.moved:
            return whole.thinned(picks.before)
        return whole.selected(picks[np.arange(self.length)])

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        if self.mixed or not self._is_sparse:
            yield from self._parent.leaves(self._picks[indices])

    @lazy
    def _is_sparse(self) -> bool:
        whole = self._parent.division
        return self.length * whole.size < _SPARSE_SHARE * self.division.size * whole.length

    def earlier(self, least: int, most: int) -> Iterator[View]:
        """Where its picks rise, they were those that lay within the parent as it was then."""
        yield self
        picks, most = self._picks, min(most, self.length)
        rising = _rising(picks)
        if rising is None or least > most:
            return
        shortest = int(rising[least - 1]) + 1 if least > 0 else 0
        longest = int(rising[most]) if most < self.length else self._parent.length
        for parent in earlier(self._parent, shortest, longest):
            kept = rising[: bisect.bisect_left(rising, parent.length)]
            yield Selected(parent, Runs.of(kept) if isinstance(kept, range) else kept)

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), self._picks[indices]

    def locate(self, indices: Ints) -> Ints:
        return self._parent.locate(self._picks[indices])

    def origins(self, indices: Ints) -> list[list[Origin]]:
        return self._parent.origins(self._picks[indices])

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._parent.read(self._picks[indices], max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return self._parent.finish(self._picks[indices], records) if self.transforms else records


def _rising(picks: _Indices) -> range | Ints | None:
    """Returns picks that rise, and that may have been made alike from fewer records."""
    if isinstance(picks, Runs):
        return picks.ranges()[0] if len(picks.firsts) == 1 and picks.step > 0 else None
    return None if isinstance(picks, Part) or (np.diff(picks) < 0).any() else picks


def _mixed_within(mixed: tuple[range, ...], picks: _Indices) -> tuple[range, ...]:
    """Returns where a parent's mixed ranges lie among `picks`, if those rise or fall one by one.

    Only neighbours keep a mix's weights: every other record of an even mix is from one source.
    """
    first = int(picks[np.zeros(1, np.int64)][0])
    if isinstance(picks, Runs):
        steps = np.array([picks.step if len(picks.firsts) == 1 else 0])
    else:
        steps = np.diff(picks[np.arange(len(picks))])
    if (steps == 1).all():
        moved = [(each.start - first, each.stop - first) for each in mixed]
    elif (steps == -1).all():
        moved = [(first + 1 - each.stop, first + 1 - each.start) for each in reversed(mixed)]
    else:
        return ()
    return tuple(filter(None, (range(max(a, 0), min(b, len(picks))) for a, b in moved)))
