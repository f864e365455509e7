"""Sources of objects: whole files, in a store or below a folder."""

import json
import threading

import numpy as np

from shardwire.source import Source
from shardwire.view import DatasetView
from shardwire.window import MESSAGE_BYTES
from shardwire_protos.limits import MAX_KEYS_IN_A_RUN
from shardwire_protos.packing import Records, Units


class ObjectSource(Source):
    def __init__(self, view: DatasetView) -> None:
        super().__init__(view)
        self._dataset = view

    def keys(self) -> list[str]:
        """The key of each record, in order. They come from the listing: nothing is downloaded."""
        runs = [
            (shard, first, min(MAX_KEYS_IN_A_RUN, length - first))
            for shard, length in enumerate(self.shard_map.lengths.tolist())
            for first in range(0, length, MAX_KEYS_IN_A_RUN)
        ]
        keys: list[str] = []
        while runs:
            shards, firsts, counts = np.array(runs, np.int64).T
            arrived = self._dataset.read_units(
                shards,
                firsts,
                Units("keys", counts),
                MESSAGE_BYTES,
                threading.Event(),
                lambda packed, *_: Records(packed, packed.size),
            ).values[:]
            keys += (key for run in arrived for key in json.loads(run))
            del runs[: len(arrived)]
        return keys
