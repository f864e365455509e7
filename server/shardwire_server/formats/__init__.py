"""How files divide into records. A format is one module or folder, and one line in this table."""

from typing import Any

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.config.options import names
from shardwire_server.config.paths import is_address, is_marker, without_markers
from shardwire_server.formats import (
    arrayrecord,
    arrow,
    bagz,
    carbon,
    delta,
    folders,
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
from shardwire_server.storage.search import has_suffix, no_files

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
    for key in _unknown_options(listing, format):
        raise unknown_name("option", key, _options_of(format), f" for the format {format.name}")
    return format


def _options_of(format: Format[Any]) -> set[str]:
    return {"format", *COMMON_OPTIONS, *names(format.options)}


def _unknown_options(listing: Listing, format: Format[Any]) -> list[str]:
    return [key for key in listing.options if key not in _options_of(format)]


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
        return listing.once("format", lambda: _by_files(listing))
    except ConfigError as error:
        for each in () if error.reason == folders.SEVERAL_FORMATS else FORMATS.values():
            if each.recognizes and each.recognizes(listing):
                return each.name
        raise


def _by_files(listing: Listing) -> str:
    suffixes = tuple(suffix for each in FORMATS.values() for suffix in each.suffixes)
    tables = tuple(s for each in FORMATS.values() if each.is_table for s in each.suffixes)
    examples: dict[str, str] = {}
    named = []
    for item, root in listing.folders(suffixes, tables).items():
        if root:
            examples = _in_folder(listing, root) | examples
        else:
            named.append(item)
    for file in without_markers(listing.expand(named, suffixes, tables)) if named else ():
        if not (format := format_by_suffix(file)):
            if not is_address(file) and not listing.exists(file):
                raise ConfigError(f"The file or folder {file} does not exist.")
            raise ConfigError(
                f"{file} has no suffix that shows its format; check the path, or name its "
                f"format ({', '.join(FORMATS)}) with the option `format`."
            )
        examples.setdefault(format.name, file)
    if len(examples) > 1:
        choices = " or ".join(f"format={name}" for name in examples)
        advice = "name only the files of one" if named else f"choose one with the option {choices}"
        raise folders.several_formats(examples, advice)
    return next(iter(examples))


def _in_folder(listing: Listing, root: str) -> dict[str, str]:
    """Returns a file of each format that may be the folder's data."""
    found = _by_format(listing, root, listing.names_in(root, deep=False))
    here = set(found)
    own = [FORMATS[name] for name in found if not folders.describe(found[name])]
    if not any(each.is_flat for each in own):
        below = _by_format(listing, root, listing.names_in(root, deep=True))
        has_table = any(FORMATS[name].is_table for name in below)
        for format in map(FORMATS.__getitem__, below):
            # The folder's own data comes first, but a table with no marker may be all partitions.
            passed_over = own or (format.is_flat and has_table)
            if not passed_over or (format.is_table and not format.marker):
                found[format.name] = below[format.name]
    if not found:
        raise no_files(root, tuple(s for each in FORMATS.values() for s in each.suffixes))
    chosen = folders.holding_data(listing, root, found)
    made = [FORMATS[name] for name in chosen if not folders.describe(found[name])]
    sources = {
        kind for each in made if each.is_table or each.name in here for kind in each.made_from
    }
    chosen = [name for name in chosen if FORMATS[name].kind not in sources]
    # Options that only some of the formats have show which one is meant.
    chosen = [name for name in chosen if not _unknown_options(listing, FORMATS[name])] or chosen
    if len(chosen) == 1 and FORMATS[chosen[0]].is_flat and chosen[0] not in here:
        raise ConfigError(
            f"The folder {root} holds no file that ends in a data suffix, except in subfolders, "
            f"such as {found[chosen[0]][0]}; name those, or a glob. To make a record of each file, "
            "set format=objects."
        )
    if all(folders.describe(found[name]) for name in chosen):  # as nanoGPT's meta.pkl is
        for bare in (name for name in listing.names_in(root, deep=False) if name.endswith(".bin")):
            examples = {name: root + found[name][0] for name in chosen} | {"unknown": root + bare}
            raise folders.several_formats(examples, "set the option format, to tokens for bare ids")
    return {name: root + found[name][0] for name in chosen}


def _by_format(listing: Listing, root: str, names: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    every, others = tuple(s for each in FORMATS.values() for s in each.suffixes), []
    for name in names:
        if not has_suffix(name, every):
            others.append(name)
        elif (format := format_by_suffix(name)) and not (format.is_table and is_marker(name)):
            found.setdefault(format.name, []).append(name)
    for each in FORMATS.values():
        if each.claims and (claimed := each.claims(listing, root, others)):
            found.setdefault(each.name, []).extend(claimed)
    return found
