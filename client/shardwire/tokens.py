"""A source of documents, which can also be read as one long run of tokens.

That run is the files' tokens in order, whatever the options say about documents. Ranges and windows
are cut from it, and are fetched as pieces that each lie within one shard.
"""

import itertools
import json
import operator
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from shardwire.arguments import checked_integer
from shardwire.decoding import as_stored
from shardwire.decoding.tokens import TokenDecoder, TokenRecord
from shardwire.source import Source
from shardwire.view import DatasetView, count_wait
from shardwire.window import MESSAGE_BYTES
from shardwire_protos.arrays import Ints, starts_of
from shardwire_protos.description import fingerprint_of
from shardwire_protos.errors import ConfigError
from shardwire_protos.markers import UNMARKED, check_marked
from shardwire_protos.packing import Records, Units

# Documents whose offsets are fetched at once: 1 MiB on the wire.
_OFFSETS_AT_ONCE = 1 << 16
_OFFSETS_BYTES = 16  # of one document


class TokenSource(Source):
    """The documents of token files, each as `{"input_ids": array}`."""

    def __init__(self, view: DatasetView, *, whole: bool = True) -> None:
        super().__init__(view)
        self._dataset = view
        self._tokens = _Tokens(view)
        shards = view.description.shard_map
        if whole and UNMARKED in shards.details:
            check_marked(shards.names, shards.details["tokens"], shards.details[UNMARKED])

    @property
    def num_tokens(self) -> int:
        """All the tokens of the files, also those that `truncate` leaves out of documents."""
        return self._tokens.count

    def get_token_range(self, start: SupportsIndex, end: SupportsIndex) -> TokenRecord:
        """The tokens from `start` up to `end`. A negative bound counts from the last token."""
        total, asked = self.num_tokens, f"The token range from {start} to {end}"
        first, last = _position(start, total), _position(end, total)
        if last <= first:
            raise ConfigError(f"{asked} is empty, or ends before it starts.")
        if first < 0 or last > total:
            raise IndexError(f"{asked} is out of range for {self.name!r}, of {total:,} tokens.")
        started = time.perf_counter()
        record = self._tokens.read_range(first, last - first, threading.Event())
        count_wait(self._dataset, time.perf_counter() - started)
        return record

    def get_document_offsets(self) -> Iterator[tuple[int, int]]:
        """The token range of each document in turn, fetched a block at a time."""
        starts, cancelled = self.shard_map.starts, threading.Event()
        done = 0
        while done < len(self):
            pieces = _pieces(starts, np.array([done]), min(_OFFSETS_AT_ONCE, len(self) - done))
            units = Units("offsets", pieces.counts, _OFFSETS_BYTES)
            runs = self._dataset.read_units(
                pieces.shards, pieces.firsts, units, MESSAGE_BYTES, cancelled, as_stored
            )
            for shard, run in zip(pieces.shards, runs.values[:], strict=False):
                offsets = np.frombuffer(run, "<i8") + self._tokens.starts[shard]
                yield from zip(offsets[::2].tolist(), offsets[1::2].tolist(), strict=True)
                done += len(offsets) // 2

    def windows(self, length: int) -> Source:
        """A source of sequences of `length` tokens, cut across documents and files.

            sequences = source.windows(2048)

        Only the remainder at the very end is dropped.
        """
        return Source(_Windows(self._tokens, checked_integer("A window's length", length, least=1)))

    def split_by_source(self, group_size: int = 1) -> list["TokenSource"]:
        """A token source for each `group_size` files in turn."""
        size = checked_integer("group_size", group_size, least=1)
        shards, labels = np.arange(len(self.shard_map)), self._labels()
        return [self._part(shards[at : at + size], labels) for at in range(0, len(shards), size)]

    def split_by_label(self) -> dict[str, "TokenSource"]:
        """A token source for each label of a mix, in the order of their first files."""
        labels = self._labels()
        if not labels:
            raise ConfigError(f"The dataset {self.name!r} has no labels: only a mix gives them.")
        shards: dict[str, list[int]] = {}
        for shard, label in enumerate(labels):
            shards.setdefault(label, []).append(shard)
        return {label: self._part(np.array(some), labels) for label, some in shards.items()}

    def map(  # type: ignore[override]
        self,
        function: Callable[[Any], Any],
        on_error: Callable[[Any, Exception], Any] | None = None,
    ) -> Source:
        """Like `Source.map`. The result has no token methods, which would bypass the function."""
        return Source(self._view).map(function, on_error)

    def _labels(self) -> list[str]:
        labels: list[str] = json.loads(self._dataset.description.details.get("labels", b"[]"))
        return labels

    def _part(self, shards: Ints, labels: list[str]) -> "TokenSource":
        details = dict(self._dataset.description.details)
        if labels:
            details["labels"] = json.dumps([labels[shard] for shard in shards]).encode()
        return TokenSource(self._dataset.part(shards, details), whole=False)


