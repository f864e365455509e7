"""A bounded cache of byte strings on disk, which any number of processes may share.

An entry is one file: a checksum for each page, then the data. It appears by a rename and never
changes, and every read checks the pages that it uses. So readers take no lock, and whatever a crash
or a bad disk leaves is just a miss. Writers take turns at a small file that counts the bytes in
each subfolder. Room is made by deleting the oldest entries of one subfolder after another, which
also corrects that subfolder's count.

Each process keeps a shared lock on as many bytes of one file as its capacity. So the folder
may be as large as any living process allows, and a small capacity does not shrink a larger one.
A server also writes its capacity down, where it holds until the next server starts.

The indexes beside this folder count as one more subfolder. Those in use are locked, and are spared.
"""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from shardwire_core.per_process import PerProcess
from shardwire_server.config.settings import DEFAULT_CACHE_BYTES
from shardwire_server.storage.cache_folder import INDEXES, cache_folder, make_folder, wanted_folder

PAGE_BYTES = 16 << 10
_CHECKSUM_BYTES = 8
# The folder's name is the version of its layout.
_FOLDER = "data-1"
_SUBFOLDERS = 64
_INDEX_SUBFOLDER, _COUNTS = _SUBFOLDERS, _SUBFOLDERS + 1
_ENTRY = re.compile(r"[0-9a-f]{32}\.(entry|index|([0-9a-f]{32}\.)?partial)")
_DISK_BLOCK_BYTES = 4096
# Of a subfolder at its turn, so that one listing makes room for many writes.
_EVICTED_SHARE = 1 / 8
# A lock can lie at any offset of this many bits, also beyond the end of its file.
_LOCK_BITS = 62
# After a failed write, as on a full disk, nothing is written for this long.
_PAUSE_SECONDS = 60.0

_log = logging.getLogger(__name__)
_caches: PerProcess[dict[Path, "DiskCache"]] = PerProcess()
_serving = False


def act_as_server() -> None:
    """Makes this process's capacity outlast it, and replace that of an earlier server."""
    global _serving
    _serving = True


def key_for(*parts: object) -> int:
    return xxhash.xxh3_128_intdigest(ascii(parts).encode())


