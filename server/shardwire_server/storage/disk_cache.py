"""A bounded cache of byte strings on disk, which any number of processes may share.

An entry is one file with checksums, and nothing is taken from it unchecked. So readers take no
lock, and whatever a crash or a bad disk leaves is just a miss. The folder `cache` has the parts.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardwire_core.cache import wanted_folder
from shardwire_core.per_process import PerProcess
from shardwire_server.storage.cache import entries
from shardwire_server.storage.cache.entries import OpenEntry, Ranges, State, mark_used, state_of
from shardwire_server.storage.cache.mapped import MappedEntries
from shardwire_server.storage.cache.notices import Notices
from shardwire_server.storage.cache.room import LOCK_BITS, SUBFOLDERS, Room, on_disk
from shardwire_server.storage.cache_folder import cache_folder

# The folder's name is the version of its layout.
_FOLDER = "data-2"
# Entries that are written at one turn take at most this share of the cache, or else are one.
_TURN_SHARE = 1 / 16
CLAIM_POLL_SECONDS = 0.01

_caches: PerProcess[dict[Path, "DiskCache"]] = PerProcess()


class NewEntry(NamedTuple):
    key: int
    data: memoryview
    label: int = 0


def act_as_server(workers: int = 1) -> None:
    """Makes this process's capacity outlast it, and replace that of an earlier server."""
    Room.serving, DiskCache.shared = True, workers > 1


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
    shared = False  # whether this process is one of several workers, which read the same data

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = str(folder), Room(folder)
        self._claims: int | None = None
        self._mapped: MappedEntries | None = None
        self._starting = threading.Lock()
        self._notices: Notices | None = None
        self.resize, self.count_indexes = self._room.resize, self._room.count_indexes

    @property
    def capacity(self) -> int:
        return self._room.capacity

    @property
    def writable(self) -> bool:
        return self._room.writable

    @property
    def mapped(self) -> MappedEntries:
        if self._mapped is None:
            with self._starting:
                self._mapped = self._mapped or MappedEntries()
        return self._mapped

    @property
    def notices(self) -> Notices | None:
        """What the workers tell each other, if there are several."""
        if self.shared and self.capacity and not self._notices:
            with self._starting:
                self._notices = self._notices or Notices(f"{self._folder}/notices")
        return self._notices

    def open(self, key: int) -> OpenEntry | None:
        """Opens an entry, if there is one, and counts that as a use."""
        try:
            return OpenEntry(self._path(key), key) if self.has(key) else None
        except OSError:
            return None

    def has(self, key: int) -> bool:
        """Tells whether there seems to be an entry, and counts that as a use."""
        return self.capacity > 0 and mark_used(self._path(key))

    def release(self, key: int) -> None:
        """Keeps an entry only for as long as there is room to spare."""
        if self._mapped:
            self._mapped.let_go(self._path(key))
        if self.capacity:
            entries.mark_spent(self._path(key))
            self._room.look_again()

    def read(self, key: int, size: int, ranges: Ranges) -> bool:
        """Fills each view from its offset in an entry of `size` bytes. False if it is absent."""
        if (entry := self.open(key)) is None:
            return False
        with entry:
            if entry.size == size:
                return entry.read(ranges)
            entry.discard()
            return False

    def locate(self, key: int) -> tuple[str, int, Callable[[], bool]] | None:
        """Checks a whole entry, for a caller that maps it. Returns its path, its data's size, and
        a function to call at each use, which says whether it is still the file that was checked."""
        if (entry := self.open(key)) is None:
            return None
        with entry:
            checked = state_of(entry.descriptor)
            if not checked or entry.read_all() is None:
                return None
        return entry.path, entry.size, partial(_used_as_it_was, entry.path, checked)

    def write(self, key: int, data: bytes | memoryview) -> None:
        """Keeps `data` if it can. It never fails."""
        self.write_many([NewEntry(key, memoryview(data))])

    def write_many(self, new: Iterable[NewEntry]) -> dict[int, State]:
        """Does what `write` does, with fewer turns among the writers. Returns what it wrote."""
        written: dict[int, State] = {}
        turn: list[tuple[NewEntry, int]] = []
        total = 0
        for entry in new:
            cost = on_disk(entries.stored_bytes(len(entry.data)))
            if len(entry.data) and cost <= self.capacity:
                if turn and total + cost > self.capacity * _TURN_SHARE:
                    self._write(turn, written)
                    turn, total = [], 0
                turn.append((entry, cost))
                total += cost
        self._write(turn, written)
        return written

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

    @contextlib.contextmanager
    def claimed(self, key: int, most_seconds: float) -> Iterator[None]:
        """Waits for a claim, unless its holder takes so long that it may be frozen."""
        waited_out = time.monotonic() + most_seconds
        while not self.claim(key) and time.monotonic() < waited_out:
            time.sleep(CLAIM_POLL_SECONDS)
        try:
            yield
        finally:
            self.unclaim(key)

    def unclaim(self, key: int) -> None:
        if self._claims is not None:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._claims, fcntl.LOCK_UN, 1, _claim_at(key))

    def _write(self, turn: list[tuple[NewEntry, int]], written: dict[int, State]) -> None:
        if not (turn and self.writable):
            return
        if self._mapped:
            self._mapped.catch_up()
        trailers = [entries.trailer_of(new.data, new.key, new.label) for new, _ in turn]
        with self._room.taken([(new.key % SUBFOLDERS, cost) for new, cost in turn]) as allowed:
            for (new, _), trailer in zip(turn, trailers, strict=True) if allowed else ():
                paths = self._path(new.key), f"{self._folder}/partial"
                written[new.key] = entries.write_entry(*paths, new.data, trailer)

    def _claims_file(self) -> int:
        if self._claims is None:
            self._claims = os.open(f"{self._folder}/claims", os.O_RDWR | os.O_CREAT, 0o600)
        return self._claims

    def _path(self, key: int) -> str:
        return f"{self._folder}/{key % SUBFOLDERS:02}/{key:032x}.entry"


def _used_as_it_was(path: str, checked: State) -> bool:
    return mark_used(path) and state_of(path) == checked


def _claim_at(key: int) -> int:
    return key >> (128 - LOCK_BITS)
