"""Has the disk read all the ranges of a batch at once, while they are not in the page cache.

A copy from a mapping waits for each missing page in turn, and the kernel then reads far around it.
Announcing the ranges first reads just them, side by side. That is wasted on cached pages, so it is
done only while this process's reads of these files have lately reached the disk.
"""

import ctypes
import mmap
import os
import resource

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_protos.limits import MOST_VECTORS
from shardwire_server.storage.local.mapping import libc

# Of one announcement the kernel reads no more than the disk's read-ahead, which is often this.
_PIECE_BYTES = 128 << 10
# Beyond this a range is read in order anyway, which the kernel's own read-ahead serves.
_MOST_RANGE_BYTES = 4 << 20
# Announcing ends after this many bytes of reads in a row that left the disk alone. Each counts as
# at least and at most a share of it: a table of offsets is often cached where the records are not.
_CALM_BYTES = 16 << 20
_LEAST_SHARE, _MOST_SHARE = 1 / 32, 1 / 4
_MADV_POPULATE_READ = 22
_PROCESS_MADVISE = 440  # the same number on every architecture

libc.syscall.restype = ctypes.c_long


class Readahead:
    """Announces ranges while reads are cold. The reading thread calls `before` and `after`."""

    def __init__(self) -> None:
        self._calm = 0.0

    @property
    def cold(self) -> bool:
        return self._calm < 1

    def before(self, addresses: Ints, sizes: Ints) -> int:
        mark = disk_reads()
        if self.cold and (len(sizes) > 1 or sizes.sum() > mmap.PAGESIZE):
            _advise(pages_of(addresses, sizes), mmap.MADV_WILLNEED)
        return mark

    def after(self, mark: int, size: int) -> None:
        if disk_reads() != mark:
            self._calm = 0.0
        elif self.cold:
            self._calm += min(max(size / _CALM_BYTES, _LEAST_SHARE), _MOST_SHARE)


def disk_reads() -> int:
    """Returns a count that rises whenever this thread reaches a disk."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def pages_of(addresses: Ints, sizes: Ints) -> Ints:
    """Returns rows of address and size that cover the ranges with whole pages, each page once."""
    order = np.argsort(addresses)
    order = order[sizes[order] > 0]
    starts = addresses[order] & -mmap.PAGESIZE
    ends = np.maximum.accumulate(addresses[order] + np.minimum(sizes[order], _MOST_RANGE_BYTES))
    opens = np.ones(len(starts), np.bool_)
    opens[1:] = starts[1:] > ends[:-1]
    starts, ends = starts[opens], ends[np.roll(opens, -1)]
    counts = -((starts - ends) // _PIECE_BYTES)
    steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts, ends = np.repeat(starts, counts) + steps * _PIECE_BYTES, np.repeat(ends, counts)
    return np.stack([starts, np.minimum(ends - starts, _PIECE_BYTES)], axis=1)


def bring_in(addresses: Ints, sizes: Ints) -> None:
    """Waits until the ranges are in memory, where the kernel can do that: from Linux 5.14 on."""
    starts = addresses & -mmap.PAGESIZE
    _advise(np.stack([starts, addresses - starts + sizes], axis=1), _MADV_POPULATE_READ)


def _advise(vectors: Ints, advice: int) -> None:
    if not _advise_at_once(vectors, advice):
        for address, size in vectors.tolist():
            libc.madvise(address, size, advice)


def _advise_at_once(vectors: Ints, advice: int) -> bool:
    """Advises on all ranges with one release of the GIL. Linux allows that from 6.13 on."""
    try:
        process = os.pidfd_open(os.getpid())
    except (OSError, AttributeError):
        return False
    try:
        for at in range(0, len(vectors), MOST_VECTORS):
            some = vectors[at : at + MOST_VECTORS]
            arguments = _PROCESS_MADVISE, process, some.ctypes.data, len(some), advice, 0
            if libc.syscall(*map(ctypes.c_long, arguments)) < 0:
                return False
        return True
    finally:
        os.close(process)
