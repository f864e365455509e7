"""Remembers the hashes of large records, so that sending one again need not read it.

One table serves the whole process, and a new entry takes the place of whatever was in its slot.
There is no lock: a key is stored mixed with its hash, so a half-written entry matches none.
"""

import itertools

import numpy as np

from shardwire_core.arrays import Hashes, Ints

_SLOT_BITS = 20  # 16 MiB once it is full, for a hundred gigabytes of images
_ODD = np.uint64(0x9E3779B97F4A7C15)

_table = np.zeros((2, 1 << _SLOT_BITS), np.uint64)
_owners = itertools.count(1)


class KnownHashes:
    """The hashes of ranges in one set of mappings. Another may later lie at its addresses."""

    def __init__(self) -> None:
        self._owner = np.uint64(next(_owners))

    def keys(self, addresses: Ints, sizes: Ints) -> Hashes:
        return _mixed(
            _mixed(_mixed(addresses.view(np.uint64)) + sizes.view(np.uint64)) + self._owner
        )

    def find(self, keys: Hashes) -> tuple[Hashes, Ints]:
        """Returns a hash for each key, and the positions at which none is known."""
        checks, hashes = _table[:, keys >> np.uint64(64 - _SLOT_BITS)]
        return hashes, (checks ^ hashes != keys).nonzero()[0]

    def keep(self, keys: Hashes, hashes: Hashes) -> None:
        _table[:, keys >> np.uint64(64 - _SLOT_BITS)] = keys ^ hashes, hashes


def _mixed(values: Hashes) -> Hashes:
    mixed: Hashes = (values ^ values >> np.uint64(29)) * _ODD
    return mixed
