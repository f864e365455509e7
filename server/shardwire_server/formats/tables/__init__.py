"""Tables: each record is a row of a Parquet or CarbonData file.

This module only names and lists them. The rest needs the extra `tables`, and loads on first use.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_server.config.paths import without_markers
from shardwire_server.formats.reader import Format, Host, Opened
from shardwire_server.storage.listing import Listing

_SUFFIXES = {"carbon": (".carbondata",), "parquet": (".parquet", ".parq", ".pq")}
# These are looked for in the folders below a folder too, where partitions put them.
NESTED = tuple(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
NAMES = tuple(_SUFFIXES)
_OPTIONS = ("columns", "where", "codecs", "text_partitions", "flat_tensors", "int96_unit")
_DELETIONS = ".deletedelta"
_PARTITIONS_AND_NAME = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")


def _list_shards(format: str, listing: Listing) -> list[str]:
    signs = (_DELETIONS,) if format == "carbon" else ()
    paths = listing.expand(listing.paths, _SUFFIXES[format] + signs, NESTED + signs)
    if format == "carbon" and (sign := next(_signs_of_spark(listing, paths), None)):
        raise ConfigError(
            f"{sign} belongs to a Spark-managed table, whose data files alone would bring back "
            "deleted or superseded rows; export the table to Parquet."
        )
    return without_markers(paths)


def _signs_of_spark(listing: Listing, paths: Sequence[str]) -> Iterator[str]:
    yield from (p for p in paths if "/Fact/Part0/Segment_" in p or p.endswith(_DELETIONS))
    for table in sorted({_PARTITIONS_AND_NAME.sub("", path) for path in paths}):
        files = (f"{table}/Metadata/{name}" for name in ("schema", "tablestatus"))
        yield from filter(listing.exists, files)


def _open(format: str, listing: Listing, paths: Sequence[str], host: Host) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.tables.opening import open_table

    return open_table(format, listing, paths, _list_shards(format, listing), host)


CARBON, PARQUET = (
    Format(suffixes, _OPTIONS, partial(_list_shards, format), partial(_open, format), "rows")
    for format, suffixes in _SUFFIXES.items()
)
