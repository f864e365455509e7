"""Parquet: each record is a row, which pyarrow decodes."""

from functools import partial
from typing import Literal

from shardwire_core.extras import require
from shardwire_server.config.placement import Placement
from shardwire_server.formats.folders import check_no_copies, heads, series_beside, stem_without
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.tables import TableOptions, table_files
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import Found, has_suffix

_SUFFIXES = (".parquet", ".parq", ".pq")
# Writers name a file after the codec of its pages, as in `a.parquet.gzip`.
_CODECS = (".gzip", ".gz", ".snappy", ".zstd", ".zst", ".brotli", ".br", ".lz4")
_WITH_CODECS = tuple(suffix + codec for suffix in _SUFFIXES for codec in _CODECS)
_MAGIC = b"PAR1"


class ParquetOptions(TableOptions):
    flat_tensors: bool = False
    int96_unit: Literal["auto", "us", "ns"] = "auto"


def _list_shards(listing: Listing, _: ParquetOptions, __: Placement) -> FileSet:
    def may_be_shard(name: str) -> bool:
        return "." not in name or has_suffix(name, _WITH_CODECS)  # Hive writes `000000_0`

    def named_otherwise(found: Found) -> list[str]:
        others = [
            file
            for files in series_beside(listing, found, may_be_shard)
            if has_suffix(files[0], _WITH_CODECS) or _MAGIC in heads(listing, files, len(_MAGIC))
            for file in files
        ]
        stem = stem_without(_WITH_CODECS)
        known = set(map(stem, found.files if others else ()))
        others = [file for file in others if stem(file) not in known]
        check_no_copies(others, _WITH_CODECS)
        return others

    files = listing.expand(listing.paths, _SUFFIXES, _SUFFIXES, more=named_otherwise)
    return table_files(listing, files)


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