class _Pieces(NamedTuple):
    """Piece i is `counts[i]` units of `shards[i]` from `firsts[i]` on, and is part of `runs[i]`."""

    shards: Ints
    firsts: Ints
    counts: Ints
    runs: Ints


def _pieces(starts: Ints, firsts: Ints, count: int) -> _Pieces:
    """Cuts runs of `count` units where they cross from one shard into the next."""
    shards = np.searchsorted(starts, firsts, side="right") - 1
    runs = np.arange(len(firsts))
    if (firsts + count <= starts[shards + 1]).all():
        return _Pieces(shards, firsts - starts[shards], np.full(len(firsts), count), runs)
    spanned = np.searchsorted(starts, firsts + count, side="left") - shards
    runs = np.repeat(runs, spanned)
    shards = shards[runs] + np.arange(len(runs)) - starts_of(spanned)[runs]
    begins = np.maximum(firsts[runs], starts[shards])
    counts = np.minimum(firsts[runs] + count, starts[shards + 1]) - begins
    kept = np.flatnonzero(counts)  # empty files
    return _Pieces(shards[kept], (begins - starts[shards])[kept], counts[kept], runs[kept])


class _Tokens:
    """A dataset's tokens, end to end."""

    def __init__(self, dataset: DatasetView) -> None:
        self.dataset = dataset
        self.decoder = TokenDecoder(dataset.description)
        self.starts = starts_of(dataset.description.shard_map.details["tokens"])
        self.count = int(self.starts[-1])

    def read_runs(
        self, firsts: Ints, count: int, max_bytes: int, cancelled: threading.Event
    ) -> Records:
        """The leading runs of `count` tokens that fit, at least one."""
        size = count * self.decoder.bytes_per_token
        if size > MESSAGE_BYTES:
            return Records([self.read_range(int(firsts[0]), count, cancelled)], size)
        firsts = firsts[: max(1, max_bytes // size)]
        pieces = _pieces(self.starts, firsts, count)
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
            pieces = _pieces(self.starts, np.array([first + done]), step)
            for part in self._fetch(pieces, MESSAGE_BYTES, cancelled).values[:]:
                length = len(part["input_ids"])
                if length == count:
                    return dict(part)
                for key, array in part.items():
                    record[key][done : done + length] = array
                done += length
        return record

    def _fetch(self, pieces: _Pieces, max_bytes: int, cancelled: threading.Event) -> Records:
        units = Units("tokens", pieces.counts, self.decoder.bytes_per_token)
        return self.dataset.read_units(pieces.shards, pieces.firsts, units, max_bytes, cancelled)


class _Windows:
    transforms = False

    def __init__(self, tokens: _Tokens, window: int) -> None:
        self._tokens, self._window = tokens, window
        dataset = tokens.dataset
        self.name, self.datasets = dataset.name, dataset.datasets
        self.length = tokens.count // window
        self.fingerprint = fingerprint_of(b"windows", dataset.fingerprint.encode(), b"%d" % window)

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._tokens.read_runs(indices * self._window, self._window, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records


def _joined(parts: list[TokenRecord]) -> TokenRecord:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _position(bound: SupportsIndex, total: int) -> int:
    if isinstance(bound, bool) or not hasattr(bound, "__index__"):
        raise TypeError(f"A token range's bound must be an integer, not {type(bound).__name__}.")
    position = operator.index(bound)
    return position + total if position < 0 else position
