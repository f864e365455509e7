"""Decides which of one format's files below a folder are its dataset.

Names are judged, and the first bytes of files that may be shards without the suffix. Where they
leave a doubt, the error names both candidates.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import Found, has_suffix, is_writers_own
from shardwire_server.storage.splits import without_splits

# Only these count as metadata here: `stats.jsonl` may be one subject among others.
_METADATA = re.compile(r"/(metadata|manifest)\.[^/]*\Z", re.IGNORECASE)
_PACKED = re.compile(r"\.(gz|zstd?)\Z", re.IGNORECASE)
_PACKINGS = (".gz", ".gzip", ".zst", ".zstd")
_UNREAD_PACKINGS = (".xz", ".bz2", ".lz4", ".br", ".lzma", ".snappy", ".zip", ".deflate", ".lzo")
_UNREAD_TARS = (".txz", ".tbz", ".tbz2")
_EXTENSION = re.compile(r"\.\w+(?=[^/]*\Z)")
# What tells the folders of one dataset apart. A version, such as `1.0.0` or `v2`, does not.
_NUMBER_OR_VALUE = re.compile(r"=[^/]*|(?<![\d.])(?<!\bv)(?<!_v)\d+(?![\d.])")
_NUMBER_OR_HASH = re.compile(r"[\da-f]{8,}|\d+")
_TRIED_FILES = 64  # of a series, since writers leave empty shards


def at_any_depth(
    listing: Listing, suffixes: tuple[str, ...], more: Callable[[Found], list[str]] | None = None
) -> list[str]:
    """Lists the files that the paths name. Those of a folder must look like one dataset.

    `more` finds a folder's shards that lack the suffixes.
    """
    plain = dict.fromkeys(_PACKED.sub("", each) for each in suffixes)
    unread = tuple(each + end for each in plain for end in _UNREAD_PACKINGS)
    unread += _UNREAD_TARS if ".tar" in plain else ()
    sought = (*suffixes, *(each + end for each in plain for end in _PACKINGS), *unread)
    files = listing.expand(listing.paths, sought, sought, underscores=True, more=more)
    chosen, metadata = set(files), set[str]()
    for found in listing.whole_folders():
        below = [file for file in found.files if file in chosen]  # those of the chosen split
        if data := [file for file in below if not _METADATA.search(file)]:
            metadata |= set(below) - set(data)
        _check_one_dataset(found.root, data or below, sought, unread)
    return [file for file in files if file not in metadata]


def series_beside(listing: Listing, found: Found, may_be: Callable[[str], bool]) -> list[list[str]]:
    """Lists a folder's other files whose names `may_be` a shard's, in folders like the shards'.

    Files whose names differ only in numbers form a series, of which a few stand for all.
    """
    root, known = found.root, set(found.files)
    names = [n for n in listing.names_in(root, deep=True) if root + n not in known]
    names = [name for name in names if may_be(os.path.basename(name)) and not is_writers_own(name)]
    kinds = set(map(_kind, {os.path.dirname(file[len(root) :]) for file in known if names}))
    series: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if _kind(os.path.dirname(name)) in kinds:
            series[series_of(name)].append(root + name)
    listing.found_in(root, [file for files in series.values() for file in files])
    return list(series.values())


def series_of(file: str) -> str:
    return _NUMBER_OR_HASH.sub("0", _PACKED.sub("", os.path.basename(file)))


def heads(listing: Listing, files: Sequence[str], size: int) -> Iterator[bytes]:
    """Yields the starts of the first files, as far as they can be read."""
    for file in files[:_TRIED_FILES]:
        with contextlib.suppress(AuthError, ConfigError):
            yield listing.read(file, size)


def check_no_copies(files: Iterable[str], suffixes: tuple[str, ...]) -> None:
    """Refuses two files whose names differ only in the `suffixes`."""
    stem, first = stem_without(suffixes), dict[str, str]()
    for file in files:
        if (other := first.setdefault(stem(file), file)) != file:
            raise ConfigError(
                f"{other} and {file} look like two copies of one file, so records would come "
                "twice; remove one, or name the files with a glob."
            )


@functools.cache
def stem_without(suffixes: tuple[str, ...]) -> Callable[[str], str]:
    """Returns a function that takes the parts of the `suffixes` out of a file's name."""
    parts = {each for suffix in suffixes for each in _EXTENSION.findall(suffix)}
    return functools.partial(_EXTENSION.sub, lambda it: "" if it[0].lower() in parts else it[0])


def _kind(folder: str) -> str:
    return without_splits(_NUMBER_OR_VALUE.sub("", folder))


def _check_one_dataset(
    root: str, files: Sequence[str], suffixes: tuple[str, ...], unread: tuple[str, ...]
) -> None:
    folders: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if has_suffix(file, unread):
            raise ConfigError(
                f"{file} is compressed in a way that is not read; convert it to gzip or zstd, or "
                "name the other files with a glob."
            )
        folders[os.path.dirname(file[len(root) :])].append(file)
    check_no_copies(files, suffixes)
    kinds = {_kind(name): each for name, each in folders.items()}
    if len(kinds) > 1:
        first, second, *_ = (each[0] for each in kinds.values())
        ending = os.path.splitext(second)[1]
        raise ConfigError(
            f"{first} and {second} lie in folders that may hold different datasets; name one of "
            f"the folders, or join them with a glob such as {root}**/*{ending}."
        )
