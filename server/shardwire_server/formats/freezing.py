"""Takes a snapshot of a dataset: its files, those beside them and its options. Reads no data."""

import itertools
import random
import re

from shardwire_server.config import options
from shardwire_server.config.paths import is_address
from shardwire_server.config.placement import Placement
from shardwire_server.formats import FORMATS, bagz, choose_format, objects, tables
from shardwire_server.formats.tokens.listing import find_shards
from shardwire_server.formats.tokens.sidecars import sidecar_path
from shardwire_server.storage import table_logs
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import CHOOSING_OPTIONS
from shardwire_server.storage.snapshots import Snapshot

# The list of files stands for these.
_SPENT = (*CHOOSING_OPTIONS, table_logs.OPTION, "mix_base_dir", "tokenizer")
_PATH_OPTIONS = ("dictionary", "label_mask_paths")
_USER_AND_PASSWORD = re.compile(r"(?<=//).*@")
_PARTITIONS_AND_NAME = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*\Z")


def take_snapshot(listing: Listing) -> Snapshot:
    name = choose_format(listing)
    kept = {
        key: value
        for key, value in listing.options.items()
        if value is not None and key not in _SPENT + _PATH_OPTIONS
    }
    if endpoint := options.text(listing.options, "endpoint_url"):
        kept["endpoint_url"] = _USER_AND_PASSWORD.sub("", endpoint)
    if name == "objects":
        return Snapshot(name, objects.list_objects(listing), listing.searched_folders, kept)

    shards = FORMATS[name].list_shards(listing)
    named: dict[str, str | list[str]] = {}
    beside: list[str] = []
    absent: list[str] = []
    labels: list[str] = []
    if name == "bagz":
        if bagz.has_separate_limits(listing):
            beside += (listing.beside(path, bagz.limits_path(path)) for path in shards)
        if dictionary := options.path(listing.options, "dictionary"):
            beside.append(dictionary := listing.locate(dictionary))
            named["dictionary"] = dictionary
    elif name == "tokens":
        # In the order written, since the seed is applied again when the snapshot is opened.
        found, order = find_shards(listing, Placement()), list(range(len(shards)))
        if (seed := options.integer(listing.options, "source_permutation_seed")) is not None:
            random.Random(seed).shuffle(order)
        found = [found[at] for at in sorted(range(len(order)), key=order.__getitem__)]
        shards = [shard.path for shard in found]
        labels += (shard.label for shard in found if shard.label is not None)
        if masks := [shard.mask for shard in found if shard.mask]:
            beside += masks
            named["label_mask_paths"] = masks
        if options.flag(listing.options, "sidecar"):
            beside += (listing.beside(path, sidecar_path(path)) for path in shards)
    elif name in tables.NAMES:
        metadata = listing.beside(
            shards[0], _PARTITIONS_AND_NAME.sub("/_common_metadata", shards[0])
        )
        (beside if listing.exists(metadata) else absent).append(metadata)
    return Snapshot(
        name,
        listing.entries(shards),
        listing.searched_folders,
        kept,
        named,
        # A dictionary may be on a disk while the shards are in a store.
        tuple(
            entry
            for _, paths in itertools.groupby(beside, is_address)
            for entry in listing.entries(list(paths))
        ),
        tuple(absent),
        tuple(labels),
    )
