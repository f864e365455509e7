"""Finds the lengths of a view's records without reading them, and reads pieces of documents.

Token files have their lengths in an index, which any stack of selections and concatenations leads
to. For other records the user gives them.
"""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from reprlib import repr as brief
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardwire.records import as_stored
from shardwire.records.packs import Joiner, Unjoined, as_slices, as_tokens
from shardwire.records.tokens import TokenDecoder, TokenRecord
from shardwire.transport.scatter import read_parts
from shardwire.views.dataset import DatasetView
from shardwire.views.joined import Concatenated
from shardwire.views.origins import Origin, cut_origins
from shardwire.views.selected import Selected
from shardwire.views.substitutes import finish_marking
from shardwire.views.view import MESSAGE_BYTES, View, innermost_first, read_all
from shardwire_core.arrays import Ints, groups, locate_in, numbers_in, rising_set, starts_of
from shardwire_core.cache import remembered
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.lazy import lazy
from shardwire_core.progress import if_long
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records, Units, Values

# Documents whose offsets are fetched at once: 1 MiB on the wire.
DOCUMENTS_AT_ONCE = 1 << 16
_OFFSETS_BYTES = 16  # of one document
# The position of every so many documents is kept, in at most 2 MiB however many there are.
_LEAST_STRIDE, _MOST_MARKS = 64, 1 << 18
_MARKS_AT_ONCE = 1 << 14  # that are fetched: each takes 200 bytes on its way
_EMPTY_AT_ONCE = 256  # records: a batch's worth, as they may not be empty at all


class Spans(NamedTuple):
    """Record i is made of the spans of documents from `bounds[i]` up to `bounds[i + 1]`."""

    documents: Ints
    skips: Ints  # the tokens of its document before each span
    counts: Ints
    places: Ints  # where its document starts, among the tokens of all the view's datasets
    bounds: Ints

    def origins(self, parent: View) -> list[list[Origin]]:
        ends = (self.skips + self.counts).tolist()
        cut = list(map(cut_origins, parent.origins(self.documents), self.skips.tolist(), ends))
        runs = itertools.pairwise(self.bounds.tolist())
        return [list(itertools.chain(*cut[first:last])) for first, last in runs]


