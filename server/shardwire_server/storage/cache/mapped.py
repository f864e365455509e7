"""Keeps entries mapped, each checked once, so that reading them costs what a local file costs.

An entry lies in a slot, whose addresses stay readable for the life of the process. When the entry
is changed or evicted, zeros take its place and the slot's generation rises. So a reader takes no
lock while it copies: it asks afterwards whether its slots are still `sound`.
"""

import logging
import os
import threading
import time
from typing import NamedTuple

import numpy as np

from shardwire_core.arrays import Ints, Mask
from shardwire_server.storage.cache.entries import OpenEntry, State, mark_used, state_in
from shardwire_server.storage.cache.watch import ADDED, EVERYTHING, Watch
from shardwire_server.storage.local.mapping import Mappings

SLOT_BYTES = 1 << 20
# Each takes one of the process's mappings, of which it has about 65,000.
_SLOTS = 16_384
# With no slot free, an entry that is merely read replaces only one that has been idle this long.
# Otherwise a shuffle of more entries than slots would check a whole entry for each record.
_IDLE_SECONDS = 60.0
# Times of use are written down whenever this share of the mapped entries has been added.
# At an eighth, open blocks were now and then evicted from a cache of twice the window.
_ADDED_SHARE = 1 / 16
# A new entry counts as used this many of those times, until it is first read. Otherwise blocks that
# are finished would outlast those that were loaded ahead.
_AWAITED_TIMES = 5
_WATCH_PAUSE_SECONDS = 0.02

_log = logging.getLogger(__name__)


class Slot(NamedTuple):
    number: int
    generation: int


class MappedEntries:
    """One process's mapped entries of a folder. It is safe to call from any thread."""

    def __init__(self) -> None:
        self.mappings = Mappings(_SLOTS)  # a slot's number is its place
        self._generations = np.zeros(_SLOTS, np.int64)
        # When each entry was last used, and when its file last said so. 0 is a free slot.
        self._used, self._marked = np.zeros((2, _SLOTS))
        self._awaited = np.zeros(_SLOTS, np.int8)
        self._slots: dict[str, int] = {}  # by the file's name
        self._held: dict[int, tuple[str, int, int]] = {}  # each slot's path, label and size
        self._added = 0
        self._lock = threading.Lock()
        self._watch: Watch | None = None
        try:
            watch = Watch()
            threading.Thread(
                target=self._listen, args=[watch], name="shardwire-cache", daemon=True
            ).start()
            self._watch = watch
        except (OSError, RuntimeError) as error:
            _log.info("Cached records are checked at every read, which is slower: %s.", error)

    def add(
        self, entry: OpenEntry, needed: bool, written: tuple[State, memoryview] | None = None
    ) -> tuple[Slot, memoryview] | None:
        """Checks and maps an entry, and returns its data too. `needed` means for many reads.

        An entry that is still as this process has just `written` it is not read back.
        """
        if not (self._watch and entry.size <= SLOT_BYTES):
            return None
        name, held = os.path.basename(entry.path), (entry.path, entry.label, entry.size)
        with self._lock:
            self._catch_up()
            if (number := self._slots.get(name)) is None:
                number = int(self._used.argmin())
                busy = self._used[number] and time.monotonic() < self._used[number] + _IDLE_SECONDS
                if (busy and not needed) or not self._watch.add(os.path.dirname(entry.path)):
                    return None
            if self._held.get(number) != held:
                self._drop(number)
                # From here on, no change goes unheard.
                self._slots[name], self._held[number] = number, held
            self._used[number] = time.monotonic()
            self._awaited[number] = _AWAITED_TIMES if written else 0
            generation = int(self._generations[number])
        data, status = None, os.fstat(entry.descriptor)
        if status.st_nlink:
            data = written[1] if written and written[0] == state_in(status) else entry.read_all()
        with self._lock:
            if self._generations[number] != generation:
                return None
            if data is None or not self.mappings.lay(number, SLOT_BYTES, entry.descriptor):
                self._drop(number)
                return None
            return Slot(number, generation), data

    def current(self, slots: Ints, generations: Ints) -> Mask:
        """Tells which slots still hold their entries, as far as is known without asking."""
        same: Mask = self._generations[slots] == generations
        return same

    def sound(self, slots: Ints, generations: Ints) -> Mask:
        """Tells which slots have held their entries unchanged until now, and counts that as use."""
        with self._lock:
            self._catch_up()
            sound = self.current(slots, generations)
            used = slots[sound]
            self._used[used], self._awaited[used] = time.monotonic(), 0
        return sound

    def forget(self, slots: Ints) -> None:
        """Unmaps entries, of which one could not be read."""
        with self._lock:
            for number in set(slots.tolist()):
                self._drop(number)

    def let_go(self, path: str) -> None:
        """Unmaps an entry that nobody is expected to read again."""
        with self._lock:
            if (number := self._slots.get(os.path.basename(path))) is not None:
                self._drop(number)

    def catch_up(self) -> None:
        """Writes down the times of use if that is due, as it must be before more is evicted."""
        with self._lock:
            self._catch_up()

    def _listen(self, watch: Watch) -> None:
        """Lets go of evicted entries also while nobody reads, or they would keep their space."""
        while True:
            watch.wait()
            time.sleep(_WATCH_PAUSE_SECONDS)
            self.catch_up()

    def _catch_up(self) -> None:
        for name in self._watch.news() if self._watch else ():
            if name == ADDED:
                self._added += 1
            elif name == EVERYTHING:
                for number in list(self._held):
                    self._drop(number)
            elif name in self._slots:
                self._drop(self._slots[name])
        if self._added > len(self._held) * _ADDED_SHARE:
            awaited = self._awaited > 0
            self._added, stale = 0, np.flatnonzero((self._used > self._marked) | awaited)
            self._awaited -= awaited
            self._marked[stale] = self._used[stale]
            for number in stale[np.argsort(self._used[stale])].tolist():
                mark_used(self._held[number][0])

    def _drop(self, number: int) -> None:
        if held := self._held.pop(number, None):
            del self._slots[os.path.basename(held[0])]
            self._generations[number] += 1
            self._used[number] = self._marked[number] = self._awaited[number] = 0
            self.mappings.clear(number)
