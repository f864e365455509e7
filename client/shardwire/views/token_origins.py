"""Finds the documents that runs of tokens were cut from, by their offsets alone.

All the runs are searched for in step, so the number of fetches grows only with the logarithm of a
file's documents.
"""

import itertools

import numpy as np

from shardwire.views.dataset import DatasetView
from shardwire.views.origins import Origin
from shardwire.views.pieces import cut_at_shards
from shardwire_core.arrays import Ints, starts_of
from shardwire_protos.fetch import Units

_OFFSETS_BYTES = 16  # of one document


def token_origins(dataset: DatasetView, firsts: Ints, counts: Ints | int) -> list[list[Origin]]:
    """Returns the origins of each run. Positions count the dataset's tokens from end to end."""
    shard_map = dataset.description.shard_map
    origins: list[list[Origin]] = [[] for _ in firsts]
    pieces = cut_at_shards(starts_of(shard_map.details["tokens"]), firsts, counts)
    stops = pieces.firsts + pieces.counts
    ends = np.concatenate([pieces.firsts, stops - 1])
    lows, highs = _documents_at(dataset, np.tile(pieces.shards, 2), ends).reshape(2, -1)
    starts = _starts(dataset, pieces.shards, lows, highs + 1 - lows)
    columns = (each.tolist() for each in (pieces.runs, pieces.shards, pieces.firsts, stops, lows))
    for run, shard, first, stop, low, own in zip(*columns, starts, strict=True):
        file = dataset.folder + shard_map.names[shard]
        # A document reaches to the next one's start, whatever `truncate` leaves out of it.
        for record, (start, end) in enumerate(itertools.pairwise([*own.tolist(), stop]), low):
            if start < end:
                span = max(first - start, 0), end - start
                origins[run].append(Origin(dataset.name, file, record, span))
    return origins


def _documents_at(dataset: DatasetView, shards: Ints, positions: Ints) -> Ints:
    """Finds the last document of each shard that starts at or before the position in it."""
    lows, highs = np.zeros_like(shards), dataset.description.shard_map.lengths[shards]
    while len(at := np.flatnonzero(highs - lows > 1)):
        middles = (lows[at] + highs[at]) // 2
        starts = np.concatenate(_starts(dataset, shards[at], middles, np.ones_like(at)))
        before = starts <= positions[at]
        lows[at[before]], highs[at[~before]] = middles[before], middles[~before]
    return lows


def _starts(dataset: DatasetView, shards: Ints, firsts: Ints, counts: Ints) -> list[Ints]:
    """Fetches where the documents of each run of documents start."""
    runs = dataset.whole_runs(shards, firsts, Units("offsets", counts, _OFFSETS_BYTES))
    return [np.frombuffer(run, "<i8")[::2] for run in runs]
