"""Keeps the result of scanning a file, so that each file is scanned once.

An index is numbers as `index_files` stores them, then a JSON trailer, the trailer's length, and the
XXH3-64 of all before it. The trailer names the version and what was scanned. One that does not
match, for any reason, is simply built again, so an index never needs a migration.

Of several processes that need one index, one scans while the others wait. Where the cache folder is
read-only, its indexes are used, and those that it lacks go to a temporary folder.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from shardwire_core.arrays import Ints
from shardwire_core.errors import ShardwireError, UnavailableError
from shardwire_core.progress import Advance
from shardwire_server.formats.format import Host
from shardwire_server.storage.cache_folder import INDEXES, cache_folder, wanted_folder
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files, each_file, sample
from shardwire_server.storage.index_files import IndexFiles, LockedFiles, with_checks
from shardwire_server.storage.local.files import LocalFiles
from shardwire_server.storage.local.permissions import no_wider_than

VERSION = 2
_CHUNK_BYTES = 1 << 20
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
_Stamp: TypeAlias = list[int | str]


@dataclass(frozen=True)
class Indexes:
    """File i of `files` holds the `counts[i]` numbers that the scan of data file i gave."""

    files: Files
    counts: Ints
    notes: list[Notes]


class _Interrupted(Exception):
    """Another scan has failed, or the user has given up."""


def load_indexes(data: Files, recipe: Callable[[int], str], scan: Scan, host: Host) -> Indexes:
    """Returns each file's index, from the cache or a scan. `recipe` names what else it needs."""
    files = range(len(data.paths))
    keys = [json.dumps([data.paths[file], recipe(file)]) for file in files]
    # The sample catches a new file that has the old one's inode, size and time.
    samples = each_file(data, lambda file: xxhash.xxh3_64_hexdigest(sample(data, file)))
    stamps: list[_Stamp] = [
        [VERSION, keys[file], data.identity(file), samples[file]] for file in files
    ]
    folder = wanted_folder(host.cache_dir, INDEXES).absolute()
    paths = [folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.index" for key in keys]
    for _ in range(_TRIES):
        with contextlib.ExitStack() as opening:
            opening.enter_context(_no_eviction(folder))
            if missing := [file for file in files if not _is_current(paths[file], stamps[file])]:
                folder = cache_folder(host.cache_dir, INDEXES)
                opening.enter_context(_no_eviction(folder))  # it may be new, or another one
                for file in missing:
                    paths[file] = folder / paths[file].name
                _build(data, missing, paths, stamps, scan, host)
            indexes = _opened(paths, stamps)
        if indexes:
            if missing and folder == wanted_folder(host.cache_dir, INDEXES).absolute():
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


def _build(
    data: Files,
    missing: list[int],
    paths: Sequence[Path],
    stamps: Sequence[_Stamp],
    scan: Scan,
    host: Host,
) -> None:
    stopped = threading.Event()

    def build(file: int, advance: Advance) -> None:
        def advance_or_stop(amount: int) -> None:
            if stopped.is_set():
                raise _Interrupted
            advance(amount)

        def checked_scan(emit: Emit) -> Notes:
            notes = scan(file, emit, advance_or_stop)
            data.check_unchanged(np.array([file]))
            return notes

        with _build_lock(paths[file], lambda: advance_or_stop(0)) as partial:
            if _is_current(paths[file], stamps[file]):  # another process has built it meanwhile
                advance(int(data.sizes[file]))
            else:
                mode = no_wider_than([data.paths[file]], partial.parent) & ~0o022
                _write(partial, paths[file], mode, stamps[file], checked_scan)

    with host.progress("Indexing", int(data.sizes[missing].sum())) as advance:
        threads = _MOST_THREADS if data.remote else min(_MOST_THREADS, max(2, os.cpu_count() or 1))
        pool = ThreadPoolExecutor(threads, "shardwire-scan")
        try:
            for built in [pool.submit(build, file, advance) for file in missing]:
                built.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


def _is_current(path: Path, stamp: _Stamp) -> bool:
    """Tells whether the index is there, whole, and of the file as it is now."""
    try:
        index = LocalFiles([str(path)], mapped=False)
        end, digest = int(index.sizes[0]) - 8, xxhash.xxh3_64()
        if end < 8:
            return False
        for start in range(0, end, _CHUNK_BYTES):
            digest.update(*index.read(0, [(start, min(_CHUNK_BYTES, end - start))]))
        whole = index.read(0, [(end, 8)]) == [digest.intdigest().to_bytes(8, "little")]
        return whole and _trailer(index, 0, stamp) is not None
    except ShardwireError:
        return False


def _opened(paths: Sequence[Path], stamps: Sequence[_Stamp]) -> Indexes | None:
    try:
        files = LockedFiles([str(path) for path in paths])
        found = [_trailer(files, file, stamp) for file, stamp in enumerate(stamps)]
    except ShardwireError:
        return None
    trailers = [trailer for trailer in found if trailer]
    if len(trailers) < len(found):
        return None
    counts = np.array([trailer["count"] for trailer in trailers], np.int64)
    numbers = IndexFiles(files, counts, np.array(list(map(_seed, stamps)), np.int64))
    return Indexes(numbers, counts, [trailer["notes"] for trailer in trailers])


def _seed(stamp: _Stamp) -> int:
    return xxhash.xxh32_intdigest(json.dumps(stamp).encode())


def _trailer(indexes: Files, file: int, stamp: _Stamp) -> Notes | None:
    """Reads the trailer, if it has that stamp and counts the numbers that lie before it."""
    end = int(indexes.sizes[file]) - 16
    length = int.from_bytes(indexes.read(file, [(end, 8)])[0], "little") if end > 0 else 0
    if not 0 < length <= end:
        return None
    try:
        trailer: Notes = json.loads(indexes.read(file, [(end - length, length)])[0])
        counted = type(trailer["count"]) is int and 8 * trailer["count"] == end - length
        sound = counted and type(trailer["notes"]) is dict
        return trailer if sound and trailer["stamp"] == stamp else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _write(
    partial: Path,
    path: Path,
    mode: int,
    stamp: _Stamp,
    scan: Callable[[Emit], Notes],
) -> None:
    digest, seed = xxhash.xxh3_64(), _seed(stamp)
    with _writing(path):
        partial.unlink(missing_ok=True)  # a killed builder's, and perhaps another user's
        file = os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")

    def write(data: bytes) -> None:
        digest.update(data)
        with _writing(path):  # not around the scan, whose errors are its own
            file.write(data)

    try:
        notes = scan(lambda numbers: write(with_checks(numbers, seed, file.tell() // 8)))
        text = json.dumps({"stamp": stamp, "count": file.tell() // 8, "notes": notes}).encode()
        write(text + len(text).to_bytes(8, "little"))
        write(digest.intdigest().to_bytes(8, "little"))
        with _writing(path):
            file.close()
            partial.replace(path)  # no fsync: what a crash leaves fails its checksum
    except BaseException:
        with contextlib.suppress(OSError), contextlib.closing(file):
            partial.unlink()
        raise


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
def _build_lock(path: Path, between_tries: Callable[[], None]) -> Iterator[Path]:
    """Waits for other builders of an index, and gives the name to write it under.

    A lock ends with its process, so a killed one leaves nothing in the way. It only saves work:
    where there is none to be had, each builder writes a file of its own.
    """
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
            while True:
                between_tries()
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_POLL_SECONDS)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a child forked meanwhile shares it
            partial = path.with_suffix(".partial")
        except OSError:
            partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        yield partial
