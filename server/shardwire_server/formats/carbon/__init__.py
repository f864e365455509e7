"""CarbonData V3: each record is a row, decoded to Arrow with no JVM.

A file is a header, blocklets and a footer. A blocklet has a chunk for each column, and a chunk has
pages, which all columns break at the same rows. Nothing in it is checksummed, so every size is
checked against the bytes that are really there before anything is allocated.

As in Apache's Java reader, four values read as null, because the format stores them alike: empty
binary, the text `@NU#LL$!`, an array whose only element is null, and a struct of only nulls.
`columns` maps the types, and each `Unsupported` names a feature that is refused.
"""

from collections.abc import Iterator

from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions, table_files, table_folder
from shardwire_server.storage.listing import Listing

_SUFFIX, _DELETIONS = ".carbondata", ".deletedelta"


def _list_shards(listing: Listing, _: TableOptions, __: Placement) -> FileSet:
    paths = listing.expand(listing.paths, (_SUFFIX, _DELETIONS), (_SUFFIX, _DELETIONS))
    if sign := next(_signs_of_spark(listing, paths), None):
        raise ConfigError(
            f"{sign} belongs to a Spark-managed table, whose data files alone would bring back "
            "deleted or superseded rows; export the table to Parquet."
        )
    return table_files(listing, paths)


def _signs_of_spark(listing: Listing, paths: list[str]) -> Iterator[str]:
    yield from (p for p in paths if "/Fact/Part0/Segment_" in p or p.endswith(_DELETIONS))
    for table in sorted(set(map(table_folder, paths))):
        files = (f"{table}/Metadata/{name}" for name in ("schema", "tablestatus"))
        yield from filter(listing.exists, files)


def _open(part: Part[TableOptions]) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.carbon.file import CarbonFile
    from shardwire_server.formats.tables.opening import open_table

    return open_table(part, CarbonFile, {})


FORMAT = Format("carbon", "rows", (_SUFFIX,), TableOptions, _open, _list_shards, is_table=True)
