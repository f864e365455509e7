"""Parquet: each record is a row, which pyarrow decodes."""

from functools import partial
from typing import Literal

from shardwire_core.extras import require
from shardwire_server.config.placement import Placement
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions, table_files
from shardwire_server.storage.listing import Listing

_SUFFIXES = (".parquet", ".parq", ".pq")


class ParquetOptions(TableOptions):
    flat_tensors: bool = False
    int96_unit: Literal["auto", "us", "ns"] = "auto"


def _list_shards(listing: Listing, _: ParquetOptions, __: Placement) -> FileSet:
    return table_files(listing, listing.expand(listing.paths, _SUFFIXES, _SUFFIXES))


def _open(part: Part[ParquetOptions]) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.parquet.file import ParquetFile, choose_units
    from shardwire_server.formats.tables.opening import open_table

    unit, flat = part.options.int96_unit, part.options.flat_tensors
    return open_table(
        part,
        partial(ParquetFile, int96_unit=unit, tensors=not flat),
        {"int96_unit": unit != "auto" and unit, "flat_tensors": flat},
        choose_units if unit == "auto" else None,
    )


FORMAT = Format(
    "parquet",
    "rows",
    _SUFFIXES,
    ParquetOptions,
    _open,
    _list_shards,
    is_table=True,
    made_from=("json",),
)