def disk_cache(cache_dir: str | None, capacity: int) -> "DiskCache":
    """Returns this process's one cache for a folder. A second would undo the first's locks."""
    if not capacity:  # which must not turn it off for the process's other datasets
        return DiskCache(wanted_folder(cache_dir, _FOLDER))
    folder, caches = cache_folder(cache_dir, _FOLDER), _caches.get(dict)
    cache = caches.get(folder) or caches.setdefault(folder, DiskCache(folder))
    cache.resize(capacity)
    return cache


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.capacity = 0
        self._folder = str(folder)
        self._indexes = str(folder.with_name(INDEXES))
        self._inherited = 0  # what processes that have ended allow
        self._found: int | None = None
        self._writing = threading.Lock()
        self._paused_until = 0.0
        self._claims: int | None = None
        self._capacities: int | None = None

    @property
    def writable(self) -> bool:
        return self.capacity > 0 and time.monotonic() >= self._paused_until

    def resize(self, capacity: int) -> None:
        """Sets the capacity. 0 turns the cache off, and leaves its files alone."""
        self.capacity = capacity
        if capacity:
            with self._turn() as usage:
                if usage is not None:
                    self._make_room(usage, 0)

    def count_indexes(self) -> None:
        """Makes room for indexes that have just been written."""
        if self.capacity:
            with self._turn() as usage:
                if usage is not None:
                    usage[_INDEX_SUBFOLDER] = self._bytes_in(_INDEX_SUBFOLDER)
                    self._save(usage)
                    self._make_room(usage, 0)

    def read(self, key: int, size: int, ranges: Sequence[tuple[int, memoryview]]) -> bool:
        """Fills each view from its offset in an entry of `size` bytes. False if it is absent."""
        if (descriptor := self._open(key)) is None:
            return False
        try:
            return self._read_or_delete(descriptor, key, size, ranges)
        finally:
            os.close(descriptor)

    def locate(self, key: int) -> tuple[str, int, Callable[[], bool]] | None:
        """Checks a whole entry, for a caller that maps it. Returns its path, where its data starts,
        and a function that says whether the file is still the one that was checked."""
        if (descriptor := self._open(key)) is None:
            return None
        try:
            if not (checked := _state(descriptor)):
                return None
            start = _CHECKSUM_BYTES * -(-checked[1] // (PAGE_BYTES + _CHECKSUM_BYTES))
            if (size := checked[1] - start) <= 0:
                return None
            whole = np.empty(size, np.uint8).data
            if not self._read_or_delete(descriptor, key, size, [(0, whole)]):
                return None
        finally:
            os.close(descriptor)
        path = self._path(key)
        return path, start, lambda: _state(path) == checked

    def write(self, key: int, data: bytes | memoryview) -> None:
        """Keeps `data` if it can. It never fails."""
        cost = _on_disk(_table_bytes(len(data)) + len(data))
        if not self.writable or cost > self.capacity:
            return
        table = _checksums(memoryview(data), key, 0)
        with self._turn() as usage:
            if usage is None:
                return
            path, partial = self._path(key), f"{self._folder}/partial"
            if not self._make_room(usage, cost):
                raise OSError(errno.ENOSPC, "indexes that are in use fill the cache's size")
            usage[key % _SUBFOLDERS] += cost
            self._save(usage)  # first, so that a crash can only count too much
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
                with open(os.open(partial, flags, 0o600), "wb") as file:
                    file.writelines((table, data))
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(partial, path)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
                raise

    def claim(self, key: int) -> bool:
        """Tells other processes that this one is fetching an entry. False if another one is."""
        try:
            if self.writable:
                fcntl.lockf(self._claims_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _claim_at(key))
        except (BlockingIOError, PermissionError):
            return self._claims is None
        except OSError:
            pass  # without locks, the worst is a second fetch
        return True

    def unclaim(self, key: int) -> None:
        if self._claims is not None:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, _claim_at(key))

    def _open(self, key: int) -> int | None:
        try:
            return os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK) if self.capacity else None
        except OSError:
            return None

    def _read_or_delete(
        self, descriptor: int, key: int, size: int, ranges: Sequence[tuple[int, memoryview]]
    ) -> bool:
        with contextlib.suppress(OSError):
            if _read_checked(descriptor, key, size, ranges):
                return True
        path = self._path(key)
        _log.warning("The cache entry %s is damaged, and will be replaced.", path)
        # Its bytes stay counted until room is next made there.
        with self._writing, contextlib.suppress(OSError):
            if _state(path) == _state(descriptor):  # or another reader has replaced it already
                os.unlink(path)
        return False

    def _claims_file(self) -> int:
        if self._claims is None:
            self._claims = os.open(f"{self._folder}/claims", os.O_RDWR | os.O_CREAT, 0o600)
        return self._claims

    def _path(self, key: int) -> str:
        return f"{self._folder}/{key % _SUBFOLDERS:02}/{key:032x}.entry"

    @contextlib.contextmanager
    def _turn(self) -> Iterator["np.ndarray | None"]:
        """Yields the bytes in each subfolder and then whose turn it is, or None after a failure."""
        with self._writing, contextlib.ExitStack() as stack:
            try:
                make_folder(Path(self._folder))
                self._usage = os.open(f"{self._folder}/usage", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, self._usage)
                fcntl.lockf(self._usage, fcntl.LOCK_EX)  # ends with the process, and is not forked
                self._show_capacity()
                usage = self._load()
                self._inherit(usage)
            except OSError as error:
                self._pause(error)
                usage = None
            try:
                yield usage
            except OSError as error:
                self._pause(error)

    def _show_capacity(self) -> None:
        """Locks the capacity's bytes anew: the folder may be gone, or the capacity changed."""
        earlier, self._capacities = self._capacities, None
        if earlier is not None:
            os.close(earlier)
        self._capacities = os.open(f"{self._folder}/capacities", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._capacities, fcntl.LOCK_SH, min(self.capacity, 1 << _LOCK_BITS))

    def _inherit(self, usage: np.ndarray) -> None:
        """Reads the last server's capacity, which a new server first replaces with its own."""
        assert self._capacities is not None
        if self._found is None:
            self._found = int(usage[:-1].sum())
        if _serving:
            os.pwrite(self._capacities, min(self.capacity, 1 << _LOCK_BITS).to_bytes(8), 0)
        self._inherited = int.from_bytes(os.pread(self._capacities, 8, 0))
        if not _serving and self.capacity == DEFAULT_CACHE_BYTES:  # nobody asked it to shrink
            self._inherited = max(self._inherited, self._found)

    def _allowed(self, size: int) -> bool:
        """Whether this process or another lets the folder hold that much. Only during a turn."""
        if size <= max(self.capacity, self._inherited):
            return True
        assert self._capacities is not None
        try:
            fcntl.lockf(self._capacities, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, size - 1)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._capacities, fcntl.LOCK_UN, 1, size - 1)
        return False

    def _load(self) -> np.ndarray:
        saved = os.pread(self._usage, 8 * (_COUNTS + 2), 0)
        if saved[8 * (_COUNTS + 1) :] == xxhash.xxh3_64_digest(saved[:-8]):
            return np.frombuffer(saved[:-8], "<i8").copy()
        usage = np.zeros(_COUNTS + 1, "<i8")
        for subfolder in range(_COUNTS):
            usage[subfolder] = self._bytes_in(subfolder)
        self._save(usage)
        return usage

    def _save(self, usage: np.ndarray) -> None:
        os.pwrite(self._usage, usage.tobytes() + xxhash.xxh3_64_digest(usage.tobytes()), 0)

    def _make_room(self, usage: np.ndarray, cost: int) -> bool:
        """Evicts until `cost` more bytes fit. Returns False if nothing more can be evicted."""
        fruitless = 0
        while not self._allowed(int(usage[:-1].sum()) + cost):
            if fruitless == _COUNTS:
                return False
            subfolder = usage[-1] = (int(usage[-1]) + 1) % _COUNTS
            entries = sorted(self._entries(subfolder))
            usage[subfolder] = sum(cost for _, cost, _ in entries)
            fruitless += 1
            if not self._allowed(int(usage[:-1].sum()) + cost):
                evict = _evict_index if subfolder == _INDEX_SUBFOLDER else _evict
                evicted = (freed for _, freed, path in entries if evict(path))
                for freed in itertools.islice(evicted, 1 + int(len(entries) * _EVICTED_SHARE)):
                    usage[subfolder] -= freed
                    fruitless = 0
            self._save(usage)
        return True

    def _bytes_in(self, subfolder: int) -> int:
        return sum(cost for _, cost, _ in self._entries(subfolder))

    def _entries(self, subfolder: int) -> Iterator[tuple[int, int, str]]:
        """Yields each entry's age, cost and path. Files by any other name are not ours."""
        indexes = subfolder == _INDEX_SUBFOLDER
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),  # or another user's indexes
            os.scandir(self._indexes if indexes else f"{self._folder}/{subfolder:02}") as found,
        ):
            for entry in found:
                if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    try:
                        status = entry.stat()
                    except FileNotFoundError:  # a reader has just found it damaged
                        continue
                    age = max(status.st_mtime_ns, status.st_atime_ns if indexes else 0)
                    yield age, _on_disk(status.st_size), entry.path

    def _pause(self, error: OSError) -> None:
        if time.monotonic() >= self._paused_until:
            _log.warning(
                "Cannot write in %s (%s), so caching is off for now; reads go on.",
                self._folder,
                error.strerror,
            )
        self._paused_until = time.monotonic() + _PAUSE_SECONDS


