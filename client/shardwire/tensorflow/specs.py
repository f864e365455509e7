"""Works out a source's element spec: from an empty record, a table's schema, or a few records."""

import contextlib
import datetime
import decimal
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf

from shardwire.records.objects import Object
from shardwire.sources.source import Source
from shardwire.tensorflow.tensors import FieldPath, field_of, named, tuple_like
from shardwire.views.dataset import DatasetView
from shardwire.views.joined import Joined
from shardwire.views.selected import Selected
from shardwire.views.view import View
from shardwire_core.errors import ConfigError, list_some
from shardwire_core.tables import codecs

_SAMPLE_RECORDS = 32  # enough to notice most shapes that vary, and still one fetch
# The first match counts: a bool is an int, and a datetime is a date.
_PYTHON_TYPES = (
    (bool, tf.bool),
    (int | datetime.datetime | datetime.time | datetime.timedelta, tf.int64),
    (datetime.date, tf.int32),
    (float, tf.float32),
    (decimal.Decimal, tf.float64),
    (bytes | str, tf.string),
)

Shape = Sequence[int | None]


@runtime_checkable
class _Tabular(Protocol):
    """A decoder of rows. Naming its class would import pyarrow, which is optional."""

    schema: Any
    codecs: Mapping[str, Any]
    tensors: Mapping[str, Any]


def spec_of(source: Source) -> Any:
    path = (source.name,)
    if stored := _stored(source._view):
        tables = [view.decoder for view in stored if isinstance(view.decoder, _Tabular)]
        if len(tables) == len(stored):
            return _table_spec(source, tables)
        examples = [view.blank() for view in stored]
        if all(isinstance(each, Mapping) and "input_ids" in each for each in examples):
            names = dict.fromkeys(itertools.chain(*examples))  # of arrays of any length
            arrays = {name: np.concatenate(field_of(examples, name, path)) for name in names}
            return {name: _leaf([None], _dtype_of(each, path)) for name, each in arrays.items()}
        if examples[0] is not None and len(set(map(type, examples))) == 1:
            return _inferred(examples, path)
    return _inferred(_sample(source), path)


def _stored(view: View) -> list[DatasetView]:
    """Lists the datasets that a view reads, or none unless it hands their records on unchanged."""
    if isinstance(view, DatasetView):
        return [view]
    parts = list(map(_stored, view.parents)) if isinstance(view, Selected | Joined) else []
    return list(itertools.chain(*parts)) if all(parts) else []


def _sample(source: Source) -> list[Any]:
    return source.get_batch(range(min(len(source), _SAMPLE_RECORDS)))


def _table_spec(source: Source, decoders: Sequence[_Tabular]) -> dict[str, Any]:
    decoder, names = decoders[0], [set(each.schema.names) for each in decoders]
    if partial := sorted(set.union(*names) - set.intersection(*names)):
        raise ConfigError(
            f"Only some parts of {source.name!r} have {list_some(map(repr, partial))}. Make them "
            "alike with `columns` or `map`, or give an element_spec of the columns to keep."
        )
    spec, sample = {}, _sample(source) if decoder.codecs else []
    for name in decoder.schema.names:
        column = _common_field([d.schema.field(name) for d in decoders])
        path, codec = (source.name, column.name), decoder.codecs.get(column.name)
        if codec is None or (codec.name == codecs.SCALAR and not codec.dtype):
            spec[column.name] = _column_spec(column, [], path, any(d.tensors for d in decoders))
        elif codec.dtype and codec.shape is not None:
            spec[column.name] = _leaf(codec.shape, _dtype_of(np.empty(0, codec.dtype), path))
        else:
            spec[column.name] = _inferred([row[column.name] for row in sample], path)
    return spec


def _common_field(fields: list[Any]) -> Any:
    """Unites a column's types in a concat or a mix. If none holds them all, a batch will fail."""
    import pyarrow as pa

    from shardwire_core.tables.types import DifferentTypes, united

    common = fields[0]
    for field in fields[1:]:
        try:
            common = united(common, field)
        except DifferentTypes:  # such as float32 and float64
            with contextlib.suppress(pa.ArrowException):
                schemas = [pa.schema([common]), pa.schema([field])]
                [common] = pa.unify_schemas(schemas, promote_options="permissive")
    return common


