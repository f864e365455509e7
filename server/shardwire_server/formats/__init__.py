"""How files divide into records. A format is one module or folder, and one line in this table."""

from typing import Any

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.config.options import names
from shardwire_server.config.paths import is_address, without_markers
from shardwire_server.formats import (
    arrayrecord,
    arrow,
    bagz,
    carbon,
    delta,
    imagefolder,
    jsonl,
    mds,
    megatron,
    objects,
    parquet,
    pickles,
    tfrecord,
    tokens,
    webdataset,
)
from shardwire_server.formats.format import Format
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import COMMON_OPTIONS, search_options
from shardwire_server.storage.search import NO_FILES, has_suffix

_TABLE: tuple[Format[Any], ...] = (
    arrayrecord.FORMAT,
    arrow.FORMAT,
    bagz.FORMAT,
    carbon.FORMAT,
    delta.FORMAT,
    imagefolder.FORMAT,
    jsonl.FORMAT,
    mds.FORMAT,
    megatron.FORMAT,
    objects.FORMAT,
    parquet.FORMAT,
    pickles.FORMAT,
    tfrecord.FORMAT,
    tokens.FORMAT,
    webdataset.FORMAT,
)
FORMATS = {format.name: format for format in _TABLE}
# Of an open file whose name shows none, as Chainer's datasets of pickles are given.
OPEN_FILE_FORMAT: Format[Any] = pickles.FORMAT


def choose_format(listing: Listing) -> Format[Any]:
    """Returns the format that is named, or else that the files show. Refuses unknown options."""
    name = _detected(listing) if listing.spec.format is None else listing.spec.format
    if not (format := FORMATS.get(name.lower())):
        raise unknown_name("format", name, FORMATS)
    known = {"format", *COMMON_OPTIONS, *names(format.options)}
    for key in listing.options:
        if key not in known:
            raise unknown_name("option", key, known, f" for the format {format.name}")
    return format


def format_by_suffix(path: str) -> Format[Any] | None:
    return next((each for each in FORMATS.values() if has_suffix(path, each.suffixes)), None)


def _detected(listing: Listing) -> str:
    if snapshot := listing.snapshot(first := listing.paths[0]):
        return snapshot.format
    unlogged = search_options(listing.options).ignore_log
    for each in () if unlogged or format_by_suffix(first) else FORMATS.values():
        marked = each.marker and listing.holds(first, each.marker)
        if marked and (not each.recognizes or each.recognizes(listing)):
            return each.name
    try:
        return _by_suffixes(listing, [each for each in FORMATS.values() if not each.yields])
    except ConfigError as error:
        for each in FORMATS.values():
            if each.recognizes and each.recognizes(listing):
                return each.name
        if error.reason != NO_FILES:
            raise
    return _by_suffixes(listing, list(FORMATS.values()))


def _by_suffixes(listing: Listing, sought: list[Format[Any]]) -> str:
    suffixes = tuple(suffix for each in sought for suffix in each.suffixes)
    nested = tuple(s for each in sought if each.is_table for s in each.suffixes)
    examples: dict[str, str] = {}
    for file in without_markers(listing.expand(listing.paths, suffixes, nested)):
        if not (format := format_by_suffix(file)):
            if not is_address(file) and not listing.exists(file):
                raise ConfigError(f"The file or folder {file} does not exist.")
            raise ConfigError(
                f"{file} has no suffix that shows its format; check the path, or name its "
                f"format ({', '.join(FORMATS)}) with the option `format`."
            )
        examples.setdefault(format.name, file)
    if len(examples) > 1:
        found = " and ".join(f"{file} is {name}" for name, file in examples.items())
        raise ConfigError(f"A dataset has one format, but {found}.")
    return next(iter(examples))
