"""A Spark data source, with a partition for each shard.

Spark asks for the schema, plans and reads in different processes, and pickles the data source from
one to the next. The Source travels with it, so every task reads the very data that was planned.
"""

# ruff: noqa: E402
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import shardwire
from shardwire.sources import scan
from shardwire.sources.source import Source
from shardwire_core.errors import ConfigError, unknown_name
from shardwire_core.extras import require

require("pyspark", "spark")
require("pyarrow", "spark")

import pyarrow as pa
from pyarrow.compute import CastOptions
from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from shardwire.records.tensors import has_tensors, item_type, shaped_values
from shardwire.sources.tables import TableSource
from shardwire_core.tables.tensors import tensor_of
from shardwire_core.tables.types import members_of, with_members

__all__ = ["register"]

_CONNECT_OPTIONS = ("endpoints", "dataset", "timeout", "connect_timeout", "fingerprint")
_ACCESS_OPTIONS = ("token", "token_file", "tls")
_MOST_DIGITS = 38  # of a decimal in Spark
_REPLACEMENTS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def register(spark: SparkSession) -> None:
    """Adds the format "shardwire" to a session, with a partition for each shard.

        spark.read.format("shardwire").options(endpoints="a:7470", dataset="train").load()
        spark.read.format("shardwire").option("columns", "image,digit").load("data/mnist")

    The options are those of `connect` or `open`.
    Bytes give the column `data`, and other records their fields. Pickles are refused. A type that
    Spark lacks becomes the nearest that holds its values, and a tensor an array for each axis. A
    time with nanoseconds is an error, unless a given schema asks for the cut.
    """
    spark.dataSource.register(_DataSource)


class _DataSource(DataSource):
    _source: Source | None = None
    _inferred = False  # Spark asks for the schema only if the caller gave none

    @classmethod
    def name(cls) -> str:
        return "shardwire"

    def schema(self) -> StructType:
        self._inferred = True
        return from_arrow_schema(_schema_of(self._opened()), prefer_timestamp_ntz=True)

    def reader(self, schema: StructType) -> DataSourceReader:
        source = self._opened()
        names = _schema_of(source).names
        for name in schema.names:  # the caller may have given a schema
            if name not in names:
                raise unknown_name("column", name, names, " in the schema")
        return _Reader(source, _arrow_schema(schema), self._inferred)

    def _opened(self) -> Source:
        if self._source is None:
            self._source = _open(self.options)
            self._source.close()  # Spark keeps its Python processes for other work
        return self._source


class _Reader(DataSourceReader):
    def __init__(self, source: Source, schema: pa.Schema, exact: bool) -> None:
        self._source, self._schema, self._exact = source, schema, exact

    def partitions(self) -> list[InputPartition]:
        return [InputPartition(shard) for shard in range(len(self._source.shard_map))]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        shards, shard = self._source.shard_map, partition.value
        if shards.interleaved:
            indices = range(shard, shards.length, len(shards))
        else:
            indices = range(shards.starts[shard], shards.starts[shard + 1])
        with self._source as source:
            for table in _tables(source, indices):
                columns = [_cast(table[field.name], field, self._exact) for field in self._schema]
                yield from pa.table(columns, schema=self._schema).to_batches()


def _open(given: Mapping[str, str]) -> Source:
    options: dict[str, Any] = dict(given.items())
    for name in {"timeout", "connect_timeout"} & options.keys():
        try:
            options[name] = float(options[name])
        except ValueError:
            raise ConfigError(f"{name} is a number of seconds, not {options[name]!r}.") from None
    paths = json.loads(options.pop("paths")) if "paths" in options else options.pop("path", None)
    if (paths is None) == ("endpoints" not in options):
        raise ConfigError("Give either a path, as in load('data/train'), or the option endpoints.")
    options.pop("allow_pickle", None)  # pickles have no columns, so nothing is ever unpickled
    if paths is not None:
        return shardwire.open(paths, **options)
    known = _CONNECT_OPTIONS + _ACCESS_OPTIONS
    for name in options:
        if name not in known:
            raise ConfigError(
                f"With endpoints, the options are {', '.join(known)}, not {name!r}. "
                "A dataset's own options are given to its server."
            )
    if "tls" in options:  # Spark passes every option as text
        options["tls"] = {"true": True, "false": False}.get(options["tls"].lower(), options["tls"])
    return shardwire.connect(**options)


