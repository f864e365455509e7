"""Arrow files and streams, Feather, and Hugging Face's `save_to_disk`. A record is a row."""

import re
from dataclasses import replace

from shardwire_core.extras import require
from shardwire_server.config.paths import split
from shardwire_server.config.placement import Placement
from shardwire_server.formats.arrow.saved import SPLITS, saved_dataset
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions, table_files
from shardwire_server.storage.listing import Listing

_SUFFIXES = (".arrow", ".arrows", ".feather")
# What `map`, `filter` and `shuffle` leave beside the files of a Hugging Face dataset.
_CACHED = re.compile(r"/cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow\Z")


class ArrowOptions(TableOptions):
    flat_tensors: bool = False
    allow_partial: bool = False


def _list_shards(listing: Listing, options: ArrowOptions, _: Placement) -> FileSet:
    items = split(listing.paths, listing.folder)
    every = [each for item in items if (each := saved_dataset(listing, item, _SUFFIXES))]
    if len(every) < len(items):
        found = listing.expand(items, _SUFFIXES, _SUFFIXES)
        named = {listing.locate(item) for item in items if _CACHED.search("/" + item)}
        kept = [path for path in found if path in named or not _CACHED.search(path)]
        return table_files(listing, found if listing.snapshot(items[0]) else kept or found)
    files = table_files(listing, [path for saved in every for path in saved.files])
    first, *others = (columns for saved in every for columns in saved.columns)
    if options.columns is None and first and all(columns == first for columns in others):
        return replace(files, implied={**files.implied, "columns": first})
    return files


def _recognizes(listing: Listing) -> bool:
    return bool(saved_dataset(listing, split(listing.paths, listing.folder)[0], _SUFFIXES))


def _open(part: Part[ArrowOptions]) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.arrow.opening import open_arrow

    return open_arrow(part, part.options.flat_tensors, part.options.allow_partial)


FORMAT = Format(
    "arrow",
    "rows",
    _SUFFIXES,
    ArrowOptions,
    _open,
    _list_shards,
    marker="state.json",
    is_table=True,
    claims=lambda _, __, names: [SPLITS] if SPLITS in names else [],
    recognizes=_recognizes,
)
