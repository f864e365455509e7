"""What a listing has found out about a dataset's files. It travels with a pickled source."""

import pickle
import zlib
from dataclasses import dataclass, field
from typing import Any

from shardwire_server.config.paths import is_address, locate
from shardwire_server.storage import snapshots
from shardwire_server.storage.files import Entry
from shardwire_server.storage.search import Found, Search


@dataclass
class Findings:
    found: dict[tuple[str, Search], Found] = field(default_factory=dict)
    objects: dict[str, list[Entry]] = field(default_factory=dict)
    markers: dict[str, bool] = field(default_factory=dict)
    frozen: dict[str, snapshots.Snapshot | None] = field(default_factory=dict)
    # Each file's size and ETag, where they are pinned. None is a file that was absent.
    known: dict[str, Entry | None] = field(default_factory=dict)
    # What formats have read in the files that list a dataset, such as a table's log.
    facts: dict[object, Any] = field(default_factory=dict)
    # Whether the files have passed the checks of what a search finds.
    checked: bool = False

    def __getstate__(self) -> bytes:
        return zlib.compress(pickle.dumps(vars(self)), 1)

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state)))

    def snapshot(self, item: str, folder: str) -> snapshots.Snapshot | None:
        """Reads the snapshot at a path once. Returns None if the path is anything else."""
        if item not in self.frozen:
            remote = is_address(item.strip())
            self.frozen[item] = None if remote else snapshots.read(locate(item, folder))
        return self.frozen[item]
