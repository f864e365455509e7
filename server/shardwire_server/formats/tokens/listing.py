"""Lists a dataset's token files in order, with their labels, masks and sidecars."""

import contextlib
import random
from collections.abc import Callable, Sequence
from functools import partial

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.config.paths import split
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, SideFiles
from shardwire_server.formats.tokens.layout import LLMC_TYPES
from shardwire_server.formats.tokens.masks import paired
from shardwire_server.formats.tokens.mixes import is_mix, read_mix
from shardwire_server.formats.tokens.options import TokenOptions
from shardwire_server.formats.tokens.sidecars import SIDECAR_SUFFIX, sidecar_path
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import has_suffix

SUFFIXES = (".npy",)
_BIN = (".bin",)  # which too many other files have for it to show the format


def are_llmc(listing: Listing) -> bool:
    with contextlib.suppress(AuthError, ConfigError):
        first = listing.expand(listing.paths, _BIN)[0]
        return has_suffix(first, _BIN) and listing.read(first, 8) in LLMC_TYPES
    return False


def llmc_among(listing: Listing, root: str, names: list[str]) -> list[str]:
    shards = [name for name in names if has_suffix(name, _BIN)]
    with contextlib.suppress(AuthError, ConfigError):
        if shards and listing.read(root + shards[0], 8) in LLMC_TYPES:
            return shards
    return []


def list_shards(
    listing: Listing,
    options: TokenOptions,
    placement: Placement,
    find: Callable[[Sequence[str]], list[list[str]]] | None = None,
    index_of: Callable[[str], str] | None = None,
) -> FileSet:
    """`find` gives the token files of each path or pattern, and `index_of` the index of each."""
    find = find or partial(_find, listing)
    items, mask_items = _items(listing, options), options.label_mask_paths
    placement.check([*(item for _, item in items), *mask_items], listing.folder)
    masks = listing.expand(mask_items, SUFFIXES, stars_only=True)
    not_tokens = set(masks)  # a glob or a folder finds these too, and the sidecars
    found = [
        (label, path)
        for (label, _), paths in zip(items, find([item for _, item in items]), strict=True)
        for path in paths
        if path not in not_tokens and not path.endswith(SIDECAR_SUFFIX)
    ]
    if not (shards := [path for _, path in found]):
        raise ConfigError("The paths name no token file, only label masks or sidecars.")
    sides = {}
    if masks:
        if len(masks) != len(shards):
            raise ConfigError(
                f"Each token file needs one label mask, but the paths name {len(shards):,} and "
                f"label_mask_paths names {len(masks):,}."
            )
        if options.check_tokens:
            masks = paired(shards, masks, len(split(mask_items, listing.folder)) == len(masks))
        sides["mask"] = SideFiles(masks, option="label_mask_paths")
    if options.sidecar:
        sides["sidecar"] = SideFiles([listing.beside(path, sidecar_path(path)) for path in shards])
    if index_of:
        sides["index"] = SideFiles([listing.beside(path, index_of(path)) for path in shards])
    files = FileSet(shards, sides, [label for label, _ in found if label is not None])
    seed = options.source_permutation_seed
    return files if seed is None else _permuted(files, seed)


def _find(listing: Listing, items: Sequence[str]) -> list[list[str]]:
    def files_of(item: str) -> list[str]:
        try:
            return listing.expand([item], SUFFIXES, stars_only=True)
        except ConfigError:
            if not are_llmc(listing):
                raise
            return listing.expand([item], _BIN, stars_only=True)

    return list(map(files_of, items))


def _permuted(files: FileSet, seed: int) -> FileSet:
    order = list(range(len(files.shards)))
    random.Random(seed).shuffle(order)
    sides = {
        role: side._replace(paths=[side.paths[at] for at in order])
        for role, side in files.side_files.items()
    }
    labels = [files.labels[at] for at in order] if files.labels else []
    return FileSet([files.shards[at] for at in order], sides, labels, as_written=files)


def _items(listing: Listing, options: TokenOptions) -> list[tuple[str | None, str]]:
    """Returns each path or pattern, with its label if it comes from a mix."""
    items = split(listing.paths, listing.folder)
    mixes = [item for item in items if not listing.snapshot(item) and is_mix(item, options)]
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
    return [line for mix in mixes for line in read_mix(mix, listing.folder, options)]
