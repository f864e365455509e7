"""Reads cached indexes in place, checking each number as it is used.

A number is stored in the upper 48 of 64 bits. The lower 16 make the whole, divided by a prime,
leave a remainder that depends on the index and the place. So any flipped bit is noticed, and all
but one in 65,521 of other faults, with no memory for each record and no look at the file's status.
"""

import contextlib
import fcntl
from collections.abc import Sequence

import numpy as np

from shardwire_core.arrays import Bytes, Ints, any_of
from shardwire_core.errors import DatasetChangedError
from shardwire_server.storage.files import read_by_gathering
from shardwire_server.storage.local.files import LocalFiles

LARGEST_NUMBER = 1 << 46  # which leaves room for the sums of a check
_CHECK_BITS = 16
_PRIME = 65_521
_NUMBER_BYTES = 8


def with_checks(numbers: Ints, seed: int, first: int) -> bytes:
    """Returns the numbers as they are stored from place `first` on."""
    if any_of((numbers > LARGEST_NUMBER) | (numbers < -LARGEST_NUMBER)):
        raise ValueError("An index holds numbers up to 2^46.")
    shifted = numbers.astype("<i8").ravel() << _CHECK_BITS
    wanted = np.arange(len(shifted)) + first + seed
    return bytes((shifted + (wanted - shifted) % _PRIME).data)


class LockedFiles(LocalFiles):
    """Files that the cache does not evict for as long as they are open."""

    def _hold(self, file: int, descriptor: int, mapped: bool) -> None:
        with contextlib.suppress(OSError):  # where there are no locks, nothing is evicted
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # which lasts as long as the mapping
        if not mapped:
            super()._hold(file, descriptor, mapped)


class IndexFiles:
    """The numbers of some indexes, as files of little-endian 64-bit numbers."""

    remote = False

    def __init__(self, files: LockedFiles, counts: Ints, seeds: Ints) -> None:
        self._files, self._seeds = files, seeds
        self.paths, self.sizes = files.paths, counts * _NUMBER_BYTES

    def identity(self, file: int) -> str:
        return self._files.identity(file)

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return read_by_gathering(self.gather, file, ranges)

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        """Copies and checks ranges, which must hold whole numbers."""
        self._files.gather(files, starts, sizes, out)
        stored, counts = out.view("<i8"), sizes >> 3
        firsts = self._seeds[files] + (starts >> 3) + counts - counts.cumsum()
        wrong = (stored - firsts.repeat(counts) - np.arange(len(stored))) % _PRIME != 0
        if any_of(wrong):
            raise DatasetChangedError(
                f"The index {self.paths[files.repeat(counts)[wrong.argmax()]]} was damaged after "
                "it was opened; open the dataset again to rebuild it."
            )
        stored >>= _CHECK_BITS

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """Numbers are checked as they are copied."""

    def check_unchanged(self, files: Ints) -> None:
        """Every number was checked as it was gathered."""
