"""Reads a dataset's tokens as one long run, and cuts windows from it."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from shardwire.order.division import Division
from shardwire.records.packs import Joiner
from shardwire.records.tokens import TokenDecoder, TokenRecord
from shardwire.views.dataset import DatasetView
from shardwire.views.documents import DOCUMENTS_AT_ONCE, Spans, StoredDocuments, truncates
from shardwire.views.growth import earlier
from shardwire.views.origins import Origin
from shardwire.views.pieces import Pieces, cut_at_shards
from shardwire.views.token_origins import token_origins
from shardwire.views.view import MESSAGE_BYTES, Leaf, View
from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records, Units

_NO_PLACE = "A window is cut across records and shards, so it lies in no one place."


class Tokens:
    """A dataset's tokens, end to end."""

    def __init__(self, dataset: DatasetView) -> None:
        self.dataset = dataset
        self.decoder = TokenDecoder(dataset.description)
        self.starts = starts_of(dataset.description.shard_map.details["tokens"])
        self.count = int(self.starts[-1])

    def read_runs(
        self, firsts: Ints, count: int, max_bytes: int, cancelled: threading.Event
    ) -> Records:
        """Returns the leading runs of `count` tokens that fit, at least one."""
        size = count * self.decoder.bytes_per_token
        if size > MESSAGE_BYTES:
            return Records([self.read_range(int(firsts[0]), count, cancelled)], size)
        firsts = firsts[: max(1, max_bytes // size)]
        pieces = cut_at_shards(self.starts, firsts, count)
        arrived = self._fetch(pieces, max(max_bytes, size), cancelled)
        if len(pieces.runs) == len(firsts):
            return arrived
        # Where each run's pieces begin. The last run to arrive may lack some of them.
        bounds = np.searchsorted(pieces.runs, np.arange(len(firsts) + 1))
        parts = arrived.values[:]
        whole = itertools.pairwise(bounds[bounds <= len(parts)].tolist())
        records = [_joined(parts[first:last]) for first, last in whole]
        records = records or [self.read_range(int(firsts[0]), count, cancelled)]
        return Records(records, len(records) * size)

    def read_range(self, first: int, count: int, cancelled: threading.Event) -> TokenRecord:
        """Any number of tokens, a message at a time."""
        record, done = self.decoder.blank(count), 0
        while done < count:
            step = min(count - done, MESSAGE_BYTES // self.decoder.bytes_per_token)
            pieces = cut_at_shards(self.starts, np.array([first + done]), step)
            for part in self._fetch(pieces, MESSAGE_BYTES, cancelled).values[:]:
                length = len(part["input_ids"])
                if length == count:
                    return dict(part)
                for key, array in part.items():
                    record[key][done : done + length] = array
                done += length
        return record

    def _fetch(self, pieces: Pieces, max_bytes: int, cancelled: threading.Event) -> Records:
        units = Units("tokens", pieces.counts, self.decoder.bytes_per_token)
        return self.dataset.read_units(pieces.shards, pieces.firsts, units, max_bytes, cancelled)


class Windows:
    """Windows of all the tokens in a dataset's files."""

    transforms = False
    mixed: tuple[range, ...] = ()
    parents: Sequence[View] = ()

    def __init__(self, tokens: Tokens, window: int, stride: int) -> None:
        self._tokens, self._window, self._stride = tokens, window, stride
        self.overlap = stride < window
        dataset = tokens.dataset
        self.name, self.datasets = dataset.name, dataset.datasets
        self.length = self.reach = _count(tokens.count, window, stride)
        self.fingerprint = _fingerprint(dataset, window, stride, borders=False)

    @lazy
    def division(self) -> Division:
        size = self._stride * self._tokens.decoder.bytes_per_token
        return Division.plain(self.length, self.length * size)

    def leaves(self, indices: Ints) -> Iterator[tuple[Self, Ints]]:
        yield self, indices

    def earlier(self, least: int, most: int) -> Iterator[View]:
        tokens, shape = self._tokens, (self._window, self._stride)
        for dataset in tokens.dataset.leading(tokens.starts, *_tokens_for(least, most, *shape)):
            yield Windows(Tokens(dataset), *shape)

    def hint(self, starts: Ints, stops: Ints) -> bool:
        tokens, counts = self._tokens, (stops - starts - 1) * self._stride + self._window
        pieces = cut_at_shards(tokens.starts, starts * self._stride, counts)
        return tokens.dataset.hint_units(pieces, "tokens")

    def locate(self, indices: Ints) -> Ints:
        raise ConfigError(_NO_PLACE)

    def origins(self, indices: Ints) -> list[list[Origin]]:
        return token_origins(self._tokens.dataset, indices * self._stride, self._window)

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._tokens.read_runs(indices * self._stride, self._window, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records


class DocumentWindows:
    """Windows that are put together from documents: those of a selection, or any with borders."""

    transforms = False
    mixed: tuple[range, ...] = ()

    def __init__(self, documents: StoredDocuments, window: int, stride: int, borders: bool) -> None:
        parent = documents.view
        self._documents, self._stride, self._borders = documents, stride, borders
        self.overlap = stride < window
        self._joiner = Joiner(window, documents.dtype, documents.masked, borders)
        self.name, self.datasets = parent.name, parent.datasets
        self.parents: Sequence[View] = (parent,)
        self.length = self.reach = _count(documents.count, window, stride)
        self.fingerprint = _fingerprint(parent, window, stride, borders)
        self._plain = None
        if isinstance(parent, DatasetView):
            self._plain = Windows(Tokens(parent), window, stride)

    @lazy
    def division(self) -> Division:
        size = self._stride * (self._documents.dtype.itemsize + self._documents.masked)
        return Division.plain(self.length, self.length * size)

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        if self._plain:
            yield self._plain, indices
            return
        for spans in self._all_spans(indices):
            yield from self.parents[0].leaves(spans.documents)

    def locate(self, indices: Ints) -> Ints:
        raise ConfigError(_NO_PLACE)

    def origins(self, indices: Ints) -> list[list[Origin]]:
        if self._plain:
            return self._plain.origins(indices)
        return [
            each for spans in self._all_spans(indices) for each in spans.origins(self.parents[0])
        ]

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        spans = self._spans(indices[: max(1, max_bytes // self._joiner.size)], cancelled)
        return self._documents.read(spans, self._joiner, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records

    def earlier(self, least: int, most: int) -> Iterator[View]:
        documents, shape = self._documents, (self._joiner.length, self._stride)
        bounds = _tokens_for(least, most, *shape)
        if self._plain:
            parents: Iterator[View] = self.datasets[0].leading(self._plain._tokens.starts, *bounds)
        else:
            low = int(np.searchsorted(documents.marks, bounds[0])) - 1
            high = int(np.searchsorted(documents.marks, bounds[1], side="right"))
            found = earlier(documents.view, low * documents.stride, high * documents.stride)
            # The windows of a whole dataset also held the tails that these leave out.
            parents = (each for each in found if not truncates(each))
        for parent in parents:
            stored = StoredDocuments(parent, tails=isinstance(parent, DatasetView))
            yield DocumentWindows(stored, *shape, self._borders)

    def _all_spans(self, indices: Ints) -> Iterator[Spans]:
        while len(indices):
            yield (spans := self._spans(indices, threading.Event()))
            indices = indices[len(spans.bounds) - 1 :]

    def _spans(self, indices: Ints, cancelled: threading.Event) -> Spans:
        """Finds what the leading windows hold, at least one."""
        documents, window = self._documents, self._joiner.length
        each = documents.stride + window * documents.view.length // documents.count
        firsts = indices[: max(1, DOCUMENTS_AT_ONCE // each)] * self._stride
        return documents.between(firsts, window, cancelled)


def _count(tokens: int, window: int, stride: int) -> int:
    return max(0, (tokens - window) // stride + 1)


def _tokens_for(least: int, most: int, window: int, stride: int) -> tuple[int, int]:
    """Returns the fewest tokens that give `least` windows, and the most that give `most`."""
    return (least - 1) * stride + window if least > 0 else 0, most * stride + window - 1


def _fingerprint(parent: View, window: int, stride: int, borders: bool) -> str:
    shape = f"{window}" if stride == window and not borders else f"{window}/{stride}/{borders:d}"
    return fingerprint_of(b"windows", parent.fingerprint.encode(), shape.encode())


def _joined(parts: list[TokenRecord]) -> TokenRecord:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
