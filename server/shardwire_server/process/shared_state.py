"""What a server's processes tell each other: a file in memory, with a slot for each writer.

There are no locks, which a frozen worker could hold for ever. A note carries a checksum instead,
and a reader that finds it half written goes by the one before.
"""

import contextlib
import os
import pickle
import threading
import time
from typing import Any

from shardwire_core import counters
from shardwire_protos.checksum import GarbledError, check_seal, sealed

# The supervisor's slots. Worker n has the slot FIRST_WORKER + n.
DATASETS, SUPERVISOR, FIRST_WORKER = 0, 1, 2

# The file is sparse, so a slot takes only what is written in it.
_SLOT_BYTES = 1 << 32
_SIZE_BYTES = 4
_POST_SECONDS = 0.25


class Board:
    """One process's view of the file. Its own counts go in `slot`."""

    def __init__(self, descriptor: int, workers: int, slot: int) -> None:
        self.descriptor = descriptor
        self._slot = slot
        self._slots = range(SUPERVISOR, FIRST_WORKER + workers)
        self._notes: dict[int, tuple[bytes, Any]] = {}
        self._posting = threading.Lock()
        if earlier := self.read(slot):  # a restarted worker counts on, so that no total ever falls
            for key, amount in earlier.counts.items():
                counters.add(key, amount)
            for key, level in earlier.levels.items():
                counters.set_level(key, level)

    def post(self, slot: int, value: object) -> None:
        note = sealed(pickle.dumps(value), slot)
        size = len(note).to_bytes(_SIZE_BYTES, "little")
        os.pwrite(self.descriptor, size + note, slot * _SLOT_BYTES)

    def read(self, slot: int) -> Any:
        """The value last posted there, or None."""
        start = slot * _SLOT_BYTES
        size = int.from_bytes(os.pread(self.descriptor, _SIZE_BYTES, start), "little")
        note = os.pread(self.descriptor, size, start + _SIZE_BYTES)
        known, value = self._notes.get(slot, (b"", None))
        if note != known:
            with contextlib.suppress(GarbledError):
                check_seal(note, slot)
                value = pickle.loads(note)  # only this server's own processes have the file
                self._notes[slot] = note, value
        return value

    def totals(self) -> counters.Totals:
        """The counts of all the server's processes."""
        self._post_counts()
        return counters.summed(filter(None, map(self.read, self._slots)))

    def keep_posting(self) -> None:
        def post() -> None:
            while True:
                self._post_counts()
                time.sleep(_POST_SECONDS)

        threading.Thread(target=post, name="shardwire-board", daemon=True).start()

    def _post_counts(self) -> None:
        with self._posting:
            self.post(self._slot, counters.own())
