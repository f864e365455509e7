"""Keeps the result of scanning a file, so that each file is scanned once.

An index is little-endian 64-bit numbers, then a JSON trailer, the trailer's length, and the XXH3-64
of all before it. The trailer names the version and what was scanned. One that does not match, for
any reason, is simply built again, so an index never needs a migration.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from shardwire_protos.arrays import Ints
from shardwire_protos.errors import UnavailableError
from shardwire_server.cache_folder import cache_folder
from shardwire_server.formats.reader import Host
from shardwire_server.progress import Advance
from shardwire_server.storage.files import Files
from shardwire_server.storage.local import LocalFiles

VERSION = 1
_CHUNK_BYTES = 1 << 20
_MOST_THREADS = 8  # each holds a few chunks of its file

Notes: TypeAlias = dict[str, Any]
# Given a file's number, passes its index to the first function, piece by piece, and the bytes that
# it has read to the second. It returns anything else worth keeping, as JSON values.
Scan: TypeAlias = Callable[[int, Callable[[Ints], None], Advance], Notes]


@dataclass(frozen=True)
class Indexes:
    """File i of `files` starts with the `counts[i]` numbers that the scan of data file i gave."""

    files: Files
    counts: Ints
    notes: list[Notes]


class _Interrupted(Exception):
    """Another scan has failed, or the user has given up."""


def load_indexes(data: Files, recipe: Callable[[int], str], scan: Scan, host: Host) -> Indexes:
    """The index of each file. `recipe` names all else that a file's scan depends on."""
    folder = cache_folder(host.cache_dir, "indexes")
    files = range(len(data.paths))
    keys = [json.dumps([data.paths[file], recipe(file)]) for file in files]
    paths = [folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.index" for key in keys]
    stamps = [[VERSION, keys[file], data.identity(file)] for file in files]
    trailers = [_read_trailer(paths[file], stamps[file]) for file in files]
    missing = [file for file in files if trailers[file] is None]
    stopped = threading.Event()

    def build(file: int, advance: Advance) -> Notes:
        def advance_or_stop(amount: int) -> None:
            if stopped.is_set():
                raise _Interrupted
            advance(amount)

        with _locked(paths[file], lambda: advance_or_stop(0)):  # another process may be at it
            return _read_trailer(paths[file], stamps[file]) or _write(
                paths[file], stamps[file], lambda emit: scan(file, emit, advance_or_stop)
            )

    if missing:
        threads = min(_MOST_THREADS, max(2, os.cpu_count() or 1))
        with (
            host.progress("Indexing", int(data.sizes[missing].sum())) as advance,
            ThreadPoolExecutor(threads, "shardwire-scan") as pool,
        ):
            try:
                builds = [pool.submit(build, file, advance) for file in missing]
                for file, built in zip(missing, builds, strict=True):
                    trailers[file] = built.result()
            finally:
                stopped.set()
    whole = [trailer for trailer in trailers if trailer]
    return Indexes(
        LocalFiles([str(path) for path in paths]),
        np.array([trailer["count"] for trailer in whole], np.int64),
        [trailer["notes"] for trailer in whole],
    )


def _read_trailer(path: Path, stamp: list[Any]) -> Notes | None:
    """None unless the index is there, whole, and of the file as it is now."""
    try:
        with path.open("rb") as file:
            end = file.seek(-16, os.SEEK_END)
            length, checksum = np.frombuffer(file.read(16), "<u8").tolist()
            file.seek(end - length)
            trailer: Notes = json.loads(file.read(length))
            if trailer["stamp"] != stamp:
                return None
            file.seek(0)
            digest = xxhash.xxh3_64()
            for start in range(0, end + 8, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, end + 8 - start)))
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None
    return trailer if digest.intdigest() == checksum else None


def _write(path: Path, stamp: list[Any], scan: Callable[[Callable[[Ints], None]], Notes]) -> Notes:
    partial = path.with_suffix(".partial")  # one name will do, under the lock
    digest = xxhash.xxh3_64()
    try:
        with partial.open("wb") as file:

            def write(data: bytes) -> None:
                digest.update(data)
                file.write(data)

            notes = scan(lambda numbers: write(numbers.astype("<i8", copy=False).tobytes()))
            trailer = {"stamp": stamp, "count": file.tell() // 8, "notes": notes}
            text = json.dumps(trailer).encode()
            write(text + len(text).to_bytes(8, "little"))
            file.write(digest.intdigest().to_bytes(8, "little"))
        partial.replace(path)  # no fsync: what a crash leaves fails its checksum
    except OSError as error:
        raise UnavailableError(
            f"Cannot write an index in {path.parent}: {error.strerror}; make room, or set "
            "SHARDWIRE_CACHE_DIR."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    return trailer


@contextlib.contextmanager
def _locked(path: Path, between_tries: Callable[[], None]) -> Iterator[None]:
    """The lock ends with its process, so a killed one leaves nothing in the way."""
    descriptor = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        while True:
            between_tries()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
        os.close(descriptor)
