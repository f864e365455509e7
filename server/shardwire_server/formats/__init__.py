"""How a file divides into records: one module a format, and one line in this table."""

from dataclasses import replace
from functools import partial

from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.config.paths import is_address, without_markers
from shardwire_server.formats import bagz, objects, pickles, tables, tokens
from shardwire_server.formats.reader import Format
from shardwire_server.storage import table_logs
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import COMMON_OPTIONS


def _of_shard_files(format: Format, table: bool = False) -> Format:
    """Adds the checks of what a folder or a glob finds."""
    added = (table_logs.OPTION,) if table else ()
    listing = partial(_checked_shards, format, table)
    return replace(format, options=(*format.options, *added), list_shards=listing)


def _checked_shards(format: Format, table: bool, listing: Listing) -> list[str]:
    shards = format.list_shards(listing)
    listing.check_found(shards, table)
    return shards


FORMATS: dict[str, Format] = {
    "bagz": _of_shard_files(bagz.FORMAT),
    "carbon": _of_shard_files(tables.CARBON, table=True),
    "objects": objects.FORMAT,
    "parquet": _of_shard_files(tables.PARQUET, table=True),
    "pickle": _of_shard_files(pickles.FORMAT),
    "tokens": _of_shard_files(tokens.FORMAT),
}


def choose_format(listing: Listing) -> str:
    """The format that `listing` names or its suffixes show, once its options are known to fit."""
    name = _by_suffix(listing) if listing.spec.format is None else listing.spec.format.lower()
    if name not in FORMATS:
        raise unknown_name("format", listing.spec.format, FORMATS)
    known = {"format", *COMMON_OPTIONS, *FORMATS[name].options}
    for key in listing.options:
        if key not in known:
            raise unknown_name("option", key, known, f" for the format {name}")
    return name


def _by_suffix(listing: Listing) -> str:
    if snapshot := listing.snapshot(listing.paths[0]):
        return snapshot.format
    names = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
    examples: dict[str, str] = {}
    for file in without_markers(listing.expand(listing.paths, tuple(names), tables.NESTED)):
        name = names.get("." + file.rpartition(".")[2].lower())
        if name is None:
            if not is_address(file) and not listing.exists(file):
                raise ConfigError(f"The file or folder {file} does not exist.")
            raise ConfigError(
                f"{file} does not end in {' or '.join(names)}; check the path, or name its "
                f"format ({', '.join(FORMATS)}) with the option `format`."
            )
        examples.setdefault(name, file)
    if len(examples) > 1:
        found = " and ".join(f"{file} is {name}" for name, file in examples.items())
        raise ConfigError(f"A dataset has one format, but {found}.")
    return next(iter(examples))
