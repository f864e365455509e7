"""Has the disk read all the ranges of a batch at once, while they are not in the page cache.

A copy from a mapping waits for each missing page in turn, and the kernel then reads far around it.
Announcing the ranges first reads just them, side by side. That is wasted on cached pages, so it is
done only while this process's reads of these files have lately reached the disk.
"""

import mmap
import resource

import numpy as np

from shardwire_core.arrays import Ints, numbers_in
from shardwire_core.native import _loops

# Of one announcement the kernel reads no more than the disk's read-ahead, which is often this.
_PIECE_BYTES = 128 << 10
# Beyond this a range is read in order anyway, which the kernel's own read-ahead serves.
_MOST_RANGE_BYTES = 4 << 20
# Announcing ends after this many bytes of reads in a row that left the disk alone. Each counts as
# at least and at most a share of it: a table of offsets is often cached where the records are not.
_CALM_BYTES = 16 << 20
_LEAST_SHARE, _MOST_SHARE = 1 / 32, 1 / 4
# Until a read has reached the disk, a large one first tries about this many of its ranges.
_SAMPLE_RANGES = 128
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)  # only Linux counts by thread


class Readahead:
    """Announces ranges while reads are cold. The reading thread calls `announce`, then `note`."""

    def __init__(self) -> None:
        self._calm, self._reached_disk = 0.0, False

    @property
    def cold(self) -> bool:
        return self._calm < 1

    def announce(self, to: _loops.Mappings, places: Ints, starts: Ints, sizes: Ints) -> None:
        if not self.cold or (len(sizes) < 2 and sizes.sum() <= mmap.PAGESIZE):
            return
        if not self._reached_disk and len(sizes) > 2 * _SAMPLE_RANGES:
            mark, some = disk_reads(), slice(None, None, len(sizes) // _SAMPLE_RANGES)
            to.announce(*pages_of(places[some], starts[some], sizes[some]))
            if disk_reads() == mark:
                return
        to.announce(*pages_of(places, starts, sizes))

    def note(self, mark: int, size: int) -> None:
        """Counts a read of this thread, before which `disk_reads` gave `mark`."""
        if disk_reads() != mark:
            self._calm, self._reached_disk = 0.0, True
        elif self.cold and size:
            self._calm += min(max(size / _CALM_BYTES, _LEAST_SHARE), _MOST_SHARE)


def disk_reads() -> int:
    """Returns a count that rises whenever this thread reaches a disk."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def pages_of(places: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns ranges that start with a page and cover the given ones, each page once."""
    kept = (sizes > 0) & (places >= 0)
    starts, sizes = starts[kept], np.minimum(sizes[kept], _MOST_RANGE_BYTES)
    # The files are laid on one line, so far apart that no run reaches from one to the next.
    apart = (int((starts + sizes).max(initial=0)) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    starts = places[kept] * apart + starts
    order = np.argsort(starts)
    starts, ends = starts[order] & -mmap.PAGESIZE, np.maximum.accumulate((starts + sizes)[order])
    opens = np.ones(len(starts), np.bool_)
    opens[1:] = starts[1:] > ends[:-1]
    starts, ends = starts[opens], ends[np.roll(opens, -1)]
    counts = -((starts - ends) // _PIECE_BYTES)
    steps = numbers_in(np.zeros_like(counts), counts)
    starts, ends = np.repeat(starts, counts) + steps * _PIECE_BYTES, np.repeat(ends, counts)
    return starts // apart, starts % apart, np.minimum(ends - starts, _PIECE_BYTES)
