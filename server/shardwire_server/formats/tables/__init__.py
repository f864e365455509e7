"""Tables: each record is a row of a Parquet or CarbonData file.

This module only names and lists them. The rest needs the extra `tables`, and loads on first use.
"""

from collections.abc import Sequence
from functools import partial

from shardwire_protos.errors import ConfigError
from shardwire_protos.extras import require
from shardwire_server.config import DatasetSpec
from shardwire_server.formats.reader import Format, Host, Opened
from shardwire_server.paths import without_markers

_SUFFIXES = {"carbon": (".carbondata",), "parquet": (".parquet", ".parq", ".pq")}
# These are looked for in the folders below a folder too, where partitions put them.
NESTED = tuple(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
NAMES = tuple(_SUFFIXES)
_OPTIONS = ("columns", "where", "codecs")


def _list_shards(format: str, spec: DatasetSpec) -> list[str]:
    paths = spec.places.expand(spec.paths, _SUFFIXES[format], NESTED)
    if format == "carbon":
        for path in paths:
            if "/Fact/Part0/Segment_" in path or path.endswith(".deletedelta"):
                raise ConfigError(
                    f"{path} belongs to a Spark-managed table, whose data files alone would bring "
                    "back deleted or superseded rows; export the table to Parquet."
                )
    return without_markers(paths)


def _open(format: str, spec: DatasetSpec, paths: Sequence[str], host: Host) -> Opened:
    require("pyarrow", "tables")
    from shardwire_server.formats.tables.opening import open_table

    return open_table(format, spec, paths, _list_shards(format, spec), host)


CARBON, PARQUET = (
    Format(suffixes, _OPTIONS, partial(_list_shards, format), partial(_open, format))
    for format, suffixes in _SUFFIXES.items()
)
