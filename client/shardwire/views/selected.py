"""Reads some records of another view: a slice, a selection or runs of them."""

import threading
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