def _tables(source: Source, indices: range) -> Iterator[pa.Table]:
    if not isinstance(source, TableSource):
        yield from map(pa.table, scan.columns(source, indices))
        return
    for table in map(source.get_table, scan.chunks(source, indices)):
        for name, field in source._decoder.tensors.items():  # Spark has none: an array an axis
            cells = [c for part in table[name].chunks for c in shaped_values(field, part, True)]
            column = pa.array(cells, _nested_field(field).type)
            table = table.set_column(table.schema.get_field_index(name), name, column)
        yield table


def _nested_field(field: pa.Field) -> pa.Field:
    type = field.type
    if tensor := tensor_of(field):
        type = item_type(type)
        for _ in tensor.shape:
            type = pa.list_(type)
    elif has_tensors(field):
        type = with_members(
            getattr(type, "storage_type", type), [*map(_nested_field, members_of(type))]
        )
    return pa.field(field.name, type)


def _schema_of(source: Source) -> pa.Schema:
    dataset = source._view.datasets[0]
    if isinstance(source, TableSource):
        types = {field.name: field.type for field in source.schema}
        types |= {name: _nested_field(each).type for name, each in source._decoder.tensors.items()}
    elif (blank := dataset.blank()) is not None:
        types = {name: pa.array([value]).type for name, value in scan.as_row(blank).items()}
    else:
        raise ConfigError(
            f"Spark needs columns, but {source.name!r} has the format "
            f"{dataset.description.format}, whose records have none."
        )
    return pa.schema({name: _spark_type(type) for name, type in types.items()})


def _spark_type(type: pa.DataType) -> pa.DataType:
    """Returns the nearest type that Spark has."""
    kinds = pa.types
    if isinstance(type, pa.BaseExtensionType):
        return _spark_type(type.storage_type)
    if kinds.is_dictionary(type):
        return _spark_type(type.value_type)
    if kinds.is_nested(type):
        members = [pa.field(each.name, _spark_type(each.type)) for each in members_of(type)]
        is_list = not (kinds.is_map(type) or kinds.is_struct(type))
        return pa.list_(members[0].type) if is_list else with_members(type, members)
    if kinds.is_decimal(type):
        fits = type.precision <= _MOST_DIGITS
        return pa.decimal128(type.precision, type.scale) if fits else pa.string()
    if kinds.is_timestamp(type):
        return pa.timestamp("us", type.tz and "UTC")
    if kinds.is_duration(type):
        return pa.duration("us")
    if kinds.is_time(type):
        return pa.string()
    return pa.binary() if kinds.is_fixed_size_binary(type) else _REPLACEMENTS.get(type, type)


def _arrow_schema(schema: StructType) -> pa.Schema:
    if "timezone" in inspect.signature(to_arrow_schema).parameters:
        return to_arrow_schema(schema, timezone="UTC")
    return to_arrow_schema(schema)  # older releases assume UTC


def _cast(column: pa.ChunkedArray, field: pa.Field, exact: bool) -> pa.ChunkedArray:
    try:
        return column.cast(options=CastOptions(field.type, allow_time_truncate=not exact))
    except pa.ArrowInvalid as error:
        advice = " A schema given with .schema(…) cuts times to microseconds." if exact else ""
        raise ConfigError(
            f"The column {field.name!r} does not fit Spark's {field.type} ({error}).{advice}"
        ) from None
