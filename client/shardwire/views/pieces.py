"""Cuts runs of a dataset's records or tokens into pieces that each lie within one shard."""

from typing import NamedTuple

import numpy as np

from shardwire_core.arrays import Ints, starts_of


class Pieces(NamedTuple):
    """Piece i is `counts[i]` units of `shards[i]` from `firsts[i]` on, and is part of `runs[i]`."""

    shards: Ints
    firsts: Ints
    counts: Ints
    runs: Ints


def cut_at_shards(starts: Ints, firsts: Ints, count: int | Ints) -> Pieces:
    """Cuts runs of `count` units where they cross from one shard into the next."""
    shards = np.searchsorted(starts, firsts, side="right") - 1
    runs = np.arange(len(firsts))
    if (firsts + count <= starts[shards + 1]).all():
        return Pieces(shards, firsts - starts[shards], np.full(len(firsts), count), runs)
    spanned = np.searchsorted(starts, firsts + count, side="left") - shards
    runs = np.repeat(runs, spanned)
    shards = shards[runs] + np.arange(len(runs)) - starts_of(spanned)[runs]
    begins = np.maximum(firsts[runs], starts[shards])
    counts = np.minimum((firsts + count)[runs], starts[shards + 1]) - begins
    kept = np.flatnonzero(counts)  # empty files
    return Pieces(shards[kept], (begins - starts[shards])[kept], counts[kept], runs[kept])


def cut_by_turns(shard_count: int, starts: Ints, stops: Ints) -> Pieces:
    """Cuts runs of records whose shards are interleaved."""
    runs, shards = np.divmod(np.arange(len(starts) * shard_count), shard_count)
    firsts, ends = (-((shards - each[runs]) // shard_count) for each in (starts, stops))
    kept = np.flatnonzero(ends - firsts)
    return Pieces(shards[kept], firsts[kept], (ends - firsts)[kept], runs[kept])
