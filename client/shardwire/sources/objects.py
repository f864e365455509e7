"""Sources of objects: whole files, in a store or below a folder."""

import itertools
import json
import threading

import numpy as np

from shardwire.records import as_stored
from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.view import MESSAGE_BYTES
from shardwire_core.errors import CorruptDataError
from shardwire_protos.fetch import Units
from shardwire_protos.limits import MAX_KEYS_IN_A_RUN

_RUNS_AT_ONCE = 256  # runs of keys asked for in one fetch; its reply may have only the first few


class ObjectSource(Source):
    """A source of `Object`s. `map` keeps `keys`; slices, `select`, `concat` and `mix` do not."""

    def __init__(self, view: DatasetView) -> None:
        super().__init__(view)
        self._stored = view.decoded_by(as_stored)

    def keys(self) -> list[str]:
        """The key of each record, in order. No object is downloaded for them."""
        later = (
            (shard, first, min(MAX_KEYS_IN_A_RUN, length - first))
            for shard, length in enumerate(self.shard_map.lengths.tolist())
            for first in range(0, length, MAX_KEYS_IN_A_RUN)
        )
        keys: list[str] = []
        runs: list[tuple[int, int, int]] = []
        while runs := runs or list(itertools.islice(later, _RUNS_AT_ONCE)):
            shards, firsts, counts = np.array(runs, np.int64).T
            arrived = self._stored.read_units(
                shards, firsts, Units("keys", counts), MESSAGE_BYTES, threading.Event()
            ).values[:]
            for run, count in zip(arrived, counts.tolist(), strict=False):
                keys += self._keys_in(run, count)
            del runs[: len(arrived)]
        return keys

    def _keys_in(self, run: bytes, count: int) -> list[str]:
        try:
            keys = json.loads(run)
        except (ValueError, RecursionError):
            keys = None
        if type(keys) is not list or list(map(type, keys)) != [str] * count:
            raise CorruptDataError(f"A reply does not list the keys of {self.name!r} as asked.")
        return keys
