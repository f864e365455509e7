"""Lists a dataset's token files in order, each with its label and its mask, without reading any."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwire_core.errors import ConfigError
from shardwire_server.config import options
from shardwire_server.config.paths import split
from shardwire_server.config.placement import Placement
from shardwire_server.formats.tokens.masks import paired
from shardwire_server.formats.tokens.mixes import is_mix, read_mix
from shardwire_server.formats.tokens.rules import is_checked
from shardwire_server.formats.tokens.sidecars import SIDECAR_SUFFIX
from shardwire_server.storage.listing import Listing

SUFFIXES = (".npy",)


@dataclass(frozen=True)
class Shard:
    path: str
    label: str | None = None
    mask: str | None = None


def list_shards(listing: Listing) -> list[str]:
    shards, _ = _listed(listing, Placement())
    return [shard.path for shard in _permuted(shards, listing)]


def find_shards(listing: Listing, placement: Placement) -> list[Shard]:
    """The same files, with their labels and masks."""
    shards, masks = _listed(listing, placement)
    if masks:
        if len(masks) != len(shards):
            raise ConfigError(
                f"Each token file needs one label mask, but the paths name {len(shards):,} and "
                f"label_mask_paths names {len(masks):,}."
            )
        if is_checked(listing):
            one_by_one = len(
                split(options.paths(listing.options, "label_mask_paths"), listing.folder)
            )
            masks = paired([shard.path for shard in shards], masks, one_by_one == len(masks))
        shards = [replace(shard, mask=mask) for shard, mask in zip(shards, masks, strict=True)]
    return _permuted(shards, listing)


def masks_of(held: Sequence[str], shards: Sequence[Shard]) -> list[str]:
    """The mask of each held file, or none at all if the dataset has no masks."""
    pairs = [(shard.path, shard.mask) for shard in shards if shard.mask]
    if not pairs or list(held) == [path for path, _ in pairs]:
        return [mask for _, mask in pairs]
    masks: dict[str, str] = {}
    for path, mask in pairs:
        if masks.setdefault(path, mask) != mask:
            raise ConfigError(
                f"{path} is listed with two different label masks, which only a server that holds "
                "every shard can tell apart; link it under a second name."
            )
    for path in set(held) - masks.keys():
        raise ConfigError(f"{path} was removed while the dataset was being opened.")
    return [masks[path] for path in held]


def _listed(listing: Listing, placement: Placement) -> tuple[list[Shard], list[str]]:
    """The token files and the masks, each in the order written."""
    items, mask_items = _items(listing), options.paths(listing.options, "label_mask_paths")
    placement.check([*(item for _, item in items), *mask_items], listing.folder)
    masks = _files(mask_items, listing)
    not_tokens = set(masks)  # a glob or a folder finds these too, and the sidecars
    shards = [
        Shard(path, label)
        for label, item in items
        for path in _files([item], listing)
        if path not in not_tokens and not path.endswith(SIDECAR_SUFFIX)
    ]
    if not shards:
        raise ConfigError("The paths name no token file, only label masks or sidecars.")
    return shards, masks


def _permuted(shards: list[Shard], listing: Listing) -> list[Shard]:
    seed = options.integer(listing.options, "source_permutation_seed")
    if seed is not None:
        random.Random(seed).shuffle(shards)
    return shards


def _items(listing: Listing) -> list[tuple[str | None, str]]:
    """Each path or pattern, with its label if it comes from a mix."""
    items = split(listing.paths, listing.folder)
    mixes = [item for item in items if not listing.snapshot(item) and is_mix(item, listing)]
    if not mixes:
        taken = [each for item in items if (each := listing.snapshot(item)) and each.labels]
        if len(taken) == len(items):
            return [
                (label, entry.path)
                for each in taken
                for label, entry in zip(each.labels, each.entries, strict=True)
            ]
        return [(None, item) for item in items]
    if len(mixes) < len(items):
        raise ConfigError(
            f"The paths must be all mixes or all token files, but {mixes[0]} is read as a mix "
            "and others are not."
        )
    return [line for mix in mixes for line in read_mix(mix, listing)]


def _files(items: Sequence[str], listing: Listing) -> list[str]:
    return listing.expand(items, SUFFIXES, stars_only=True)
