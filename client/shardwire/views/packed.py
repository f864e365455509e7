"""Packs documents into records of one length.

A pack's number leads to a group, whose layout follows from its documents' lengths alone. So a pack
is a record like any other: nothing is stored, and it is found without reading those before it.
"""

import itertools
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwire.order import fitting
from shardwire.order.division import Division
from shardwire.records.packs import Joiner
from shardwire.views.documents import (
    Documents,
    GivenDocuments,
    Spans,
    StoredDocuments,
    read_grouped,
)
from shardwire.views.origins import Origin
from shardwire.views.recent import RecentLayouts
from shardwire.views.view import Leaf, View
from shardwire_core.arrays import Ints, locate_in, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.per_process import PerProcess
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records

_ROW_BYTES = 32  # a span's document, skip, count and place
# A document counts for at least this in a window of blocks, so that the window's layouts are kept.
_LEAST_DOCUMENT_BYTES = 16 * _ROW_BYTES


@dataclass(frozen=True)
class _Layout:
    """A group's `Fitted`, in forms that give one pack without a call into NumPy."""

    rows: bytes
    bounds: memoryview  # of each entry, in bytes of `rows`
    firsts: memoryview  # each entry's first pack, and then the number of packs

    @property
    def nbytes(self) -> int:
        return len(self.rows) + self.bounds.nbytes + self.firsts.nbytes


class Packs:
    mixed: tuple[range, ...] = ()

    def __init__(self, documents: Documents, length: int, cut: bool, pad_token_id: int) -> None:
        parent = documents.view
        self._documents, self._cut = documents, cut
        self.name, self.datasets = parent.name, parent.datasets
        self.parents: Sequence[View] = (parent,)
        self.transforms = not isinstance(documents, StoredDocuments)
        dtype = documents.dtype if isinstance(documents, StoredDocuments) else np.dtype(np.int64)
        if not cut and pad_token_id > np.iinfo(dtype).max:
            raise ConfigError(
                f"pad_token_id is {pad_token_id}, but the tokens of {self.name!r} are {dtype}."
            )
        if isinstance(documents, GivenDocuments):
            documents.check_empty()
        self._joiner = Joiner(length, dtype, pad_token_id=0 if cut else pad_token_id)
        definition = f"{fitting.CUT if cut else fitting.WHOLE}/{length}"
        self.fingerprint = fingerprint_of(
            definition.encode(), parent.fingerprint.encode(), documents.identity
        )
        if cut:
            packs = documents.count // length
            self._starts = np.append(np.arange(0, packs, fitting.group_packs(length)), packs)
        else:
            self._starts = starts_of(documents.remember(definition, self._count_packs))
        self.length = self.reach = int(self._starts[-1])
        self._recent: PerProcess[RecentLayouts[_Layout]] = PerProcess()

    def _count_packs(self) -> Ints:
        counts = [
            fitting.count_whole(lengths[at : at + fitting.GROUP_DOCUMENTS], self._joiner.length)
            for lengths in self._documents.lengths()
            for at in range(0, len(lengths), fitting.GROUP_DOCUMENTS)
        ]
        return np.array(counts, np.int64)

    @lazy
    def division(self) -> Division:
        """A block is a group, since a pack's documents come from all over it."""
        each = max(self._documents.mean_bytes, _LEAST_DOCUMENT_BYTES)
        return Division.at(self._starts, each * self.parents[0].length)

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        for spans in self._all_spans(indices):
            yield from self.parents[0].leaves(spans.documents)

    def locate(self, indices: Ints) -> Ints:
        raise ConfigError("A pack holds several documents, so it lies in no one place.")

    def origins(self, indices: Ints) -> list[list[Origin]]:
        return [
            each for spans in self._all_spans(indices) for each in spans.origins(self.parents[0])
        ]

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        spans = self._spans(indices[: max(1, max_bytes // self._joiner.size)], cancelled)
        if isinstance(self._documents, StoredDocuments):
            return self._documents.read(spans, self._joiner, max_bytes, cancelled)
        # A record may be any part of the way to tokens, so packs are joined in `finish`.
        records, bounds, size = read_grouped(
            lambda some, budget: self.parents[0].read(spans.documents[some], budget, cancelled),
            spans.bounds,
            max_bytes,
        )
        pieces = list(zip(*(each.tolist() for each in spans[:3]), records[:], strict=False))
        return Records([pieces[first:last] for first, last in itertools.pairwise(bounds)], size)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        if not isinstance(given := self._documents, GivenDocuments):
            return records
        stored = {index: record for pack in records for index, _, _, record in pack}
        tokens = given.tokens(np.array(list(stored), np.int64), list(stored.values()))
        packs = []
        for pack in records:
            pieces = [
                {key: array[skip : skip + count] for key, array in tokens[index].items()}
                for index, skip, count, _ in pack
            ]
            # A substitute is cut to the room of the record it replaces, or leaves it to padding.
            pieces = [piece for piece in pieces if len(piece["input_ids"])]
            packs.append(self._joiner.of_records(pieces, [len(p["input_ids"]) for p in pieces]))
        return packs

    def _all_spans(self, indices: Ints) -> Iterator[Spans]:
        while len(indices):
            yield (spans := self._spans(indices, threading.Event()))
            indices = indices[len(spans.bounds) - 1 :]

    def _spans(self, indices: Ints, cancelled: threading.Event) -> Spans:
        """Finds what the leading packs hold, at least one."""
        groups, packs = locate_in(self._starts, indices)
        recent = self._recent.get(RecentLayouts)
        layouts = recent.leading(groups, lambda group: self._lay_out(group, cancelled))
        rows, repeats = [], []
        for layout, pack in zip(layouts, packs.tolist(), strict=False):
            entry = bisect_right(layout.firsts, pack) - 1
            rows.append(layout.rows[layout.bounds[entry] : layout.bounds[entry + 1]])
            repeats.append(pack - layout.firsts[entry])
        documents, skips, counts, places = np.frombuffer(b"".join(rows), np.int64).reshape(-1, 4).T
        sizes = np.array(list(map(len, rows))) // _ROW_BYTES
        skips = skips + np.repeat(repeats, sizes) * self._joiner.length
        return Spans(documents, skips, counts, places, starts_of(sizes))

    def _lay_out(self, group: int, cancelled: threading.Event) -> _Layout:
        length = self._joiner.length
        if self._cut:
            first, last = self._starts[group : group + 2] * length
            found = self._documents.between(np.array([first]), int(last - first), cancelled)
            documents, skips, lengths, places, _ = found
        else:
            first = group * fitting.GROUP_DOCUMENTS
            documents = np.arange(
                first, min(first + fitting.GROUP_DOCUMENTS, self.parents[0].length)
            )
            places, lengths = self._documents.find(documents, cancelled)
            skips = np.zeros_like(documents)
        fitted = fitting.fit(lengths, length, self._cut)
        at = fitted.documents
        rows = np.stack(
            [documents[at], skips[at] + fitted.skips, fitted.counts, places[at]], axis=1
        )
        return _Layout(
            rows.tobytes(), (fitted.bounds * _ROW_BYTES).data, starts_of(fitted.repeats).data
        )
