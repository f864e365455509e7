"""Takes a snapshot of a dataset: its shards, its side files and its options. Reads no data."""

import itertools
import re

from shardwire_server.config.paths import is_address
from shardwire_server.formats.choice import choose_format
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import CHOOSING_OPTIONS
from shardwire_server.storage.snapshots import Snapshot

_USER_AND_PASSWORD = re.compile(r"(?<=//).*@")


def take_snapshot(listing: Listing) -> Snapshot:
    format = choose_format(listing)
    files = format.list_files(listing)
    files = files.as_written or files
    sides = files.side_files.values()
    named = {s.option: s.paths[0] if s.shared else list(s.paths) for s in sides if s.option}
    dropped = {*CHOOSING_OPTIONS, "ignore_log", *format.choosing, *named}
    options = {k: v for k, v in listing.options.items() if v is not None and k not in dropped}
    options |= files.implied
    if endpoint := options.get("endpoint_url"):
        options["endpoint_url"] = _USER_AND_PASSWORD.sub("", str(endpoint).strip())
    absent = [p for side in sides if side.optional for p in side.paths if not listing.exists(p)]
    beside = [path for side in sides for path in side.paths if path not in absent]
    # A dictionary may be on a disk while the shards are in a store.
    groups = [list(paths) for _, paths in itertools.groupby(beside, is_address)]
    return Snapshot(
        format.name,
        list(files.records or listing.entries(files.shards)),
        listing.searched_folders,
        options,
        named,
        tuple(entry for paths in groups for entry in listing.entries(paths)),
        tuple(absent),
        tuple(files.labels),
    )
