"""Decides which of one format's files below a folder are its dataset.

Only names are judged. Where they leave a doubt, the error names both candidates.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import has_suffix
from shardwire_server.storage.splits import without_splits

# Only these count as metadata here: `stats.jsonl` may be one subject among others.
_METADATA = re.compile(r"/(metadata|manifest)\.[^/]*\Z", re.IGNORECASE)
_PACKED = re.compile(r"\.(gz|zstd?)\Z", re.IGNORECASE)
_UNREAD_PACKINGS = (".xz", ".bz2", ".lz4", ".br", ".lzma", ".snappy", ".zip")
# What tells the folders of one dataset apart. A version, such as `1.0.0` or `v2`, does not.
_NUMBER_OR_VALUE = re.compile(r"=[^/]*|(?<![\d.])(?<!\bv)(?<!_v)\d+(?![\d.])")


def at_any_depth(listing: Listing, suffixes: tuple[str, ...]) -> list[str]:
    """Lists the files that the paths name. Those of a folder must look like one dataset."""
    unread = tuple(each + end for each in suffixes for end in _UNREAD_PACKINGS)
    sought = suffixes + unread
    files = listing.expand(listing.paths, sought, sought, underscores=True)
    for found in listing.whole_folders():
        below = sorted(set(found.files).intersection(files))  # those of the chosen split
        if data := [file for file in below if not _METADATA.search(file)]:
            metadata = set(below) - set(data)
            files = [file for file in files if file not in metadata]
        _check_one_dataset(found.root, data or below, unread)
    return files


def _check_one_dataset(root: str, files: Sequence[str], unread: tuple[str, ...]) -> None:
    unpacked: dict[str, str] = {}
    folders: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if has_suffix(file, unread):
            raise ConfigError(
                f"{file} is compressed in a way that is not read; convert it to gzip or zstd, or "
                "name the other files with a glob."
            )
        if (other := unpacked.setdefault(_PACKED.sub("", file), file)) != file:
            raise ConfigError(
                f"{other} and {file} look like two copies of one file, so records would come "
                "twice; remove one, or name the files with a glob."
            )
        folders[os.path.dirname(file[len(root) :])].append(file)
    kinds = {without_splits(_NUMBER_OR_VALUE.sub("", name)): each for name, each in folders.items()}
    if len(kinds) > 1:
        first, second, *_ = (each[0] for each in kinds.values())
        ending = os.path.splitext(second)[1]
        raise ConfigError(
            f"{first} and {second} lie in folders that may hold different datasets; name one of "
            f"the folders, or join them with a glob such as {root}**/*{ending}."
        )
