"""Makes a dict of each row of the Arrow batch that a server sends."""

import json
import struct
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardwire.records import arrow_stream, excerpt
from shardwire.records.cells import Codec
from shardwire.records.tensors import has_tensors, shaped_values
from shardwire.records.unischema import codecs_of
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, CorruptDataError, list_some
from shardwire_core.tables import codecs
from shardwire_core.tables.streams import row_streams
from shardwire_core.tables.types import LISTS
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

# What a value takes as a Python object in a dict, beyond its data.
_VALUE_BYTES = 72
_LIST_ITEM_GROWTH = 5  # a number in a list is an object too
_BYTES_AND_TEXT = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
_CELLS = (pa.binary(), pa.large_binary(), pa.null())
_ARROW_ERRORS = (
    pa.ArrowException,
    OSError,
    ValueError,
    TypeError,
    RecursionError,
    struct.error,
)


@dataclass(frozen=True)
class _Json(Codec):
    """Parses the JSON at any depth of a column, as Hugging Face does for its feature `Json`."""

    type: pa.DataType = None

    def decode(self, cell: Any) -> Any:
        return _parsed(self.type, cell)


def _parsed(type: pa.DataType, value: Any) -> Any:
    if value is not None and isinstance(type, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(type):
        return {member.name: _parsed(member.type, value[member.name]) for member in type}
    if isinstance(value, list) and isinstance(type, (*LISTS, pa.FixedSizeListType)):
        return [_parsed(type.value_type, item) for item in value]
    return value


class TableDecoder:
    apart = False

    def __init__(self, description: Description) -> None:
        self.expands = bool({"codecs", "unischema", "json"} & description.details.keys())
        self._names = description.shard_map.names
        try:
            self.schema = pa.ipc.read_schema(pa.py_buffer(description.details.get("schema", b"")))
            arrow_stream.check_schema(self.schema)
            # The columns whose records have arrays, at any depth, where Arrow has lists.
            shaped = "flat_tensors" not in description.details
            self.tensors = {
                field.name: field for field in self.schema if shaped and has_tensors(field)
            }
            declared = json.loads(description.details.get("codecs") or b"null")
            classes = description.details.get("classes", b"{}")
            self.class_names = msgspec.json.decode(classes, type=dict[str, list[str]])
            parsed = msgspec.json.decode(description.details.get("json", b"[]"), type=list[str])
            version = description.details.get("version")
            self.version = None if version is None else int(version)
        except _ARROW_ERRORS as error:
            raise CorruptDataError(
                f"The description of {description.name!r} has no sound schema or codecs "
                f"({excerpt(error)})."
            ) from None
        self._views = arrow_stream.has_views(self.schema)
        if declared is not None:
            found = {
                name: Codec(kind) for name, kind in codecs.parse_codecs(declared, None).items()
            }
        elif pickled := description.details.get("unischema"):
            found = codecs_of(pickled, description.name)
        else:
            found = {}
        self.codecs = {name: found[name] for name in self.schema.names if name in found}
        for name, codec in self.codecs.items():
            type = self.schema.field(name).type
            if codec.name == codecs.IMAGE and pa.types.is_struct(type):  # as Hugging Face has them
                type = next((member.type for member in type if member.name == "bytes"), type)
            if codec.name != codecs.SCALAR and type not in _CELLS:
                raise ConfigError(f"The codec {codec.name} needs binary, but {name!r} is {type}.")
        for field in self.schema:
            if field.name in parsed:
                self.codecs.setdefault(field.name, _Json("json", type=field.type))

    def batch(self, packed: Packed) -> pa.RecordBatch:
        try:
            data = pa.py_buffer(packed.buffer).slice(packed.start, packed.size)
            # Arrow reads numbers in place only if they are aligned.
            data = pa.py_buffer(data.to_pybytes()) if data.address % 8 else data
            return arrow_stream.read_batch(data, self.schema, packed.count, self._views)
        except _ARROW_ERRORS as error:
            raise CorruptDataError(
                f"A reply is not an Arrow batch of the rows asked for ({excerpt(error)})."
            ) from None

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        batch = self.batch(packed)
        # Not nbytes, which older releases of pyarrow lack for list views.
        nested = sum(c.get_total_buffer_size() for c in batch.columns if pa.types.is_nested(c.type))
        size = packed.size + nested * _LIST_ITEM_GROWTH
        size += _VALUE_BYTES * (batch.num_columns + 2) * len(batch)
        if not self.codecs:
            return Records(_Rows(batch, self.tensors), size)
        rows, total = [], 0
        for at, row in enumerate(_Rows(batch, self.tensors)[:]):
            total += size // len(batch)
            for name, codec in self.codecs.items():
                try:
                    row[name] = value = codec.decode(row[name])
                except Exception as error:
                    raise CorruptDataError(
                        f"The column {name!r} in row {indices[at]} of {self._names[shards[at]]} "
                        f"does not decode as {codec.name} ({excerpt(error)})."
                    ) from None
                total += value.nbytes if isinstance(value, np.ndarray | np.generic) else 0
            rows.append(row)
            if total > max_bytes:
                break
        return Records(rows, total)


def as_streams(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
    """Leaves each row undecoded, as an Arrow stream of its own."""
    return Records(list(row_streams(packed[:1][0])), packed.size)


def data_bytes(packed: Packed) -> int:
    """The size of the rows' buffers, without the schema and the header that come before them."""
    return int(pa.ipc.open_stream(packed[:1][0]).read_next_batch().get_total_buffer_size())


def column_types(description: Description) -> dict[str, str]:
    decoder = TableDecoder(description)
    types = {field.name: str(field.type) for field in decoder.schema}
    for name, codec in decoder.codecs.items():
        types[name] += f" ({codec.name})"
    for name in types.keys() & decoder.class_names.keys():
        types[name] += f" ({list_some(decoder.class_names[name])})"
    return types


class _Rows:
    def __init__(self, batch: pa.RecordBatch, tensors: dict[str, pa.Field]) -> None:
        self._batch, self._tensors = batch, tensors

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, span: slice, /) -> list[dict[str, Any]]:
        batch = self._batch[span]
        rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        # By columns, which takes a third of the time of a `dict(zip(...))` for each row.
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for row, value in zip(
                rows, _values(name, column, self._tensors.get(name)), strict=True
            ):
                row[name] = value
        return rows


def _values(name: str, column: pa.Array, tensors: pa.Field | None) -> list[Any]:
    """Lists a column's values: faster than `to_pylist` if plain, and with tensors in shape."""
    type = column.type
    number = pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)
    if (number and not column.null_count) or type in _BYTES_AND_TEXT:
        values: list[Any] = np.asarray(column.to_numpy(zero_copy_only=False)).tolist()
        return values
    try:
        return list(column.to_pylist()) if tensors is None else shaped_values(tensors, column)
    except (ValueError, OverflowError, LookupError) as error:  # such as a date in the year 10000
        raise ConfigError(
            f"The column {name!r} holds a {type} that has no Python form ({excerpt(error)}); "
            "read it with get_table, or leave it out with the option 'columns'."
        ) from None
