"""Measures how well an order mixes data whose neighbours are alike.

Each run of stored records gets one label. D is the squared error of the labels' counts in some
consecutive records of the order, over what a uniform shuffle gives. So it is the factor by which a
gradient's variance grows on such data: 1 is ideal, and the stored order has the batch size.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from shardwire_core.arrays import Ints


def clustering(batches: Iterable[Ints], length: int, span: int = 1, run: int = 16_384) -> float:
    """Returns D over `span` batches at a time, for batches of indices into `length` records.

    `run` shrinks to a sixteenth of a small dataset. Batches left over at the end do not count.
    """
    run = max(1, min(run, length // 16))
    shares = np.diff([*range(0, length, run), length]) / length
    found = expected = 0.0
    remaining = iter(batches)
    while len(some := list(itertools.islice(remaining, span))) == span:
        labels = np.concatenate(some) // run
        count = len(labels)
        found += ((np.bincount(labels, minlength=len(shares)) - count * shares) ** 2).sum()
        expected += count * (shares * (1 - shares)).sum() * (length - count) / (length - 1)
    return found / expected