class Documents(ABC):
    """The records of `view`, as one run of tokens."""

    view: View
    identity: bytes  # what the lengths add to a fingerprint

    @abstractmethod
    def find(self, indices: Ints, cancelled: threading.Event) -> tuple[Ints, Ints]:
        """The place and the length of each of these documents."""

    def lengths(self) -> Iterator[Ints]:
        """Yields every length, `DOCUMENTS_AT_ONCE` at a time."""
        with if_long(f"Measuring {self.view.name}", self.view.length) as advance:
            for indices in in_blocks(self.view.length):
                yield self.find(indices, threading.Event())[1]
                advance(len(indices))

    def remember(self, what: str, count: Callable[[], Ints]) -> Ints:
        """Runs a pass over the lengths, unless the cache has its result from an earlier start."""
        if self.view.length <= DOCUMENTS_AT_ONCE:
            return count()
        parts = what.encode(), self.view.fingerprint.encode(), self.identity
        name, label = fingerprint_of(b"counts-1", *parts), f"the counts of {self.view.name!r}"
        kept = remembered("counts", name, label, lambda: count().astype("<i8").tobytes())
        return np.frombuffer(kept, "<i8")

    @property
    def stride(self) -> int:
        """The documents between two marks: a power of two."""
        least = max(_LEAST_STRIDE, -(-self.view.length // _MOST_MARKS))
        return min(1 << (least - 1).bit_length(), DOCUMENTS_AT_ONCE)

    @lazy
    def marks(self) -> Ints:
        """The position of every `stride`-th document, and then the number of tokens."""
        return self._marks()

    def _marks(self) -> Ints:
        return starts_of(self.remember(f"tokens/{self.stride}", self._sums))

    def _sums(self) -> Ints:
        sums = [np.add.reduceat(some, range(0, len(some), self.stride)) for some in self.lengths()]
        return np.concatenate([np.zeros(0, np.int64), *sums])

    @property
    def count(self) -> int:
        return int(self.marks[-1])

    @property
    def mean_bytes(self) -> float:
        """About what one document takes in its files."""
        described = [dataset.description for dataset in self.view.datasets]
        return sum(each.size for each in described) / max(1, sum(each.length for each in described))

    def between(self, firsts: Ints, count: int, cancelled: threading.Event) -> Spans:
        """Finds what makes up the `count` tokens from each of `firsts` on."""
        marks, stride, lasts = self.marks, self.stride, firsts + count
        low = np.searchsorted(marks, firsts, side="right") - 1
        chunks = rising_set(numbers_in(low, np.searchsorted(marks, lasts) - low))
        sizes = np.minimum(stride, self.view.length - chunks * stride)
        documents = numbers_in(chunks * stride, sizes)
        places, lengths = self.find(documents, cancelled)
        before = starts_of(lengths)
        starts = before[:-1] + np.repeat(marks[chunks] - before[starts_of(sizes)[:-1]], sizes)
        held = np.flatnonzero(lengths)
        low = np.searchsorted(starts[held], firsts, side="right") - 1
        sizes = np.searchsorted(starts[held], lasts) - low
        at = held[numbers_in(low, sizes)]
        skips = np.maximum(np.repeat(firsts, sizes) - starts[at], 0)
        counts = np.minimum(np.repeat(lasts, sizes) - starts[at], lengths[at]) - skips
        return Spans(documents[at], skips, counts, places[at], starts_of(sizes))


class GivenDocuments(Documents):
    """Records whose lengths the user gave."""

    def __init__(self, view: View, lengths: Any) -> None:
        given = np.asarray(lengths)
        if given.shape != (view.length,) or (len(given) and given.dtype.kind not in "iu"):
            found = f"{given.dtype} of the shape {given.shape}" if given.ndim else brief(lengths)
            raise ConfigError(
                f"lengths must hold an integer for each of the {view.length:,} records of "
                f"{view.name!r}, but is {found}."
            )
        if len(given) and not 0 <= given.min() <= given.max() < 1 << 32:
            raise ConfigError(
                f"lengths run from {given.min():,} to {given.max():,}, but must be from 0 to "
                "2**32 - 1."
            )
        self.view, self.given = view, given.astype("<u4")
        self.identity = xxhash.xxh3_128_hexdigest(self.given.data).encode()

    def find(self, indices: Ints, cancelled: threading.Event) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), self.given[indices].astype(np.int64)

    def check_empty(self) -> None:
        """Reads the records that are said to be empty. No pack holds them, so none checks them."""
        empty = np.flatnonzero(self.given == 0)
        for first in range(0, len(empty), _EMPTY_AT_ONCE):
            some = empty[first : first + _EMPTY_AT_ONCE]
            self.tokens(some, read_all(self.view, some, threading.Event()))

    def tokens(self, indices: Ints, stored: list[Any]) -> dict[int, TokenRecord]:
        """Finishes records that were read, and checks the length of each but a substitute."""
        finished, substitutes = finish_marking(self.view, indices, stored)
        tokens: dict[int, TokenRecord] = {}
        for index, record in zip(indices.tolist(), finished, strict=True):
            tokens[index] = as_tokens(record, f"record {index} of {self.view.name!r}")
            if index not in substitutes:
                self.check(index, len(tokens[index]["input_ids"]))
        return tokens

    def check(self, index: int, length: int) -> None:
        if length != self.given[index]:
            raise ConfigError(
                f"Record {index} of {self.view.name!r} has {length:,} tokens, but lengths gives "
                f"it {self.given[index]:,}. Compute lengths again, from the same records."
            )


class StoredDocuments(Documents):
    """Documents of token files. With `tails`, they include what `truncate` leaves out."""

    identity = b""

    def __init__(self, view: View, tails: bool = False) -> None:
        self.view, self._tails = view, tails
        decoders = [TokenDecoder(dataset.description) for dataset in view.datasets]
        tokens = [dataset.description.shard_map.details["tokens"] for dataset in view.datasets]
        types = [each.dtype for each, some in zip(decoders, tokens, strict=True) if some.any()]
        widest = np.result_type(np.uint8, *types) if len(set(types)) != 1 else types[0]
        self.dtype = widest if widest.kind in "iu" else np.dtype(np.int64)
        self.masked = any(decoder.masked for decoder in decoders)
        self._as_bytes = not self.masked and len(set(types)) == 1
        self._token_bytes = [decoder.bytes_per_token for decoder in decoders]
        # The shards of all the datasets, end to end.
        self._shard_starts = starts_of(np.concatenate(tokens))
        self._first_shards = starts_of(np.array(list(map(len, tokens))))

    def find(self, indices: Ints, cancelled: threading.Event) -> tuple[Ints, Ints]:
        places, lengths = self._find(self.view, indices, cancelled)
        if self._tails and truncates(self.view):
            lengths = self._starts_in(self.view.datasets[0], indices + 1, cancelled) - places
        return places, lengths

    def _find(self, view: Any, indices: Ints, cancelled: threading.Event) -> tuple[Ints, Ints]:
        while len(view.parents) == 1:
            view, indices = view.parents[0], view.route(indices)[1]
        if isinstance(view, DatasetView):
            shards, offsets = _offsets(view, indices, cancelled)
            first = self._first_shards[self.view.datasets.index(view)]
            return offsets[:, 0] + self._shard_starts[first + shards], offsets[:, 1] - offsets[:, 0]
        parts, local = view.route(indices)
        places, lengths = np.empty_like(indices), np.empty_like(indices)
        for part, at in groups(parts):
            places[at], lengths[at] = self._find(view.parents[part], local[at], cancelled)
        return places, lengths

    def _starts_in(self, dataset: DatasetView, indices: Ints, cancelled: threading.Event) -> Ints:
        """The place of each document of a dataset. One past the last is the dataset's end."""
        end = self._shard_starts[self._first_shards[self.view.datasets.index(dataset) + 1]]
        places, inside = np.full(len(indices), end), indices < dataset.length
        places[inside] = self._find(dataset, indices[inside], cancelled)[0]
        return places

    def _marks(self) -> Ints:
        if not all(map(self._is_unbroken, innermost_first(self.view))):
            return super()._marks()
        marked = np.append(np.arange(0, self.view.length, self.stride), self.view.length)
        parts = np.split(marked, range(_MARKS_AT_ONCE, len(marked), _MARKS_AT_ONCE))
        return np.concatenate([self._before(self.view, part) for part in parts])

    def _is_unbroken(self, view: View) -> bool:
        """Says whether its documents lie end to end, so that offsets give sums of lengths."""
        if isinstance(view, Selected):
            return view.run is not None
        return self._tails or not truncates(view)

    def _before(self, view: View, indices: Ints) -> Ints:
        """Counts the tokens before each of these documents, the last of which may be the end."""
        if isinstance(view, Concatenated):
            sums, first = np.zeros_like(indices), 0
            for part in view.parents:
                own = np.clip(indices - first, 0, part.length)
                some = rising_set(own)
                sums += self._before(part, some)[np.searchsorted(some, own)]
                first += part.length
            return sums
        if isinstance(view, Selected) and view.run is not None:
            places = self._before(view.parents[0], view.run.start + np.append(0, indices))
        else:
            places = self._starts_in(view.datasets[0], np.append(0, indices), threading.Event())
        return places[1:] - int(places[0])

    def read_range(self, first: int, count: int, cancelled: threading.Event) -> TokenRecord:
        spans = self.between(np.array([first]), count, cancelled)
        joiner = Joiner(count, self.dtype, self.masked, borders=False)
        record: TokenRecord = self.read(spans, joiner, MESSAGE_BYTES, cancelled).values[:][0]
        return record

    def read(
        self, spans: Spans, joiner: Joiner, max_bytes: int, cancelled: threading.Event
    ) -> Records:
        """Reads the leading records that `spans` make, fetching only the tokens that they hold."""
        shards, firsts = locate_in(self._shard_starts, spans.places + spans.skips)
        owners, shards = locate_in(self._first_shards, shards)

        def read_from(owner: int, at: Ints, budget: int) -> Records:
            dataset = self.view.datasets[owner]
            read = (dataset.decoded_by(as_slices) if self._as_bytes else dataset).read_units
            units = Units("tokens", spans.counts[at], self._token_bytes[owner])
            return read(shards[at], firsts[at], units, budget, cancelled)

        def read(some: slice, budget: int) -> Records:
            return read_parts(
                owners[some],
                lambda owner, at, left: read_from(owner, some.start + at, left),
                budget,
            )

        pieces, bounds, _ = read_grouped(read, spans.bounds, max_bytes)
        records = Unjoined(joiner, pieces, spans.counts.tolist(), bounds)
        return Records(records, len(records) * joiner.size)


def in_blocks(length: int) -> Iterator[Ints]:
    for first in range(0, length, DOCUMENTS_AT_ONCE):
        yield np.arange(first, min(first + DOCUMENTS_AT_ONCE, length))


def holds_tokens(view: View) -> bool:
    """Says whether a view's records are documents of token files, as they are stored."""
    return all(
        each.description.kind == "tokens"
        if isinstance(each, DatasetView)
        else isinstance(each, Selected | Concatenated)
        for each in innermost_first(view)
    )


def documents_of(view: View, lengths: Any, method: str) -> Documents:
    if view.mixed:
        raise ConfigError(
            f"{method} would undo the order of the mix of {view.name}. Call it on each source, "
            "and mix the results."
        )
    if lengths is not None:
        return GivenDocuments(view, lengths)
    if not holds_tokens(view):
        raise ConfigError(
            f"{method} needs the length of each record of {view.name!r}, and only the documents of "
            "token files know theirs, before any map. Pass "
            "lengths=[len(record['input_ids']) for record in source]."
        )
    return StoredDocuments(view)


def read_grouped(
    read: Callable[[slice, int], Records], bounds: Ints, max_bytes: int
) -> tuple[Values, list[int], int]:
    """Reads the leading groups of pieces that fit, at least one: pieces, bounds and bytes."""
    arrived = read(slice(0, int(bounds[-1])), max_bytes)
    pieces, size = arrived.values, arrived.size
    if len(pieces) < bounds[1]:
        pieces = first = pieces[:]
        while len(first) < bounds[1]:
            arrived = read(slice(len(first), int(bounds[1])), max(max_bytes, MESSAGE_BYTES))
            first += arrived.values[:]
            size += arrived.size
    return pieces, bounds[bounds <= len(pieces)].tolist(), size


def truncates(view: View) -> bool:
    return isinstance(view, DatasetView) and "truncated" in view.description.details


def _offsets(dataset: DatasetView, indices: Ints, cancelled: threading.Event) -> tuple[Ints, Ints]:
    """The shard of each document, and a row with its first token and its end in that shard."""
    shard_map = dataset.description.shard_map
    shards, local = shard_map.locate(indices)
    breaks = (np.diff(local, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0)
    breaks[::DOCUMENTS_AT_ONCE] = True
    firsts = np.flatnonzero(breaks)
    counts, runs = np.diff(firsts, append=len(indices)), list[bytes]()
    read = dataset.decoded_by(as_stored).read_units
    while len(runs) < len(firsts):
        at, units = firsts[len(runs) :], Units("offsets", counts[len(runs) :], _OFFSETS_BYTES)
        runs += read(shards[at], local[at], units, MESSAGE_BYTES, cancelled).values[:]
    offsets = np.frombuffer(b"".join(runs), "<i8").reshape(-1, 2)
    starts, ends = offsets.T
    for wrong in np.flatnonzero(
        (starts < 0) | (ends < starts) | (ends > shard_map.details["tokens"][shards])
    ):
        raise CorruptDataError(
            f"A reply puts document {local[wrong]:,} of {shard_map.names[shards[wrong]]} at the "
            f"tokens from {starts[wrong]:,} to {ends[wrong]:,}, which that file does not have."
        )
    return shards, offsets
