"""Arrays are one-dimensional and hold 64-bit integers, or TypeError is raised.

A length or an offset that is out of range raises ValueError.
"""

import builtins
import mmap
from typing import final

from shardwire_core.arrays import Bytes, Hashes, Ints

@final
class Mappings:
    """Files in memory, in `count` places. They are unmapped when this object is freed.

    Range i is `sizes[i]` bytes from `starts[i]` on, in `places[i]`. A method that takes ranges
    releases the GIL. It returns False or None if a place is not mapped, if this thread blocks
    SIGBUS, or if a page cannot be read because its file was cut or the disk failed.
    """

    def __new__(cls, count: int, /) -> Mappings: ...
    def map(self, place: int, descriptor: int, size: int, cached: bool, /) -> bool:
        """Maps a file's first `size` bytes, over any earlier mapping of that size in this place.

        A `cached` file's pages are mapped at once, and are not passed on to a forked child.
        """

    def clear(self, place: int, /) -> None:
        """Lays zeros over a file, so that a copy that is under way runs to its end."""

    def gather(self, places: Ints, starts: Ints, sizes: Ints, out: Bytes, /) -> bool:
        """Copies ranges back to back into `out`. For the place -1, `out` is left as it is."""

    def touch(self, places: Ints, starts: Ints, sizes: Ints, /) -> bool:
        """Waits until every page of the ranges is in memory."""

    def announce(self, places: Ints, starts: Ints, sizes: Ints, /) -> bool:
        """Has the disk start on ranges, each of which begins with a page."""

    def send(
        self,
        places: Ints,
        starts: Ints,
        sizes: Ints,
        to: int,
        head: bytes,
        tail: bytes,
        seed: int,
        /,
    ) -> int | None:
        """Sends `head`, the ranges and `tail` to a blocking socket, or raises OSError.

        Returns the XXH3-64 of what was sent, which must be more than 240 bytes.
        """

def mappings_in_use() -> int:
    """Counts the mapped places of all `Mappings`."""

def receive(
    socket: int, sizes: Ints, head: bytes, unhashed: int, seed: int, seconds: float, /
) -> tuple[list[bytes], int]:
    """Receives a piece of each size from a blocking socket, or raises OSError.

    Also returns the XXH3-64 of `head` and the pieces, without their last `unhashed` bytes. That
    must be more than 240 bytes. After `seconds`, or the socket's own time limit, the error is
    BlockingIOError.
    """

def run_portably(portable: bool, /) -> None:
    """Turns AVX2 off or on again, so that both ways can be tested."""

def cut(buffer: bytes, start: int, sizes: Ints, /) -> list[bytes]:
    """Copies out pieces that lie back to back from `start` on."""

@final
class Blank:
    """A writable buffer over a new `bytes`, whose contents are undefined until they are written."""

    def __new__(cls, size: int, /) -> Blank: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def bytes(self) -> builtins.bytes: ...

def permute(
    positions: Ints,
    epochs: Hashes,
    out: Ints,
    length: int,
    key: int,
    column_bits: int,
    double_rounds: int,
    /,
) -> bool:
    """Shuffles positions, in one epoch or in one for each. False if any is not below `length`."""

def same_status(descriptors: Ints, paths: bytes, path_starts: Ints, statuses: Hashes, /) -> bytes:
    """Returns a byte for each file: 1 if it is there and has its status, or else 0.

    A file whose descriptor is negative is found by its path, which ends at a zero byte of `paths`.
    A status is four numbers, modulo 2**64: `st_ino`, `st_size`, `st_mtime_ns` and `st_ctime_ns`.
    """

def set_access_time(path: bytes, now: bool, /) -> None:
    """Sets it to now or to 0, and leaves the time of modification, which `os.utime` cannot."""

def inotify_open() -> int:
    """Returns a descriptor that does not block. Raises OSError, as it always does off Linux."""

def inotify_watch(descriptor: int, path: bytes, events: int, /) -> int:
    """Returns the number of the watch, or -1."""

def unread_bytes(descriptor: int, /) -> int: ...
def is_on_fuse(descriptor: int, /) -> bool:
    """Is always False off Linux."""

def tune_malloc(mmap_threshold: int, trim_threshold: int, arenas: int, /) -> None:
    """Calls `mallopt`, where the C library is glibc."""

def map_shared(descriptor: int, size: int, /) -> mmap.mmap:
    """Maps a file for writing. Unlike `mmap.mmap`, it keeps no descriptor open."""

def use_one_openmp_thread(library: bytes, /) -> None:
    """Limits the calling thread alone, if that library is loaded and uses OpenMP."""
