"""Keeps the cache's folder within its size, for any number of processes.

Writers take turns at a small file that counts the bytes in each subfolder. Room is made by listing
a few subfolders, which also corrects their counts, and deleting the entries that were used longest
ago. Keys are hashes, so those subfolders are a fair sample.

Each process keeps a shared lock on as many bytes of one file as its capacity. So the folder
may be as large as any living process allows, and a small capacity does not shrink a larger one.
A server also writes its capacity down, where it holds until the next server starts.

The indexes beside this folder count as one more subfolder. Those in use are locked, and are spared.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from shardwire_server.config.settings import DEFAULT_CACHE_BYTES
from shardwire_server.storage.cache_folder import INDEXES, make_folder

SUBFOLDERS = 64
_INDEX_SUBFOLDER, _COUNTS = SUBFOLDERS, SUBFOLDERS + 1
_ENTRY = re.compile(r"[0-9a-f]{32}\.(entry|index|([0-9a-f]{32}\.)?partial)")
_DISK_BLOCK_BYTES = 4096
# Subfolders are listed until they have shown this many entries to choose from.
_SAMPLE = 512
# Of the sample's bytes, so that one listing makes room for many writes.
_EVICTED_SHARE = 1 / 12
# Up to this share, the next oldest go as room is needed, unless they have been used since.
_DOOMED_SHARE = 1 / 4
# A lock can lie at any offset of this many bits, also beyond the end of its file.
LOCK_BITS = 62
# After a failed write, as on a full disk, nothing is written for this long.
_PAUSE_SECONDS = 60.0

_log = logging.getLogger(__name__)


class _Listed(NamedTuple):
    used: int
    cost: int
    path: str
    subfolder: int


class Room:
    """One process's view of how much a folder holds, and may hold."""

    serving = False  # makes this process's capacity outlast it, and replace an earlier server's

    def __init__(self, folder: Path) -> None:
        self.capacity = 0
        self._folder = str(folder)
        self._indexes = str(folder.with_name(INDEXES))
        self._inherited = 0  # what processes that have ended allow
        self._found: int | None = None
        self._writing = threading.Lock()
        self._paused_until = 0.0
        self._capacities: int | None = None
        self._doomed: list[_Listed] = []  # the oldest comes last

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

    def look_again(self) -> None:
        """Has the next eviction start from a new listing, since an entry has been released."""
        self._doomed = []

    def count_indexes(self) -> None:
        """Makes room for indexes that have just been written."""
        if self.capacity:
            with self._turn() as usage:
                if usage is not None:
                    usage[_INDEX_SUBFOLDER] = self._bytes_in(_INDEX_SUBFOLDER)
                    self._save(usage)
                    self._make_room(usage, 0)

    @contextlib.contextmanager
    def taken(self, costs: list[tuple[int, int]]) -> Iterator[bool]:
        """Makes room for pairs of a subfolder and a cost, and yields whether they may be written.

        Nobody else writes meanwhile. An OSError in the block turns writing off for a while.
        """
        with self._turn() as usage:
            yield usage is not None and self._count(usage, costs)

    def _count(self, usage: np.ndarray, costs: list[tuple[int, int]]) -> bool:
        try:
            if not self._make_room(usage, sum(cost for _, cost in costs)):
                raise OSError(errno.ENOSPC, "indexes that are in use fill the cache's size")
            for subfolder, cost in costs:
                usage[subfolder] += cost
            self._save(usage)  # before they are written, so that a crash can only count too much
        except OSError as error:
            self._pause(error)
            return False
        return True

    @contextlib.contextmanager
    def _turn(self) -> Iterator["np.ndarray | None"]:
        """Yields the bytes in each subfolder and then whose turn it is, or None after a failure."""
        with self._writing, contextlib.ExitStack() as stack:
            try:
                self._usage = self._open_usage()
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

    def _open_usage(self) -> int:
        arguments = f"{self._folder}/usage", os.O_RDWR | os.O_CREAT, 0o600
        try:
            return os.open(*arguments)
        except FileNotFoundError:
            make_folder(Path(self._folder))
            return os.open(*arguments)

    def _show_capacity(self) -> None:
        """Locks the capacity's bytes anew: the folder may be gone, or the capacity changed."""
        earlier, self._capacities = self._capacities, None
        if earlier is not None:
            os.close(earlier)
        self._capacities = os.open(f"{self._folder}/capacities", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._capacities, fcntl.LOCK_SH, min(self.capacity, 1 << LOCK_BITS))

    def _inherit(self, usage: np.ndarray) -> None:
        """Reads the last server's capacity, which a new server first replaces with its own."""
        assert self._capacities is not None
        if self._found is None:
            self._found = int(usage[:-1].sum())
        if self.serving:
            os.pwrite(self._capacities, min(self.capacity, 1 << LOCK_BITS).to_bytes(8), 0)
        self._inherited = int.from_bytes(os.pread(self._capacities, 8, 0))
        if not self.serving and self.capacity == DEFAULT_CACHE_BYTES:  # nobody asked it to shrink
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
        fruitless, doomed = 0, self._doomed
        while not self._allowed(int(usage[:-1].sum()) + cost):
            if doomed:
                if _is_as_listed(entry := doomed.pop()) and _evict(entry.path):
                    usage[entry.subfolder] = max(0, usage[entry.subfolder] - entry.cost)
                continue
            if fruitless >= _COUNTS:
                return False
            sample: list[_Listed] = []
            for _ in range(_COUNTS):
                subfolder = usage[-1] = (int(usage[-1]) + 1) % _COUNTS
                entries = list(self._entries(subfolder))
                usage[subfolder] = sum(entry.cost for entry in entries)
                sample += entries
                fruitless += 1
                if len(sample) >= _SAMPLE:
                    break
            if not self._allowed(int(usage[:-1].sum()) + cost) and self._thin(usage, sample):
                fruitless, doomed = 0, self._doomed
            self._save(usage)
        return True

    def _thin(self, usage: np.ndarray, sample: list[_Listed]) -> bool:
        """Evicts the oldest of a sample, and notes the next. False if none could be evicted."""
        total, freed, doomed = sum(entry.cost for entry in sample), 0, []
        for entry in sorted(sample):
            index = entry.subfolder == _INDEX_SUBFOLDER
            if freed < _EVICTED_SHARE * total:
                if (_evict_index if index else _evict)(entry.path):
                    usage[entry.subfolder] -= entry.cost
                    freed += entry.cost
            elif index or (freed := freed + entry.cost) > _DOOMED_SHARE * total:
                break
            else:
                doomed.append(entry)
        self._doomed = doomed[::-1]
        return freed > 0

    def _bytes_in(self, subfolder: int) -> int:
        return sum(entry.cost for entry in self._entries(subfolder))

    def _entries(self, subfolder: int) -> Iterator[_Listed]:
        """Yields each entry. Files by other names are not ours."""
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
                    used = max(status.st_atime_ns, status.st_mtime_ns if indexes else 0)
                    yield _Listed(used, on_disk(status.st_size), entry.path, subfolder)

    def _pause(self, error: OSError) -> None:
        if time.monotonic() >= self._paused_until:
            _log.warning(
                "Cannot write in %s (%s), so caching is off for now; reads go on.",
                self._folder,
                error.strerror,
            )
        self._paused_until = time.monotonic() + _PAUSE_SECONDS


def _is_as_listed(entry: _Listed) -> bool:
    try:
        return os.stat(entry.path).st_atime_ns == entry.used
    except FileNotFoundError:
        return False


def _evict(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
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


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
