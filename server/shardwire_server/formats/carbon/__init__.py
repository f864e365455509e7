"""CarbonData V3: each record is a row, decoded to Arrow with no JVM.

A file is a header, blocklets and a footer. A blocklet has a chunk for each column, and a chunk has
pages, which all columns break at the same rows. Nothing in it is checksummed, so every size is
checked against the bytes that are really there before anything is allocated.
The decoders raise ValueError for damage, and NotImplementedError with the name of a feature that is
refused. `file` makes errors of both.
"""

from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions, table_files, table_folder
from shardwire_server.storage.listing import Listing

_SUFFIX, _DELETIONS = ".carbondata", ".deletedelta"


def _list_shards(listing: Listing, _: TableOptions, __: Placement) -> FileSet:
    paths = listing.expand(listing.paths, (_SUFFIX, _DELETIONS), (_SUFFIX, _DELETIONS))
    segments = (p for p in paths if "/Fact/Part0/Segment_" in p or p.endswith(_DELETIONS))
    tables = sorted(set(map(table_folder, paths)))
    metadata = (f"{each}/Metadata/{name}" for each in tables for name in ("schema", "tablestatus"))
    if sign := next(segments, None) or next(filter(listing.exists, metadata), None):
        raise ConfigError(
            f"{sign} belongs to a Spark-managed table, whose data files alone would bring back "
            "deleted or superseded rows; export the table to Parquet."
        )
    return table_files(listing, paths)


def _open(part: Part[TableOptions]) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.carbon.file import CarbonFile
    from shardwire_server.formats.tables.opening import open_table

    return open_table(part, CarbonFile, {})


FORMAT = Format(
    "carbon",
    "rows",
    (_SUFFIX,),
    TableOptions,
    _open,
    _list_shards,
    is_table=True,
    made_from=("json",),
)
