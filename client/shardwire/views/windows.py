"""Reads a dataset's tokens as one long run, and cuts windows from it."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from shardwire.order.division import Division
from shardwire.records.tokens import TokenDecoder, TokenRecord
from shardwire.views.dataset import DatasetView
from shardwire.views.origins import Origin
from shardwire.views.pieces import Pieces, cut_at_shards
from shardwire.views.token_origins import token_origins
from shardwire.views.view import MESSAGE_BYTES, View
from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_protos.description import fingerprint_of
from shardwire_protos.fetch import Records, Units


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
    transforms = False
    mixed: tuple[range, ...] = ()
    parents: Sequence[View] = ()

    def __init__(self, tokens: Tokens, window: int) -> None:
        self._tokens, self._window = tokens, window
        dataset = tokens.dataset
        self.name, self.datasets = dataset.name, dataset.datasets
        self.length = self.reach = tokens.count // window
        self.fingerprint = fingerprint_of(b"windows", dataset.fingerprint.encode(), b"%d" % window)

    @lazy
    def division(self) -> Division:
        size = self._window * self._tokens.decoder.bytes_per_token
        return Division.plain(self.length, self.length * size)

    def leaves(self, indices: Ints) -> Iterator[tuple[Self, Ints]]:
        yield self, indices

    def hint(self, starts: Ints, stops: Ints) -> bool:
        tokens, window = self._tokens, self._window
        pieces = cut_at_shards(tokens.starts, starts * window, (stops - starts) * window)
        return tokens.dataset.hint_units(pieces, "tokens")

    def locate(self, indices: Ints) -> Ints:
        raise ConfigError("A window is cut across records and shards, so it lies in no one place.")

    def origins(self, indices: Ints) -> list[list[Origin]]:
        return token_origins(self._tokens.dataset, indices * self._window, self._window)

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._tokens.read_runs(indices * self._window, self._window, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records


def _joined(parts: list[TokenRecord]) -> TokenRecord:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