def _evict(path: str) -> bool:
    Path(path).unlink(missing_ok=True)
    return True


def _evict_index(path: str) -> bool:
    """Deletes an index, unless a process has it open or is opening any, as their locks show."""
    try:
        with contextlib.ExitStack() as locks:
            for locked, flags in ((os.path.dirname(path), os.O_RDONLY), (path, os.O_RDWR)):
                locks.callback(os.close, descriptor := os.open(locked, flags))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locks.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child shares it
            os.unlink(path)
            Path(path).with_suffix(".lock").unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _state(file: str | int) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _read_checked(
    descriptor: int, key: int, size: int, ranges: Sequence[tuple[int, memoryview]]
) -> bool:
    table = os.pread(descriptor, _table_bytes(size), 0)

    def load(start: int, into: memoryview) -> bool:
        page = start // PAGE_BYTES
        return os.preadv(descriptor, [into], len(table) + start) == len(into) and table.startswith(
            _checksums(into, key, page), _CHECKSUM_BYTES * page
        )

    if len(table) != _table_bytes(size):
        return False
    if len(ranges) == 1 and len(ranges[0][1]) == size:
        return load(*ranges[0])
    pages, first = memoryview(b""), 0
    whole = len(ranges) * PAGE_BYTES > size  # then one call is cheaper than many
    for start, view in ranges:
        end = start + len(view)
        if start < first or end > first + len(pages):
            first = 0 if whole else start // PAGE_BYTES * PAGE_BYTES
            last = size if whole else min(size, -(-end // PAGE_BYTES) * PAGE_BYTES)
            pages = np.empty(last - first, np.uint8).data
            if not load(first, pages):
                return False
        view[:] = pages[start - first : end - first]
    return True


def _checksums(data: memoryview, key: int, first_page: int) -> bytes:
    """Hashes each page, seeded with the key and its number, so that misplaced data is noticed."""
    return b"".join(
        xxhash.xxh3_64_digest(data[start : start + PAGE_BYTES], (key + page) % 2**64)
        for page, start in enumerate(range(0, len(data), PAGE_BYTES), first_page)
    )


def _table_bytes(size: int) -> int:
    return _CHECKSUM_BYTES * -(-size // PAGE_BYTES)


def _claim_at(key: int) -> int:
    return key >> (128 - _LOCK_BITS)


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
