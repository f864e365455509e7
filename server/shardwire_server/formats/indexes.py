"""Keeps the result of scanning a file, so that each file is scanned once.

An index is numbers as `index_files` stores them, then a JSON trailer, the trailer's length, and the
XXH3-64 of all before it. The trailer names the version and what was scanned. One that does not
match, for any reason, is simply built again, so an index never needs a migration.

Of several processes that need one index, one scans, and the others take other files first. Where
the cache folder is read-only, its indexes are used, and those that it lacks go to a temporary one.
"""

import contextlib
import fcntl
import functools
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from shardwire_core.arrays import Ints
from shardwire_core.cache import wanted_folder
from shardwire_core.cores import usable_cores
from shardwire_core.errors import ShardwireError, UnavailableError
from shardwire_core.progress import Advance
from shardwire_core.threads import map_in_threads
from shardwire_server.formats.format import Host
from shardwire_server.storage.cache_folder import INDEXES, cache_folder
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files, each_file, sample
from shardwire_server.storage.index_files import IndexFiles, LockedFiles, with_checks
from shardwire_server.storage.local.files import LocalFiles
from shardwire_server.storage.local.permissions import no_wider_than

VERSION = 2
_CHUNK_BYTES = 1 << 20
_WRITTEN_BYTES = 128 << 10  # at a time, since each write has a fixed cost
_MOST_THREADS = 8  # each holds a few chunks of its file
_LOCK_POLL_SECONDS = 0.05
# Between its check and its opening, an index may be deleted, or replaced by a process that sees
# other data under the same path.
_TRIES = 3

Notes: TypeAlias = dict[str, Any]
Emit: TypeAlias = Callable[[Ints], None]
# Scans the file of that number. It emits the index piece by piece, reports the bytes that it has
# read to `Advance`, and returns anything else worth keeping, as JSON values.
Scan: TypeAlias = Callable[[int, Emit, Advance], Notes]


@dataclass(frozen=True)
class Indexes:
    """File i of `files` holds the `counts[i]` numbers that the scan of data file i gave."""

    files: Files
    counts: Ints
    notes: list[Notes]


class _Interrupted(Exception):
    """Another scan has failed, or the user has given up."""


