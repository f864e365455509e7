"""Delta Lake: the rows of the Parquet files that are live in one version of a table.

The paths name the table's folder, or some of its live files, as a snapshot does.
"""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.extras import require
from shardwire_server.config.options import Natural
from shardwire_server.config.paths import split
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions
from shardwire_server.storage import splits
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.options import search_options

if TYPE_CHECKING:
    from shardwire_server.formats.delta.log import Version

_LOG = "_delta_log/"


class DeltaOptions(TableOptions):
    version: Natural | None = None


def _table(listing: Listing, options: DeltaOptions) -> tuple["Version", list[str]]:
    """Returns the version, and those of its files that the paths name. Both stay pinned."""
    require("pyarrow", "delta")
    from shardwire_server.formats.delta.log import read_version

    def find() -> tuple["Version", list[str]]:
        folder, named = _folder_and_files(listing)
        version = read_version(listing, folder, folder + _LOG, options.version)
        for path in sorted(set(named) - version.sizes.keys()):
            raise ConfigError(f"{path} is not live in version {version.number} of {folder}.")
        if not (files := named or sorted(version.sizes)):
            raise ConfigError(f"Version {version.number} of the table {folder} has no rows.")
        chosen = splits.chosen(files, [folder], search_options(listing.options).split)
        files = [path for path, kept in zip(files, chosen, strict=True) if kept]
        listing.found_in(folder, files)
        _check_present(listing, version, files)
        return version, files

    version, files = listing.once("delta", find)
    listing.found_in(version.folder, files)
    return version, files


def _folder_and_files(listing: Listing) -> tuple[str, list[str]]:
    first, *others = split(listing.paths, listing.folder)
    if not listing.snapshot(first) and listing.holds(first, _LOG):
        if others:
            raise ConfigError(
                f"A dataset is one Delta table, but {others[0]} follows {first}; open each, and "
                "join them with shardwire.concat."
            )
        return os.path.join(listing.locate(first.strip()), ""), []
    files = listing.expand(listing.paths, (".parquet",))
    folder = files[0]
    while "/" in (folder := folder.rpartition("/")[0].rstrip("/")):
        if listing.holds(folder, _LOG):
            return folder + "/", files
    raise ConfigError(f"{first} is not a Delta table: there is no folder {_LOG} in or above it.")


def _check_present(listing: Listing, version: "Version", files: list[str]) -> None:
    try:
        entries = listing.entries(files)
    except ConfigError as error:
        raise ConfigError(
            f"{error} Was version {version.number} of the table vacuumed, or copied in part?"
        ) from None
    for path, size, _, _ in entries:
        if size != version.sizes[path]:
            raise CorruptDataError(
                f"{path} is {size:,} bytes, but the table's log says {version.sizes[path]:,}. Was "
                "the copy cut short?"
            )


def _list_shards(listing: Listing, options: DeltaOptions, _: Placement) -> FileSet:
    version, files = _table(listing, options)
    # The log gives the types of partitions, so text in one is never a number.
    implied = {"version": version.number, "text_partitions": True}
    return FileSet(files, implied=implied)


def _open(part: Part[DeltaOptions]) -> Opened:
    version, _ = _table(part.listing, part.options)
    from shardwire_server.formats.delta.file import DeltaFile
    from shardwire_server.formats.tables.opening import open_table

    constants, names = version.constants(), version.schema.names
    opened = open_table(part, partial(DeltaFile, version), {}, constants=constants, names=names)
    return replace(opened, details={**opened.details, "version": b"%d" % version.number})


FORMAT = Format("delta", "rows", (), DeltaOptions, _open, _list_shards, _LOG, grows=True)
