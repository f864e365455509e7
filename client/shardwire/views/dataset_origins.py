"""Finds the file of a dataset's records, and their numbers within it.

Mostly a shard is a file, and the shard map says it all. Two cases need the server: objects, whose
shards are runs of files, and tables whose `where` has left rows out.
"""

import threading
from typing import TYPE_CHECKING

import numpy as np

from shardwire.records import as_stored
from shardwire.records.objects import keys_in
from shardwire.views.origins import Origin
from shardwire.views.view import MESSAGE_BYTES
from shardwire_core.arrays import Ints
from shardwire_protos.fetch import Units

if TYPE_CHECKING:
    from shardwire.views.dataset import DatasetView

_ROW_NUMBER_BYTES = 8


def stored_origins(dataset: "DatasetView", indices: Ints) -> list[Origin]:
    shard_map = dataset.description.shard_map
    shards, records = shard_map.locate(indices)
    files = [shard_map.names[shard] for shard in shards.tolist()]
    ones = np.ones_like(shards)
    if "keys" in shard_map.details:
        runs = whole_runs(dataset, shards, records, Units("keys", ones))
        files, records = [keys_in(run, 1, dataset.name)[0] for run in runs], np.zeros_like(ones)
    elif "rows" in shard_map.details:
        runs = whole_runs(dataset, shards, records, Units("rows", ones, _ROW_NUMBER_BYTES))
        records = np.frombuffer(b"".join(runs), "<i8")
    places = zip(files, records.tolist(), strict=True)
    return [Origin(dataset.name, dataset.folder + file, record) for file, record in places]


def whole_runs(dataset: "DatasetView", shards: Ints, firsts: Ints, units: Units) -> list[bytes]:
    """Fetches every one of some runs of units, as stored."""
    read, runs = dataset.decoded_by(as_stored).read_units, list[bytes]()
    while (done := len(runs)) < len(shards):
        left = units._replace(counts=units.counts[done:])
        runs += read(shards[done:], firsts[done:], left, MESSAGE_BYTES, threading.Event()).values[:]
    return runs