def _column_spec(field: Any, shape: Shape, path: FieldPath, tensors: bool) -> Any:
    import pyarrow as pa

    from shardwire.records.tensors import item_type
    from shardwire_core.tables.tensors import tensor_of

    kinds, type = pa.types, field.type
    if tensors and (tensor := tensor_of(field)):
        return _column_spec(pa.field("", item_type(type)), [*shape, *tensor.shape], path, False)
    if isinstance(type, pa.FixedShapeTensorType | pa.JsonType):
        type = type.storage_type
    if kinds.is_struct(type):
        return {each.name: _column_spec(each, shape, (*path, each.name), tensors) for each in type}
    if kinds.is_list(type) or kinds.is_large_list(type) or kinds.is_fixed_size_list(type):
        size = getattr(type, "list_size", None)
        return _column_spec(type.value_field, [*shape, size], path, tensors)
    if kinds.is_integer(type) or kinds.is_floating(type) or kinds.is_boolean(type):
        return _leaf(shape, tf.as_dtype(pa.array([], type).to_numpy(zero_copy_only=False).dtype))
    if kinds.is_decimal(type) or kinds.is_null(type):
        return _leaf(shape, tf.float64)
    if kinds.is_date(type):
        return _leaf(shape, tf.int32)
    if kinds.is_timestamp(type) or kinds.is_time(type) or kinds.is_duration(type):
        return _leaf(shape, tf.int64)
    text = (pa.string(), pa.large_string(), pa.string_view())
    binary = (pa.binary(), pa.large_binary(), pa.binary_view())
    if type in text + binary or kinds.is_fixed_size_binary(type):
        return _leaf(shape, tf.string)
    raise ConfigError(
        f"{named(path)} is {type}, which no tensor holds. "
        "Leave it out with `columns`, or convert it with `map`."
    )


def _inferred(values: list[Any], path: FieldPath, shape: Shape = ()) -> Any:
    values = [value for value in values if value is not None]
    if not values:
        raise ConfigError(
            f"The first records have no value of {named(path)} to tell its type by. "
            "Give element_spec."
        )
    first = values[0]
    if isinstance(first, Object):
        return {name: _leaf(shape, tf.string) for name in ("bucket", "key", "data")}
    if isinstance(first, Mapping):
        return {key: _inferred(field_of(values, key, path), (*path, key), shape) for key in first}
    if isinstance(first, tuple):
        parts = (_inferred(field_of(values, i, path), (*path, i), shape) for i in range(len(first)))
        return tuple_like(first, parts)
    if all(isinstance(value, list) for value in values):
        items = list(itertools.chain.from_iterable(values))
        return _inferred(items, path, [*shape, _common(map(len, values))])
    dtypes = {_dtype_of(value, path) for value in values}
    shapes = [np.shape(value) for value in values]
    if dtypes == {tf.int64, tf.float32}:  # Python's 1 and 1.5
        dtypes = {tf.float32}
    if len(dtypes) > 1 or len(set(map(len, shapes))) > 1:
        raise ConfigError(
            f"{named(path)} changes its type or its number of dimensions from record to record. "
            "Make them alike with `map`."
        )
    return _leaf([*shape, *map(_common, zip(*shapes, strict=True))], dtypes.pop())


def _dtype_of(value: Any, path: FieldPath) -> tf.DType:
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        dtype = np.asarray(value).dtype
        if dtype.kind in "biufc":
            return tf.as_dtype(dtype.newbyteorder("="))
        return tf.int64 if dtype.kind in "mM" else tf.string
    for python_type, tensor_type in _PYTHON_TYPES:
        if isinstance(value, python_type):
            return tensor_type
    raise ConfigError(
        f"{named(path)} is a {type(value).__name__}, which no tensor holds. Convert it with `map`."
    )


def _common(sizes: Iterable[int]) -> int | None:
    distinct = set(sizes)
    return distinct.pop() if len(distinct) == 1 else None


def _leaf(shape: Shape, dtype: tf.DType) -> Any:
    """Makes the spec of a batch of that shape of value: ragged up to the last size that varies."""
    ragged = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
    if not ragged:
        return tf.TensorSpec([None, *shape], dtype)
    return tf.RaggedTensorSpec([None] * (ragged + 1) + list(shape[ragged:]), dtype, ragged)