@dataclass
class _Index:
    """An index on the disk. `stamp` names what it must have been built from."""

    path: Path
    stamp: list[int | str]

    @property
    def seed(self) -> int:
        return xxhash.xxh32_intdigest(json.dumps(self.stamp).encode())

    def is_current(self) -> bool:
        """Tells whether the index is there, whole, and of the file as it is now."""
        with contextlib.suppress(ShardwireError):
            stored, digest = LocalFiles([str(self.path)], mapped=False), xxhash.xxh3_64()
            end = max(0, int(stored.sizes[0]) - 8)
            for at in range(0, end, _CHUNK_BYTES):
                digest.update(*stored.read(0, [(at, min(_CHUNK_BYTES, end - at))]))
            if end and stored.read(0, [(end, 8)]) == [digest.intdigest().to_bytes(8, "little")]:
                return self.trailer(stored, 0) is not None
        return False

    def trailer(self, stored: Files, file: int) -> Notes | None:
        """Reads the trailer, if it has the stamp and counts the numbers that lie before it."""
        end = int(stored.sizes[file]) - 16
        length = int.from_bytes(stored.read(file, [(end, 8)])[0], "little") if end > 0 else 0
        with contextlib.suppress(ValueError, RecursionError):
            if 0 < length <= end:
                match trailer := json.loads(stored.read(file, [(end - length, length)])[0]):
                    case {"stamp": self.stamp, "count": int(count), "notes": dict()}:
                        return trailer if 8 * count == end - length else None
        return None

    def write(self, partial: Path, mode: int, scan: Callable[[Emit], Notes]) -> None:
        digest, seed = xxhash.xxh3_64(), self.seed
        with _writing(self.path):
            partial.unlink(missing_ok=True)  # a killed builder's, and perhaps another user's
            file = os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")

        def write(data: bytes) -> None:
            digest.update(data)
            with _writing(self.path):  # not around the scan, whose errors are its own
                file.write(data)

        waiting = bytearray()

        def emit(numbers: Ints, least: int = _WRITTEN_BYTES) -> None:
            waiting.extend(numbers.astype(np.int64, copy=False).tobytes())
            if len(waiting) >= least:
                write(with_checks(np.frombuffer(bytes(waiting), np.int64), seed, file.tell() // 8))
                waiting.clear()

        try:
            notes = scan(emit)
            emit(np.empty(0, np.int64), least=0)
            text = json.dumps({"stamp": self.stamp, "count": file.tell() // 8, "notes": notes})
            write(text.encode() + len(text).to_bytes(8, "little"))
            write(digest.intdigest().to_bytes(8, "little"))
            with _writing(self.path):
                file.close()
                partial.replace(self.path)  # no fsync: what a crash leaves fails its checksum
        except BaseException:
            with contextlib.suppress(OSError), contextlib.closing(file):
                partial.unlink()
            raise


def load_indexes(data: Files, recipes: Sequence[str], scan: Scan, host: Host) -> Indexes:
    """Returns the index of each file that has a recipe, from the cache or else from a scan.

    A recipe names all that the scan depends on besides the file.
    """
    folder = wanted = wanted_folder(host.cache_dir, INDEXES).absolute()

    def index_of(file: int) -> _Index:
        key = json.dumps([data.paths[file], recipes[file]])
        # The sample catches a new file that has the old one's inode, size and time.
        stamp = VERSION, key, data.identity(file), xxhash.xxh3_64_hexdigest(sample(data, file))
        return _Index(wanted / f"{xxhash.xxh3_128_hexdigest(key.encode())}.index", list(stamp))

    every = each_file(data, index_of, count=len(recipes))
    for _ in range(_TRIES):
        with contextlib.ExitStack() as opening:
            opening.enter_context(_no_eviction(folder))
            if missing := {at: each for at, each in enumerate(every) if not each.is_current()}:
                folder = cache_folder(host.cache_dir, INDEXES)
                opening.enter_context(_no_eviction(folder))  # it may be new, or another one
                for index in missing.values():
                    index.path = folder / index.path.name
                _build(data, missing, scan, host)
            indexes = _opened(every)
        if indexes:
            if missing and folder == wanted:
                disk_cache(host.cache_dir, host.cache_size).count_indexes()
            return indexes
    raise UnavailableError(
        f"Other processes keep replacing the indexes in {folder}; "
        "give this one a SHARDWIRE_CACHE_DIR of its own."
    )


@contextlib.contextmanager
def _no_eviction(folder: Path) -> Iterator[None]:
    """Keeps the cache from evicting indexes that are built or checked, but not open yet."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child shares it
        yield


def _build(data: Files, missing: dict[int, _Index], scan: Scan, host: Host) -> None:
    stopped = threading.Event()

    def build(file: int, advance: Advance, wait: bool) -> bool:
        index = missing[file]

        def advance_or_stop(amount: int) -> None:
            if stopped.is_set():
                raise _Interrupted
            advance(amount)

        def checked_scan(emit: Emit) -> Notes:
            notes = scan(file, emit, advance_or_stop)
            data.check_unchanged(np.array([file]))
            return notes

        with _build_lock(index.path, lambda: advance_or_stop(0), wait) as partial:
            if partial is None:
                return False
            if index.is_current():  # another process has built it meanwhile
                advance(int(data.sizes[file]))
            else:
                mode = no_wider_than([data.paths[file]], partial.parent) & ~0o022
                index.write(partial, mode, checked_scan)
        return True

    with host.progress("Indexing", int(data.sizes[list(missing)].sum())) as advance:
        threads = _MOST_THREADS if data.remote else min(_MOST_THREADS, max(2, usable_cores()))
        left = list(missing)
        for wait in False, True:  # so that processes which open together divide the files
            work = functools.partial(build, advance=advance, wait=wait)
            built = map_in_threads(work, left, threads, interrupt=stopped.set)
            left = [file for file, done in zip(left, built, strict=True) if not done]


def _opened(every: Sequence[_Index]) -> Indexes | None:
    with contextlib.suppress(ShardwireError):
        files = LockedFiles([str(index.path) for index in every])
        trailers = [found for at, each in enumerate(every) if (found := each.trailer(files, at))]
        if len(trailers) == len(every):
            counts = np.array([trailer["count"] for trailer in trailers], np.int64)
            numbers = IndexFiles(files, counts, np.array([each.seed for each in every], np.int64))
            return Indexes(numbers, counts, [trailer["notes"] for trailer in trailers])
    return None


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot write an index in {path.parent}: {error.strerror}; make room, or set "
            "SHARDWIRE_CACHE_DIR."
        ) from None


@contextlib.contextmanager
def _build_lock(path: Path, between_tries: Callable[[], None], wait: bool) -> Iterator[Path | None]:
    """Gives the name to write an index under, or None if another builds it and `wait` is false.

    A lock ends with its process, so a killed one leaves nothing in the way. It only saves work:
    where there is none to be had, each builder writes a file of its own.
    """
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
            partial: Path | None = None
            while True:
                between_tries()
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial = path.with_suffix(".partial")
                if partial or not wait:
                    break
                time.sleep(_LOCK_POLL_SECONDS)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a child forked meanwhile shares it
        except OSError:
            partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        yield partial
