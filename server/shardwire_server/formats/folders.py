"""Decides which files of a folder are its dataset, when it also holds others.

Only names and sizes are judged. Where they leave a doubt, the error names both candidates: a guess
would train on the wrong files without a sign.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import has_suffix
from shardwire_server.storage.splits import without_splits

SEVERAL_FORMATS = "several formats"  # the reason of that error

# A file or folder whose name ends in one of these words, apart from numbers and the suffix.
_DESCRIBING = re.compile(
    r"(?<![a-z])(meta(data)?|manifest|index|idx|stats|statistics|info|schema|preview)"
    r"(of|[-_.\d])*(/|\.\w+(\.gz|\.zstd?)?\Z)"
)
# Beside data of the same format only these count: `stats.jsonl` may be one subject among others.
_METADATA = re.compile(r"/(metadata|manifest)\.[^/]*\Z", re.IGNORECASE)
_SMALL_BYTES = 64 << 10  # metadata of this size may be larger than its data
_PACKED = re.compile(r"\.(gz|zstd?)\Z", re.IGNORECASE)
_UNREAD_PACKINGS = (".xz", ".bz2", ".lz4", ".br", ".lzma", ".snappy", ".zip")
# What tells the folders of one dataset apart. A version, such as `1.0.0` or `v2`, does not.
_NUMBER_OR_VALUE = re.compile(r"=[^/]*|(?<![\d.])(?<!\bv)(?<!_v)\d+(?![\d.])")


def holding_data(listing: Listing, root: str, found: Mapping[str, list[str]]) -> list[str]:
    """Returns the formats that hold data, given the names below `root` of each format's files."""

    def size(format: str) -> int:
        return sum(each.size for each in listing.entries([root + name for name in found[format]]))

    data = [format for format, names in found.items() if not describe(names)]
    if not data or len(data) == len(found):
        return data or list(found)
    sizes = {format: size(format) for format in found}
    most = max(_SMALL_BYTES, sum(sizes[format] for format in data))
    return [format for format in found if format in data or sizes[format] > most]


def describe(names: Sequence[str]) -> bool:
    """Whether all these files are named as metadata is."""
    return all(_DESCRIBING.search(name.lower()) for name in names)


def several_formats(examples: Mapping[str, str], advice: str) -> ConfigError:
    found = " and ".join(f"{file} is {name}" for name, file in examples.items())
    return ConfigError(f"A dataset has one format, but {found}; {advice}.", reason=SEVERAL_FORMATS)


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
