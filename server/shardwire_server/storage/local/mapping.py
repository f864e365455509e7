"""Maps files into memory, and copies or sends ranges of them with no Python work for each range.

Python's own `mmap` keeps a descriptor for each file, and cannot survive a file that is cut. The
extension's loops can, and release the GIL, so a page that is not cached stalls only its thread.
"""

import functools
from collections.abc import Callable
from pathlib import Path

from shardwire_core.arrays import Bytes, Ints
from shardwire_core.errors import UnavailableError
from shardwire_core.native import _loops
from shardwire_protos.fetch import InPlace
from shardwire_server.storage.local.readahead import Readahead, disk_reads

# As the place of a range, it leaves that range's part of the output as it is.
SKIPPED = -1
# Of more ranges only a sample is touched before they are sent. If all of that is in memory, too
# few of the rest are missing to stall a reply.
_TOUCHED_RANGES = 2048
_USUAL_MAPPINGS = 48_000  # where the system does not tell: about what Linux's default would give


class Mappings:
    """Files in numbered places. A range is a place, a start and a size."""

    def __init__(self, count: int) -> None:
        self._places, self._readahead = _loops.Mappings(count), Readahead()
        self._laid: set[int] = set()

    def add(self, place: int, descriptor: int, size: int) -> bool:
        """Maps a file, and says whether the system allowed that."""
        return not size or (_has_room() and self._places.map(place, descriptor, size, False))

    def lay(self, place: int, size: int, descriptor: int) -> bool:
        """Maps a file's first `size` bytes over those of the last file in this place, if any.

        The file may be shorter. A forked child does not get the mapping.
        """
        fits = place in self._laid or _has_room()
        if laid := fits and self._places.map(place, descriptor, size, True):
            self._laid.add(place)
        return laid

    def clear(self, place: int) -> None:
        """Lays zeros over a file, so that a copy that is under way runs to its end."""
        self._places.clear(place)

    def gather(self, places: Ints, starts: Ints, sizes: Ints, out: Bytes) -> bool:
        """Copies the ranges back to back into `out`. Returns False if not all could be copied."""
        mark = disk_reads()
        self._readahead.announce(self._places, places, starts, sizes)
        copied = self._places.gather(places, starts, sizes, out)
        self._readahead.note(mark, len(out))
        return copied

    def in_place(
        self, places: Ints, starts: Ints, sizes: Ints, check: Callable[[], None]
    ) -> InPlace | None:
        """Offers to send ranges that are in memory. Afterwards `check` raises if they changed."""
        if self._readahead.cold:
            return None
        # A slow disk must be met now, while the client can still be told to wait.
        mark, some = disk_reads(), slice(None, None, 1 + len(sizes) // _TOUCHED_RANGES)
        readable = self._places.touch(places[some], starts[some], sizes[some])
        self._readahead.note(mark, 0)

        def send(socket: int, head: bytes, tail: bytes, seed: int) -> int:
            mark = disk_reads()
            digest = self._places.send(places, starts, sizes, socket, head, tail, seed)
            self._readahead.note(mark, 0)
            check()
            if digest is None:
                raise UnavailableError("A file could not be read through its mapping.")
            return digest

        return send if readable and not self._readahead.cold else None


def _has_room() -> bool:
    return _loops.mappings_in_use() < _most_mappings()


@functools.cache
def _most_mappings() -> int:
    """Three quarters of the system's limit, since threads and malloc need mappings too."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text()) * 3 // 4
    except (OSError, ValueError):
        return _USUAL_MAPPINGS
