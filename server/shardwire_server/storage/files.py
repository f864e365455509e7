"""The seam between formats and storage: a numbered set of files that is read by byte ranges."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from shardwire_core.arrays import Bytes, Ints, starts_of
from shardwire_core.progress import Progress, silent
from shardwire_core.threads import map_in_threads
from shardwire_protos.fetch import InPlace

# What a quick fingerprint reads of a file. Saved plan states depend on these numbers.
SAMPLE_SIZE_BYTES = 8  # its size, which comes before its first bytes
_END_SAMPLE_BYTES = 16 << 10
_INNER_SAMPLE_BYTES = 4 << 10
_INNER_SAMPLES = 3
# Files of a store that are opened side by side, since each waits for a few round trips.
_REMOTE_THREADS = 32
# Of a file that is read through. A store gets fewer, larger requests.
_CHUNK_BYTES, _REMOTE_CHUNK_BYTES = 1 << 20, 8 << 20
_CHUNKS_AHEAD = 3

_T = TypeVar("_T")


class Entry(NamedTuple):
    """A file as it was listed. A local one has no ETag, but may have a key within its folder.

    `etag` is whatever names an object's version in its store. For an object without one, `key`
    holds the second in which it was written.
    """

    path: str
    size: int
    etag: str = ""
    key: str = ""


class Files(Protocol):
    """Reads byte ranges of some files, on a disk or in a store, as they were when opened."""

    paths: Sequence[str]
    sizes: Ints
    # Whether a read that is not cached costs a round trip.
    remote: bool

    def identity(self, file: int) -> str:
        """Returns text that differs whenever the file's bytes may, as it was when opened."""

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Reads a few (start, size) ranges of one file, to find out what is in it."""

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        """Copies many ranges, which lie within their files, back to back into `out`."""

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> InPlace | None:
        """Offers to send the ranges from where they lie, if that is in memory."""

    def check_unchanged(self, files: Ints) -> None:
        """Raises DatasetChangedError unless all that was gathered so far is the data opened."""


@runtime_checkable
class Preloadable(Protocol):
    """Files whose bytes take long enough to arrive that it pays to ask for them early."""

    def preload(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """Starts to bring ranges into the cache, in this order, and returns. It never fails."""


@runtime_checkable
class Releasable(Protocol):
    """Files whose cached bytes can be given up once they have been decoded."""

    def release(self, files: Ints, starts: Ints, sizes: Ints) -> None:
        """Has ranges that were preloaded evicted before anything else."""


def each_file(
    files: Files, work: Callable[[int], _T], progress: Progress = silent, count: int | None = None
) -> list[_T]:
    """Calls `work` for each file, or the first `count`: many at a time where each must wait."""
    numbers = range(len(files.paths) if count is None else count)
    threads = _REMOTE_THREADS if files.remote else 1
    with progress("Opening shards", len(numbers)) as advance:
        return map_in_threads(work, numbers, threads, advance=advance, wait=False)


def read_by_gathering(
    gather: Callable[[Ints, Ints, Ints, Bytes], None], file: int, ranges: Sequence[tuple[int, int]]
) -> list[bytes]:
    """Does what `Files.read` does, by one call of a `gather`."""
    starts, sizes = np.array(ranges, np.int64).reshape(-1, 2).T
    places = starts_of(sizes)
    out = np.empty(places[-1], np.uint8)
    gather(np.full(len(sizes), file), starts, sizes, out)
    return [piece.tobytes() for piece in np.split(out, places[1:])[:-1]]


def chunks_of(files: Files, file: int, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """Reads a file from `start` up to `stop`, or to its end."""
    size, step = (
        stop or int(files.sizes[file]),
        _REMOTE_CHUNK_BYTES if files.remote else _CHUNK_BYTES,
    )
    for at in range(start, size, step):
        if (
            files.remote
            and isinstance(files, Preloadable)
            and (ahead := min(_CHUNKS_AHEAD * step, size - at - step)) > 0
        ):
            files.preload(*np.array([[file], [at + step], [ahead]]))
        yield from files.read(file, [(at, min(step, size - at))])


def sample(files: Files, file: int) -> bytes:
    """Reads the file's size and fixed pieces of it: both ends, and three between them."""
    size = int(files.sizes[file])
    return size.to_bytes(SAMPLE_SIZE_BYTES, "little") + b"".join(
        files.read(file, sample_ranges(size))
    )


def sample_ranges(size: int) -> list[tuple[int, int]]:
    if size <= 2 * _END_SAMPLE_BYTES + _INNER_SAMPLES * _INNER_SAMPLE_BYTES:
        return [(0, size)]
    inner = [size * (at + 1) // (_INNER_SAMPLES + 1) for at in range(_INNER_SAMPLES)]
    return [
        (0, _END_SAMPLE_BYTES),
        *((start, _INNER_SAMPLE_BYTES) for start in inner),
        (size - _END_SAMPLE_BYTES, _END_SAMPLE_BYTES),
    ]
